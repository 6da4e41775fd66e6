"""`compare`."""

import contextlib
import gc
import random
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import shardsync
from shardsync import Comparison, ReducePolicy, Trial
from shardsync._comm.algorithms import Collective
from shardsync._torch.tensors import local_of
from tests.support.oracle import WIDTH, Boom, Experts, Net, data, everyones, hosts, shard, twins
from tests.tools.test_attach import is_attached, steps
from tests.tools.test_enable import algorithms, enabled, stock

NATIVE = ReducePolicy("native")
BUILDERS = {
    "stock FSDP2": lambda model: stock("FSDP2", model),
    "FSDP2": lambda model: shard(model, reduce=NATIVE),
    "stock DDP": DDP,
    "DDP": lambda model: shardsync.attach(DDP(model), reduce=NATIVE),
    "replicate": lambda model: shardsync.replicate(model, reduce=NATIVE),
}
KINDS = pytest.mark.parametrize("kind", BUILDERS)
FRONT_ENDS = pytest.mark.parametrize("kind", ["FSDP2", "DDP", "replicate"])
ranks = pytest.mark.ranks(2)


@contextlib.contextmanager
def quick():
    """A full collection takes longer than all that these models do."""
    with mock.patch.object(gc, "collect", lambda: 0):
        yield


def compare(model, step, **options):
    with quick():
        return shardsync.compare(model, step, **{"policies": [shardsync], "repeats": 1, **options})


class Noisy(Net):
    def __init__(self):
        super().__init__()
        self.layers.append(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)))


def state_of(model):
    tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
    return (
        [(id(each), local_of(each).tolist()) for each in tensors if each is not None],
        torch.get_rng_state().tolist(),
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
        numpy.random.get_state()[2],
    )


@ranks
@KINDS
def test_the_rows_and_what_is_left(kind):
    model, x, noise = BUILDERS[kind](Noisy()), data(), []
    model(x).backward()
    before, policies = state_of(model), [shardsync, ReducePolicy(wire="int8")]

    def step():
        noise.append((torch.rand(()).item(), random.random(), numpy.random.rand()))
        with shardsync.no_sync(model):
            model(x).backward()
        model(2 * x).backward()

    found = compare(model, step, policies=policies, repeats=2)

    assert state_of(model) == before and len(set(noise)) == 1
    assert not is_attached(model) if "stock" in kind else algorithms(model) == {"native"}
    first, exact, narrow = found.rows
    assert [row.policy for row in found.rows] == [None, ReducePolicy(), policies[1]]
    assert (first.speed, first.error) == (1, 0) and exact.error < 1e-5 and 1e-4 < narrow.error < 1
    for row in found.rows:
        assert row.seconds > 0 and row.interval[0] <= row.speed <= row.interval[1]
    assert everyones(found.rows) == [found.rows] * 2
    assert "ReducePolicy(wire='int8') (lossy)" in str(found)


@ranks
@KINDS
@pytest.mark.parametrize("fails_at", [None, 1, 5, 9])
@pytest.mark.slow
def test_training_goes_on_afterwards_even_if_the_step_raises(kind, fails_at):
    model, single = twins(Net())
    model, calls = BUILDERS[kind](model), []
    steps(model, single, count=fails_at != 1)
    before = state_of(model)

    def step():
        calls.append(torch.rand(()))
        fails = len(calls) == fails_at
        model(data(), lambda layer, x: Boom.apply(layer(x)) if fails else layer(x)).backward()

    with pytest.raises(ArithmeticError) if fails_at else contextlib.nullcontext():
        compare(model, step, repeats=2)
    assert state_of(model) == before
    steps(model, single)
    assert not is_attached(model) if "stock" in kind else algorithms(model) == {"native"}


@ranks
@FRONT_ENDS
@pytest.mark.parametrize("how", ["optimiser", "by hand on one rank"])
def test_a_step_that_changes_the_weights_is_an_error(kind, how):
    model = BUILDERS[kind](Net())
    optimizer, before = torch.optim.Adam(model.parameters()), state_of(model)

    def step():
        model(data()).backward()
        if how == "optimiser":
            optimizer.step()
        elif dist.get_rank() == 1:
            local_of(next(model.parameters())).data.add_(1)

    with pytest.raises(RuntimeError, match="step changes the weights"):
        compare(model, step)
    assert state_of(model) == before and not optimizer.state


@ranks
@FRONT_ENDS
def test_a_wrong_reduction_shows_in_the_error_and_is_not_advised(kind):
    model, finish = BUILDERS[kind](Net()), Collective.finish
    with mock.patch.object(Collective, "finish", lambda *args: finish(*args[:4], 1)):
        found = compare(model, lambda: model(data()).backward())
    assert found.rows[1].error == pytest.approx(1) and found.best is None
    assert "not advised" in str(found) and "as good" not in str(found)


@ranks
def test_memory_outside_torchs_allocator_counts():
    model, size = shard(Net()), 512 * 2**20  # far above what a long-lived rank's heap drifts by

    def step():
        held = numpy.ones(size * is_attached(model), numpy.uint8)
        model(data()).backward()
        del held

    compare(model, lambda: model(data()).backward())  # loads the kernels, which takes memory too
    stock_row, row = compare(model, step).rows
    more = row.peak_bytes - stock_row.peak_bytes
    assert more == pytest.approx(size, rel=0.2), more


@ranks
def test_a_replicated_model_whose_ranks_use_different_parameters():
    model = shardsync.replicate(Experts())
    assert compare(model, lambda: model(data(), dist.get_rank()).backward()).rows[1].error < 1e-6


@ranks
@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_a_narrow_wire_is_tried_only_across_hosts(layout):
    model = stock("FSDP2", Net())
    with hosts(*layout):
        found = compare(model, lambda: model(data()).backward(), policies=None)
    assert [row.narrow for row in found.rows] == [False] * 3 + [True] * (layout == "ab")


@ranks
@pytest.mark.parametrize("kind", ["FSDP2", "DDP"])
def test_the_stock_row_is_stock_under_enable(kind):
    attached = []
    with enabled():
        model = stock(kind, Net())
        compare(model, lambda: (model(data()).backward(), attached.append(is_attached(model))))
        model(data()).backward()
    assert attached[:3] == [False] * 3 and attached[-1] and is_attached(model)


@ranks
def test_what_is_refused():
    model = shard(Net())

    def step():
        model(data()).backward()

    cases = [
        (TypeError, "step must be a function", {"step": None}),
        (ValueError, "repeats must be", {"repeats": 0}),
        (TypeError, "policies must be a list", {"policies": NATIVE}),
        (TypeError, "leave None out", {"policies": [None]}),
        (ValueError, "no FSDP module", {"model": Net()}),
        (RuntimeError, "gave model no gradient", {"step": lambda: None}),
    ]
    for kind, message, options in cases:
        with pytest.raises(kind, match=message):
            compare(**{"model": model, "step": step, **options})
    with shardsync.no_sync(model):
        step()
    with pytest.raises(RuntimeError, match="holds gradients from no_sync"):
        compare(model, step)


def advice(*rows):
    trials = [Trial(policy, 1 / speed, speed, (low, 9), 0, 0) for policy, speed, low in rows]
    return Comparison((Trial(None, 1, 1, (1, 1), 0, 0), *trials))


def test_the_advice():
    int8 = ReducePolicy(wire="int8")
    unclear = advice((ReducePolicy(), 1.3, 0.9), (NATIVE, 1.01, 1.005), (int8, 2, 1.8))
    assert unclear.best is None and "Stock is as good" in str(unclear)
    assert "separate choice" in str(unclear) and str(unclear).endswith("(wire='int8'))")

    clear = advice((ReducePolicy(), 1.3, 1.2), (NATIVE, 1.5, 1.4), (int8, 1.55, 1.3))
    assert clear.best == NATIVE and "separate choice" not in str(clear)
    model, line = object(), str(clear).splitlines()[-1].strip()
    with mock.patch.object(shardsync, "attach") as attach:
        exec(line, {"shardsync": shardsync, "model": model})
    attach.assert_called_once_with(model, reduce=NATIVE)


class Cached(Net):
    """As a table of positions is: a buffer that grows, and an attribute that gives its length."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", torch.ones(0, 1))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.ones(len(x), 1)
        return super().forward(x * self.table)


@ranks
def test_a_cache_stays_in_step_with_its_attribute():
    model, single = twins(Cached())
    compare(shard(model), lambda: model(data()).backward())
    assert (model.length, len(model.table)) == (0, 0)
    steps(model, single)


@ranks
def test_a_ddp_backward_that_compare_has_interrupted_is_an_error():
    model, single = twins(Net())
    loss = (ddp := DDP(model))(data())
    compare(ddp, lambda: ddp(data()).backward())
    with pytest.raises(RuntimeError, match="between this backward and its forward"):
        loss.backward()
    steps(ddp, single)


@ranks
def test_a_step_that_bypasses_a_replicated_model_is_an_error():
    model = shardsync.replicate(Net())
    with pytest.raises(RuntimeError, match="never calls the replicated model"):
        compare(model, lambda: model.forward(data()).backward())
