"""Helpers for tensors that need torch's private names."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

_FAKE = (
    "shardsync cannot reduce fake tensors, which have no memory. Make the estimate with stock "
    "FSDP2 or DDP: leave shardsync out, or call shardsync.detach(model) first."
)

foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
stored_values = torch.Tensor._values  # of a sparse tensor that need not be coalesced
_storage = torch._C._storage_address  # type: ignore[attr-defined]
_users = torch._C._storage_Use_Count
root_mesh = DeviceMesh._get_root_mesh


class Placed(NamedTuple):
    """A DTensor parameter's mesh, placements and global shape, before any FSDP sharding."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]
    data_axes: Collection[int] = ()

    @property
    def shards(self) -> int:
        """The number of different parts into which the placements cut the parameter."""
        pairs = zip(self.mesh.shape, self.placements)
        return math.prod(n for n, p in pairs if not (p.is_replicate() or p.is_partial()))


def refuse_fake_mode() -> None:
    """Raise inside `FakeTensorMode`, in which ranks could not even compare their plans."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        raise RuntimeError(_FAKE)


def assert_async(condition: torch.Tensor, message: str) -> None:
    """Fail on the device unless `condition` holds, without making the host wait.

    CUDA refuses a message of 255 bytes or more even if the condition holds, so the end of a longer
    one is cut off. Put whatever varies in length, such as a parameter's name, last.
    """
    torch._assert_async(condition, message.encode()[:254].decode(errors="ignore"))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, outside autograd. Any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor whose memory holds `tensor`'s values."""
    if type(tensor) is not torch.Tensor:
        if isinstance(tensor, FakeTensor):
            raise RuntimeError(_FAKE)
        if isinstance(tensor, AsyncCollectiveTensor):
            tensor = tensor.wait()
        elif hasattr(tensor, "__tensor_flatten__"):  # a wrapper, which knows how to copy itself
            dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            dense.copy_(tensor)
            return dense
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    if tensor._is_zerotensor():  # it has no memory at all
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def owns_memory(tensor: torch.Tensor | None) -> bool:
    """Whether `tensor` is plain, and no other tensor shares its memory."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr())
        # A storage's Python object counts as a user too. It is slow to make, and seldom exists.
        and (_users(_storage(tensor)) == 1 or _users(tensor.untyped_storage()._cdata) <= 2)
    )


def was_changed_in_place(tensor: torch.Tensor) -> bool:
    """Whether any in-place operation has written to `tensor`."""
    return tensor._version > 0


def identities(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """Numbers that change if a tensor is replaced, even in place by `swap_tensors`."""
    return [id(getattr(tensor, "__dict__", None)) for tensor in tensors]


def version_of(tensor: torch.Tensor) -> int:
    """A number that rises with each in-place operation on `tensor`, or on its local part."""
    local = local_of(tensor)
    return tensor._version + (0 if local is tensor else local._version)
