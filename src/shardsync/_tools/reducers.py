"""Finding the reducers of a model, and the public functions `no_sync` and `reset`."""

import contextlib
from collections.abc import Iterator

from torch import nn

from .._ddp import attached
from .._ddp.reducer import DDPReducer
from .._ddp.registry import OWNER
from .._fsdp.trigger import reducer_of, trigger_of
from .._reduce.ledger import Ledger
from .._reduce.reducer import Reducer
from .._torch.fsdp_group import groups_of


def ddp_reducers_of(model: nn.Module) -> list[DDPReducer]:
    """The reducers of the `replicate` calls that cover any module of `model`."""
    found = dict.fromkeys(vars(module).get(OWNER) for module in model.modules())
    return [reducer for reducer in found if reducer is not None]


def reducers_of(model: nn.Module, caller: str) -> list[Reducer]:
    """`model`'s reducers, of all front ends. If it has none, the error names `caller`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    sharded = filter(None, map(reducer_of, groups_of(*model.modules())))
    reducers: list[Reducer] = [*sharded, *ddp_reducers_of(model)]
    for ddp in attached.wrappers_of(model, search=not reducers):
        if (state := attached.state_of(ddp)) is not None:
            reducers.append(attached.HookReducer(ddp, state))
    if not reducers:
        raise ValueError(
            f"shardsync.{caller}: shardsync reduces nothing in model ({type(model).__name__}). "
            "Call shardsync.attach, fully_shard or replicate on it first."
        )
    return reducers


def ledgers_of(model: nn.Module, caller: str) -> list[Ledger]:
    """What `watch=True` has measured in `model`. If it is not watched, the error names `caller`."""
    reducers = reducers_of(model, caller)
    if not all(reducer.policy.watch for reducer in reducers):
        raise ValueError(
            f"{caller} needs reduce=shardsync.ReducePolicy(watch=True) on the whole model, "
            "from before the backward. shardsync.attach and replicate can change the policy."
        )
    return list(dict.fromkeys(filter(None, (reducer.ledger for reducer in reducers))))


def names_of(model: nn.Module) -> dict[int, str]:
    """Parameter names by `id`, whether or not FSDP2 has the unsharded ones in place just now."""
    prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for group in groups_of(*model.modules()):
        for param in group.params():
            module, name = param.places[0]
            names.setdefault(id(param.parameter), prefixes.get(module, "") + name)
    return names


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate `model`'s gradients locally. The first backward after the block reduces the total.

    It serves stock FSDP2 and DDP too. Under DDP the block must hold the forward as well.

    Args:
        model: A sharded, wrapped or replicated model, or a module that holds one.

    Raises:
        TypeError: If `model` is no module.
        ValueError: If nothing reduces `model`'s gradients.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    groups = [(group, group.sync) for group in groups_of(*model.modules())]
    replicated = [(reducer, reducer.sync) for reducer in ddp_reducers_of(model)]
    wrappers = attached.wrappers_of(model, search=not (groups or replicated))
    if not (groups or replicated or wrappers):
        reducers_of(model, "no_sync")
    for group, _ in groups:
        group.sync = (False, False)
    for reducer, _ in replicated:
        reducer.sync = False
    try:
        with contextlib.ExitStack() as stack:
            for ddp in wrappers:
                stack.enter_context(ddp.no_sync())
            yield
    finally:
        for group, flags in groups:
            group.sync = flags
        for reducer, flag in replicated:
            reducer.sync = flag


def reset(model: nn.Module) -> None:
    """Drop all of `model`'s gradients, reduced or not, and whatever a failed backward left behind.

    Every rank must call it, once. Under DDP and `replicate` it also completes the backward in which
    other ranks may be waiting for this one. They then get NaN for gradients.

    Args:
        model: The outermost module.

    Raises:
        TypeError: If `model` is no module.
        ValueError: If shardsync reduces nothing in `model`.
    """
    reducers = reducers_of(model, "reset")
    for group in groups_of(*model.modules()):
        group.abandon_iteration()
        for param in group.params():
            param.drop_gradient()
        if (trigger := trigger_of(group)) is not None:
            trigger.reset()
    for reducer in reducers:
        if isinstance(reducer, DDPReducer | attached.HookReducer):
            reducer.reset()
        if reducer.stepper is not None:
            reducer.stepper.begin_step()
    model.zero_grad()
