"""A backward that fails on one rank, and state that must not outlive its model or be shared."""

import contextlib
import gc
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

import shardsync
from shardsync import replicate
from tests.support.handover import Handover
from tests.support.oracle import (
    TINY,
    Boom,
    Net,
    assert_equal_everywhere,
    assert_grads,
    backward,
    data,
    everyones,
    twins,
)

pytestmark = pytest.mark.ranks


def failing(x):
    return Boom.apply(x) if dist.get_rank() == 1 else x


@pytest.mark.parametrize("hook", [False, True])
def test_the_step_after_a_failure_with_a_reused_layer(hook):
    def loss(model, x, rank, between=lambda x: x):
        x = between(model.layers[0](x))
        for _ in range(2):
            x = checkpoint(model.layers[1], x, use_reentrant=True)
        return model.out(x).square().mean()

    model, single = twins(Net())
    replicate(model, bucket_mb=TINY)
    if hook:
        shardsync.register_comm_hook(model, None, allreduce_hook)
    model(data()).backward()
    with contextlib.suppress(ArithmeticError):
        loss(model, data(), None, failing).backward()
    shardsync.reset(model)
    backward(model, single, 1, loss)
    assert_grads(model, single)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
def test_models_may_be_reset_in_any_order(order):
    (a, single_a), (b, single_b) = twins(Net()), twins(Net())
    pair = nn.ModuleList([replicate(a, bucket_mb=TINY), replicate(b, bucket_mb=TINY)])
    with contextlib.suppress(ArithmeticError):
        b(data() * failing(a(data()))).backward()
    for index in order:
        shardsync.reset(pair[index])
    singles = nn.ModuleList([single_a, single_b])
    backward(pair, singles, 1, lambda pair, x, rank: pair[1](x * pair[0](x)))
    assert_grads(pair, singles)


@pytest.mark.parametrize("bucket_mb", [1e-6, 25])
def test_a_peer_that_steps_in_backward_applies_nothing_of_a_failed_rank(bucket_mb):
    model = replicate(Net(), bucket_mb=bucket_mb)
    shardsync.step_in_backward(model, torch.optim.SGD, lr=0.1)
    for _ in range(2):
        model(data()).backward()
    before = [parameter.detach().clone() for parameter in model.layers[0].parameters()]
    with pytest.warns(UserWarning, match="backward failed on some rank"):
        with contextlib.suppress(ArithmeticError):
            model(
                data(), lambda layer, x: layer(failing(x) if layer is model.layers[1] else x)
            ).backward()
        shardsync.reset(model)
    assert all(map(torch.equal, before, model.layers[0].parameters()))
    model(data()).backward()
    assert_equal_everywhere(model.parameters())


def test_two_models_in_two_threads():
    def train(model, first):
        for value in range(first, first + 40):
            model.zero_grad()
            model(torch.full((5,), float(value + dist.get_rank()))).backward()
            assert model.p0.grad.tolist() == [value + 1.5] * 5
            torch.optim.SGD(model.parameters(), lr=0).step()

    models = [replicate(Handover(torch.zeros(5))) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, models, (0, 100)))


@pytest.mark.ranks(fresh=True)
def test_a_model_does_not_keep_the_peers_of_a_destroyed_group():
    rank, model = dist.get_rank(), replicate(Handover(torch.zeros(1)))
    folder = everyones(tempfile.mkdtemp() if rank == 0 else None)[0]
    dist.barrier()
    dist.destroy_process_group()
    store, timeout = dist.FileStore(f"{folder}/{rank % 2}", 2), timedelta(seconds=20)
    dist.init_process_group("gloo", store=store, rank=rank // 2, world_size=2, timeout=timeout)
    with pytest.raises(RuntimeError, match=r"has been destroyed\. Call shardsync\.replicate"):
        model(torch.ones(1))
    replicate(model)(torch.full((1,), float(rank))).backward()
    assert model.p0.grad == rank % 2 + 1
    dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_dropped_models_release_their_threads_and_sockets():
    if not os.path.exists("/proc/self/task"):
        pytest.skip("needs Linux's /proc")

    def used(models):
        kept = [replicate(Net(), bucket_mb=TINY) for _ in range(models)]
        for model in kept * 2:
            model(data()).backward()
        del kept, model
        gc.collect()
        return torch.tensor([len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")])

    before = used(1)
    assert (used(15) - before).max() < 8
