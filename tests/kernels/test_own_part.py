"""The shortcuts of an all-reduce on the CPU, against plain pack, relay and unpack, bit for bit."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardsync_kernels import Slot, Wire, addresses, plan
from shardsync_kernels.numba_ops import NumbaKernels, tuning
from shardsync_kernels.torch_ops import TorchKernels
from tests.support.tensors import FLOATS, POISON, Guarded, assert_same_bits, values

from .helpers import buckets, seeds

FP32, BF16 = Wire(torch.float32), Wire(torch.bfloat16)
wires = st.sampled_from([*map(Wire, FLOATS)])
SEVERAL_TILES = [Slot((5,)), Slot((96, 128)), Slot((0,)), Slot((7, 1001)), Slot((90, 77))]
on_numba = pytest.mark.parametrize("path", ["numba", "numba-in-threads"], indirect=True)
on_the_cpu = pytest.mark.parametrize(
    "path", ["torch", "torch-in-pieces", "numba", "numba-in-threads"], indirect=True
)


def check_all_reduce(kernels, slots, world, wire, out_wire, seed, ways):
    """One rank's view of an all-reduce. Each tensor is given in one of `ways`."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    memory, layout = Guarded("cpu"), plan(slots, 1, wire, out_wire, parts=world)
    size, part, divisor = layout.size // world, rng.randrange(world), rng.choice([1, 3, world])
    tensors, targets = [], []
    for slot in slots:
        way, dtype = rng.choice(ways), rng.choice([wire.dtype, *FLOATS])
        tensor = memory.copy(values(slot.shape, dtype, generator), rng.random() < 0.3)
        target = memory.copy(values(slot.shape, rng.choice(FLOATS), generator), rng.random() < 0.3)
        if way == "transposed" and tensor.dim() > 1:
            tensor = memory.copy(tensor.mT).mT
        tensors.append(None if way == "missing" else tensor)
        targets.append(tensor if way == "in place" else target)
    add = [rng.random() < 0.4 for _ in slots]
    received = memory.copy(values((world, size), wire.dtype, generator))
    gathered = values((world, size), out_wire.dtype, generator)

    plain, wanted = TorchKernels(), [target.clone() for target in targets]
    whole, terms, sums = (
        torch.empty(1, layout.size, dtype=wire.dtype),
        received.clone(),
        gathered.clone(),
    )
    plain.pack(layout, tensors, whole, wire)
    terms[part] = whole.view(world, size)[part]
    plain.relay([terms], wire, sums[part], out_wire, divisor=divisor)
    plain.unpack(layout, sums.split(1), out_wire, wanted, add)

    if rng.random() < 0.5:
        tensors = kernels.prepare(layout, tensors)
        targets = tensors if ways == ["in place"] else kernels.prepare(layout, targets, 0)
    skip = range(part * size, (part + 1) * size)
    row, out = memory.empty((1, layout.size), wire.dtype), memory.empty((1, size), out_wire.dtype)
    sources = [received[:part], received[part + 1 :]]
    if rng.random() < 0.5:
        sources = [memory.copy(each) for each in torch.cat(sources).unsqueeze(1)]
    parts = [torch.empty(0) if at == part else memory.copy(gathered[at]) for at in range(world)]
    kernels.pack(layout, tensors, row, wire, skip=skip)
    kernels.reduce_part(
        layout, tensors, sources, wire, out, out_wire, targets, add, part=part, divisor=divisor
    )
    kernels.unpack(layout, parts, out_wire, targets, add, skip=skip)

    assert (row[0, skip.start : skip.stop].view(torch.uint8) == POISON).all()
    row[0, skip.start : skip.stop] = terms[part]
    for got, want in zip([row, out[0], *targets], [whole, sums[part], *wanted], strict=True):
        assert_same_bits(got, want)
    memory.check()


@on_numba
@settings(max_examples=60)
@given(buckets, st.integers(1, 10), wires, wires, seeds)
@example(SEVERAL_TILES, 2, FP32, FP32, 1)
@example(SEVERAL_TILES, 3, BF16, FP32, 2)
@example(SEVERAL_TILES, 9, BF16, BF16, 3)
@pytest.mark.parametrize("ways", [["in place"], ["in place", "apart", "missing", "transposed"]])
def test_an_all_reduce_that_skips_its_own_part(path, ways, slots, world, wire, out_wire, seed):
    check_all_reduce(path.kernels, slots, world, wire, out_wire, seed, ways)


@pytest.mark.parametrize("way", ["in place", "apart"])
def test_a_part_that_is_large_enough_to_be_streamed(way):
    slots = [Slot((3, 5)), Slot((tuning.STREAM_BYTES // 2 + 3,)), Slot((37, 101))]
    check_all_reduce(NumbaKernels(), slots, 2, BF16, FP32, 1, [way])


@on_numba
@settings(max_examples=25)
@given(buckets, st.integers(1, 3), wires, seeds)
@example(SEVERAL_TILES, 2, BF16, 1)
def test_any_columns_can_be_skipped(path, slots, count, wire, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    memory, layout = Guarded("cpu"), plan(slots, 1, wire, parts=count)
    start, stop = sorted(rng.randint(0, layout.size) for _ in range(2))
    tensors = [values(slot.shape, wire.dtype, generator) for slot in slots]
    row, want = (
        memory.empty((1, layout.size), wire.dtype),
        torch.empty(1, layout.size).to(wire.dtype),
    )
    TorchKernels().pack(layout, tensors, want, wire)
    targets = [memory.copy(torch.zeros_like(tensor)) for tensor in tensors]

    path.kernels.pack(layout, tensors, row, wire, skip=range(start, stop))
    path.kernels.unpack(
        layout, row.chunk(count, 1), wire, targets, [False] * len(slots), skip=range(start, stop)
    )

    want[0, start:stop] = 0
    for target, offset in zip(targets, layout.offsets):
        assert_same_bits(target.flatten(), want[0, offset : offset + target.numel()])
    memory.check()


@pytest.mark.parametrize(
    ("dtype", "wire", "out_wire", "numba_can"),
    [
        (torch.float16, BF16, FP32, True),
        (torch.float64, FP32, FP32, False),
        (torch.float32, FP32, Wire(torch.float64), False),
        (torch.float32, Wire.named("bf16"), Wire.named("bf16"), False),
        (torch.float32, FP32, Wire.named("int8"), False),
    ],
)
def test_kernels_that_cannot_reduce_a_part_say_so(path, dtype, wire, out_wire, numba_can):
    can = path.kernels.can_reduce_part([dtype], wire, out_wire)
    assert can == (numba_can and path.kernels.name == "numba")
    if not can:
        layout, tensors = plan([Slot((512,))], 1, wire, out_wire), [torch.ones(512, dtype=dtype)]
        out = torch.zeros(1, out_wire.units(512), dtype=out_wire.dtype)
        with pytest.raises(NotImplementedError, match="can_reduce_part"):
            path.kernels.reduce_part(
                layout, tensors, [], wire, out, out_wire, tensors, [False], part=0
            )
        with pytest.raises(NotImplementedError, match="can_reduce_part"):
            path.kernels.unpack(layout, [out], out_wire, tensors, [False], skip=range(8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"part": 2}, "part=2"),
        ({"part": -1}, "part=-1"),
        ({"sources": []}, "0 other rows"),
        ({"sources": [torch.ones(1, 8)]}, "expected 16 elements"),
        ({"out": torch.ones(16).half()}, "of torch.float32"),
        ({"tensors": [torch.ones(8)]}, "has shape"),
        ({"targets": [torch.ones(8)]}, "has shape"),
        ({"targets": [torch.ones(64)[::2]]}, "contiguous"),
        ({"accumulate": []}, "accumulate has 0"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(change, message):
    arguments = {
        "layout": plan([Slot((32,))], 1, FP32, parts=2),
        "tensors": [torch.ones(32)],
        "sources": [torch.ones(1, 16)],
        "wire": FP32,
        "out": torch.ones(1, 16),
        "out_wire": FP32,
        "targets": [torch.ones(32)],
        "accumulate": [False],
        "part": 0,
    }
    with pytest.raises(ValueError, match=message):
        NumbaKernels().reduce_part(**arguments | change)


def test_prepared_tensors_are_reused_only_where_their_checks_hold():
    kernels, layout, row = NumbaKernels(), plan([Slot((4, 8))], 1, FP32), torch.ones(1, 32)
    prepared = kernels.prepare(layout, [torch.zeros(4, 8)])
    with mock.patch.object(addresses, "of", side_effect=AssertionError):
        kernels.pack(layout, prepared, row, FP32)
        kernels.reduce_part(layout, prepared, [], FP32, row, FP32, prepared, [False], part=0)
        kernels.unpack(layout, [row], FP32, prepared, [False])
    with pytest.raises(ValueError, match="has shape"):
        kernels.pack(plan([Slot((64,))], 1, FP32), prepared, torch.ones(1, 64), FP32)
    with pytest.raises(ValueError, match="contiguous"):
        kernels.unpack(layout, [row], FP32, kernels.prepare(layout, [torch.ones(8, 4).T]), [False])
    sharded = plan([Slot((4, 8), 0)], 2, FP32)
    with pytest.raises(ValueError, match="has shape"):
        kernels.pack(sharded, kernels.prepare(sharded, [torch.ones(2, 8)], 0), row, FP32)


@on_the_cpu
@settings(max_examples=40)
@given(st.integers(0, 3000), st.integers(1, 10), wires, seeds)
@example(0, 2, FP32, 0)
@example(2500, 5, FP32, 5)
def test_relay_in_place_on_any_flat_buffer(path, length, world, wire, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    memory, terms = Guarded("cpu"), values((world, length), wire.dtype, generator)
    for own in {0, world - 1, rng.randrange(world)}:
        rows, add = [memory.copy(term, rng.randrange(8)) for term in terms], rng.random() < 0.3
        sources = rows if rng.random() < 0.5 else [row[None] for row in rows]
        path.kernels.relay(sources, wire, rows[own], wire, divisor=world, accumulate=add)
        mean, want = sum(terms[1:].float(), terms[0].float()) / world, terms.clone()
        want[own] = terms[own].float() + mean if add else mean
        assert_same_bits(torch.stack(rows), want)
    memory.check()


@on_the_cpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("world", [2, 4, 5, 8, 11, 64])
def test_many_rows_are_summed_in_order(path, world, dtype):
    wire, slots = Wire(dtype), [Slot((3,)), Slot((2200,)), Slot((67,)), Slot((9,))]
    memory, layout = Guarded("cpu"), plan(slots, 1, wire)
    rows = values((world, layout.size), dtype, torch.Generator().manual_seed(world))
    rows[:, 8:80] = -0.0  # a sum that started from +0.0 would lose their sign
    targets = [memory.empty(slot.shape, torch.float32) for slot in slots]
    path.kernels.reduce(layout, [memory.copy(rows)], wire, targets, [False] * 4)
    total = sum(rows[1:].float(), rows[0].float())
    for target, offset in zip(targets, layout.offsets):
        assert_same_bits(target, total[offset : offset + len(target)])
    memory.check()
