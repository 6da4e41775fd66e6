"""Whose time is work and whose is waiting. The ranks share a clock that only the test moves."""

import contextlib
import tempfile
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardsync
from shardsync import ReducePolicy
from shardsync._reduce import clock
from tests.support.oracle import WITH_DDP, Net, data, everyones, parallelise

pytestmark = pytest.mark.ranks


@contextlib.contextmanager
def shared_clock():
    """Gives a function that lets one second pass, on all ranks at once."""
    with tempfile.TemporaryDirectory() as folder:
        ticks = Path(everyones(folder)[0])
        time = types.SimpleNamespace(perf_counter=lambda: float(len(list(ticks.iterdir()))))
        with mock.patch.object(clock, "time", time):
            yield lambda: tempfile.mkdtemp(dir=ticks)
        dist.barrier()


@contextlib.contextmanager
def announcing_waits(store, armed):
    """Count in `store` this rank's first wait after `armed` has been filled."""
    switch = clock.Clock.switch

    def announce(self, activity):
        switch(self, activity)
        if activity is clock.Activity.WAIT and armed:
            store.set(f"{armed.pop()}/{dist.get_rank()}", "")

    with mock.patch.object(clock.Clock, "switch", announce):
        yield


@pytest.mark.parametrize("how", WITH_DDP)
def test_the_others_wait_while_a_slow_rank_works(how):
    """Under FSDP2 they wait in the all-gather of the next layer, and otherwise after backward."""
    net, armed, store = Net(), [], dist.distributed_c10d._get_default_store()
    model = parallelise(how, net, reduce=ReducePolicy(watch=True))
    key = everyones(tempfile.mktemp())[0]

    def layer_then_lag(layer, x):
        x = layer(x)
        if layer is net.layers[0]:
            if dist.get_rank() == 2:
                store.wait([f"{key}/{rank}" for rank in (0, 1, 3)])
                tick()
            elif how == "fully_shard":
                armed.append(key)
        return x

    with shared_clock() as tick, announcing_waits(store, armed):
        for _ in range(2):
            model(data()).backward()
        model.zero_grad()
        loss = model(data(), layer_then_lag)
        if how != "fully_shard" and dist.get_rank() != 2:
            net.layers[0][0].weight.register_post_accumulate_grad_hook(lambda _: armed.append(key))
        loss.backward()
        stats = shardsync.stats(model)
    assert stats.compute_seconds == [0, 0, 1, 0] and stats.wait_seconds == [1, 1, 0, 1]


@pytest.mark.parametrize("how", WITH_DDP)
def test_microbatches_add_up_and_evaluation_and_loading_do_not_count(how):
    def tick_once():
        dist.barrier()
        if dist.get_rank() == 0:
            tick()
        dist.barrier()

    def slowly(layer, x):
        tick_once()
        return layer(x)

    model = parallelise(how, Net(layers=1), reduce=ReducePolicy(watch=True))
    with shared_clock() as tick:
        for _ in range(2):
            model.zero_grad()
            with torch.no_grad():
                model(data(), slowly)
            for _ in range(3):
                tick_once()
                model(data(), slowly).backward()
            stats = shardsync.stats(model)
            assert stats.compute_seconds == [3] * 4 and stats.wait_seconds == [0] * 4


def test_nothing_is_timed_unless_the_policy_watches():
    with mock.patch.object(clock.Clock, "switch", side_effect=AssertionError):
        for how in WITH_DDP:
            model = parallelise(how, nn.Linear(6, 1))
            model(data()).sum().backward()
            assert all(parameter.grad is not None for parameter in model.parameters())
