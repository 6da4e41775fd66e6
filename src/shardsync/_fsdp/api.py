"""`fully_shard`, and putting reducers on parameter groups and taking them off."""

import weakref
from typing import Any, TypeVar

from torch import nn
from torch.distributed.fsdp import fully_shard as stock_fully_shard

from .._plan.policy import DEFAULT, Reduce, ReducePolicy, as_policy, select_kernels
from .._torch.fsdp_group import ParamGroup, groups_of, states_of
from .._torch.tensors import refuse_fake_mode
from .._torch.version import check_version
from .reducer import FSDPReducer
from .schedule import Held
from .trigger import Trigger, reducer_of, trigger_of

_Modules = TypeVar("_Modules", bound=nn.Module | list[nn.Module])
_left_to_stock: "weakref.WeakSet[object]" = weakref.WeakSet()


def fully_shard(module: _Modules, *, reduce: Reduce | None = DEFAULT, **kwargs: Any) -> _Modules:
    """torch's `fully_shard`, with this module's gradients reduced by shardsync.

    Args:
        module: A module or a list of modules, as for torch. It is also what is returned.
        reduce: The `shardsync` module for the default policy, a `ReducePolicy`, or `None` for
            stock FSDP2.
        **kwargs: Passed on to `torch.distributed.fsdp.fully_shard`.

    Returns:
        `module`, sharded in place.

    Raises:
        TypeError: If `reduce` is none of those.
        RuntimeError: If the installed torch is untested, or the policy's kernels cannot run here.
    """
    policy = None if reduce is None else as_policy(reduce)
    if policy is not None:
        check_version()
        refuse_fake_mode()
        if (mesh := kwargs.get("mesh")) is not None and hasattr(mesh, "device_type"):
            select_kernels(policy.kernels, mesh.device_type)  # fail while the module is still whole
    sharded: Any = stock_fully_shard(module, **kwargs)  # type: ignore[arg-type]
    modules = [module] if isinstance(module, nn.Module) else module
    if policy is None:
        _left_to_stock.update(states_of(*modules))
    else:
        install(groups_of(*modules), policy)
    return sharded


# So that this function can stand in for torch's, which has attributes such as `state`.
vars(fully_shard).update({k: v for k, v in vars(stock_fully_shard).items() if k != "__wrapped__"})


def leave_to_stock(group: ParamGroup) -> None:
    """Note that the user wants stock FSDP2 for `group`."""
    _left_to_stock.add(group.module)


def is_decided(group: ParamGroup) -> bool:
    """Whether the user has chosen who reduces `group`."""
    return group.hooks is not None or group.module in _left_to_stock


def check_changeable(groups: list[ParamGroup]) -> None:
    """Raise if attaching, detaching or a new policy would lose gradients that `groups` hold."""
    for group in groups:
        held = Held.FOR_REPLICAS if group.holds_partial_sum() else None
        if (trigger := trigger_of(group)) is not None:
            trigger.check_finished(trigger.reducer.params)
            held = held or trigger.reducer.held
        if held is not None:
            raise RuntimeError(
                f"{group.name} holds gradients from {held.setting}, which would be lost. "
                "Attach or detach after the backward that finishes their reduction."
            )


def prepare(groups: list[ParamGroup], policy: ReducePolicy) -> list[FSDPReducer]:
    """Make reducers for those of `groups` that lack `policy`. It may raise, but changes nothing."""
    groups = [g for g in groups if (reducer := reducer_of(g)) is None or reducer.policy != policy]
    check_changeable(groups)
    reducers = [FSDPReducer(group, policy, reducer_of(group)) for group in groups]
    for reducer in reducers:
        select_kernels(policy.kernels, reducer.group.device.type)
        reducer.planner.policy_for(reducer.group.settings())
    return reducers


def commit(reducers: list[FSDPReducer]) -> None:
    """Install the reducers that `prepare` returned."""
    for reducer in reducers:
        if (trigger := trigger_of(reducer.group)) is None:
            Trigger(reducer).install()
        else:
            trigger.wait()
            trigger.reducer = reducer
            reducer.group.time_gathers(None)


def install(groups: list[ParamGroup], policy: ReducePolicy) -> None:
    """Let shardsync reduce all of `groups` with `policy`, or raise and change none."""
    commit(prepare(groups, policy))


def remove(group: ParamGroup) -> None:
    """Hand `group` back to stock FSDP2, once its reductions have finished."""
    if (trigger := trigger_of(group)) is not None:
        trigger.wait()
        trigger.uninstall()


def watch_strays(groups: list[ParamGroup], model: nn.Module) -> None:
    """Let the check before a step look for unreduced parameters in all of `model`."""
    for trigger in filter(None, map(trigger_of, groups)):
        trigger.watcher.watch_also(model)
