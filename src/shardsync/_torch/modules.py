"""A module's own registries, which are far quicker to read than `named_parameters` and its kin."""

import inspect
import traceback
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.utils import stateless


def _registry(module: nn.Module, name: str) -> Any:
    """The module's own dict called `name`.

    A scripted module has no real dict. It cannot gain members either, so a copy will do.
    """
    found = vars(module).get(name, {})
    return found if isinstance(found, dict) else dict(found.items())


def parameters_of(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return _registry(module, "_parameters")


def buffers_of(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return _registry(module, "_buffers")


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return _registry(module, "_modules")


def ignored_by_ddp(model: nn.Module) -> set[str]:
    """The names of the parameters and buffers that DistributedDataParallel would leave alone."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def take_joinable(model: nn.Module) -> Any:
    """Move the attributes that `Join` has set on `model` to a new object. None if it set none."""
    if "_join_config" not in vars(model):
        return None
    names = ("_join_config", "join_device", "join_process_group")
    found = SimpleNamespace(**{name: vars(model).pop(name) for name in names})
    found.enabled, found.throws = (
        found._join_config.enable,
        found._join_config.throw_on_early_termination,
    )
    return found


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has swapped other tensors in for one call. Slow."""
    code = inspect.unwrap(stateless._functional_call).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))
