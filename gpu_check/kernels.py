"""The Triton kernels on odd and unaligned shapes, bit for bit against the reference.

Sums of squares are not promised to the bit, so they are checked with a tolerance.
"""

import random
import sys
from collections.abc import Sequence

import torch

from shardsync._plan.policy import select_kernels
from shardsync_kernels import Kernels, Slot, Wire, plan, reference
from shardsync_kernels.torch_ops import TorchKernels
from shardsync_kernels.wire import NARROW_WIRES
from tests.kernels.helpers import assert_sums
from tests.support.tensors import FLOATS, Guarded, assert_same_bits, values

from .results import checking

WIRES = [*map(Wire, FLOATS), *NARROW_WIRES.values()]
TINY = [Slot((7, 5), 0), Slot((2,), 0), Slot((0, 3), 0), Slot((24, 48), 1), Slot((13,))]
ODD = [*TINY, Slot((3, 9, 2), 1), Slot((1001, 77), 0), Slot((90, 77), 1), Slot((384, 1024), 0)]
MANY = [Slot((1 + index % 19,), 0) for index in range(300)]
WORLD = 3  # whose rows, on every wire, start on 16-byte boundaries


def run_all(
    kernels: Kernels, memory: Guarded, slots: Sequence[Slot], wire: Wire, seed: int
) -> list[torch.Tensor]:
    """Run every kernel, and return the rows and targets. On an exact wire, check them too."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    layout, rank = plan(slots, WORLD, wire), rng.randrange(WORLD)
    key = torch.tensor(rng.getrandbits(63), device=memory.device) if wire.narrow else None
    sources = [values(slot.shape, rng.choice(FLOATS), generator) for slot in slots]
    tensors = [memory.copy(source, rng.random() < 0.4) for source in sources]
    sources[1] = tensors[1] = None
    rows, reordered = (memory.empty((WORLD, wire.units(layout.size)), wire.dtype) for _ in "ab")
    watch = memory.copy(torch.ones(len(slots), dtype=torch.float64))
    kernels.pack(layout, tensors, rows, wire, scale=0.25, key=key)
    kernels.pack(layout, tensors, reordered, wire, order=(2, 0, 1), key=key, watch=watch)
    assert_sums(watch, 1 + reference.watch(sources, wire))

    before = [values(shape, rng.choice(FLOATS), generator) for shape in layout.shard_shapes(rank)]
    reduced, unpacked = ([memory.copy(old, rng.random() < 0.4) for old in before] for _ in "ab")
    add = [rng.random() < 0.5 for _ in slots]
    relayed = memory.empty(rows.shape[1:], wire.dtype)
    kernels.reduce(layout, [rows], wire, reduced, add, rank=rank, divisor=3)
    kernels.relay(rows.split(1), wire, relayed, wire, divisor=3, key=key)
    kernels.reduce(layout, [relayed[None]], wire, unpacked, add, rank=rank)

    # As from peers' memory: a source for each rank, and a row in parts.
    from_peers = [memory.copy(old) for old in before]
    kernels.reduce(layout, rows.split(1), wire, from_peers, add, rank=rank, divisor=3)
    whole = plan(slots, 1, wire, parts=WORLD)
    row = memory.empty((1, wire.units(whole.size)), wire.dtype)
    kernels.pack(whole, tensors, row, wire, key=key)
    if not wire.narrow:
        kernels.pack(whole, tensors, row, wire, accumulate=True)
    joined = [memory.empty(shape, torch.float32, rng.random() < 0.4) for shape in whole.shapes]
    kernels.unpack(whole, row.chunk(WORLD, 1), wire, joined, [False] * len(slots))
    assert_sums(kernels.measure(joined + reduced), reference.measure(joined + reduced))
    memory.check()

    if not wire.narrow:
        assert_same_bits(rows, reference.pack(layout, sources, wire.dtype, 0.25))
        shards = reference.reduce(layout, rows.cpu(), rank, 3)
        for target, shard, old, adds in zip(reduced, shards, before, add):
            assert_same_bits(target, (old.float() + shard if adds else shard).to(old.dtype))
    return [rows, reordered, relayed, *reduced, *unpacked, *from_peers, *joined]


def beyond_32_bits(kernels: Kernels) -> None:
    """Pack and reduce a gradient whose last indices do not fit in 32 bits."""
    gradient = torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device="cuda")
    gradient[-1] = 7
    wire = Wire(torch.bfloat16)
    layout = plan([Slot(gradient.shape, 0)], 1, wire)
    rows, target = torch.empty_like(gradient).view(1, -1), torch.ones_like(gradient)
    watch = torch.zeros(1, dtype=torch.float64, device="cuda")
    kernels.pack(layout, [gradient], rows, wire, watch=watch)
    assert watch.tolist() == kernels.measure([gradient]).tolist() == [49]
    kernels.pack(layout, [gradient], rows.zero_(), wire)
    kernels.reduce(layout, [rows], wire, [target], [True])
    assert target[-2:].tolist() == [1, 8]


def squares(kernels: Kernels, device: str, length: int) -> None:
    """Sum squares that do not fit fp32, over tensors that many programs add to at once."""
    sizes = [0.1, 3e38, 1e-30, 1e-40, torch.inf, torch.nan]
    tensors = [
        torch.full((length,), size, dtype=dtype, device=device)
        for size in sizes
        for dtype in (torch.float32, torch.bfloat16)
    ]
    wire, want = Wire(torch.bfloat16), reference.measure(tensors)
    layout = plan([Slot((length,), 0)] * len(tensors), WORLD, wire)
    rows = torch.empty(WORLD, layout.size, dtype=wire.dtype, device=device)
    watch = torch.zeros_like(want, device=device)
    kernels.pack(layout, tensors, rows, wire, watch=watch)
    assert_sums(watch, want)
    assert_sums(kernels.measure(tensors), want)


def cases(gpu: bool, sanitized: bool, rotated: bool) -> list[tuple[Wire, list[Slot]]]:
    """The rotated wires take longest to compile, so they are a part of their own."""
    wires = [wire for wire in WIRES if wire.rotated == rotated]
    if not gpu:
        return [(wire, TINY) for wire in wires[1::3]]
    if sanitized:  # the rotated wires share their code for addresses, so one of them will do
        return [(wire, ODD) for wire in (*wires, Wire.named("hadamard2"))]
    return [(wire, ODD) for wire in wires] + [(WIRES[1], MANY)] * (not rotated)


def main(device: str, sanitized: bool, rotated: bool) -> None:
    """Under the sanitizer a tensor ends where its allocation does. Otherwise guards surround it."""
    kernels, gpu = select_kernels("triton", device), device == "cuda"
    for wire, slots in cases(gpu, sanitized, rotated):
        with checking(f"{wire}, {len(slots)} tensors"):
            for seed in range(3 if gpu else 1):  # later launches skip Triton's dispatch
                memory = Guarded(device, guard=0 if sanitized else 256)
                got = run_all(kernels, memory, slots, wire, seed)
                for pair in zip(
                    got, run_all(TorchKernels(), Guarded("cpu"), slots, wire, seed), strict=True
                ):
                    assert_same_bits(*pair)
    if not (sanitized or rotated):
        with checking("sums of huge and tiny squares"):
            squares(kernels, device, 3_000_000 if gpu else 24)
    if gpu and not (sanitized or rotated) and torch.cuda.mem_get_info()[0] > 16 * 2**30:
        with checking("indices beyond 32 bits"):
            beyond_32_bits(kernels)


if __name__ == "__main__":
    main(sys.argv[1], "sanitized" in sys.argv, "rotated" in sys.argv)
