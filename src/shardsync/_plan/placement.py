"""The resolver: the steps that take a gradient to its parameter's placement. A pure function."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from torch.distributed.tensor import Partial, Placement, Replicate, Shard


class Step(NamedTuple):
    """One step on one mesh axis. `dim` is the tensor dimension that a step shards.

    `slice` is a view. `reduce_scatter` goes before the data-parallel reduction, so that the slower
    link carries less. `all_reduce` goes after it, on the shard: sums commute.
    """

    kind: Literal["slice", "reduce_scatter", "all_reduce"]
    axis: int
    dim: int | None = None


class Route(NamedTuple):
    """Steps in mesh order and the divisor that averages owe, or else DTensor's `redistribute`."""

    steps: tuple[Step, ...] = ()
    divisor: int = 1
    redistribute: bool = False

    def __str__(self) -> str:
        kinds = [step.kind.replace("_", "-") for step in self.steps]
        return "redistribute" if self.redistribute else " + ".join(kinds) or "none"


def is_linear_partial(placement: Placement) -> bool:
    # Subclasses, such as an embedding's masked Partial, need more than a sum.
    return type(placement) is Partial and placement.reduce_op in ("sum", "avg")


def resolve(
    gradient: Sequence[Placement],
    parameter: Sequence[Placement],
    sizes: Sequence[int],
    data_axes: Collection[int] = (),
) -> Route:
    """The route on a mesh of shape `sizes`. `data_axes` are left to the data-parallel reduction."""
    if not len(gradient) == len(parameter) == len(sizes):
        raise ValueError(
            f"a gradient placed {tuple(gradient)} and a parameter placed {tuple(parameter)} "
            f"are not both on a mesh of shape {tuple(sizes)}"
        )
    steps, divisor = [], 1
    for axis, (have, want, size) in enumerate(zip(gradient, parameter, sizes)):
        if axis in data_axes or have == want:
            continue
        summed = is_linear_partial(have)
        if size == 1 and (summed or not have.is_partial()):
            continue
        if summed and isinstance(want, Replicate):
            steps.append(Step("all_reduce", axis))
        elif (
            (summed or isinstance(have, Replicate))
            and type(want) is Shard
            and _cuts_in_order(want.dim, axis, gradient, parameter)
        ):
            steps.append(Step("reduce_scatter" if summed else "slice", axis, want.dim))
        else:
            return Route(redistribute=True)
        if isinstance(have, Partial) and have.reduce_op == "avg":
            divisor *= size
    return Route(tuple(steps), divisor)


def _cuts_in_order(
    dim: int, axis: int, gradient: Sequence[Placement], parameter: Sequence[Placement]
) -> bool:
    """Axes cut a dimension in mesh order, so a later axis must not have cut it already."""

    def cuts(placement: Placement) -> bool:
        return getattr(placement, "dim", None) == dim

    strided = any(cuts(placement) and type(placement) is not Shard for placement in parameter)
    return not strided and not any(map(cuts, gradient[axis + 1 :]))
