"""How a row of values is stored while it travels.

An exact wire is an array of one float dtype. The narrow wires round stochastically: `bf16` is an
array of bfloat16, and `int8` and `int4` are arrays of cells. A cell is the codes of four blocks of
128 values, followed by the four blocks' fp32 scales. So any whole number of cells decodes without
the rest of its row, and every block starts on a 16-byte boundary.

The rotated wires `hadamard8`, `hadamard4` and `hadamard2` are arrays of cells too. Their cells have
eight blocks of 64 values, whose 16-bit scales take the same room. `rotated` describes them.
"""

import functools
from dataclasses import dataclass

import torch

VECTOR = 8  # 16-bit floats in one 128-bit load or store
QUANT_BLOCK = 128  # values that share a scale
CELL_BLOCKS = 4  # blocks in a cell
CELL = QUANT_BLOCK * CELL_BLOCKS  # values in a cell


@dataclass(frozen=True)
class Wire:
    """The format of a row.

    Args:
        dtype: The dtype of the tensor that holds the row. It is uint8 for an array of cells.
        narrow: The bits that a narrow wire keeps of each value, or 0 for an exact wire.
        rotated: Whether blocks of values are rotated before they are rounded.
    """

    dtype: torch.dtype
    narrow: int = 0
    rotated: bool = False

    @staticmethod
    def named(name: str) -> "Wire":
        """Give the narrow wire that has this name in `NARROW_WIRES`."""
        return NARROW_WIRES[name]

    def __str__(self) -> str:
        if self.rotated:
            return f"hadamard{self.narrow}"
        if self.narrow:
            return f"int{self.narrow}" if self.coded else "bf16 (stochastic)"
        return str(self.dtype).removeprefix("torch.")

    @functools.cached_property
    def coded(self) -> bool:
        """Whether values travel as integer codes with scales."""
        return self.dtype == torch.uint8

    @functools.cached_property
    def bits(self) -> int:
        """The bits for each value, not counting scales."""
        return self.narrow or 8 * self.dtype.itemsize

    @functools.cached_property
    def sum_dtype(self) -> torch.dtype:
        """The dtype in which rows on this wire are summed."""
        return torch.promote_types(self.dtype, torch.float32)

    @functools.cached_property
    def align(self) -> int:
        """Each tensor starts at a multiple of this, so that no block spans two tensors."""
        return QUANT_BLOCK if self.coded else VECTOR

    @functools.cached_property
    def granule(self) -> int:
        """A row can be cut at multiples of this many values."""
        return CELL if self.coded else VECTOR

    @functools.cached_property
    def cell_bytes(self) -> int:
        """The size of one cell, with its codes and its scales."""
        return CELL * self.narrow // 8 + 4 * CELL_BLOCKS

    def units(self, values: int) -> int:
        """Give the number of elements of `dtype` that it takes to store `values` values."""
        return values // CELL * self.cell_bytes if self.coded else values

    def values(self, units: int) -> int:
        """Give the number of values that `units` elements of `dtype` store."""
        return units // self.cell_bytes * CELL if self.coded else units

    def nbytes(self, values: int) -> int:
        """Give the number of bytes that it takes to store `values` values."""
        return self.units(values) * self.dtype.itemsize


NARROW_WIRES = {
    "bf16": Wire(torch.bfloat16, 16),
    **{f"int{bits}": Wire(torch.uint8, bits) for bits in (8, 4)},
    **{f"hadamard{bits}": Wire(torch.uint8, bits, rotated=True) for bits in (8, 4, 2)},
}
