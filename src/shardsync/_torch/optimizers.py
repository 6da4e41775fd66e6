"""An optimiser's step hooks."""

import importlib
from typing import Any

import torch

from .version import require

_stock: Any = importlib.import_module("torch.optim.optimizer")  # `torch.optim` hides this module
_GLOBAL_HOOKS = "_global_optimizer_pre_hooks _global_optimizer_post_hooks"
_OWN_HOOKS = "_optimizer_step_pre_hooks _optimizer_step_post_hooks"


def check_hook_registries() -> None:
    """Raise unless torch keeps step hooks where this file looks for them."""
    require(_stock, _GLOBAL_HOOKS)
    require(torch.optim.SGD([torch.empty(0)]), _OWN_HOOKS)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the program runs code of its own at each call of `optimizer.step`.

    That is a hook on this optimiser or on all of them, or a function that was assigned to `step`.
    The hooks of torch and shardsync do not count, and neither does a scheduler's wrapper.
    """
    if any(vars(optimizer).get(name) for name in _OWN_HOOKS.split()):
        return True
    step = vars(optimizer).get("step")
    if step is not None and not _is_schedulers_wrapper(step, optimizer):
        return True
    hooks = [hook for name in _GLOBAL_HOOKS.split() for hook in getattr(_stock, name).values()]
    modules = [getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks]
    return any(module.partition(".")[0] not in ("torch", "shardsync") for module in modules)


def _is_schedulers_wrapper(step: Any, optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step
