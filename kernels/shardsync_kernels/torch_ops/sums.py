"""Sums of rows with torch operations. They add in order, in fp32 or wider, and round once."""

import functools
import math
from collections.abc import Sequence

import torch

# A sum of several rows goes through the CPU in pieces of this many elements for each thread, which
# stay in the cache from the first addition to the division.
CPU_PIECE = 128 * 1024


def sum_into(
    target: torch.Tensor,
    sources: Sequence[torch.Tensor],
    divisor: float,
    add: bool = False,
    shared: bool = False,
) -> None:
    """Write or add `sum(sources) / divisor` to `target`.

    Args:
        target: A flat tensor. It may be the same memory as the first or the second source.
        sources: Flat tensors of the same length, which are added in order.
        divisor: Divides the sum.
        add: Whether to add the result to `target`.
        shared: Whether `target` is the same memory as one of the later sources.
    """
    dtype = torch.promote_types(sources[0].dtype, torch.float32)
    direct = target.dtype == dtype and not (add or shared)  # whether to sum in `target` itself
    size = CPU_PIECE * torch.get_num_threads()
    if not target.is_cpu or target.numel() <= size:
        total = target if direct else torch.empty_like(target, dtype=dtype)
        _sum(target, sources, divisor, add, total, None)
        return
    spare = None if direct else target.new_empty(size, dtype=dtype)
    widened = None if sources[0].dtype == dtype else target.new_empty(size, dtype=dtype)
    for piece, *parts in zip(target.split(size), *(source.split(size) for source in sources)):
        if (left := piece.numel()) < size:
            spare, widened = (None if each is None else each[:left] for each in (spare, widened))
        _sum(piece, parts, divisor, add, piece if spare is None else spare, widened)


@functools.lru_cache(maxsize=64)
def _scalar(value: float, dtype: torch.dtype) -> torch.Tensor:
    """Give `value` as a tensor. torch would wrap and cast a Python number on every call."""
    return torch.full((), value, dtype=dtype, device="cpu")


def _sum(
    target: torch.Tensor,
    sources: Sequence[torch.Tensor],
    divisor: float,
    add: bool,
    total: torch.Tensor,
    widened: torch.Tensor | None,
) -> None:
    """Sum one piece in `total`. `widened` is room for one source in the dtype of `total`."""
    if len(sources) > 1 and sources[0].dtype == total.dtype:
        torch.add(sources[0], sources[1], out=total)
        rest = sources[2:]
    else:
        total.copy_(sources[0])
        rest = sources[1:]
    for source in rest:
        # The CPU would allocate a widened copy for each mixed-dtype addition.
        total.add_(source if widened is None else widened.copy_(source))
    if divisor != 1:
        if math.frexp(divisor)[0] == 0.5:
            total.mul_(_scalar(1 / divisor, total.dtype))  # exact for a power of two
        else:  # given a Python number, a GPU would multiply by its reciprocal, which is inexact
            total.div_(divisor if total.is_cpu else total.new_full((), divisor))
    if add:
        target.add_(total)
    elif total is not target:
        target.copy_(total)
