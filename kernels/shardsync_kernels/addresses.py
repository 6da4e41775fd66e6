"""What compiled kernels share on the host: tensors as tagged addresses, and the checks before that.

A kernel follows addresses blindly, so whatever could make it overrun is refused here.
"""

from collections.abc import Sequence

import torch

from .layout import Layout
from .wire import Wire

KINDS = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}  # 0 is a missing tensor

# An address travels in a word that is odd and needs 64 bits, so Triton specialises all words alike:
# bit 62 and bit 0 are set, bit 1 means accumulate, bits 2-3 are the kind, the rest the address.
MISSING = 1 << 62 | 1
_TAGS = {dtype: MISSING | kind << 2 for dtype, kind in KINDS.items()}


def supported(tensors: Sequence[torch.Tensor | None], *wires: Wire) -> bool:
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    return dtypes.union([wire.dtype for wire in wires if not wire.coded]) <= KINDS.keys()


def words(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """For contiguous tensors, which the caller must keep until the kernel has been launched."""
    return [MISSING if t is None else _TAGS[t.dtype] | t.data_ptr() << 4 for t in tensors]


def target_words(
    layout: Layout, targets: Sequence[torch.Tensor], accumulate: Sequence[bool], rank: int
) -> list[int]:
    """For `rank`'s shards, after checking that they fit."""
    layout.check(targets, rank)
    if not all(map(torch.Tensor.is_contiguous, targets)):
        raise ValueError("the targets of a bucket must be contiguous")
    tagged = words(targets)
    return [word | add << 1 for word, add in zip(tagged, accumulate)] if any(accumulate) else tagged


def check_rows(matrices: Sequence[torch.Tensor], wire: Wire, size: int, height: int) -> None:
    """Refuse all but aligned rows of `size` values."""
    for rows in matrices:
        if rows.dtype != wire.dtype or rows.numel() != wire.units(size * height):
            raise ValueError(
                f"expected {wire.units(size * height)} elements of {wire.dtype} in the bucket, "
                f"got {rows.numel()} of {rows.dtype}"
            )
        if not rows.is_contiguous() or rows.data_ptr() % 16:
            raise ValueError("a bucket must be contiguous and start on a 16-byte boundary")


def part_size(layout: Layout, parts: Sequence[torch.Tensor], wire: Wire) -> int:
    """The values in each of the equal `parts` of one row, after checking that they make it up."""
    size, left = divmod(layout.size, len(parts))
    if left or size % wire.granule:
        raise ValueError(f"a row of {layout.size} values cannot be cut into {len(parts)} parts")
    check_rows(parts, wire, size, 1)
    return size
