"""From the tensors that a user passes to plain local ones. Nothing here communicates."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from .._torch.tensors import AsyncCollectiveTensor, FakeTensor, local_of

_PLAIN = (torch.Tensor, nn.Parameter)


def as_list(tensors: object) -> list[torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    if not isinstance(tensors, Iterable):
        raise TypeError(f"tensors must be a tensor or a list of tensors, not {tensors!r}")
    return list(tensors)


def local_tensors(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For each of `tensors`, the dense tensor that holds this rank's values."""
    return [
        each
        if type(each) in _PLAIN
        and each.layout is torch.strided
        and not each.is_nested
        and each.untyped_storage().data_ptr()
        else _unwrap(number, each)
        for number, each in enumerate(tensors)
    ]


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device | None:
    """The one device that `tensors` are on, or None for an empty list."""
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise ValueError(
            f"tensors must be on one device, but are on {' and '.join(sorted(map(str, devices)))}. "
            "Make a call for each device."
        )
    return next(iter(devices), None)


def _unwrap(number: int, given: object) -> torch.Tensor:
    name = f"tensors[{number}]"
    if not isinstance(given, torch.Tensor):
        cure = " Leave out the gradients that no rank has." if given is None else ""
        raise TypeError(f"{name} must be a tensor, not {type(given).__name__}.{cure}")
    tensor = local_of(given)
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor. Pass its .values(), or its .unbind().")
    if tensor.layout is not torch.strided:
        raise TypeError(
            f"{name} has the layout {tensor.layout}, and all_reduce takes no sparse tensors. "
            "Pass its .to_dense(), or call torch.distributed.all_reduce."
        )
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.wait()
    if hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which wraps other tensors. Pass those, or a "
            "plain copy."
        )
    fake = tensor.is_meta or isinstance(tensor, FakeTensor)
    if fake or (tensor.numel() and not tensor.untyped_storage().data_ptr()):
        raise ValueError(
            f"{name} has no memory: it is fake, on the meta device, or its storage has been freed. "
            "Pass a tensor that holds values."
        )
    return tensor
