"""What is known of one parameter's gradient before backward, and the route that it then takes."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

from shardsync_kernels import Slot

from .._torch.tensors import Placed
from .agreement import union
from .axis import Axis, ModelAxes
from .placement import Route, is_linear_partial, resolve

# A replicated parameter up to this size always takes the TP sum. Above it, that costs enough to be
# worth skipping if the first gradients show that there is nothing to sum.
SMALL = 64 * 1024

Placements = tuple[Placement, ...]


class LocalRoute(NamedTuple):
    """How a gradient with given placements enters its bucket on this rank."""

    route: Route  # only the steps before the data-parallel stage
    shape: torch.Size  # of the local tensor
    contributes: bool  # the TP sum runs on every step, so of equal copies only one may count


@dataclasses.dataclass(frozen=True, eq=False)
class GradSpec:
    """One parameter's gradient. `slot.shape` is its local shape on the model-parallel mesh."""

    slot: Slot
    dtype: torch.dtype
    placed: Placed | None = None
    axes: Mapping[int, Axis] = dataclasses.field(default_factory=dict)  # by mesh dimension
    marked: tuple[Axis, ...] = ()
    summed_over: tuple[Axis, ...] = ()  # in the TP sum
    usual: Placements | None = None  # if they call for a TP scatter, which every peer must join
    agreed: bool = True  # the last two follow from what all ranks have seen
    order: tuple[int, ...] | None = None  # the permutation that gives `slot.shape`, if any
    _routes: dict[Placements, LocalRoute] = dataclasses.field(default_factory=dict, init=False)

    @staticmethod
    def of(
        slot: Slot,
        dtype: torch.dtype,
        placed: Placed | None,
        marked: DeviceMesh | None,
        model_axes: ModelAxes,
        order: tuple[int, ...] | None = None,
    ) -> "GradSpec":
        """For a parameter that is a DTensor as `placed` says, and has the mark `marked`."""

        def axes_of(mesh: DeviceMesh, skipped: Collection[int] = ()) -> dict[int, Axis]:
            dims = [dim for dim, size in enumerate(mesh.shape) if size > 1 and dim not in skipped]
            return {dim: model_axes.get(mesh, dim) for dim in dims}

        axes = {} if placed is None else axes_of(placed.mesh, placed.data_axes)
        marks = () if marked is None else tuple(axes_of(marked).values())
        for dim, axis in axes.items():
            if axis in marks and placed and not placed.placements[dim].is_replicate():
                raise ValueError(
                    f"mark_partial: {slot.name} is sharded over mesh axis {axis.name!r}, so its "
                    "gradient is no partial sum there. Mark only the replicated parameters."
                )
        spec = GradSpec(slot, dtype, placed, axes, marks, order=order)
        return spec.after_seeing(False, (), agreed=not axes)

    @property
    def name(self) -> str:
        return self.slot.name

    @property
    def model_axes(self) -> list[Axis]:
        return [*self.axes.values(), *self.marked]

    def ordered(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` with its dimensions in the order of the parameter's memory."""
        return tensor if self.order is None else tensor.permute(self.order)

    def after_seeing(self, seen: bool, partial: Collection[int], agreed: bool = True) -> "GradSpec":
        """The spec if some rank has `seen` a gradient, as a partial sum on the `partial` dims."""
        wanted = self.placed.placements if self.placed else ()
        always = math.prod(self.slot.shape) <= SMALL or not seen
        summed = [
            axis
            for dim, axis in self.axes.items()
            if wanted[dim].is_replicate() and (always or dim in partial)
        ]
        usual = None
        if any(not wanted[dim].is_replicate() for dim in partial if dim in self.axes):
            usual = tuple(Partial() if dim in partial else p for dim, p in enumerate(wanted))
        summed_over = tuple(dict.fromkeys([*self.marked, *summed]))
        return dataclasses.replace(self, summed_over=summed_over, usual=usual, agreed=agreed)

    def route(self, placements: Placements) -> LocalRoute:
        """For a DTensor gradient with these placements."""
        if (known := self._routes.get(placements)) is not None:
            return known
        assert self.placed is not None
        mesh, wanted, whole, data_axes = self.placed
        route = resolve(placements, wanted, mesh.shape, data_axes)
        summed = [self.axes[step.axis] for step in route.steps if step.kind == "all_reduce"]
        if any(axis not in self.summed_over for axis in summed):
            route, summed = Route(redistribute=True), []

        shape = list(self.slot.shape)
        for dim in {step.dim for step in route.steps if step.dim is not None}:
            shape[dim] = whole[dim]
            for index, axis in self.axes.items():
                if placements[index] == Shard(dim):
                    shape = list(Slot(tuple(shape), dim).shard_shape(axis.size, axis.rank))
        copies = [axis for axis in self.summed_over if axis not in (*summed, *self.marked)]
        early = tuple(step for step in route.steps if step.kind != "all_reduce")
        first = all(axis.rank == 0 for axis in copies)
        found = LocalRoute(route._replace(steps=early), torch.Size(shape), first)
        if not route.redistribute:  # a masked Partial is a new object every step
            self._routes[placements] = found
        return found


def model_axes_of(specs: Sequence[GradSpec]) -> list[Axis]:
    """Each model-parallel axis once, in an order that all ranks share."""
    return list(dict.fromkeys(axis for spec in specs for axis in spec.model_axes))


def agree_on_placements(
    specs: Sequence[GradSpec], gradients: Sequence[torch.Tensor | None], data_axes: Sequence[Axis]
) -> list[GradSpec]:
    """Fix which gradients take the TP sum. Collective, and synchronises the host.

    A rank that lacks a gradient cannot see that its peers' is Partial, yet its shard will hold
    their partial sums. So that is fixed once, from what every rank has at the first reduction.
    """
    seen = {
        (index, dim, is_linear_partial(placement))
        for index, gradient in enumerate(gradients)
        if isinstance(gradient, DTensor)
        for dim, placement in enumerate(gradient.placements)
    }
    partial: dict[int, list[int]] = {}
    for index, dim, is_partial in union([*data_axes, *model_axes_of(specs)], seen):
        partial.setdefault(index, []).extend([dim] * is_partial)
    return [
        spec if spec.agreed else spec.after_seeing(index in partial, partial.get(index, ()))
        for index, spec in enumerate(specs)
    ]
