"""From a gradient as autograd gives it to the plain local tensor that enters the bucket."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._plan.placement import Step
from .._plan.spec import GradSpec
from .._torch.tensors import local_of, plain


class Preparation(NamedTuple):
    """What must happen to a local gradient before the DP stage."""

    # The slices and reduce-scatters on model-parallel axes.
    steps: tuple[Step, ...] = ()
    # An extra divisor, for a Partial placement that stands for a mean.
    divisor: int = 1
    # False if another TP rank supplies the same values to the TP sum.
    contributes: bool = True


NONE = Preparation()


def unready(specs: Sequence[GradSpec], gradients: Sequence[torch.Tensor | None]) -> list[int]:
    """The indices of the gradients that need `localize` before they can be packed."""
    return [
        index
        for index, (spec, each) in enumerate(zip(specs, gradients))
        if type(each) is not torch.Tensor
        or each.layout is not torch.strided
        or spec.placed or spec.order or each.is_conj() or each.is_neg() or not each.data_ptr()
    ]  # fmt: skip


def check(spec: GradSpec, gradient: torch.Tensor) -> None:
    """Refuse a gradient that cannot belong to `spec`'s parameter. Communicates nothing."""
    if isinstance(gradient, DTensor) != (spec.placed is not None):
        raise TypeError(
            f"the gradient of {spec.name} is a {type(gradient).__name__}, unlike the "
            "parameter. Use DTensor.to_local and DTensor.from_local to convert between them."
        )
    if not isinstance(gradient, DTensor) or spec.placed is None:
        return  # autograd has checked its shape, and pack will again
    if gradient.device_mesh != spec.placed.mesh:
        raise ValueError(f"the gradient of {spec.name} is not on the parameter's mesh")
    route, shape, _ = spec.route(gradient.placements)
    if not route.redistribute and (found := local_of(gradient).shape) != shape:
        raise ValueError(
            f"the gradient of {spec.name} has local shape {tuple(found)}, but its "
            f"placement calls for {tuple(shape)}. Check the placements given to "
            "DTensor.from_local, or to grad_placements."
        )


def localize(
    spec: GradSpec, gradient: torch.Tensor | None
) -> tuple[torch.Tensor | None, Preparation]:
    """The local tensor, in the parameter's memory order, and what it still needs."""
    if gradient is None:
        if spec.usual is None:
            return None, NONE
        # Peers that have this gradient will scatter it, so take part with zeros.
        route, shape, _ = spec.route(spec.usual)
        zeros = torch.zeros(shape, dtype=spec.dtype, device=spec.model_axes[0].device)
        return zeros, Preparation(route.steps)
    if not isinstance(gradient, DTensor) or spec.placed is None:
        return spec.ordered(plain(gradient)), NONE
    route, _, contributes = spec.route(gradient.placements)
    if route.redistribute:
        pairs = enumerate(zip(gradient.placements, spec.placed.placements))
        wanted = [have if dim in spec.placed.data_axes else want for dim, (have, want) in pairs]
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        gradient = wide.redistribute(placements=wanted)  # type: ignore[attr-defined]
    return plain(local_of(gradient)), Preparation(route.steps, route.divisor, contributes)
