"""Kernel launches and uploads in a whole step."""

from unittest import mock

import pytest
import torch

import shardsync
from shardsync import ReducePolicy
from shardsync._core.collectives import exchange
from shardsync._demo.ranks import best_device
from tests.support.handover import Handover
from tests.support.oracle import data
from tests.support.pool import mesh
from tests.support.streams import no_host_synchronisation


@pytest.mark.ranks
@pytest.mark.parametrize("tensors", [1, 300])
@pytest.mark.parametrize("wire", ["exact", "int4"])
@pytest.mark.parametrize(
    ("how", "launches", "messages"),
    [("fully_shard", ["pack", "reduce"], 1), ("replicate", ["pack", "relay", "reduce"], 2)],
)
def test_launches_depend_on_neither_tensor_count_nor_wire(how, launches, messages, tensors, wire):
    fused, device, made = pytest.importorskip("shardsync_kernels.fused"), best_device(), []

    class Recorder:
        def __init__(self, name):
            self.name = name

        def __getitem__(self, grid):
            return lambda *args, **kwargs: made.append(self.name)

    model = Handover(*(torch.zeros(3 + index % 5) for index in range(tensors))).to(device)
    gradients = [data(shape=p.shape).to(device) for p in model.parameters()]
    policy = ReducePolicy("exchange", kernels="triton", wire=wire)
    axis = shardsync._core.axis.Axis
    with (
        mock.patch.object(fused.packing, "pack_kernel", Recorder("pack")),
        mock.patch.object(fused.reducing, "reduce_kernel", Recorder("reduce")),
        mock.patch.object(fused.reducing, "relay_kernel", Recorder("relay")),
        mock.patch.object(exchange, "ONE_SHOT_BYTES", 0),
        mock.patch.object(axis, "exchange", lambda *args: made.append("message")),
        mock.patch.object(axis, "gather", lambda *args: made.append("message")),
    ):
        getattr(shardsync, how)(model, mesh=mesh(device, dp=4), reduce=policy)
        model(*gradients).backward()
        made.clear()
        with no_host_synchronisation():
            model(*gradients).backward()
    assert [name for name in made if name != "message"] == launches
    assert made.count("message") == messages
