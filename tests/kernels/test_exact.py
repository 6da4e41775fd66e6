"""Every set of kernels against the einops reference, bit for bit."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpu_check.kernels import beyond_32_bits
from shardsync_kernels import Slot, Wire, codec, numba_ops, plan, reference
from shardsync_kernels.torch_ops import TorchKernels
from tests.support.tensors import FLOATS, Guarded, assert_same_bits, values

from .helpers import buckets, seeds

WIRES = [*map(Wire, FLOATS), *map(Wire.named, ("bf16", "int8", "int4"))]
SEVERAL_TILES = [Slot((96, 128), 1), Slot((7, 1001), 0), Slot((40, 256), 0), Slot((90, 77), 1)]


@settings(max_examples=40)
@given(buckets, st.integers(1, 5), st.sampled_from(FLOATS), st.sampled_from([1, 0.3]), seeds)
@example(SEVERAL_TILES, 2, torch.bfloat16, 1, 1)
@example(SEVERAL_TILES, 3, torch.float16, 0.3, 2)
def test_pack(path, slots, world, dtype, scale, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    memory, wire = Guarded(path.device), Wire(dtype)
    layout = plan(slots, world, wire)
    sources, tensors = [], []
    for slot in slots:
        source = values(slot.shape, rng.choice(FLOATS), generator)
        how = rng.choice(["aligned", "aligned", "aligned", "shifted", "transposed", "missing"])
        if how == "transposed" and source.dim() > 1:
            tensors.append(memory.copy(source.mT).mT)
        else:
            tensors.append(None if how == "missing" else memory.copy(source, how == "shifted"))
        sources.append(None if how == "missing" else source)
    order = rng.choice([None, tuple(rng.sample(range(world), world))])
    out = memory.empty((world, layout.size), dtype)

    path.kernels.pack(layout, tensors, out, wire, scale=scale, order=order)

    assert_same_bits(out, reference.pack(layout, sources, dtype, scale)[[*(order or range(world))]])
    memory.check()


@settings(max_examples=40)
@given(buckets, st.integers(1, 5), st.sampled_from(FLOATS), st.sampled_from([1, 3, 8]), seeds)
@example(SEVERAL_TILES, 2, torch.bfloat16, 3, 1)
@example([Slot((300, 701), 0)], 3, torch.bfloat16, 3, 4)
@pytest.mark.parametrize("kernel", ["reduce", "scattered", "unpack"])
def test_reduce_and_unpack(path, kernel, slots, world, dtype, divisor, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    memory, wire, rank = Guarded(path.device), Wire(dtype), rng.randrange(world)
    layout = plan(slots, world, wire)
    rows = values((world, layout.size), dtype, generator)
    before = [values(shape, rng.choice(FLOATS), generator) for shape in layout.shard_shapes(rank)]
    targets = [memory.copy(old, rng.random() < 0.3) for old in before]
    add = [rng.random() < 0.5 for _ in slots]

    if kernel == "unpack":
        rows, divisor = rows[:1], 1
    # The rows of one matrix, as a process group delivers them, or each in its own memory.
    sources = [memory.copy(part) for part in (rows.split(1) if kernel == "scattered" else [rows])]
    path.kernels.reduce(layout, sources, wire, targets, add, rank=rank, divisor=divisor)

    shards = reference.reduce(layout, rows, rank, divisor)
    for target, shard, old, adds in zip(targets, shards, before, add, strict=True):
        assert_same_bits(target, (old.float() + shard if adds else shard).to(old.dtype))
    memory.check()


@settings(max_examples=25)
@given(buckets, st.integers(1, 5), st.sampled_from(WIRES), seeds)
@example(SEVERAL_TILES, 3, Wire(torch.bfloat16), 1)
@example(SEVERAL_TILES, 5, Wire.named("int4"), 2)
def test_unpack_from_parts(path, slots, count, wire, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    memory, layout = Guarded(path.device), plan(slots, 1, wire, parts=count)
    row = torch.empty(1, wire.units(layout.size), dtype=wire.dtype)
    codec.encode(values((layout.size,), torch.float32, generator), row, wire, torch.tensor(seed))
    before = [values(shape, rng.choice(FLOATS), generator) for shape in layout.shapes]
    targets = [memory.copy(old, rng.random() < 0.3) for old in before]
    add = [rng.random() < 0.5 for _ in slots]

    path.kernels.unpack(layout, [*map(memory.copy, row.chunk(count, 1))], wire, targets, add)

    shards = reference.reduce(layout, codec.decode(row[0], wire)[None], 0)
    for target, shard, old, adds in zip(targets, shards, before, add, strict=True):
        assert_same_bits(target, (old.float() + shard if adds else shard).to(old.dtype))
    memory.check()


@pytest.mark.parametrize("dtype", FLOATS)
def test_pack_and_relay_add_to_rows(path, dtype):
    generator, memory, wire = torch.Generator().manual_seed(0), Guarded(path.device), Wire(dtype)
    layout = plan(SEVERAL_TILES[:2], 2, wire)
    tensors = [values(SEVERAL_TILES[0].shape, torch.bfloat16, generator), None]
    before = values((2, layout.size), dtype, generator)
    rows, row = memory.copy(before), memory.copy(before[0])
    path.kernels.pack(layout, [memory.copy(tensors[0]), None], rows, wire, accumulate=True)
    assert_same_bits(rows, (before + reference.pack(layout, tensors, torch.float32)).to(dtype))
    path.kernels.relay(rows.split(1), wire, row, wire, divisor=3, accumulate=True)
    assert_same_bits(row, (before[0] + torch.add(*rows.cpu().float()) / 3).to(dtype))
    memory.check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_and_every_tie(path, dtype):
    if path.kernels.name == "triton" and path.device == "cpu":
        every = torch.arange(-(2**15), 2**15, 61)  # the interpreter is slow
    else:
        every = torch.arange(-(2**15), 2**15)
    short, following = (bits.to(torch.int16).view(dtype) for bits in (every, every + 1))
    ties = (short.float() / 2 + following.float() / 2).view(torch.int32)
    edge = torch.tensor([65519.996, 65520, 3.3961e38, 3.3962e38])
    wide = torch.cat([*((ties + step).view(torch.float32) for step in (-1, 0, 1)), edge])
    for source, wire in ((short, Wire(torch.float32)), (wide, Wire(dtype))):
        layout = plan([Slot(source.shape)], 1, wire)
        out = torch.empty(1, layout.size, dtype=wire.dtype, device=path.device)
        path.kernels.pack(layout, [source.to(path.device)], out, wire)
        assert_same_bits(out[0, : len(source)], source.to(wire.dtype))


@pytest.mark.parametrize("out_dtype", FLOATS)
def test_relay_sums_in_row_order(path, out_dtype):
    memory = Guarded(path.device)
    rows = values((5, 5000), torch.bfloat16, torch.Generator().manual_seed(0))
    out = memory.empty((5000,), out_dtype)
    path.kernels.relay([memory.copy(rows)], Wire(torch.bfloat16), out, Wire(out_dtype), divisor=5)
    a, b, c, d, e = rows.float()
    assert_same_bits(out, ((a + b + c + d + e) / 5).to(out_dtype))
    memory.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_three_ranks_get_their_shards_of_the_mean(path, dtype):
    torch.manual_seed(0)
    slots, wire = [Slot((7, 5), 0), Slot((4, 5, 2), 1), Slot((2,), 0)], Wire(dtype)
    layout = plan(slots, 3, wire)
    grads = [[torch.randn(s.shape, dtype=dtype).to(path.device) for s in slots] for _ in range(3)]
    sent = [torch.empty(3, layout.size, dtype=dtype, device=path.device) for _ in range(3)]
    for rows, tensors in zip(sent, grads):
        path.kernels.pack(layout, tensors, rows, wire)
    shards = []
    for rank, rows in enumerate(reference.exchange(sent)):
        shards.append([rows.new_empty(shape) for shape in layout.shard_shapes(rank)])
        path.kernels.reduce(
            layout, [rows.contiguous()], wire, shards[-1], [False] * 3, rank=rank, divisor=3
        )
    for slot, parts, (a, b, c) in zip(slots, zip(*shards), zip(*grads)):
        assert_same_bits(torch.cat(parts, slot.dim), (a + b + c).cpu() / 3)


@pytest.mark.parametrize("cap", [1024, 128])
@pytest.mark.slow
def test_hundreds_of_tensors(path, cap, monkeypatch):
    if path.kernels.name == "triton":
        monkeypatch.setattr("shardsync_kernels.triton_ops.launch.tuning.tensors", cap)
    torch.manual_seed(0)
    tensors = [torch.randn(1 + i % 19, device=path.device) for i in range(300)]
    wire = Wire(torch.float32)
    layout = plan([Slot(t.shape, 0) for t in tensors], 1, wire)
    rows = torch.empty(1, layout.size, device=path.device)
    targets = [torch.ones_like(t) for t in tensors]
    path.kernels.pack(layout, tensors, rows, wire)
    path.kernels.reduce(layout, [rows], wire, targets, [True] * 300)
    assert torch.equal(torch.cat(targets), torch.cat(tensors) + 1)


def test_a_tensor_that_does_not_fit_its_slot_is_refused_by_name(path):
    wire = Wire(torch.float32)
    layout = plan([Slot((4, 8), 0, "pos.weight")], 2, wire)
    rows, oversized = (torch.zeros(s, device=path.device) for s in [(2, layout.size), (8, 8)])
    with pytest.raises(ValueError, match=r"pos.weight has shape \(8, 8\).*\(4, 8\)"):
        path.kernels.pack(layout, [oversized], rows, wire)
    with pytest.raises(ValueError, match=r"pos.weight has shape \(8, 8\).*\(2, 8\)"):
        path.kernels.reduce(layout, [rows], wire, [oversized], [False])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1, 0.3])
def test_numba_streams_large_buckets_with_the_same_bits(dtype, scale):
    slots = [Slot((3, 5), 0), Slot((3001, 2203), 0), Slot((37, 1001), 1)]
    generator, memory, wire = torch.Generator().manual_seed(0), Guarded("cpu"), Wire(dtype)
    layout = plan(slots, 2, wire)
    assert wire.nbytes(layout.size) >= numba_ops.tuning.STREAM_BYTES
    tensors = [values(slot.shape, dtype, generator) for slot in slots]

    def results(kernels):
        rows, row = memory.empty((2, layout.size), dtype), memory.empty((1, layout.size), dtype)
        kernels.pack(layout, tensors, rows, wire, scale=scale)
        kernels.relay([rows], wire, row, wire, divisor=3)
        found = [rows, row]
        for sources, divisor in (([rows], 2), ([row], 1)):
            targets = [
                memory.copy(torch.ones(s, dtype=dtype), True) for s in layout.shard_shapes(1)
            ]
            kernels.reduce(layout, sources, wire, targets, [False] * 3, rank=1, divisor=divisor)
            found += targets
        return found

    for got, want in zip(results(numba_ops.NumbaKernels()), results(TorchKernels()), strict=True):
        assert_same_bits(got, want)
    memory.check()


@pytest.mark.gpu
def test_indices_beyond_32_bits():
    triton_ops = pytest.importorskip("shardsync_kernels.triton_ops")
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    beyond_32_bits(triton_ops.TritonKernels())


def test_more_rows_than_a_grid_may_have():
    triton_ops, world = pytest.importorskip("shardsync_kernels.triton_ops"), 65_536
    wire, source = Wire(torch.float32), torch.arange(float(world))
    layout = plan([Slot((world,), 0)], world, wire)
    out = torch.empty(world, layout.size)
    with mock.patch.object(triton_ops.packing, "pack_kernel", None):
        triton_ops.TritonKernels().pack(layout, [source], out, wire)
    assert torch.equal(out[:, 0], source) and not out[:, 1:].any()
