"""`reset` ends all work of a failed step, wherever each rank has stopped."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardsync
from shardsync import ReducePolicy
from shardsync._ddp.sender import Sender
from tests.support.oracle import Boom, Net, assert_grads, backward, data, parallelise, twins

pytestmark = pytest.mark.ranks(3)
FRONT_ENDS = pytest.mark.parametrize("how", ["replicate", "ddp"])


def step(model, place):
    """Two microbatches, which fail at `place`, or not at all if that is None."""

    def microbatch(name):
        def call(layer, x):
            if place == f"{name} forward":
                raise ArithmeticError
            return layer(Boom.apply(x) if place == name and layer is inner.layers[1] else x)

        loss = model(data(step=9), call)
        (Boom.apply(loss) if place == f"{name} loss" else loss).backward()

    inner = getattr(model, "module", model)
    with contextlib.suppress(ArithmeticError):
        if place == "before":
            raise ArithmeticError
        with shardsync.no_sync(model):
            microbatch("first")
        microbatch("last")


def assert_trains(model, single):
    for number in range(3):
        model.zero_grad(), single.zero_grad()
        backward(model, single, number)
        assert_grads(model, single)


@FRONT_ENDS
@pytest.mark.parametrize(
    "places",
    [
        ("last", "last", "last"),
        ("last", None, None),
        (None, "first", None),
        ("last loss", "last", None),
        ("first forward", "last forward", "last"),
        ("before", None, "first"),
        (None, None, None),
    ],
    ids=str,
)
@pytest.mark.slow
def test_ranks_that_fail_in_different_places(how, places):
    model, single = twins(Net(layers=3))
    model = parallelise(how, model)
    assert_trains(model, single)
    for _ in range(2):
        step(model, place := places[dist.get_rank()])
        if place is None and any(places):
            assert any(parameter.grad.isnan().all() for parameter in model.parameters())
        shardsync.reset(model)
        dist.barrier()
        assert_trains(model, single)


@pytest.mark.parametrize("unused", [False, True])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("policy", [{"algorithm": "native"}, {"transport": "group"}], ids=str)
def test_a_ddp_with_other_settings(policy, warm, unused):
    model, single = twins(Net(layers=3))
    model = parallelise("ddp", model, reduce=ReducePolicy(**policy), unused=unused)
    if warm:
        assert_trains(model, single)
    step(model, ["last", None, "first"][dist.get_rank()])
    shardsync.reset(model)
    assert_trains(model, single)


def test_a_ddps_failed_step_writes_nothing_once_reset_has_returned():
    model, single = twins(Net(layers=3))
    model, go, reduce, done = parallelise("ddp", model), threading.Event(), Sender._reduce, []
    assert_trains(model, single)

    def held_up(sender, *arguments):
        go.wait()
        reduce(sender, *arguments)
        done.append(arguments[-1].bucket.index())

    with mock.patch.object(Sender, "_reduce", held_up):
        step(model, "last")
        threading.Timer(0.05, go.set).start()
        shardsync.reset(model)
    assert len(done) > 1 and done == sorted(set(done))


def test_a_forward_on_one_rank_alone_before_reset():
    model, single = twins(Net())
    assert_trains(parallelise("replicate", model), single)
    if dist.get_rank() == 0:
        model(data())
    shardsync.reset(model)
    assert_trains(model, single)


def test_ranks_that_get_nan_may_skip_the_step_without_a_reset():
    model, single = twins(Net())
    assert_trains(parallelise("replicate", model), single)
    step(model, "last" if dist.get_rank() == 0 else None)
    if dist.get_rank() == 0:
        shardsync.reset(model)
    assert_trains(model, single)
    shardsync.reset(model)
    assert_trains(model, single)


def test_ranks_may_reset_their_models_in_different_orders():
    pairs = [twins(Net()) for _ in range(2)]
    models = nn.ModuleList(parallelise("replicate", model) for model, _ in pairs)
    for model in models[:: 1 if dist.get_rank() else -1]:
        shardsync.reset(model)
    for model, single in pairs:
        assert_trains(model, single)


def test_a_ddps_buffers_stay_in_step():
    """DDP broadcasts them only after a forward that synced, which the failed rank's was not."""
    model, single = twins(Net())
    model.register_buffer("count", torch.zeros(1))
    model = parallelise("ddp", model)
    assert_trains(model, single)
    step(model, "first" if dist.get_rank() == 1 else None)
    shardsync.reset(model)
    assert_trains(model, single)


def test_ranks_agree_after_a_reset_on_whether_buffers_are_due():
    """A forward under `no_sync` is followed by no broadcast, and one that syncs is."""
    model, single = twins(Net(layers=3))
    model.register_buffer("count", torch.zeros(1))
    shardsync.replicate(model, broadcast_buffers="before_forward")
    step(model, (None, "first", None)[dist.get_rank()])
    shardsync.reset(model)
    model.count.fill_(dist.get_rank() + 1)
    assert_trains(model, single)
    assert model.count.item() == 1
