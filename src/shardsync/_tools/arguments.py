"""The arguments `model` and `group` of the functions that combine figures over a whole model."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._torch import c10d


def as_models(model: nn.Module | Sequence[nn.Module]) -> Sequence[nn.Module]:
    """`model` as a list of pipeline stages."""
    models = [model] if isinstance(model, nn.Module) else model
    if not (
        isinstance(models, list | tuple)
        and models
        and all(isinstance(m, nn.Module) for m in models)
    ):
        raise TypeError("model must be an nn.Module or a list of them, not its parameters")
    return models


def check_group(group: object) -> None:
    """Raise unless `group` is None, or a process group that includes this rank."""
    if group is None or isinstance(group, dist.ProcessGroup):
        return
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group does not include this rank. Pass the group that holds its model.")
    raise TypeError(
        f"group must be a ProcessGroup, such as mesh.get_group('dp'), not {type(group).__name__}"
    )


def collective_device(first: torch.Tensor | None, group: dist.ProcessGroup | None) -> torch.device:
    """Where `group` can add up figures of a model whose first parameter is `first`.

    That is not always where the gradients are, which may be offloaded.
    """
    first = torch.empty(0) if first is None else first
    kind = first.device_mesh.device_type if isinstance(first, DTensor) else first.device.type
    if (group := dist.group.WORLD if group is None else group) is not None:
        kinds = c10d.device_types(group)
        kind = kind if kind in kinds or not kinds else kinds[0]
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, torch.get_device_module(kind).current_device())
