"""The dtypes in which an FSDP group's gradients travel, are summed, and are stored."""

import functools
import warnings
from collections.abc import Iterable, Sequence

import torch

from .._plan.agreement import union
from .._plan.axis import Axis
from .._plan.bucket import BucketPlan, Inputs
from .._torch.fsdp_param import ShardedParam


def _promote(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


class Precision:
    """Chooses from shared state alone, since one rank may hold fp32 where another holds bf16.

    From 2.15, torch lets a gradient keep whichever dtype backward gave it. That is the compute
    dtype or, as from RMSNorm on the CPU, a wider one. The ranks find out at the first reduction.
    """

    def __init__(self, params: Sequence[ShardedParam]) -> None:
        self._params = params
        self._computed = [param.compute_dtype for param in params]
        self._reduced = [param.reduce_dtype for param in params]
        self.reduce_dtype = _promote(
            reduced or torch.promote_types(computed, torch.float32)
            for reduced, computed in zip(self._reduced, self._computed)
        )
        narrowest = min(self._computed, key=lambda dtype: dtype.itemsize)
        saves = narrowest.itemsize < self.reduce_dtype.itemsize
        self._narrow = narrowest if saves else self.reduce_dtype
        self._seen: dict[int, torch.dtype] = {}

    def expected(self) -> list[Inputs]:
        """What `inputs` is likely to give without accumulation, and what it gives with it."""
        return [self._holding(self._computed), Inputs(self.reduce_dtype)]

    def inputs(
        self, gradients: Sequence[torch.Tensor | None], accumulated: bool, axes: Sequence[Axis]
    ) -> Inputs:
        """The narrowest wire that loses nothing. Collective over `axes`, the first time."""
        if self._narrow != self.reduce_dtype:
            # Also if `accumulated`, since a rank of another replica may have had one microbatch.
            declared = [param.unsharded_grad_dtype for param in self._params]
            if undeclared := [index for index, dtype in enumerate(declared) if dtype is None]:
                self._agree(undeclared, gradients, axes)
        if None in self._reduced:
            self._agree([i for i, d in enumerate(self._reduced) if d is None], gradients, axes)
        if accumulated or self._narrow == self.reduce_dtype:
            return Inputs(self.reduce_dtype)
        return self._holding([dtype or self._seen[index] for index, dtype in enumerate(declared)])

    def warn_of_rounding(self, gradients: Sequence[torch.Tensor | None], plan: BucketPlan) -> None:
        """Warn of a gradient that has turned wider than the wire that the ranks agreed on."""
        stage = plan.data[0]
        if (
            wire := stage.collective.hops[0].wire.dtype
        ) != self._narrow or wire == self.reduce_dtype:
            return
        for param, gradient, index in zip(self._params, gradients, stage.members):
            if index is not None and gradient is not None and gradient.dtype != wire:
                warnings.warn(
                    f"the gradient of {param.name} is {gradient.dtype}, but no rank's was at the "
                    f"first reduction, so it is rounded to {wire} before it is sent. To send it "
                    "whole, use ReducePolicy(algorithm='native').",
                    stacklevel=1,
                )

    def stored_dtype(self) -> torch.dtype:
        """For the `.grad` of a parameter whose `grad_dtype` is None: what stock would reduce in."""
        return _promote(dtype or self._seen[index] for index, dtype in enumerate(self._reduced))

    def _holding(self, dtypes: Sequence[torch.dtype]) -> Inputs:
        wider = frozenset([index for index, dtype in enumerate(dtypes) if dtype != self._narrow])
        if len(wider) == len(dtypes) or self._narrow == self.reduce_dtype:
            return Inputs(self.reduce_dtype)
        return Inputs(self._narrow, wider)

    def _agree(
        self, indices: list[int], gradients: Sequence[torch.Tensor | None], axes: Sequence[Axis]
    ) -> None:
        """Note the widest dtype in which any rank has each of these gradients, if not yet known."""
        if not (indices := [index for index in indices if index not in self._seen]):
            return
        found = {
            (index, gradient.dtype)
            for index in indices
            if (gradient := gradients[index]) is not None
            and gradient.dtype != self._computed[index]
            and not self._params[index].widened
        }
        self._seen.update((index, self._computed[index]) for index in indices)
        for index, dtype in union(axes, found):
            self._seen[index] = torch.promote_types(self._seen[index], dtype)
