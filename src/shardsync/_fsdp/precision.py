"""The dtypes in which an FSDP group's gradients travel, are summed, and are stored."""

import functools
import warnings
from collections.abc import Iterable, Sequence

import torch

from .._plan.agreement import union
from .._plan.axis import Axis
from .._plan.bucket import BucketPlan, Inputs
from .._torch.fsdp_param import FOLLOWS_GRAD_DTYPE, ShardedParam


def _promote(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


class Precision:
    """Chooses a group's dtypes from state that all ranks share.

    It cannot go by the gradients at hand, since one rank may hold fp32 where another holds bf16.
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
        # The input dtypes that can hold any gradient, and any sum of gradients.
        self.wide = Inputs(self.reduce_dtype)
        self.can_narrow = saves
        # The dtype of each gradient after a single backward, once the ranks have compared them.
        self._fresh: list[torch.dtype] | None = None
        # The parameters whose `grad_dtype` is None, and the dtype that their `.grad` was given.
        self._untyped = [index for index, dtype in enumerate(self._reduced) if dtype is None]
        self.has_untyped = bool(self._untyped)
        self._stored: torch.dtype | None = None

    def expected(self) -> list[Inputs]:
        """The input dtypes to prepare for: those of one backward, and of an accumulated sum."""
        return [self._holding(self._computed), self.wide]

    def narrowest(self, gradients: Sequence[torch.Tensor | None], axes: Sequence[Axis]) -> Inputs:
        """The narrowest input dtypes that hold one backward's gradients without rounding.

        The first call is collective over `axes`.
        """
        if self._fresh is None:
            self._fresh = self._widest(gradients, axes)
        pairs = zip(self._params, self._fresh)
        return self._holding([param.unsharded_grad_dtype or fresh for param, fresh in pairs])

    def settle_stored_dtype(
        self, gradients: Sequence[torch.Tensor | None], axes: Sequence[Axis]
    ) -> None:
        """Fix `stored_dtype`, or warn if it is too narrow. Collective the first time."""
        if self._stored is None:
            pairs = zip(self._reduced, self._widest(gradients, axes))
            self._stored = _promote(declared or found for declared, found in pairs)
        for index in self._untyped:
            gradient = gradients[index]
            if gradient is not None and _promote([gradient.dtype, self._stored]) != self._stored:
                cure = "Set its grad_dtype, or MixedPrecisionPolicy's reduce_dtype."
                _warn_of_rounding(self._params[index], gradient, self._stored, cure)

    def stored_dtype(self) -> torch.dtype:
        """The dtype that stock gives the `.grad` of a parameter whose `grad_dtype` is None."""
        return self._stored or self.reduce_dtype

    def warn_of_rounding(self, gradients: Sequence[torch.Tensor | None], plan: BucketPlan) -> None:
        """Warn of a gradient that has turned wider than the wire that the ranks agreed on."""
        stage = plan.data[0]
        if stage.collective.hops[0].wire.dtype != self._narrow:
            return
        for param, gradient, index in zip(self._params, gradients, stage.members):
            if index is not None and gradient is not None and gradient.dtype != self._narrow:
                cure = "To send it whole, use ReducePolicy(algorithm='native')."
                _warn_of_rounding(param, gradient, self._narrow, cure)

    def _holding(self, dtypes: Sequence[torch.dtype]) -> Inputs:
        """The input dtypes for gradients of `dtypes`: the narrow one, with a list of exceptions."""
        wider = frozenset([index for index, dtype in enumerate(dtypes) if dtype != self._narrow])
        if len(wider) == len(dtypes) or self._narrow == self.reduce_dtype:
            return Inputs(self.reduce_dtype)
        return Inputs(self._narrow, wider)

    def _widest(
        self, gradients: Sequence[torch.Tensor | None], axes: Sequence[Axis]
    ) -> list[torch.dtype]:
        """The widest dtype in which any rank has each gradient. Synchronises the host."""
        widest = list(self._computed)
        if not FOLLOWS_GRAD_DTYPE:  # autograd then casts every gradient to the compute dtype
            return widest
        own = {(index, each.dtype) for index, each in enumerate(gradients) if each is not None}
        for index, dtype in union(axes, own):
            widest[index] = torch.promote_types(widest[index], dtype)
        return widest


def _warn_of_rounding(
    param: ShardedParam, gradient: torch.Tensor, dtype: torch.dtype, cure: str
) -> None:
    warnings.warn(
        f"the gradient of {param.name} is {gradient.dtype}, but no rank's was at the first "
        f"reduction, so it is rounded to {dtype}. {cure}",
        stacklevel=1,
    )
