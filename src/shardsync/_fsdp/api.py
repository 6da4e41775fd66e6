"""`fully_shard`, `attach` and `detach`."""

from typing import Any, TypeVar

from torch import nn
from torch.distributed import fsdp

from .._plan.policy import DEFAULT, Reduce, ReducePolicy, as_policy, select_kernels
from .._torch.fsdp_group import ParamGroup, groups_of
from .._torch.version import check_version
from .reducer import FSDPReducer, reducer_of

_Modules = TypeVar("_Modules", bound=nn.Module | list[nn.Module])
_Module = TypeVar("_Module", bound=nn.Module)


def fully_shard(module: _Modules, *, reduce: Reduce | None = DEFAULT, **kwargs: Any) -> _Modules:
    """torch's `fully_shard`, with this module's gradients reduced by shardsync.

    Args:
        module: A module or a list of modules, as for torch. It is also what is returned.
        reduce: The `shardsync` module for the default policy, a `ReducePolicy`, or `None` for
            stock FSDP2.
        **kwargs: Passed on to `torch.distributed.fsdp.fully_shard`.

    Raises:
        TypeError: If `reduce` is none of those.
        RuntimeError: If the installed torch is untested, or the policy's kernels cannot run here.
    """
    if reduce is None:
        return fsdp.fully_shard(module, **kwargs)  # type: ignore[return-value, arg-type]
    policy = as_policy(reduce)
    check_version()
    if (mesh := kwargs.get("mesh")) is not None and hasattr(mesh, "device_type"):
        select_kernels(policy.kernels, mesh.device_type)  # fail while the module is still whole
    sharded: Any = fsdp.fully_shard(module, **kwargs)  # type: ignore[arg-type]
    _install(groups_of(*([module] if isinstance(module, nn.Module) else module)), policy)
    return sharded


def attach(model: _Module, *, reduce: Reduce = DEFAULT) -> _Module:
    """Reduce the gradients of every FSDP module in `model` with shardsync. Returns `model`.

    For models that a framework has sharded. Calling it again changes only the policy.

    Args:
        model: Any module with FSDP modules in it.
        reduce: The `shardsync` module for the default policy, or a `ReducePolicy`.

    Raises:
        ValueError: If `model` has no FSDP module.
        RuntimeError: While `set_requires_all_reduce(False)` or `accumulate="host"` holds sums.
    """
    policy = as_policy(reduce, "To go back to stock FSDP2, call shardsync.detach(model).")
    check_version()
    _install(_groups(model, "attach"), policy)
    return model


def detach(model: _Module) -> _Module:
    """Hand the reduction of every FSDP module in `model` back to stock FSDP2. Returns `model`.

    Raises:
        ValueError: If `model` has no FSDP module.
        RuntimeError: While `set_requires_all_reduce(False)` or `accumulate="host"` holds sums, or
            if the model is stepped in backward.
    """
    groups = _groups(model, "detach")
    _check_changeable(groups)
    for group in groups:
        if (reducer := reducer_of(group)) is not None and reducer.writer.stepper is not None:
            raise RuntimeError(
                f"{group.name} is stepped in backward, and stock FSDP2 would silently stop that. "
                "Build the model again without step_in_backward."
            )
    for group in groups:
        _remove(group)
    return model


def _groups(model: nn.Module, caller: str) -> list[ParamGroup]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if not any(isinstance(module, fsdp.FSDPModule) for module in model.modules()):
        raise ValueError(
            f"shardsync.{caller} found no FSDP module in model ({type(model).__name__}). Apply "
            "fully_shard first, or use shardsync.replicate for a model that is not sharded."
        )
    return groups_of(*model.modules())


def _check_changeable(groups: list[ParamGroup]) -> None:
    for group in groups:
        if (reducer := reducer_of(group)) is not None:
            reducer.check_idle()
        setting = "set_requires_all_reduce(False)" if group.holds_partial_sum() else ""
        if setting := setting or (reducer.holds_sums if reducer else ""):
            raise RuntimeError(
                f"{group.name} holds gradients from {setting}, which would be lost. "
                "Attach or detach after the backward that finishes their reduction."
            )


def _install(groups: list[ParamGroup], policy: ReducePolicy) -> None:
    groups = [g for g in groups if (reducer := reducer_of(g)) is None or reducer.policy != policy]
    _check_changeable(groups)
    for group in groups:
        select_kernels(policy.kernels, group.device.type)
        group.settings()
    for group in groups:
        successor = FSDPReducer(group, policy, reducer_of(group))
        _remove(group)
        group.install(successor)


def _remove(group: ParamGroup) -> None:
    if (reducer := reducer_of(group)) is not None:
        reducer.wait()
        reducer.retire()
        group.uninstall()
