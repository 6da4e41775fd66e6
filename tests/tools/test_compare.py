"""`compare`."""

import collections
import contextlib
import gc
import io
import random
import types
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
from shardsync._tools import measuring
from shardsync._torch.tensors import local_of
from tests.support.attachment import algorithms, enabled, is_attached, steps, stock
from tests.support.oracle import WIDTH, Boom, Experts, Net, data, everyones, hosts, shard, twins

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
@pytest.mark.slow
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
@pytest.mark.parametrize("objects", [0, pytest.param(2_000_000, marks=pytest.mark.slow)])
def test_memory_outside_torchs_allocator_counts(objects):
    """It must hold as well in a process with as many `objects` as a long-lived rank has."""
    model, size = shard(Net()), 64 * 2**20

    def step():
        held = numpy.ones(size * is_attached(model), numpy.uint8)
        model(data()).backward()
        del held

    aged = [[] for _ in range(objects)]
    stock_row, row = compare(model, step).rows
    del aged
    more = row.peak_bytes - stock_row.peak_bytes
    assert more == pytest.approx(size, rel=0.2), more


class Allocator:
    """A stand-in for `torch.cuda`. Its allocator keeps each freed block for the same stream."""

    def __init__(self, total, outside):
        self.total, self.outside = total, outside
        self.cached = {}  # bytes, by stream
        self.reset_peak_memory_stats()

    def use(self, stream, size):
        """Allocate a block, and free it."""
        self.cached[stream] = max(size, self.cached.get(stream, 0))
        self.allocated = max(self.allocated, size)
        self.reserved = max(self.reserved, self.memory_reserved())

    def empty_cache(self):
        self.cached.clear()

    def reset_peak_memory_stats(self):
        self.allocated, self.reserved = 0, self.memory_reserved()

    def memory_reserved(self):
        return sum(self.cached.values())

    def max_memory_allocated(self):
        return self.allocated

    def max_memory_reserved(self):
        return self.reserved

    def mem_get_info(self):
        return self.total - self.outside - self.memory_reserved(), self.total


def test_a_gpus_peak_counts_what_a_side_stream_has_reserved():
    device, gpu = torch.device("cuda"), Allocator(total=1000, outside=7)
    gpu.use("of an earlier trial", 500)
    with mock.patch.object(torch, "get_device_module", lambda _: gpu):
        measuring.reset_peak(device)
        gpu.use("compute", 100)
        gpu.use("side", 30)
        assert measuring.peak_bytes(device) == 100 + 30 + 7


@ranks
def test_a_replicated_model_whose_ranks_use_different_parameters():
    model = shardsync.replicate(Experts())
    assert compare(model, lambda: model(data(), dist.get_rank()).backward()).rows[1].error < 1e-6


@ranks
@pytest.mark.parametrize("layout", ["aa", "ab"])
@pytest.mark.slow
def test_a_narrow_wire_is_tried_only_across_hosts(layout):
    model = stock("FSDP2", Net())
    with hosts(*layout):
        found = compare(model, lambda: model(data()).backward(), policies=None)
    assert [row.narrow for row in found.rows] == [False] * 3 + [True] * 3 * (layout == "ab")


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
@pytest.mark.slow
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


def test_a_lossier_wire_is_offered_only_if_it_is_clearly_quicker():
    speeds = {"hadamard8": (3, 0.01), "hadamard4": (5, 0.1), "hadamard2": (5.01, 0.5)}
    rows = [
        Trial(ReducePolicy(wire=wire), 1 / speed, speed, (speed, speed), 0, error)
        for wire, (speed, error) in reversed(speeds.items())
    ]
    text = str(Comparison((Trial(None, 1, 1, (1, 1), 0, 0), *rows)))
    offered = [line for line in text.splitlines() if "shardsync.attach" in line]
    assert [line.split("'")[1] for line in offered] == ["hadamard8", "hadamard4"]


def test_the_advice_mentions_memory_only_if_that_rises():
    def text(peak_bytes):
        own = Trial(NATIVE, 0.5, 2, (1.9, 2.1), peak_bytes, 1e-7)
        return str(Comparison((Trial(None, 1, 1, (1, 1), 10**9, 0), own)))

    assert "stock's speed, with 250 MB more peak memory (+25.0%), use:" in text(1_250_000_000)
    for peak_bytes in (10**9, 9 * 10**8, None):
        assert "stock's speed, use:" in text(peak_bytes)


def test_the_heading_says_that_the_error_is_the_distance_from_stock():
    rows = Trial(None, 1, 1, (1, 1), 0, 0), Trial(NATIVE, 1, 1, (1, 1), 0, 3e-3)
    heading, *_, remark, _ = str(Comparison(rows)).splitlines()
    assert heading.endswith("distance from stock") and "less accurate" in remark


@ranks
def test_rank_0_shows_progress_while_the_turns_run():
    model, seen = stock("FSDP2", Net()), set()

    def step():
        seen.add(len(output.getvalue().splitlines()))
        model(data()).backward()

    with contextlib.redirect_stderr(io.StringIO()) as output:
        compare(model, step, repeats=2)
    assert seen == ({0} if dist.get_rank() else {1, 2, 3, 4})
    assert dist.get_rank() or "turn 4 of 4" in output.getvalue()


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


class Mean:
    def __init__(self):
        self.value, self.count = torch.zeros(1), 0


class Stateful(Net):
    """Each forward changes attributes of every kind in place, and its loss depends on them."""

    def __init__(self):
        super().__init__()
        self.centre, self.total, self.array = torch.zeros(1), torch.zeros(()), numpy.zeros(2)
        self.history, self.sizes, self.recent = [1.0], {0}, collections.deque([0], maxlen=2)
        self.counts, self.nested = collections.Counter(a=2), {"pair": (torch.ones(2), [])}
        self.mean, self.config = Mean(), types.SimpleNamespace(calls=0)
        self.noise, self.rng = torch.Generator().manual_seed(1), numpy.random.default_rng(1)
        self.tied = [self.out.weight]

    def summary(self):
        pair, mean = self.nested["pair"], self.mean
        return [
            self.centre.item(), self.total.item(), self.array.sum(), sum(self.history),
            len(self.sizes), sum(self.recent), self.counts.total(), len(self.nested),
            pair[0].sum().item(), len(pair[1]), mean.value.item(), mean.count, self.config.calls,
            hasattr(self, "cache"),
        ]  # fmt: skip

    def forward(self, x):
        noise = torch.rand((), generator=self.noise) + self.rng.random()
        loss = super().forward(x) * (sum(self.summary()) + noise)
        self.centre.lerp_(loss.detach(), 0.1)
        self.total += loss
        self.array += 1
        self.history.append(1.0)
        self.sizes.add(len(self.sizes))
        self.recent.append(3)
        self.counts["a"] += 1
        self.nested["pair"][0].mul_(2)
        self.nested["pair"][1].append(0)
        self.nested[len(self.nested)] = self.cache = [0]
        self.mean.value += 1
        self.mean.count += 1
        self.config.calls += 1
        return loss


@ranks
@FRONT_ENDS
def test_attributes_that_change_in_place_are_rewound(kind):
    model = BUILDERS[kind](inner := Stateful())
    before, history = inner.summary(), inner.history
    found = compare(model, lambda: model(data()).backward())
    assert found.rows[0].error == 0 and found.rows[1].error < 1e-6
    assert inner.summary() == before and inner.history is history and inner.total.grad_fn is None
