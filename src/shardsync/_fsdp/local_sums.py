"""`accumulate="local"`: a group's unsharded gradients, summed over microbatches in one launch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardsync_kernels import Kernels, Layout, Slot, Wire, plan

from .._plan.placement import is_linear_partial
from .._torch import capture
from .._torch.fsdp_param import ShardedParam
from .._torch.tensors import local_of, placed_like, plain


class _Row(NamedTuple):
    """One buffer, and for each of `params` the view of it that torch holds as its sum."""

    layout: Layout
    buffer: torch.Tensor
    params: Sequence[ShardedParam]
    sums: Sequence[torch.Tensor]


class LocalSums:
    """Sums the gradients that need a cast to their reduce dtype. Autograd adds up the others."""

    def __init__(self, params: Sequence[ShardedParam]) -> None:
        self._params = params
        self._rows: list[_Row] = []

    def before_backward(self) -> None:
        """Keep autograd from adding to the sums one parameter at a time."""
        for row in self._rows:
            for param, total in zip(row.params, row.sums):
                param.set_aside(total)

    def keep(self, kernels: Kernels) -> None:
        """Add the fresh gradients to their sums, and begin a sum for each that has none."""
        self._add(kernels)
        by_dtype: dict[torch.dtype, dict[ShardedParam, torch.Tensor]] = {}
        for param in self._params:
            fresh, dtype = param.fresh, param.reduce_dtype
            if fresh is None or dtype in (None, fresh.dtype) or param.kept is not None:
                continue
            if all(is_linear_partial(p) or not p.is_partial() for p in _placements(fresh)):
                by_dtype.setdefault(dtype or fresh.dtype, {})[param] = fresh
        self._rows += [_begin(gradients, dtype, kernels) for dtype, gradients in by_dtype.items()]
        for param in self._params:
            param.keep_gradient()

    def finish(self, kernels: Kernels) -> None:
        """Add the last fresh gradients, and leave the sums to the parameters alone."""
        self._add(kernels)
        self.forget()

    def forget(self) -> None:
        self._rows = []

    def _add(self, kernels: Kernels) -> None:
        """What does not fit its sum, as after a change of placement, is left to `ShardedParam`."""
        for layout, buffer, params, sums in self._rows:
            terms = [_take_term(param, total) for param, total in zip(params, sums)]
            if any(term is not None for term in terms):
                kernels.pack(layout, terms, buffer, Wire(buffer.dtype), accumulate=True)


def _placements(gradient: torch.Tensor) -> tuple:
    return gradient.placements if isinstance(gradient, DTensor) else ()


def _take_term(param: ShardedParam, total: torch.Tensor) -> torch.Tensor | None:
    fresh = param.fresh
    if fresh is None or param.kept is not total or _placements(fresh) != _placements(total):
        return None
    param.fresh = None
    return plain(local_of(fresh))


def _begin(
    gradients: dict[ShardedParam, torch.Tensor], dtype: torch.dtype, kernels: Kernels
) -> _Row:
    terms = [plain(local_of(gradient)) for gradient in gradients.values()]
    layout = _layout(tuple([term.shape for term in terms]))
    if capture.capturing():
        capture.keep(layout)
    buffer = terms[0].new_empty((1, layout.size), dtype=dtype)
    kernels.pack(layout, terms, buffer, Wire(dtype))
    sums = []
    for (param, gradient), term, offset in zip(gradients.items(), terms, layout.offsets):
        sums.append(placed_like(gradient, buffer[0, offset : offset + term.numel()].view_as(term)))
        param.fresh, param.kept, param.widened = None, sums[-1], True
    return _Row(layout, buffer, [*gradients], sums)


@functools.lru_cache(maxsize=256)
def _layout(shapes: tuple[torch.Size, ...]) -> Layout:
    return plan([Slot(tuple(shape)) for shape in shapes], 1, Wire(torch.float32))
