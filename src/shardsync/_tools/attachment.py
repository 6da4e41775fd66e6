"""`attach` and `detach`, for FSDP2, DDP and replicated models."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from .._ddp import attached
from .._ddp.model_hooks import unhook_model
from .._ddp.reducer import DDPReducer
from .._fsdp import api as sharded
from .._fsdp.reducer import FSDPReducer
from .._plan.policy import DEFAULT, Reduce, ReducePolicy, as_policy
from .._torch import fsdp_ignored
from .._torch.ddp import reduced_by
from .._torch.fsdp_group import ParamGroup, groups_of
from .._torch.tensors import refuse_fake_mode
from .._torch.version import check_version
from .reducers import ddp_reducers_of, reducers_of

_Module = TypeVar("_Module", bound=nn.Module)
_MAX_LISTED = 4


class Parts(NamedTuple):
    """What `attach` and `detach` work on in a model."""

    groups: list[ParamGroup]
    wrappers: list[DistributedDataParallel]
    # Empty if the model is sharded, because stock FSDP2 could not take over its replicated rest.
    replicated: list[DDPReducer]

    @staticmethod
    def of(model: nn.Module, caller: str) -> "Parts":
        """Find the parts of `model`. An error names the public function `caller`."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
        modules = list(model.modules())
        if any(isinstance(module, FSDPModule) for module in modules):
            return Parts(groups_of(*modules), attached.wrappers_of(model), [])
        replicated = [each for each in ddp_reducers_of(model) if each.model in modules]
        wrappers = attached.wrappers_of(model, search=not replicated)
        if not (wrappers or replicated):
            raise ValueError(
                f"shardsync.{caller} found no FSDP module and no DDP in model "
                f"({type(model).__name__}). Apply fully_shard first, or DistributedDataParallel, "
                "and pass the outermost module."
            )
        return Parts([], wrappers, replicated)


def attach(model: _Module, *, reduce: Reduce = DEFAULT) -> _Module:
    """Reduce the gradients of every FSDP2 or DDP module in `model` with shardsync.

    Call it on every rank. Calling it again, or on a replicated model, changes only the policy. It
    warns of trainable parameters that nothing reduces.

    Args:
        model: A module that is sharded or wrapped in DDP, or a framework's wrapper around one.
        reduce: The `shardsync` module for the default policy, or a `ReducePolicy`.

    Returns:
        `model`. If it raises, nothing has changed.

    Raises:
        TypeError: If an argument is not as above.
        ValueError: If `model` has neither, or its DDP has a communication hook of its own.
        RuntimeError: While `set_requires_all_reduce(False)` or `accumulate="host"` holds sums.
    """
    policy = as_policy(reduce, "To go back to stock, call shardsync.detach(model).")
    check_version()
    parts = Parts.of(model, "attach")
    # A hook does its own sending, so a replicated rest that has one keeps its policy.
    rest = [each for each in ddp_reducers_of(model) if parts.groups and each.hook_name is None]
    attach_parts(parts, policy, rest)
    sharded.watch_strays(parts.groups, model)
    warn_of_unreduced(model)
    return model


def attach_parts(parts: Parts, policy: ReducePolicy, rest: Sequence[DDPReducer] = ()) -> None:
    """Give `policy` to all of `parts` and `rest`, or raise and change none.

    `rest` holds the reducers of what `replicate` has taken in a sharded model.
    """
    refuse_fake_mode()
    local = dataclasses.replace(policy, accumulate="local")
    replicated = [*((each, policy) for each in parts.replicated), *((each, local) for each in rest)]
    for ddp in parts.wrappers:
        attached.check_attachable(ddp, policy)
    for reducer, wanted in replicated:
        reducer.check_policy(wanted)
    prepared = sharded.prepare(parts.groups, policy)
    # Only the replicated models consult the other ranks, so only they can still refuse. If one
    # does, it raises on all ranks, and those before it are changed back.
    with contextlib.ExitStack() as undo:
        for reducer, wanted in replicated:
            before = reducer.options
            reducer.reconfigure(before._replace(policy=wanted))
            undo.callback(reducer.reconfigure, before)
        undo.pop_all()
    sharded.commit(prepared)
    for ddp in parts.wrappers:
        attached.attach(ddp, policy)


def add_watch(model: nn.Module) -> None:
    """Turn `watch` on in all that shardsync reduces of `model`, and keep the policies otherwise."""
    by_policy: dict[ReducePolicy, Parts] = collections.defaultdict(lambda: Parts([], [], []))
    for reducer in [each for each in reducers_of(model, "run") if not each.policy.watch]:
        parts = by_policy[dataclasses.replace(reducer.policy, watch=True)]
        if isinstance(reducer, FSDPReducer):
            parts.groups.append(reducer.group)
        elif isinstance(reducer, attached.HookReducer):
            parts.wrappers.append(reducer.ddp)
        elif isinstance(reducer, DDPReducer):
            parts.replicated.append(reducer)
    for policy, parts in by_policy.items():
        attach_parts(parts, policy)


def detach(model: _Module) -> _Module:
    """Hand `model`'s reduction back to stock FSDP2 or DDP, or undo `replicate`.

    A model that was replicated is then a plain module, whose gradients stay on their rank. The
    replicated rest of a sharded model stays as it is. `enable` leaves a detached model alone.

    Args:
        model: What was given to `attach` or `replicate`, or a module that holds it.

    Returns:
        `model`.

    Raises:
        ValueError: If `model` is neither sharded, nor wrapped in DDP, nor replicated.
        RuntimeError: If gradients that are partly reduced would be lost, or if the model is stepped
            in backward.
    """
    parts = Parts.of(model, "detach")
    check_detachable(parts)
    for group in parts.groups:
        sharded.remove(group)
        sharded.leave_to_stock(group)
    for ddp in parts.wrappers:
        attached.detach(ddp)
        attached.left_to_stock.add(ddp)
    for reducer in parts.replicated:
        unhook_model(reducer)
    return model


def check_detachable(parts: Parts) -> None:
    """Raise if detaching `parts` would lose gradients, or end stepping in backward."""
    sharded.check_changeable(parts.groups)
    for ddp in filter(attached.state_of, parts.wrappers):
        attached.check_detachable(ddp)
    reducers = [*filter(None, map(sharded.reducer_of, parts.groups)), *parts.replicated]
    if any(reducer.stepper is not None for reducer in reducers):
        raise RuntimeError(
            "model is stepped in backward, and without shardsync that would silently stop. "
            "Build the model again without step_in_backward."
        )


def warn_of_unreduced(model: nn.Module) -> None:
    """Warn of the trainable parameters in `model` that nothing reduces."""
    groups, wrappers = groups_of(*model.modules()), attached.wrappers_of(model)
    places = {place for group in groups for param in group.params() for place in param.places}
    covered = {id(p) for ddp in wrappers for p in reduced_by(ddp)}
    for ddp in wrappers:
        covered |= {
            id(p) for n, p in ddp.module.named_parameters() if n in ddp.parameters_to_ignore
        }
    covered |= {id(p) for reducer in ddp_reducers_of(model) for p in reducer.parameters()}
    if fsdp_ignored.complete:  # otherwise a late parameter cannot be told from an ignored one
        owned = (
            (m, name) for m in model.modules() for name, _ in m.named_parameters(recurse=False)
        )
        places |= {place for place in owned if fsdp_ignored.is_ignored(*place)}
    names: Sequence[str] = [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad and (module, name) not in places and id(parameter) not in covered
    ]
    if names and dist.get_world_size() > 1:
        more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
        cure = "Add or thaw them before the model is wrapped in DDP."
        if not wrappers:
            cure = (
                "Add them before fully_shard, or call shardsync.replicate(model) to take them in, "
                "after turning any DTensor that is replicated over the data-parallel ranks into a "
                "plain parameter: nn.Parameter(p.to_local())."
            )
        warnings.warn(
            f"nothing reduces the gradients of {', '.join(names[:_MAX_LISTED])}{more}, so each "
            f"rank would train a copy of its own. {cure}",
            stacklevel=3,
        )
