"""One parameter's place in a bucket, and the way from its gradient to a plain local tensor."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardsync_kernels import Slot

from .axis import Axis, ModelAxes
from .placement import Route, Step, is_linear_partial, resolve

# A replicated parameter up to this size is always summed late. Above it, that costs enough to be
# worth skipping if the first gradients show that there is nothing to sum.
SMALL = 64 * 1024


class Placed(NamedTuple):
    """A DTensor parameter's mesh, placements and global shape, before any FSDP sharding."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]
    data_axes: Collection[int] = ()


class Work(NamedTuple):
    """What a local gradient needs before it is packed, and whether this rank contributes it.

    Late sums run on every step, so of a gradient that is replicated already only one copy counts.
    """

    steps: tuple[Step, ...] = ()
    divisor: int = 1
    counts: bool = True


class Local(NamedTuple):
    """A bucket's gradients as plain tensors, and by index the work that some of them need."""

    tensors: list[torch.Tensor | None]
    work: dict[int, Work]


_NO_WORK = Work()


class Entry:
    """`slot.shape` is the parameter's local shape on its model-parallel mesh."""

    def __init__(
        self,
        slot: Slot,
        dtype: torch.dtype,
        placed: Placed | None,
        marked: DeviceMesh | None,
        model_axes: ModelAxes,
    ) -> None:
        self.slot, self.name, self.dtype, self.placed = slot, slot.name, dtype, placed
        self.axes: dict[int, Axis] = {}  # by dimension of the parameter's mesh
        if placed is not None:
            self.axes = {
                dim: model_axes.get(placed.mesh, dim)
                for dim, size in enumerate(placed.mesh.shape)
                if size > 1 and dim not in placed.data_axes
            }
        self.marked: list[Axis] = []
        if marked is not None:
            dims = [dim for dim, size in enumerate(marked.shape) if size > 1]
            self.marked = [model_axes.get(marked, dim) for dim in dims]
        for dim, axis in self.axes.items():
            if axis in self.marked and placed and not placed.placements[dim].is_replicate():
                raise ValueError(
                    f"mark_partial: {self.name} is sharded over mesh axis {axis.name!r}, so its "
                    "gradient is no partial sum there. Mark only the replicated parameters."
                )
        self.model_axes = [*self.axes.values(), *self.marked]
        self.last_seen: tuple[Placement, ...] | None = None  # for `explain`
        self._routes: dict[tuple[Placement, ...], tuple[Route, torch.Size, bool]] = {}
        self.learn(seen=False, partial=())
        self.learned = not self.axes

    def observe(self, gradient: torch.Tensor | None) -> int:
        """Bit 0: there is a gradient. Bit `1 + dim`: it is a partial sum on that mesh dimension."""
        placements = gradient.placements if isinstance(gradient, DTensor) else ()
        partial = sum(2 << dim for dim, p in enumerate(placements) if is_linear_partial(p))
        return partial | (gradient is not None)

    def learn(self, seen: bool, partial: Collection[int]) -> None:
        """Fix the late axes, from what all ranks together saw at the first reduction."""
        self.learned, self.late, self._usual = True, list(self.marked), None
        self._routes.clear()
        if self.placed is None:
            return
        wanted = self.placed.placements
        small = torch.Size(self.slot.shape).numel() <= SMALL
        for dim, axis in self.axes.items():
            worth_it = small or dim in partial or not seen
            if wanted[dim].is_replicate() and worth_it and axis not in self.late:
                self.late.append(axis)
        if any(not wanted[dim].is_replicate() for dim in partial if dim in self.axes):
            self._usual = tuple(Partial() if i in partial else p for i, p in enumerate(wanted))

    def route(self, placements: tuple[Placement, ...]) -> Route:
        return self._plan(placements)[0]

    def check(self, gradient: torch.Tensor) -> None:
        """Refuse a gradient that cannot belong to this parameter. Communicates nothing."""
        if self.placed is None and type(gradient) is torch.Tensor:
            return  # autograd has checked its shape, and pack will again
        shape = self.slot.shape
        if isinstance(gradient, DTensor) != (self.placed is not None):
            raise TypeError(
                f"the gradient of {self.name} is a {type(gradient).__name__}, unlike the "
                "parameter. Use DTensor.to_local and DTensor.from_local to convert between them."
            )
        if isinstance(gradient, DTensor) and self.placed is not None:
            if gradient.device_mesh != self.placed.mesh:
                raise ValueError(f"the gradient of {self.name} is not on the parameter's mesh")
            route, shape, _ = self._plan(gradient.placements)
            if route.redistribute:
                shape = self.placed.shape
            else:
                gradient = gradient._local_tensor
        if gradient.shape != shape:
            raise ValueError(
                f"the gradient of {self.name} has local shape {tuple(gradient.shape)}, but its "
                f"placement calls for {tuple(shape)}. Check the placements given to "
                "DTensor.from_local, or to grad_placements."
            )

    def localize(self, local: Local, index: int) -> None:
        """Replace the gradient at `index` by its plain local tensor, and note what that needs."""
        gradient = local.tensors[index]
        if self.placed is not None:
            gradient, work = self._unwrap(gradient)
            if work != _NO_WORK:
                local.work[index] = work
        local.tensors[index] = None if gradient is None else plain(gradient, self.name)

    def _unwrap(self, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, Work]:
        if not isinstance(gradient, DTensor):
            if self._usual is None:
                return None, _NO_WORK
            # Peers that have this gradient will reduce-scatter it, so take part with zeros.
            route, shape, _ = self._plan(self._usual)
            device = next(iter(self.axes.values())).device
            return torch.zeros(shape, dtype=self.dtype, device=device), Work(route.steps)
        self.last_seen = gradient.placements
        route, _, counts = self._plan(gradient.placements)
        if route.redistribute:
            wide: Any = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
            resolved = wide.redistribute(placements=self.target(gradient.placements))
            return resolved._local_tensor, Work(counts=counts)
        return gradient._local_tensor, Work(route.steps, route.divisor, counts)

    def target(self, placements: Sequence[Placement]) -> list[Placement]:
        """The parameter's placements, but with `placements` kept on the data-parallel axes."""
        assert self.placed is not None
        pairs = enumerate(zip(placements, self.placed.placements))
        return [have if dim in self.placed.data_axes else want for dim, (have, want) in pairs]

    def _plan(self, placements: tuple[Placement, ...]) -> tuple[Route, torch.Size, bool]:
        """For a gradient so placed: its route, its local shape, and whether this rank counts."""
        if (known := self._routes.get(placements)) is not None:
            return known
        assert self.placed is not None
        mesh, wanted, whole, data_axes = self.placed
        route = resolve(placements, wanted, mesh.shape, data_axes)
        summed = [self.axes[step.axis] for step in route.steps if step.kind == "all_reduce"]
        if any(axis not in self.late for axis in summed):
            route, summed = Route(redistribute=True), []

        shape = list(self.slot.shape)
        for dim in {step.dim for step in route.steps if step.dim is not None}:
            shape[dim] = whole[dim]
            for index, axis in self.axes.items():
                if placements[index] == Shard(dim):
                    shape = list(Slot(tuple(shape), dim).shard_shape(axis.size, axis.rank))
        counts = all(a.rank == 0 for a in self.late if a not in summed and a not in self.marked)
        planned = (route._replace(steps=_early(route)), torch.Size(shape), counts)
        if not route.redistribute:  # a masked Partial is a new object every step
            self._routes[placements] = planned
        return planned

    def describe_route(self) -> tuple[str, str, str]:
        """The gradient's placement, the parameter's, and the step between them, for `explain`."""
        if self.placed is None:
            return ("Partial (marked)", "plain", "all-reduce") if self.marked else ("", "", "none")
        wanted = _spell(self.placed.placements)
        if self.last_seen is None:
            return "not seen yet", wanted, "all-reduce" if self.late else "none"
        steps = [str(self.route(self.last_seen)), "all-reduce" if self.late else "none"]
        taken = " + ".join(step for step in steps if step != "none")
        return _spell(self.last_seen), wanted, taken or "none"


def _early(route: Route) -> tuple[Step, ...]:
    return tuple(step for step in route.steps if step.kind != "all_reduce")


def _spell(placements: Sequence[Placement]) -> str:
    def one(placement: Placement) -> str:
        if type(placement) is Shard:
            return f"Shard({placement.dim})"
        return "Replicate" if isinstance(placement, Replicate) else repr(placement)

    return ", ".join(map(one, placements))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def plain(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """A dense tensor whose memory holds its values."""
    if type(tensor) is not torch.Tensor:
        if isinstance(tensor, AsyncCollectiveTensor):
            tensor = tensor.wait()
        elif hasattr(tensor, "__tensor_flatten__"):
            raise TypeError(
                f"the gradient of {name} is a {type(tensor).__name__}, which has no memory of its "
                "own to send. Return a plain tensor from backward."
            )
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor
