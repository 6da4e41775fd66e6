"""Kernel launches and uploads in a whole step."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardsync
from shardsync import ReducePolicy
from shardsync._demo.ranks import best_device
from shardsync._plan import collective
from shardsync._reduce import flags
from shardsync._torch import c10d
from tests.support.handover import Handover
from tests.support.oracle import FRONT_ENDS, assert_grads, backward, data, parallelise, twins
from tests.support.pool import mesh
from tests.support.streams import no_host_synchronisation


@pytest.mark.ranks
@pytest.mark.parametrize("tensors", [1, 300])
@pytest.mark.parametrize("wire", ["exact", "int4", "hadamard2"])
@pytest.mark.parametrize(
    ("how", "launches", "messages"),
    [("fully_shard", ["pack", "reduce"], 1), ("replicate", ["pack", "relay", "reduce"], 2)],
)
@pytest.mark.slow
def test_launches_depend_on_neither_tensor_count_nor_wire(how, launches, messages, tensors, wire):
    triton_ops, device, made = (
        pytest.importorskip("shardsync_kernels.triton_ops"),
        best_device(),
        [],
    )

    class Recorder:
        def __init__(self, name):
            self.name = name

        def __getitem__(self, grid):
            return lambda *args, **kwargs: made.append(self.name)

    model = Handover(*(torch.zeros(3 + index % 5) for index in range(tensors))).to(device)
    gradients = [data(shape=p.shape).to(device) for p in model.parameters()]
    policy = ReducePolicy("exchange", kernels="triton", wire=wire, transport="group")

    def send(group, rows, peer, tag, stock=dist.ProcessGroup.send):
        made.extend(["message"] * (peer == (group.rank() + 1) % 4))  # count one peer's
        return stock(group, rows, peer, tag)

    with (
        mock.patch.object(triton_ops.packing, "pack_kernel", Recorder("pack")),
        mock.patch.object(triton_ops.reducing, "reduce_kernel", Recorder("reduce")),
        mock.patch.object(triton_ops.reducing, "relay_kernel", Recorder("relay")),
        mock.patch.object(collective, "ONE_SHOT_BYTES", 0),
        mock.patch.object(c10d, "all_to_all", lambda *args: made.append("message")),
        mock.patch.object(dist.ProcessGroup, "send", send),
        mock.patch.object(c10d, "all_gather", lambda *args, **kwargs: made.append("message")),
        mock.patch.object(flags, "decode", lambda summed: [False] * len(summed.tolist())),
    ):
        getattr(shardsync, how)(model, mesh=mesh(device, dp=4), reduce=policy)
        model(*gradients).backward()
        made.clear()
        with no_host_synchronisation(but_for_header=how == "replicate"):
            model(*gradients).backward()
    assert [name for name in made if name != "message"] == launches
    assert made.count("message") == messages


class Signs(torch.nn.Linear):
    def forward(self, x):
        return (self.weight.sgn() + self.bias * x).sum()


@pytest.mark.ranks
@pytest.mark.parametrize("how", FRONT_ENDS)
def test_a_gradient_of_zeros_that_has_no_memory_reaches_no_kernel(how):
    model, single = twins(Signs(6, 6))
    parallelise(how, model)
    backward(model, single, shape=(6,))
    assert_grads(model, single)
