"""Sums in a fixed order, in fp32 or wider, rounded once."""

import functools
import math
from collections.abc import Sequence

import torch

# A sum of several rows goes through the CPU in pieces of this many elements for each thread, which
# stay in the cache from the first addition to the division.
CPU_PIECE = 128 * 1024


def sum_into(
    target: torch.Tensor, sources: Sequence[torch.Tensor], divisor: float, add: bool = False
) -> None:
    """`target = [target +] sum(sources) / divisor`, for 1-D tensors that do not overlap."""
    dtype = torch.promote_types(sources[0].dtype, torch.float32)
    direct = target.dtype == dtype and not add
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
    """`value` as a tensor. torch would otherwise wrap and cast a Python number on every call."""
    return torch.full((), value, dtype=dtype, device="cpu")


def _sum(
    target: torch.Tensor,
    sources: Sequence[torch.Tensor],
    divisor: float,
    add: bool,
    total: torch.Tensor,
    widened: torch.Tensor | None,
) -> None:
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
            total.mul_(_scalar(1 / divisor, total.dtype))  # exact, and quicker
        else:  # a GPU would multiply by the reciprocal of a Python number
            total.div_(divisor if total.is_cpu else total.new_full((), divisor))
    if add:
        target.add_(total)
    elif total is not target:
        target.copy_(total)
