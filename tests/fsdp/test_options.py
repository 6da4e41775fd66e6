"""Accumulation, precision and the rest of FSDP2's arguments."""

import copy
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

import shardsync
from shardsync import ReducePolicy
from shardsync._comm.buffers import BufferPool
from shardsync._fsdp import planner
from tests.support.oracle import (
    BF16,
    Experts,
    Net,
    assert_grads,
    backward,
    data,
    everyones,
    reductions,
    shard,
    twins,
    whole,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
F16, B16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize("how", ["sync", "set_requires_gradient_sync", "no_sync"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation(how, set_to_none):
    model, single = twins(Net())
    shard(model)
    for step in (0, 2):
        if how == "no_sync":
            with shardsync.no_sync(model):
                assert not reductions(lambda step=step: backward(model, single, step))
        else:
            model.set_requires_gradient_sync(how == "sync")
            backward(model, single, step)
            model.set_requires_gradient_sync(True)
        backward(model, single, step + 1)
        assert_grads(model, single)
        model.zero_grad(set_to_none)
        single.zero_grad(set_to_none)


@pytest.mark.parametrize("algorithm", ["exchange", "native"])
@pytest.mark.parametrize(
    ("stored", "compute", "reduce"),
    [
        (F32, B16, None),
        (F32, B16, B16),
        (F32, B16, F32),
        (F32, F16, None),
        (F32, F16, F32),
        (F32, None, B16),
        (F32, F16, B16),
        (B16, None, None),
        (B16, None, F32),
    ],
    ids=str,
)
@pytest.mark.slow
def test_mixed_precision(stored, compute, reduce, algorithm):
    model, single = twins(Net().to(stored))
    policy = MixedPrecisionPolicy(compute, reduce, output_dtype=compute or stored)
    shard(model, mp_policy=policy, reduce=ReducePolicy(algorithm))
    with shardsync.no_sync(model):
        backward(model, single, 0, dtype=stored)
    backward(model, single, 1, dtype=stored)
    backward(model, single, 2, dtype=stored)
    assert_grads(model, single, 3e-2 if B16 in (stored, compute, reduce) else 4e-3)


def test_fp16_with_a_gradient_scaler():
    model, single = twins(Net())
    shard(model, mp_policy=MixedPrecisionPolicy(F16, F32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    before = [whole(parameter).clone() for parameter in model.parameters()]
    overflow = 1e6 if dist.get_rank() == 2 else 1
    scaler.scale(model(data()).float() * overflow).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 128
    assert all(map(torch.equal, before, map(whole, model.parameters())))
    optimizer.zero_grad()
    backward(model, single, loss=lambda model, x, rank: scaler.scale(model(x).float()))
    scaler.unscale_(optimizer)
    assert_grads(model, single, 4e-3, factor=1 / 128)


def test_cpu_offload():
    model, single = twins(Experts())
    shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False))
    for step in range(2):
        backward(model, single, step, lambda model, x, rank: model(x, rank % 2))
        assert_grads(model, single)


def test_frozen_and_ignored_parameters():
    model, single = twins(Net())
    for each in (model, single):
        each.layers[0].requires_grad_(False)
        each.layers[1][0].bias.requires_grad_(False)
    local = copy.deepcopy(model)
    shard(model, ignored_params={model.out.bias})
    assert len(reductions(model(data(step=9)).backward)) == 2
    for step in range(2):
        for each in (model, single, local):
            each.zero_grad()
        backward(model, single, step)
        local(data(step=step)).backward()
        single.out.bias.grad = local.out.bias.grad.double()
        assert_grads(model, single)
        for each in (model, single):  # thaw one layer and freeze another
            each.layers[0].requires_grad_(True)
            each.layers[1][2].requires_grad_(False)


def test_meta_device_initialisation():
    with torch.device("meta"):
        model = Net()
    shard(model).to_empty(device="cpu")
    single = Net().double()
    options = dcp.state_dict.StateDictOptions(full_state_dict=True)
    dcp.state_dict.set_model_state_dict(model, Net().state_dict(), options=options)
    backward(model, single)
    assert_grads(model, single)


@pytest.mark.parametrize("reshard", [None, True, False, 2])
def test_reshard_after_forward(reshard):
    model, single = twins(Net(hidden=12))
    shard(model, reshard_after_forward=reshard)
    backward(model, single)
    assert_grads(model, single)


@pytest.mark.parametrize("algorithm", ["exchange", "native"])
@pytest.mark.parametrize("force_sum", [False, True])
@pytest.mark.parametrize("sizes", [{"dp": 4}, {"r": 2, "s": 2}, {"r": 4, "s": 1}], ids=str)
def test_set_gradient_divide_factor(sizes, force_sum, algorithm):
    setters = {8: "set_gradient_divide_factor", 3: "set_reduce_scatter_divide_factor"}
    model, single = twins(Net(layers=0))
    shard(model, mesh(**sizes), reduce=ReducePolicy(algorithm))
    for factor, setter in setters.items():  # changed in the middle of training
        getattr(model, setter)(factor)
        model.set_force_sum_reduction_for_comms(force_sum)
        backward(model, single)
        assert_grads(model, single, factor=4 / factor)
        model.zero_grad()
        single.zero_grad()


def test_post_accumulate_grad_hooks_see_the_reduced_gradient_once():
    model, single = twins(Experts())
    shard(model)
    seen = []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p, name=name: seen.append((name, p.grad.to_local().clone()))
        )
    backward(model, single, loss=lambda model, x, rank: model(x, rank % 2))
    final = {n: p.grad.to_local() for n, p in model.named_parameters() if p.grad is not None}
    assert len(seen) == 4
    torch.testing.assert_close(dict(seen), final, rtol=0, atol=0)
    assert_grads(model, single)


@pytest.mark.parametrize("saver", ["shardsync", "stock"])
def test_checkpoints_load_with_and_without_shardsync(saver):
    def build(name):
        model = shard(Net(), reduce=shardsync if name == "shardsync" else None, mp_policy=BF16)
        return model, torch.optim.Adam(model.parameters())

    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), dcp.state_dict.get_state_dict(model, optimizer)))

    saved, loaded = build(saver), build("stock" if saver == "shardsync" else "shardsync")
    saved[0](data()).backward()
    saved[1].step()
    with tempfile.TemporaryDirectory() as mine:
        folder = everyones(mine)[0]
        dcp.save(state(*saved), checkpoint_id=folder)
        target = state(*loaded)
        dcp.load(target, checkpoint_id=folder)
        dist.barrier()
    assert list(saved[0].state_dict()) == list(Net().state_dict())
    for a, b in zip(saved[0].parameters(), loaded[0].parameters(), strict=True):
        assert torch.equal(whole(a), whole(b))
        assert torch.equal(
            *(whole(o.state[p]["exp_avg"]) for o, p in ((saved[1], a), (loaded[1], b)))
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["auto", "group"])
def test_a_group_far_larger_than_the_rest_leaves_no_buffers_behind(transport):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(8, 8) for _ in range(9)), nn.Linear(8, 64))

    model, single = build(), build()
    with mock.patch.object(planner, "OUTSIZED_ELEMENTS", 100):
        for module in (*model, model):
            shardsync.fully_shard(module, mesh=mesh(dp=2), reduce=ReducePolicy(transport=transport))
        pool = BufferPool(torch.device("cpu"))
        with mock.patch.object(planner, "shared_pool", lambda _: pool):
            for step in range(2):
                model(data(step=step, shape=(2, 8))).square().mean().backward()
                for rank in range(2):
                    (single(data(rank, step, shape=(2, 8))).square().mean() / 2).backward()
    assert_grads(model, single)
    lanes = [lane for peers in pool.peers.values() for lane in peers.lanes.values()]
    kept = [lane._capacity for lane in lanes] + [storage.nbytes() for storage in pool.free]
    assert 0 < max(kept) < 1000
