"""The host's side of a launch: tile sizes, cached tables and tensor addresses.

Shapes never change, so they are uploaded once. Addresses change every step, so they travel as
kernel arguments, which needs no copy to the device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel

from ..addresses import MISSING
from ..layout import Layout, per_layout
from ..wire import Wire

INTERPRETED: bool = triton.knobs.runtime.interpret

MAX_ROWS = 65_535  # CUDA's limit on a grid's second dimension
GROUP = 16  # addresses are padded to a multiple of this, so that few lengths are ever compiled


@dataclass
class Tuning:
    """Launch parameters. `benchmarks/kernels.py --sweep` tries others."""

    block: int = 2048  # values in a tile
    warps: int = 4  # warps in a program
    # The most registers for a thread. Left to itself, ptxas aims lower and sometimes spills.
    registers: int | None = 168
    # The most tensors in one launch. NVIDIA allows 32,764 bytes of kernel arguments.
    tensors: int = 4032
    # A kernel that reads peers' memory loops on this many programs, and leaves the GPU's other
    # multiprocessors to backward. Estimated as enough to fill NVLink, not measured.
    peer_programs: int = 32
    # With `watch`, a program of pack moves this many tiles and makes one atomic addition for them
    # all, since additions to one address take turns. Estimated as enough, not measured.
    watched_tiles: int = 4
    shortcut: bool = True  # whether `start` skips Triton's dispatch for a variant that it has seen


def default_tuning(amd: bool) -> Tuning:
    """Give the launch parameters for NVIDIA's or AMD's GPUs.

    AMD's warps are twice as wide, and its kernels take only 4 KB of arguments. Triton also compiles
    variants for it by the size of a buffer, which the shortcut in `start` would not tell apart.
    """
    return Tuning(warps=2, registers=None, tensors=448, shortcut=False) if amd else Tuning()


tuning = default_tuning(amd=torch.version.hip is not None)


def block_for(*wires: Wire) -> int:
    """Give the size of a tile. int4 needs twice as many values to fill a 128-bit access.

    A rotated wire keeps the usual size and makes narrower accesses, since it needs the registers.
    """
    return tuning.block * (2 if 4 in map(narrow, wires) else 1)


def narrow(wire: Wire) -> int:
    """Give the constant `NARROW`, by which the kernels know `wire`."""
    return -wire.narrow if wire.rotated else wire.narrow


def programs(tiles: int, sources: Sequence[torch.Tensor]) -> tuple[int, int]:
    """Give the grid for reading `sources`. If there are several, they lie in peers' memory."""
    return min(tiles, tuning.peer_programs) if len(sources) > 1 else tiles, 1


_compiled: dict[Any, Any] = {}
_SCALARS = {int, float, type(None)}


def start(kernel: Any, grid: tuple[int, int], arguments: tuple[Any, ...], *constants: int) -> None:
    """Launch `kernel(*arguments, *constants, SOFT_BF16)`.

    Triton's dispatch takes as long as the rest of a small bucket's work, so only the first
    launch of each compiled variant goes through it. This is safe because the variant never depends
    on the value of a number or of an address word.
    """
    # The interpreter's bf16 casts are wrong, so there they are done on the bits.
    everything = (*arguments, *constants, INTERPRETED)
    variant = None
    if tuning.shortcut and not INTERPRETED:
        device = triton.runtime.driver.active.get_current_device()
        settings = (id(kernel), device, tuning.warps, tuning.registers)
        variant = (*settings, *constants, *_signatures(arguments))
        if variant in _compiled:
            _compiled[variant][(*grid, 1)](*everything)
            return
    options = {"maxnreg": tuning.registers} if tuning.registers else {}
    # A fused multiply-add would not give torch's bits.
    compiled = kernel[grid](*everything, num_warps=tuning.warps, enable_fp_fusion=False, **options)
    if variant is not None and isinstance(compiled, CompiledKernel):
        _compiled[variant] = compiled


def _signatures(arguments: Sequence[Any]) -> list[Any]:
    """Give what decides the compiled variant. A tuple's items are alike, so its first serves."""
    return [
        kind if (kind := type(each)) in _SCALARS
        else (len(each), *_signatures(each[:1])) if kind is tuple
        else (each.dtype, each.data_ptr() % 16)
        for each in arguments
    ]  # fmt: skip


def launches(
    layout: Layout, tagged: list[int], block: int, device: torch.device
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield each launch's tile count and leading arguments. One takes `tuning.tensors` words."""
    slots, tiles, first_tiles = _tables(layout, block, device)
    for first in range(0, len(tagged), tuning.tensors):
        some = tagged[first : first + tuning.tensors]
        count = first_tiles[first + len(some)] - first_tiles[first]
        if count:
            padded = (*some, *[MISSING] * (-len(some) % GROUP))
            yield count, (padded, slots, tiles, first, first_tiles[first])


@per_layout
def _tables(
    layout: Layout, block: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    """Give each slot's record for `tiles.locate`, each tile's slot, and each slot's first tile."""
    counts = torch.tensor([-(-span // block) for span in layout.spans])
    first_tiles = [0, *counts.cumsum(0).tolist()]
    records = [
        (first, offset, span, *geometry, 0)
        for first, offset, span, geometry in zip(
            first_tiles, layout.offsets, layout.spans, layout.geometry
        )
    ]
    slots = torch.tensor(records, dtype=torch.int64)
    tiles = torch.repeat_interleave(counts).int()
    return slots.to(device), tiles.to(device), first_tiles
