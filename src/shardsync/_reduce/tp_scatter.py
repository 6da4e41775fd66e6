"""The stage before the data-parallel one: slices and reduce-scatters on the model-parallel mesh."""

from collections.abc import Mapping, Sequence

import torch

from shardsync_kernels import Slot

from .._plan.axis import Axis
from .._plan.bucket import BucketPlan
from .._plan.placement import Step
from .bucket import Bucket
from .local import Preparation


def tp_scatter(
    bucket: Bucket,
    plan: BucketPlan,
    tensors: Sequence[torch.Tensor | None],
    preparations: Mapping[int, Preparation],
) -> list[torch.Tensor | None]:
    """Bring the bucket's tensors to their parameters' local shapes, with one collective an axis.

    `tensors` holds the gradients, and then the flags. The flags join every reduce-scatter.
    """
    flags = range(len(plan.spec.grads), len(tensors))
    found = {index: tensor for index, tensor in enumerate(tensors) if tensor is not None}
    wide = any(each.steps and index in plan.inputs.wider for index, each in preparations.items())
    for axis, steps in _schedule(plan, preparations):
        slots = {}
        for index, (kind, _, dim) in steps.items():
            if kind == "slice":
                found[index] = _slice(found[index], dim or 0, axis)
            else:
                slots[index] = Slot(tuple(found[index].shape), dim, plan.spec.grads[index].name)
        if slots:
            slots.update((index, Slot(tuple(found[index].shape))) for index in flags)
            collective = bucket.tp_scatter(plan, axis, [*slots.values()], wide)
            packed = collective.pack([found[index] for index in slots])
            for index, slot in slots.items():
                shape = slot.shard_shape(axis.size, axis.rank)
                found[index] = packed.rows.new_empty(
                    shape, dtype=collective.plan.request.reduce_dtype
                )
            collective.finish(packed, [found[index] for index in slots], [False] * len(slots))
            wide = True  # later axes carry sums, which need the reduce dtype
    return [found.get(index) for index in range(len(tensors))]


def _schedule(
    plan: BucketPlan, preparations: Mapping[int, Preparation]
) -> list[tuple[Axis, dict[int, Step]]]:
    """The steps to take on each axis, in mesh order.

    Meshes with different numbers of dimensions are aligned at their last one.
    """
    levels: dict[int, dict[Axis, dict[int, Step]]] = {}
    for index, preparation in preparations.items():
        spec = plan.spec.grads[index]
        for step in preparation.steps:
            assert spec.placed is not None
            level = levels.setdefault(step.axis - spec.placed.mesh.ndim, {})
            level.setdefault(spec.axes[step.axis], {})[index] = step
    return [item for level in sorted(levels) for item in levels[level].items()]


def _slice(tensor: torch.Tensor, dim: int, axis: Axis) -> torch.Tensor:
    """This rank's chunk of `tensor` along `dim`, as DTensor would shard it."""
    length = tensor.shape[dim]
    chunk = -(-length // axis.size)
    start = min(axis.rank * chunk, length)
    return tensor.narrow(dim, start, min(chunk, length - start))
