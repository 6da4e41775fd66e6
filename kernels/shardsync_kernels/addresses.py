"""The addresses of tensors and rows, for the Triton and Numba kernels, and the checks before that.

A compiled kernel follows addresses blindly. So anything that could make it read or write outside a
tensor's memory is refused here.
"""

from collections.abc import Sequence

import torch

from .layout import Layout
from .wire import Wire

# The dtypes that the compiled kernels have code for, and their numbers. 0 is a missing tensor.
KINDS = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}

# Triton gets each tensor as one integer, called a word. Bit 1 means "add to it", bits 2 and 3 are
# its kind, and its address starts at bit 4. Bits 0 and 62 are always set. Triton compiles variants
# by an integer's size and divisibility, and this makes all words alike in both.
MISSING = 1 << 62 | 1
_TAGS = {dtype: MISSING | kind << 2 for dtype, kind in KINDS.items()}

# A fake or meta tensor has a storage at address 0, so its `data_ptr` is its offset in that storage.
# No storage is this large, so a tensor at a higher address is real and needs no closer look. On
# most systems that is every tensor that has elements.
_SURELY_REAL = 1 << 44
_SURELY_REAL_WORD = MISSING | _SURELY_REAL << 4

# What `data_ptr` raises for a tensor with no storage. A fake tensor only warns, but a program may
# have turned warnings into errors.
_NO_ADDRESS = (RuntimeError, UserWarning)


def supported(tensors: Sequence[torch.Tensor | None], *wires: Wire) -> bool:
    """Say whether the compiled kernels have code for the dtypes of `tensors` and of `wires`."""
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    return dtypes.union([wire.dtype for wire in wires if not wire.coded]) <= KINDS.keys()


def of(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """Find where tensors lie.

    Args:
        tensors: At least one. The caller must keep them until the kernel has run.

    Returns:
        The address of each tensor, or 0 for a missing one.

    Raises:
        ValueError: If a tensor has elements but no memory.
    """
    try:
        found = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    except _NO_ADDRESS as error:
        raise _no_memory() from error
    if min(found) < _SURELY_REAL:
        for tensor, address in zip(tensors, found):
            if address < _SURELY_REAL and tensor is not None:
                _check_address(tensor, address)
    return found


def words(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """Describe tensors to a Triton kernel.

    Args:
        tensors: Contiguous tensors, which the caller must keep until the kernel has been launched.

    Returns:
        A word for each tensor.

    Raises:
        ValueError: If a tensor has elements but no memory.
    """
    try:
        found = [MISSING if t is None else _TAGS[t.dtype] | t.data_ptr() << 4 for t in tensors]
    except _NO_ADDRESS as error:
        raise _no_memory() from error
    if min(found) < _SURELY_REAL_WORD:
        for tensor, word in zip(tensors, found):
            if word < _SURELY_REAL_WORD and tensor is not None:
                _check_address(tensor, (word - MISSING) >> 4)
    return found


def target_words(
    layout: Layout, targets: Sequence[torch.Tensor], accumulate: Sequence[bool], rank: int
) -> list[int]:
    """Do `check_targets`, and give the targets' `words`, with the bits of `accumulate` set."""
    check_targets(layout, targets, rank)
    tagged = words(targets)
    return [word | add << 1 for word, add in zip(tagged, accumulate)] if any(accumulate) else tagged


def check_targets(layout: Layout, targets: Sequence[torch.Tensor | None], rank: int) -> None:
    """Raise `ValueError` unless `targets` are contiguous, and as large as `rank`'s shards."""
    layout.check(targets, rank)
    if not all(map(torch.Tensor.is_contiguous, targets)):  # type: ignore[arg-type]
        raise ValueError("the targets of a bucket must be contiguous")


def of_rows(rows: torch.Tensor, wire: Wire, size: int, height: int, aligned: bool = True) -> int:
    """Check a tensor that holds rows, and find where it lies.

    Args:
        rows: The tensor, of any shape.
        wire: The format that the rows should have.
        size: The number of values that each row should have.
        height: The number of rows that there should be.
        aligned: Whether the tensor must start on a 16-byte boundary.

    Returns:
        The address of the first row.

    Raises:
        ValueError: If the tensor is not as described, is not contiguous, or has no memory.
    """
    if rows.dtype != wire.dtype or rows.numel() != wire.units(size * height):
        raise ValueError(
            f"expected {wire.units(size * height)} elements of {wire.dtype} in the bucket, "
            f"got {rows.numel()} of {rows.dtype}"
        )
    try:
        address = rows.data_ptr()
    except _NO_ADDRESS as error:
        raise _no_memory() from error
    if address < _SURELY_REAL:
        _check_address(rows, address)
    if not rows.is_contiguous():
        raise ValueError("the rows of a bucket must be contiguous")
    if aligned and address % 16:
        raise ValueError("the rows of a bucket must start on a 16-byte boundary")
    return address


def check_rows(matrices: Sequence[torch.Tensor], wire: Wire, size: int, height: int) -> None:
    """Make the checks of `of_rows` on each of `matrices`."""
    for rows in matrices:
        of_rows(rows, wire, size, height)


def check_memory(*tensors: torch.Tensor | None) -> None:
    """Raise `ValueError` if one of a few optional tensors has elements but no memory."""
    for tensor in tensors:
        if tensor is not None:
            of([tensor])


def part_size(layout: Layout, count: int, wire: Wire) -> int:
    """Give the values in each of a row's `count` equal parts, or raise `ValueError` if none fit."""
    size, left = divmod(layout.size, count)
    if left or size % wire.granule:
        raise ValueError(f"a row of {layout.size} values cannot be cut into {count} parts")
    return size


def _check_address(tensor: torch.Tensor, address: int) -> None:
    if tensor.numel() and address in (0, tensor.storage_offset() * tensor.itemsize):
        raise _no_memory()


def _no_memory() -> ValueError:
    return ValueError(
        "shardsync cannot reduce a tensor that has no memory of its own, such as a fake tensor, a "
        "tensor on the meta device, or one whose storage has been freed. For an estimate under "
        "FakeTensorMode, build the model without shardsync. Give a model on the meta device "
        "memory first, with to_empty()."
    )
