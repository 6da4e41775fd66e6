"""`replicate` follows DDP's conventions, and stays right beside another wrapper."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import shardsync
from shardsync import ReducePolicy, replicate
from tests.support.handover import Handover
from tests.support.oracle import (
    TINY,
    WIDTH,
    Net,
    assert_equal_everywhere,
    assert_grads,
    assert_near,
    backward,
    data,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks


def test_ddps_ignore_list():
    rank, model = (
        dist.get_rank(),
        Handover(torch.zeros(4), torch.full((4,), float(dist.get_rank()))),
    )
    model.register_buffer("own", torch.ones(rank))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["p1", "own"])
    replicate(model)(*[torch.full((4,), float(rank))] * 2).backward()
    assert [t[0].item() for t in (model.p0.grad, model.p1.grad, model.p1)] == [1.5, rank, rank]
    shardsync.check_replicas(model)
    assert_near(shardsync.clip_grad_norm_(model, 1e9), torch.tensor(4 * (1.5**2 + 14)).sqrt())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("part", ["layer", "model"])
def test_scripted_modules(part):
    model, single = twins(Net().layers[0].append(nn.BatchNorm1d(WIDTH)))
    if part == "layer":
        model[3] = torch.jit.script(model[3])
    model = replicate(model if part == "layer" else torch.jit.script(model))
    for step in range(2):
        backward(model, single, step, lambda model, x, rank: (model(x) * x).sum())
    got, want = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, single))
    assert_near(got, want)
    assert_equal_everywhere(model.buffers())


def test_native_fp16_does_not_overflow():
    model = replicate(Handover(torch.zeros(8).half()), reduce=ReducePolicy("native"))
    model(torch.full((8,), 6e4).half()).backward()
    assert model.p0.grad.tolist() == [6e4] * 8


def test_buffers_before_forward_are_sent_when_ddp_sends_them():
    results = []
    for wrap in (
        DistributedDataParallel,
        lambda m: replicate(m, broadcast_buffers="before_forward"),
    ):
        norm, seen = nn.BatchNorm1d(WIDTH), []
        model = wrap(norm)
        for step, grad in enumerate([True, True, False, False, True, True]):
            with torch.set_grad_enabled(grad):
                loss = model(data(step=step)).sum()
            if grad:
                loss.backward()
            seen.append(norm.running_mean.clone())
        results.append(seen)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    with pytest.raises(ValueError, match="True, False or 'before_forward'"):
        replicate(Net(), broadcast_buffers="before")


@pytest.mark.parametrize("divide_by_all", [True, False])
@pytest.mark.parametrize("zero", [False, True], ids=["plain", "with ZeRO"])
def test_join(divide_by_all, zero):
    steps, found = [1, 4, 2, 4][dist.get_rank()], []
    for wrap in (DistributedDataParallel, lambda model: replicate(model, bucket_mb=TINY)):
        model = wrap(net := Net())
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        if zero:
            optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.1)
        with Join([model, optimizer][: 1 + zero], divide_by_initial_world_size=divide_by_all):
            for step in range(steps):
                model(data(step=step)).backward()
                optimizer.step()
                optimizer.zero_grad()
        found.append(list(net.parameters()))
    torch.testing.assert_close(*found)
    model(data()).backward()  # and training goes on
    assert not hasattr(copy.deepcopy(model), "join_process_group")
    assert_equal_everywhere(parameter.grad for parameter in model.parameters())


@pytest.mark.parametrize("divide_by_all", [True, False])
@pytest.mark.parametrize("options", [{}, {"static_graph": True}], ids=str)
@pytest.mark.parametrize("freezes_gc", [False, True])
@pytest.mark.slow
def test_ddps_own_join_with_ddp_hook(divide_by_all, options, freezes_gc):
    steps, found = [2, 5, 3, 5][dist.get_rank()], []
    for hooked in (False, True):
        model = DistributedDataParallel(Net(), **options if hooked else {})
        if hooked:
            model.register_comm_hook(shardsync.HookState(None), shardsync.ddp_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if freezes_gc:  # as trainers do once the model is built
            gc.freeze()
        with model.join(divide_by_initial_world_size=divide_by_all):
            for step in range(steps):
                model(data(step=step)).backward()
                optimizer.step()
                optimizer.zero_grad()
        found.append(list(model.parameters()))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("order", [1, -1])
def test_join_takes_models_in_any_order(order):
    models = [replicate(Handover(torch.zeros(4))) for _ in range(2)]
    with Join(models[::order]):
        for step in range(1 + dist.get_rank()):
            for model in models:
                model.zero_grad()
            sum(model(torch.ones(4)) for model in models).backward()
            assert all(model.p0.grad.eq((4 - step) / 4).all() for model in models)


def test_a_frozen_layer_that_was_made_in_inference_mode():
    model, single = twins(Net())
    with torch.inference_mode():
        model.teacher = nn.Linear(2, 2).requires_grad_(False)
    backward(replicate(model), single)
    assert_near(model.out.weight.grad, single.out.weight.grad)


def test_join_with_accumulation_keeps_the_buffers_of_a_rank_that_has_data():
    model = replicate(nn.BatchNorm1d(WIDTH))
    with Join([model]):
        for step in range(min(dist.get_rank(), 2)):
            with shardsync.no_sync(model):
                model(data(step=step)).sum().backward()
            model(data(step=step)).sum().backward()
    assert model.num_batches_tracked == 4


def test_join_can_throw_on_early_termination():
    model, done = replicate(Net()), 0
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        Join([model], throw_on_early_termination=True),
    ):
        for _ in range(2 if dist.get_rank() == 2 else 5):
            model(data()).backward()
            done += 1
    assert done == 2


@pytest.mark.parametrize("wrapper", ["DDP", "DDP with views", "fully_shard"])
@pytest.mark.slow
def test_a_second_wrapper_keeps_the_values_and_is_warned_of(wrapper):
    model, single = twins(Net())
    replicate(model, bucket_mb=TINY)(data()).backward()
    model.zero_grad()
    with pytest.warns(UserWarning, match=r"applied after shardsync\.replicate.*shardsync\.attach"):
        if wrapper == "fully_shard":
            wrapped = fsdp.fully_shard(model, mesh=mesh(dp=4))
        else:
            wrapped = DistributedDataParallel(model, gradient_as_bucket_view="views" in wrapper)
        for step in range(3):
            backward(wrapped, single, step)
            assert_grads(model, single)
