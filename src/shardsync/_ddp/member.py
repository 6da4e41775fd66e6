"""One replicated parameter: taking its gradient from autograd, and giving the mean back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from shardsync_kernels import Slot

from .._core.axis import ModelAxes
from .._core.entry import Entry, Local, Placed, local_of


def gradient_dtype(parameter: nn.Parameter) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The permutation that makes a dense tensor contiguous, if it needs one."""
    if tensor.is_contiguous() or isinstance(tensor, DTensor):
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


def unwritable(gradients: Sequence[Any]) -> list[int]:
    """The indices of the gradients that the mean cannot simply be written over.

    Autograd may have taken over a view of an activation's gradient, which backward has yet to read,
    so nothing else may use a gradient's memory.
    """
    tensor, strided = torch.Tensor, torch.strided
    users, storage = torch._C._storage_Use_Count, torch._C._storage_address  # type: ignore[attr-defined]
    return [
        index
        for index, each in enumerate(gradients)
        if type(each) is not tensor
        or each.layout is not strided
        or not each.is_contiguous()
        or each.is_conj()
        or each.is_neg()
        or (users(storage(each)) > 1 and not _sole_user(each))
    ]


def _sole_user(tensor: torch.Tensor) -> bool:
    """A storage that Python has looked at counts its Python object as a user too."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2


def _shards(placed: Placed | None) -> int:
    pairs = zip(placed.mesh.shape, placed.placements) if placed else ()
    return math.prod(size for size, p in pairs if not (p.is_replicate() or p.is_partial()))


class Member:
    def __init__(
        self,
        name: str,
        parameter: nn.Parameter,
        sparse: bool,
        marked: DeviceMesh | None,
        model_axes: ModelAxes,
    ) -> None:
        self.name, self.parameter, self.sparse, self.marked = name, parameter, sparse, marked
        self.order = memory_order(parameter)
        local, placed = local_of(parameter), None
        if isinstance(parameter, DTensor):
            placed = Placed(parameter.device_mesh, parameter.placements, tuple(parameter.shape))
        shape = tuple(self._ordered(local).shape)
        self.dtype = gradient_dtype(parameter)
        self.entry = Entry(Slot(shape, None, name), self.dtype, placed, marked, model_axes)
        self.shape = local.shape
        # Of the mean shard. Buckets are divided by this, so it must be the same on every rank.
        self.nbytes = parameter.numel() * self.dtype.itemsize // _shards(placed)
        self.plain = placed is None and marked is None and self.order is None
        self.holds_sum = True  # an existing `.grad` is no partial sum over model-parallel ranks

    def before_accumulation(self, new: torch.Tensor | None = None) -> None:
        """Turn an already summed `.grad` back into a partial sum, so that a new one can be added.

        Otherwise a marked parameter's would be counted once for each rank, and DTensor would sum
        the new one at once, on the compute stream and in its own dtype.
        """
        old = self.parameter.grad
        axes = list(self.entry.marked) if self.holds_sum else []
        self.holds_sum = False
        if old is None:
            return
        placements = list(old.placements) if isinstance(old, DTensor) else []
        for dim, axis in self.entry.axes.items():
            partial = isinstance(new, DTensor) and new.placements[dim] == Partial()
            if partial and placements[dim] == Replicate():
                placements[dim] = Partial()
                axes.append(axis)
        if axes:
            local = old.to_local() if isinstance(old, DTensor) else old
            if any(axis.rank for axis in axes):
                local = torch.zeros_like(local)
            self.parameter.grad = self._wrap(local, placements) if placements else local

    def take(self) -> torch.Tensor | None:
        """Remove the gradient, so that autograd cannot add to it while it is being reduced."""
        if self.marked is not None and self.holds_sum:
            self.before_accumulation()
        gradient, self.parameter.grad = self.parameter.grad, None
        return gradient

    def localize(self, local: Local, index: int) -> None:
        if (gradient := local.tensors[index]) is not None:
            self.entry.check(gradient)
        self.entry.localize(local, index)
        if (tensor := local.tensors[index]) is not None:
            local.tensors[index] = self._ordered(tensor)

    def destination(self, gradient: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The tensor that becomes the local `.grad`, and the view of it that kernels write.

        That is the gradient itself, unless it is `unwritable` in the parameter's memory order.
        """
        if (
            type(gradient) is torch.Tensor
            and gradient.layout is torch.strided
            and not (gradient.is_conj() or gradient.is_neg())
            and _sole_user(gradient)
            and (view := self._ordered(gradient)).is_contiguous()
        ):
            return gradient, view
        fresh = self.empty()
        return fresh, self._ordered(fresh)

    def empty(self) -> torch.Tensor:
        layout = torch.contiguous_format if self.order is None else torch.preserve_format
        return torch.empty_like(local_of(self.parameter), dtype=self.dtype, memory_format=layout)

    def give(self, local: torch.Tensor) -> None:
        """Set `.grad`, or add to it."""
        if self.entry.placed is not None:
            like = local_of(self.parameter)
            if local.stride() != like.stride():
                local = torch.empty_like(like, dtype=local.dtype).copy_(local)
            local = self._wrap(local, self.entry.placed.placements)
        old = self.parameter.grad
        self.parameter.grad = local if old is None else old + local
        self.holds_sum = True

    def resolve_now(self, gradient: torch.Tensor | None) -> torch.Tensor:
        """The local gradient in the parameter's placement, by DTensor's differentiable steps."""
        dtype, placed = self.dtype, self.entry.placed
        if gradient is None:
            gradient = torch.zeros_like(self.parameter, dtype=dtype)
        if placed is None and self.marked is None:
            return gradient
        gradient = gradient.to(torch.promote_types(dtype, torch.float32))
        if isinstance(gradient, DTensor) and placed is not None:
            gradient = gradient.redistribute(placements=placed.placements).to_local()
        if self.marked is not None:
            partial = [Partial()] * self.marked.ndim
            gradient = DTensor.from_local(gradient, self.marked, partial).full_tensor()
        return gradient.to(dtype).clone()  # waits, if the collective is asynchronous

    def _ordered(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.order is None else tensor.permute(self.order)

    def _wrap(self, local: torch.Tensor, placements: Any) -> DTensor:
        like: Any = self.parameter
        return DTensor.from_local(
            local, like.device_mesh, placements, shape=like.shape, stride=like.stride()
        )
