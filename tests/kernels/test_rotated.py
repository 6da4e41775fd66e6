"""The rotated wires: their bytes and errors, their range, and the blocks that are not rotated."""

import pytest
import torch

from shardsync_kernels import Slot, Wire, plan, rotated
from shardsync_kernels.torch_ops import TorchKernels
from shardsync_kernels.wire import CELL, NARROW_WIRES
from tests.support.tensors import Guarded, assert_same_bits

from .helpers import round_trip

ROTATED = [wire for wire in NARROW_WIRES.values() if wire.rotated]
EACH_WIRE = pytest.mark.parametrize("wire", ROTATED, ids=str)
SAVING, ERROR = {8: 3.8, 4: 7.4, 2: 14}, {8: 0.007, 4: 0.12, 2: 0.58}
ON_TORCH = pytest.mark.parametrize("path", ["torch"], indirect=True)  # the others have its bits


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def test_the_rotation_is_the_hadamard_matrix():
    signs = [[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
    assert rotated._rotate(torch.eye(64)).tolist() == signs


@ON_TORCH
@EACH_WIRE
@pytest.mark.parametrize("kind", ["normal", "heavy-tailed", "constant", "a Hadamard row"])
def test_bytes_and_the_error_of_one_coding(path, wire, kind):
    torch.manual_seed(0)
    x = {
        "normal": torch.randn(2**16),
        "heavy-tailed": torch.distributions.StudentT(3.0).sample((2**16,)),
        "constant": torch.ones(2**16),
        "a Hadamard row": torch.tensor([1.0, -1.0]).repeat(2**15),
    }[kind]
    assert x.nbytes / wire.nbytes(plan([Slot(x.shape)], 1, wire).size) >= SAVING[wire.narrow]
    assert 0 < error(*round_trip(path, [x], wire), x) <= ERROR[wire.narrow]


@ON_TORCH
@EACH_WIRE
def test_the_mean_of_many_codings_is_the_value(path, wire):
    """Each cell has its own seed, so the copies of one cell are coded independently."""
    cell, copies = torch.randn(CELL, generator=torch.manual_seed(0)) ** 3, 1024
    (got,) = round_trip(path, [cell.repeat(copies, 1)], wire)
    errors = (got - cell).double()
    scores = errors.mean(0) / errors.std(0) * copies**0.5
    assert scores.abs().max() < 4.5 and scores.square().mean() == pytest.approx(1, abs=0.2)
    along = errors @ cell.double()  # a scale that is a little off would show here
    assert along.mean().abs() < 4 * along.std() / copies**0.5


@EACH_WIRE
def test_very_large_and_very_small_values_keep_their_precision(path, wire):
    torch.manual_seed(0)
    tensors = [size * torch.randn(1024) for size in (1e-42, 1e-38, 1e-20, 0.3, 1e20, 5e37)]
    for got, want in zip(round_trip(path, tensors, wire), tensors):
        assert error(got, want) <= ERROR[wire.narrow]


@EACH_WIRE
def test_the_ends_of_the_range_neither_overflow_nor_vanish(path, wire):
    largest = torch.full((256,), torch.finfo(torch.float32).max)
    ends = [largest, -largest, torch.full((256,), 2.0**-149)]
    ends.append(torch.full((256,), torch.finfo(torch.bfloat16).max, dtype=torch.bfloat16))
    for got, want in zip(round_trip(path, ends, wire), ends):
        assert got.isfinite().all()
        assert (got.double() / want.double()).mean() == pytest.approx(1, abs=0.3)


@EACH_WIRE
def test_zero_blocks_stay_zero_and_nonfinite_values_stay_nonfinite(path, wire):
    torch.manual_seed(0)
    table, flags = torch.randn(11, 64), torch.tensor([0, torch.inf, 0, 0, torch.inf])
    table[[0, 3, 4, 10]] = 0
    table[[1, 5, 8], [0, 63, 7]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    _, got, got_flags = round_trip(path, [torch.randn(37), table, flags], wire)
    assert_same_bits(got[[0, 3, 4, 10]], torch.zeros(4, 64))
    assert got[[1, 5, 8]].isinf().all() and got[[2, 6, 7, 9]].isfinite().all()
    assert torch.equal(got_flags, flags)


@EACH_WIRE
def test_a_row_has_torchs_bits_and_decodes_in_any_parts(path, wire):
    torch.manual_seed(0)
    tensors = [torch.randn(130), 1e-41 * torch.randn(70), 1e30 * torch.randn(2500).bfloat16()]
    tensors[2][300], tensors[2][640:768] = torch.nan, 0
    layout = plan([Slot(tensor.shape) for tensor in tensors], 1, wire, parts=3)

    def run(kernels, device, parts):
        memory, key = Guarded(device), torch.tensor(-(3**39), device=device)
        row = memory.empty((1, wire.units(layout.size)), wire.dtype)
        kernels.pack(layout, [*map(memory.copy, tensors)], row, wire, scale=0.3, key=key)
        targets = [memory.empty(tensor.shape, torch.float32) for tensor in tensors]
        kernels.unpack(layout, row.chunk(parts, 1), wire, targets, [False] * 3)
        # As in `two_level`, where exact sums go on to a rotated wire.
        exact, relayed = memory.copy(tensors[2][:2048].view(2, -1)), memory.copy(row[0])
        relayed = relayed[: wire.units(1024)]
        kernels.relay([exact], Wire(exact.dtype), relayed, wire, divisor=3, key=key)
        memory.check()
        return [row, relayed, *targets]

    for pair in zip(run(path.kernels, path.device, 3), run(TorchKernels(), "cpu", 1), strict=True):
        assert_same_bits(*pair)
