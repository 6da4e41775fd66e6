"""Ranks that differ, a rank that dies, and memory over a long run."""

import gc
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import shardsync
from shardsync import ReducePolicy
from tests.support.oracle import FRONT_ENDS, Net, data, parallelise, shard
from tests.support.pool import mesh


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("policy", "algorithm='auto'.*rank [23] has .*algorithm='native'"),
        ("shape", r"layers.0.0.weight \(shape \(11, 6\).*layers.0.0.weight \(shape \(12, 6\)"),
        ("depth", "has nothing more, rank [23] has .*layers.2"),
        ("frozen", "out.bias .*requires_grad=True.*out.bias .*requires_grad=False"),
    ],
)
def test_ranks_that_differ_all_get_an_error(difference, message):
    odd = difference if dist.get_rank() == 3 else None
    model = Net(layers=2 + (odd == "depth"), hidden=11 + (odd == "shape"))
    model.out.bias.requires_grad_(odd != "frozen")
    shard(model, mesh(r=2, s=2), reduce=ReducePolicy("native" if odd == "policy" else "auto"))
    with pytest.raises(RuntimeError, match=f"the ranks differ.*{message}"):
        model(data())


@pytest.mark.slow
@pytest.mark.ranks(3, dying=2)
@pytest.mark.parametrize("width", [8, 1024], ids=["packed", "direct"])
def test_a_rank_that_dies_leaves_no_half_reduced_gradient(width):
    group = dist.new_group(timeout=timedelta(seconds=5), backend="gloo")
    torch.manual_seed(0)
    model = nn.Linear(width, width)
    shardsync.fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    model(data(shape=(2, width))).sum().backward()
    before = model.weight.grad.to_local().clone()
    loss = model(data(shape=(2, width))).sum()
    dist.barrier()
    if dist.get_rank() == 2:
        model.weight.register_hook(lambda grad: os._exit(0))
    with pytest.raises(RuntimeError, match=r"(?i)closed|reset|timed out|broken pipe"):
        loss.backward()
    assert torch.equal(model.weight.grad.to_local(), before)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", FRONT_ENDS)
def test_memory_stays_flat_over_a_thousand_steps(how):
    model, x = parallelise(how, Net(layers=0)), data(shape=(1, 6)).requires_grad_()

    def after(steps):
        for _ in range(steps):
            model.zero_grad()
            model(x).backward()
        sys._clear_type_cache()  # bounded, but slow to fill with the names that torch looks up
        gc.collect()
        tensors = [o for o in gc.get_objects() if type(o) is torch.Tensor]
        return len(tensors), sys.getallocatedblocks()

    (tensors, blocks), (tensors_later, blocks_later) = after(50), after(1000)
    assert tensors_later <= tensors
    assert blocks_later - blocks < 500  # one object leaked a step would be 1,000
