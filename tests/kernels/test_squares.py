"""Sums of squares: what `pack` adds to `watch`, and what `measure` gives."""

import math
import random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardsync_kernels import Slot, Wire, plan, reference
from shardsync_kernels.torch_ops import measure, squares
from tests.support.tensors import FLOATS, POISON, Guarded, assert_same_bits

from .helpers import assert_sums

FP32, BF16, FP16 = map(Wire, FLOATS)
INT8 = Wire.named("int8")
on_numba = pytest.mark.parametrize("path", ["numba", "numba-in-threads"], indirect=True)


def watched(path, tensors, wire, world=1, **options):
    """What pack adds to a `watch` of zeros."""
    layout = plan([Slot(tensor.shape, 0) for tensor in tensors], world, wire)
    rows = torch.zeros(world, wire.units(layout.size), dtype=wire.dtype, device=path.device)
    watch = torch.zeros(len(tensors), dtype=torch.float64, device=path.device)
    tensors, key = [t.to(path.device) for t in tensors], torch.tensor(1, device=path.device)
    path.kernels.pack(layout, tensors, rows, wire, key=key, watch=watch, **options)
    return watch.cpu()


@pytest.mark.parametrize(
    ("wire", "options"),
    [
        (FP32, {}),
        (BF16, {"order": (2, 0, 1)}),
        (FP16, {}),
        (FP32, {"scale": 0.3, "accumulate": True}),
        (INT8, {"scale": 4.0}),
        (Wire.named("hadamard4"), {}),
    ],
    ids=str,
)
def test_pack_adds_each_whole_tensor_once_and_writes_the_same_rows(path, wire, options):
    slots = [Slot((7, 5), 0), Slot((9,), 0), Slot((0, 3), 0), Slot((5, 70), 1), Slot((131,))]
    slots += [Slot((2, 2100), 0)]  # the last rank's shard is empty
    layout, memory = plan(slots, 3, wire), Guarded(path.device)
    generator = torch.Generator().manual_seed(0)
    tensors = [
        memory.copy(torch.randn(slot.shape, generator=generator).to(FLOATS[i % 3]), shift=i % 2)
        for i, slot in enumerate(slots)
    ]
    tensors[1] = None
    before = torch.arange(len(slots) + 1, dtype=torch.float64)
    watch, key = memory.copy(before), torch.tensor(5, device=path.device)
    rows, plain = (memory.empty((3, wire.units(layout.size)), wire.dtype) for _ in "ab")

    path.kernels.pack(layout, tensors, rows, wire, key=key, watch=watch, **options)
    path.kernels.pack(layout, tensors, plain, wire, key=key, **options)

    assert_sums(watch, before + reference.measure([*tensors, None]))
    assert_same_bits(rows, plain)
    memory.check()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values_whose_squares_do_not_fit_fp32(path, dtype):
    info = torch.finfo(dtype)
    sizes = [info.max, info.max**0.6, info.tiny**0.8, info.tiny, info.tiny * info.eps, 0]
    tensors = [torch.full((72,), -size, dtype=dtype) for size in sizes]
    tensors.append(torch.cat(tensors))
    want = reference.measure(tensors)
    assert want.isfinite().all() and want.count_nonzero() == len(sizes)
    assert_sums(watched(path, tensors, Wire(dtype)), want)
    assert_sums(watched(path, tensors, FP32, scale=0.5), want)
    assert_sums(path.kernels.measure([t.to(path.device) for t in tensors]), want)


@pytest.mark.parametrize(
    ("wire", "scale", "fits", "overflows"),
    [
        (FP16, 1, 65519, 65520),
        (FP16, 0.5, 131039, 131040),
        (BF16, 1, 3.39e38, 3.4e38),
        (FP32, 1, 3.4e38, math.inf),
        (FP32, -2, 1.7e38, 1.71e38),
        (INT8, 2, 1.7e38, 1.71e38),
    ],
    ids=str,
)
def test_pack_gives_nan_for_what_is_not_finite_on_the_wire(path, wire, scale, fits, overflows):
    tensors = [torch.ones(n) for n in (300, 13, 128, 7)]
    tensors[0][299], tensors[1][0], tensors[2][:], tensors[3][6] = (
        -math.inf,
        math.nan,
        fits,
        -overflows,
    )
    got = watched(path, tensors, wire, world=2, scale=scale)
    assert got.isnan().tolist() == [True, True, False, True]
    assert_sums(got, reference.watch(tensors, wire, scale))


@on_numba
def test_numba_measures_every_fp16(path):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    finite = every[every.isfinite()]
    tensors = [*finite.view(-1, 64), *every.view(-1, 64)[::8]]
    tensors += [torch.full((64,), value, dtype=torch.float16) for value in (math.inf, 2**-24)]
    assert_sums(path.kernels.measure(tensors), reference.measure(tensors))


@on_numba
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_numba_is_accurate_at_every_size_and_among_zeros(path, dtype):
    """It sums in fp32 where that is safe, and these lie on both sides of each limit."""
    sizes = torch.logspace(-40, 38, 200, dtype=torch.float64)[:, None]
    dense, sparse = sizes.expand(-1, 2200).contiguous(), torch.zeros(200, 2200)
    sparse[:, 2047:2048] = sizes
    tensors = [*dense.to(dtype), *sparse.to(dtype)]
    assert_sums(path.kernels.measure(tensors), reference.measure(tensors))


def test_fp64_and_complex(path):
    rows = [[3, 4], [1e200, 1], [math.inf, 1], [1, math.nan]]
    real = [torch.tensor(row, dtype=torch.float64) for row in rows]
    want = torch.tensor([25, math.inf, math.nan, math.nan], dtype=torch.float64)
    for tensors in (real, [torch.view_as_complex(tensor[None]) for tensor in real]):
        assert_sums(watched(path, tensors, Wire(tensors[0].dtype)), want)
        assert_sums(path.kernels.measure([t.to(path.device) for t in tensors]), want)
    assert watched(path, real, FP32).isnan().tolist() == [False, True, True, True]


@pytest.mark.parametrize("path", ["torch", "numba", "numba-in-threads"], indirect=True)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_long_tensors_which_numba_streams(path, dtype):
    """A sum in fp32 would drift on equal values. The odd sizes leave the shards unaligned."""
    tensors = [torch.randn(3, 5), torch.full((1801, 1803), 0.1), torch.randn(37, 1001)]
    tensors, wire = [tensor.to(dtype) for tensor in tensors], Wire(dtype)
    layout = plan([Slot(t.shape, dim) for t, dim in zip(tensors, (0, 0, 1))], 2, wire)
    memory, want = Guarded("cpu"), reference.measure(tensors)
    rows, watch = memory.empty((2, layout.size), dtype), torch.zeros_like(want)
    path.kernels.pack(layout, tensors, rows, wire, watch=watch)
    assert torch.equal(rows, reference.pack(layout, tensors, dtype))
    assert_sums(watch, want)
    assert_sums(path.kernels.measure(tensors), want)
    memory.check()


@pytest.mark.parametrize("wire", [FP32, FP16], ids=str)
def test_skipped_columns_are_watched(path, wire):
    tensors = [torch.randn(200) for _ in range(4)]
    tensors[1][3], tensors[2][5] = 1e6, math.nan
    got = watched(path, tensors, wire, skip=range(104, 704))
    assert_sums(got, reference.watch(tensors, wire))


@on_numba
@pytest.mark.parametrize("wire", [FP32, BF16], ids=str)
def test_numba_does_not_write_skipped_columns(path, wire):
    layout = plan([Slot((1001,)), Slot((50,)), Slot((900,))], 1, wire)
    tensors = [torch.randn(1001), None, torch.randn(900)]
    row, watch = Guarded("cpu").empty((1, layout.size), wire.dtype), torch.zeros(3).double()
    path.kernels.pack(layout, tensors, row, wire, watch=watch, skip=range(504, 1504))
    want = reference.pack(layout, tensors, wire.dtype)
    want[0, 504:1504].view(torch.uint8).fill_(POISON)
    assert_same_bits(row, want)


@pytest.mark.parametrize(
    "watch",
    [
        torch.zeros(2, dtype=torch.uint8),
        torch.zeros(2),
        torch.zeros(1).double(),
        torch.zeros(2, 1).double(),
        torch.zeros(4).double()[::2],
    ],
    ids=["uint8", "float32", "short", "matrix", "strided"],
)
def test_a_watch_that_does_not_fit_is_refused(path, watch):
    layout = plan([Slot((8,))] * 2, 1, FP32)
    row = torch.zeros(1, 16, device=path.device)
    with pytest.raises(ValueError, match="watch must be a contiguous float64 vector of at least 2"):
        path.kernels.pack(layout, [None, None], row, FP32, watch=watch)


def of_every_sort(device):
    matrix = torch.randn(40, 90, device=device)
    complex_ = torch.randn(9, 11, dtype=torch.complex64, device=device)
    broken = matrix.clone()
    broken[7, 1] = math.inf  # which the even columns leave out
    tensors = [matrix.to(dtype) for dtype in (*FLOATS, torch.float64, torch.float8_e4m3fn)]
    tensors += [matrix.T, matrix[3:, 5:80], matrix[1].expand(3, 2, 90), matrix[2, 2], matrix[:0]]
    tensors += [complex_, complex_.conj().T, complex_.imag, matrix.clone().requires_grad_()]
    return [*tensors, broken, broken.half(), broken[:, 1::2], broken[:, ::2]]


@pytest.mark.parametrize("piece", [50, 10_000])
def test_measure_takes_any_dtypes_and_strides(path, piece):
    tensors = of_every_sort(path.device)
    random.Random(piece).shuffle(tensors)
    with mock.patch.multiple(squares, CPU_PIECE=piece, DEVICE_PIECE=piece):
        together = path.kernels.measure(tensors)
        alone = torch.cat([path.kernels.measure([tensor]) for tensor in tensors])
    assert together.device.type == path.device and not together.requires_grad
    assert_sums(together, reference.measure(tensors))
    assert_sums(alone, reference.measure(tensors))


class Operations(TorchDispatchMode):
    """Notes each operation that is not a view, and the most elements that one of them made."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.names.append(function.__name__)
            if isinstance(result, torch.Tensor):
                self.largest = max(self.largest, result.numel())
        return result


def test_measure_makes_no_large_temporary(path):
    large = torch.ones(4, 3000, 5, device=path.device)
    with mock.patch.multiple(squares, CPU_PIECE=100, DEVICE_PIECE=100), Operations() as seen:
        path.kernels.measure([large, large[:, :, :3]])
    assert seen.largest < large.numel() / 10


def test_measure_takes_no_more_operations_for_many_tensors_and_reads_none_on_the_host():
    """A meta tensor has no values, so any look at one would raise."""
    tensors = [torch.empty(n, dtype=FLOATS[n % 2], device="meta") for n in range(60)]
    with Operations() as many:
        measure(tensors)
    with Operations() as few:
        measure(tensors[1:3])
    assert many.names == few.names
    assert measure(of_every_sort("meta")).is_meta


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "tensors is empty"),
        ([torch.ones(2), torch.ones(2, dtype=torch.int32)], r"tensors\[1\] .*int32"),
        ([torch.ones(2).to_sparse()], r"tensors\[0\] .*sparse_coo"),
        ([torch.ones(2), torch.ones(2, device="meta")], r"tensors\[1\] .* on meta.* all on cpu"),
    ],
)
def test_measure_refuses_what_it_cannot_measure(path, tensors, message):
    with pytest.raises(ValueError, match=message):
        path.kernels.measure(tensors)
