"""`fully_shard`, `attach` and `detach`."""

from typing import Any, TypeVar

from torch import nn
from torch.distributed import fsdp

from .._core.policy import DEFAULT, ReducePolicy, as_policy, select_kernels
from .._core.version import check_version
from . import seam
from .reducer import Reducer

_Modules = TypeVar("_Modules", bound=nn.Module | list[nn.Module])
_Module = TypeVar("_Module", bound=nn.Module)


def fully_shard(module: _Modules, *, reduce: Any = DEFAULT, **kwargs: Any) -> _Modules:
    """torch's `fully_shard`, with this module's gradients reduced by shardsync.

    Args:
        module: A module or a list of modules, as for torch. It is also what is returned.
        reduce: The `shardsync` module for the default policy, a `ReducePolicy`, or `None` for
            stock FSDP2.
        **kwargs: Passed on to `torch.distributed.fsdp.fully_shard`.
    """
    if reduce is None:
        return fsdp.fully_shard(module, **kwargs)  # type: ignore[return-value, arg-type]
    policy = as_policy(reduce)
    check_version()
    if (mesh := kwargs.get("mesh")) is not None and hasattr(mesh, "device_type"):
        select_kernels(policy.kernels, mesh.device_type)  # fail while the module is still whole
    sharded: Any = fsdp.fully_shard(module, **kwargs)  # type: ignore[arg-type]
    _install(seam.groups_of(*([module] if isinstance(module, nn.Module) else module)), policy)
    return sharded


def attach(model: _Module, *, reduce: Any = DEFAULT) -> _Module:
    """Reduce the gradients of every FSDP module in `model` with shardsync. Returns `model`.

    For models that a framework has sharded. Calling it again changes only the policy.
    """
    policy = as_policy(reduce, "To go back to stock FSDP2, call shardsync.detach(model).")
    check_version()
    _install(_groups(model, "attach"), policy)
    return model


def detach(model: _Module) -> _Module:
    """Hand gradient reduction back to stock FSDP2. Returns `model`."""
    groups = _groups(model, "detach")
    _check_changeable(groups)
    for group in groups:
        if group.reducer is not None and group.reducer.stepper is not None:
            raise RuntimeError(
                f"{group.name} is stepped in backward, and stock FSDP2 would silently stop that. "
                "Build the model again without step_in_backward."
            )
    for group in groups:
        _remove(group)
    return model


def _groups(model: nn.Module, caller: str) -> list[seam.Group]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if not any(isinstance(module, fsdp.FSDPModule) for module in model.modules()):
        raise ValueError(
            f"shardsync.{caller} found no FSDP module in model ({type(model).__name__}). Apply "
            "fully_shard first, or use shardsync.replicate for a model that is not sharded."
        )
    return seam.groups_of(*model.modules())


def _check_changeable(groups: list[seam.Group]) -> None:
    for group in groups:
        if group.reducer is not None:
            group.reducer.check_idle()
        if group.holds_partial_sum() or (group.reducer is not None and group.reducer.busy):
            raise RuntimeError(
                f"{group.name} holds gradients from set_requires_all_reduce(False), which would be "
                "lost. Attach or detach after the backward that all-reduces them."
            )


def _install(groups: list[seam.Group], policy: ReducePolicy) -> None:
    groups = [group for group in groups if group.reducer is None or group.reducer.policy != policy]
    _check_changeable(groups)
    for group in groups:
        select_kernels(policy.kernels, group.device.type)
        group.settings()
    for group in groups:
        reducer = Reducer(group, policy)
        if group.reducer is not None:
            reducer.succeed(group.reducer)
        _remove(group)
        group.install(reducer)


def _remove(group: seam.Group) -> None:
    if group.reducer is not None:
        group.reducer.settle()
        group.reducer.retire()
        group.uninstall()
