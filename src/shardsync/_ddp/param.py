"""One replicated parameter: its gradient's spec, and the memory that its mean is written to."""


import torch
from torch import nn
from torch.distributed.tensor import DTensor, Placement

from shardsync_kernels import Slot

from .._plan import marks
from .._plan.axis import ModelAxes
from .._plan.spec import GradSpec
from .._torch import capture
from .._torch.tensors import Placed, local_of, owns_memory, was_changed_in_place
from .registry import ParamInfo


def as_gradient_of(
    parameter: nn.Parameter, local: torch.Tensor, placements: tuple[Placement, ...]
) -> DTensor:
    """`local` as this rank's part of a gradient of the DTensor `parameter`."""
    assert isinstance(parameter, DTensor)
    mesh, shape, stride = parameter.device_mesh, parameter.shape, parameter.stride()
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def refuse_adding_in_graph(name: str) -> None:
    """Raise during CUDA graph capture, for an existing `.grad` that cannot be added to in place.

    The sum would go to new memory, so each replay would add to the old tensor and not to the sum.
    """
    capture.refuse(f"adding to the .grad of {name}", "Use zero_grad(set_to_none=True).")


class ReplicatedParam:
    """One parameter of a replicated model, with what its bucket must know about it.

    `index` is its position in the registry. If `ordered`, its gradient is sent in memory order,
    which spares a channels-last tensor a copy. Otherwise it is sent in logical order.
    """

    def __init__(self, index: int, info: ParamInfo, model_axes: ModelAxes, ordered: bool) -> None:
        self.index, self.name, self.parameter, self.sparse = (
            index,
            info.name,
            info.parameter,
            info.sparse,
        )
        self.marked = marks.marked_mesh(info.places)
        parameter, local, placed, shards = self.parameter, local_of(self.parameter), None, 1
        if isinstance(parameter, DTensor):
            placed = Placed(parameter.device_mesh, parameter.placements, tuple(parameter.shape))
            shards = placed.shards
        like = torch.empty_like(local, device="meta")
        self.shape, self._strides, self._device = like.shape, like.stride(), local.device
        order = None
        if ordered and placed is None and not like.is_contiguous():
            order = tuple(sorted(range(like.dim()), key=like.stride, reverse=True))
        shape = tuple((like if order is None else like.permute(order)).shape)
        slot = Slot(shape, None, info.name)
        self.spec = GradSpec.of(slot, info.dtype, placed, self.marked, model_axes, order)
        # The bytes of an average shard, and not of this rank's. Parameters are divided into buckets
        # by this size, so it must be the same on every rank.
        self.nbytes = parameter.numel() * info.dtype.itemsize // shards

    def destination(self, gradient: torch.Tensor | None) -> torch.Tensor:
        """The tensor to write the mean to: `gradient` itself if that is safe, or else a new one.

        It is not safe if `gradient` shares its memory. It may be a view of an activation's
        gradient, which backward has yet to read.
        """
        if (
            gradient is not None
            and owns_memory(gradient)
            and self.spec.ordered(gradient).is_contiguous()
        ):
            return gradient
        if self.spec.order is None:
            return torch.empty(size=self.shape, dtype=self.spec.dtype, device=self._device)
        return torch.empty_strided(
            self.shape, self._strides, dtype=self.spec.dtype, device=self._device
        )

    def lasting_memory(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """The local tensor of `gradient` if the mean must end up in that very memory, else None.

        That holds for a `.grad` that existed before backward, and so has been added to in place. It
        may be a view of the user's own buffer, or a CUDA graph may add to it at each replay.
        """
        if gradient is None or gradient.is_sparse or not was_changed_in_place(gradient):
            return None
        if type(local := local_of(gradient)) is torch.Tensor:
            return local if local.shape == self.shape else None
        refuse_adding_in_graph(self.name)
        return None

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        """`local` as a `.grad`: with the parameter's strides, and a DTensor if that is one."""
        if not local.is_sparse and local.stride() != self._strides and local.numel() > 1:
            strided = local.new_empty_strided(self.shape, self._strides)
            local = (
                local if strided.is_contiguous() and local.is_contiguous() else strided.copy_(local)
            )
        placed = self.spec.placed
        return local if placed is None else as_gradient_of(self.parameter, local, placed.placements)
