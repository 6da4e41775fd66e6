"""The narrow wires: the same bits on both paths, no bias, and what must survive rounding."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardsync_kernels import Slot, plan
from shardsync_kernels.torch_ops import TorchKernels
from shardsync_kernels.wire import NARROW_WIRES
from tests.support.tensors import FLOATS, Guarded, assert_same_bits, values

from .helpers import buckets, round_trip, seeds

EACH_WIRE = pytest.mark.parametrize("wire", NARROW_WIRES.values(), ids=str)
# The interpreter is slow on a rotation. `test_rotated` has quicker tests of the same.
SLOW_IF_ROTATED = [
    pytest.param(wire, marks=[pytest.mark.slow] * wire.rotated, id=str(wire))
    for wire in NARROW_WIRES.values()
]


@pytest.mark.parametrize("wire", SLOW_IF_ROTATED)
@settings(max_examples=10)
@given(buckets, st.integers(1, 3), seeds)
@pytest.mark.slow
def test_every_kernel_gives_the_bits_of_torchs(path, wire, slots, world, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    slots = [*slots, Slot((4500,), 0)]
    layout, number, rank = plan(slots, world, wire), rng.getrandbits(64), rng.randrange(world)
    tensors = [values(slot.shape, rng.choice(FLOATS), generator) for slot in slots]
    tensors[-1][:3] = torch.tensor([torch.nan, -torch.inf, 0])
    shifts = [rng.random() < 0.3 for _ in slots]

    def run(kernels, device):
        memory, key = Guarded(device), torch.tensor(number - 2**63, device=device)
        rows = memory.empty((world, wire.units(layout.size)), wire.dtype)
        kernels.pack(layout, list(map(memory.copy, tensors, shifts)), rows, wire, key=key)
        shapes = layout.shard_shapes(rank)
        targets = [memory.empty(s, torch.float32, shift) for s, shift in zip(shapes, shifts)]
        kernels.reduce(layout, [rows], wire, targets, [False] * len(slots), rank=rank, divisor=3)
        relayed = memory.empty(rows.shape[1:], wire.dtype)
        kernels.relay(rows.split(1), wire, relayed, wire, divisor=3, key=key // 3)
        memory.check()
        return [rows, relayed, *targets]

    for got, want in zip(run(path.kernels, path.device), run(TorchKernels(), "cpu"), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("wire", SLOW_IF_ROTATED)
def test_rounding_has_no_bias(path, wire):
    # Rounding to nearest would give every element the same error, which no mean can remove.
    x = torch.full((64, 128), 0.3337)
    x[:, 0] = 1
    errors = torch.stack([round_trip(path, [x], wire, key << 40 | key)[0] - x for key in range(4)])
    errors = errors[:, :, 1:].flatten(1).double()
    assert errors.std() > 0
    assert errors.mean().abs() < 4 * errors.std() / errors.numel() ** 0.5
    across_keys = torch.corrcoef(errors) - torch.eye(4)
    neighbours = torch.corrcoef(torch.stack([errors[0, 1:], errors[0, :-1]]))[0, 1]
    assert max(across_keys.abs().max(), neighbours.abs()) < 4 / errors.shape[1] ** 0.5


@EACH_WIRE
def test_a_tiny_gradient_keeps_its_precision_beside_a_huge_one(path, wire):
    torch.manual_seed(0)
    tensors = [1e4 * torch.randn(70), 1e-7 * torch.randn(70), 1e4 * torch.randn(70)]
    limit = {16: 4e-3, 8: 1.5e-2, 4: 0.2, 2: 0.6}[wire.narrow]
    for got, want in zip(round_trip(path, tensors, wire), tensors):
        assert (got - want).norm() < limit * want.norm()


@pytest.mark.parametrize("wire", [w for w in NARROW_WIRES.values() if not w.rotated], ids=str)
def test_zeros_stay_zeros_and_nonfinite_values_stay_nonfinite(path, wire):
    torch.manual_seed(0)
    x = torch.randn(512)
    x[::3] = x[256:384] = 0
    x[[1, 130, 400, 401]] = torch.tensor([torch.inf, torch.nan, -torch.inf, 3.39e38])
    (got,) = round_trip(path, [x], wire)
    assert (got[x == 0] == 0).all()
    assert torch.equal(got.isfinite(), x.isfinite())
