"""Stock DistributedDataParallel: its communication hook, and its reducer in C++."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.hooks import unserializable_hook

from .heap import instances
from .modules import children_of
from .version import require

# The attributes that every DDP must have, and those of one that has built its reducer.
_NAMES = """_delay_all_reduce_all_params _join_config _module_parameters _use_python_reducer
    require_forward_param_sync"""
_NAMES_WITH_REDUCER = "_comm_hooks _has_rebuilt_buckets logger reducer"


def check_names(ddp: DDP) -> None:
    """Raise a RuntimeError unless `ddp` has the attributes that this file reads and writes."""
    require(ddp, _NAMES)
    if not ddp._delay_all_reduce_all_params:
        require(ddp, _NAMES_WITH_REDUCER)
    if ddp.static_graph:
        require(ddp, "_static_graph_delay_allreduce_enqueued")


def running_ddp() -> DDP | None:
    """The wrapper whose forward is running, if one is."""
    return DDP._active_ddp_module


def ddp_around(model: nn.Module) -> DDP | None:
    """The wrapper of `model`, if it has one.

    A module has no reference to its wrapper, so a first call searches the heap. It also has torch
    report every later wrapping, so that `no_sync` on a bare module does not search at each step.
    """
    _note_later_wrappers()
    known = _wrappers.get(model)
    if known is None or ((ddp := known()) is not None and ddp.module is not model):
        found = (ddp for ddp in instances(DDP) if children_of(ddp).get("module") is model)
        ddp = next(found, None)
        _wrappers[model] = (lambda: None) if ddp is None else weakref.ref(ddp)
    return ddp


_wrappers: "weakref.WeakKeyDictionary[nn.Module, Callable[[], DDP | None]]" = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def _note_later_wrappers() -> None:
    def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "module" and isinstance(parent, DDP) and child is not None:
            _wrappers[child] = weakref.ref(parent)

    register_module_module_registration_hook(note)


def ddp_with_hook_state(state: object) -> DDP | None:
    """The wrapper whose communication hook has `state`.

    It searches the heap, which is slow, because DDP does not pass itself to its hook.
    """
    hooked = ((ddp, each) for ddp in instances(DDP) for _, each in vars(ddp).get("_comm_hooks", ()))
    return next((ddp for ddp, each in hooked if each is state), None)


def is_joining(ddp: DDP) -> bool:
    """Whether ranks that have run out of data may be calling the hook outside any backward."""
    return ddp._join_config.enable


def finalized_manually(ddp: DDP) -> bool:
    """Whether the user, and not the end of backward, makes `ddp` wait for its buckets."""
    return vars(ddp).get("_require_manual_backward_finalization", False)


def divides_by_active_ranks(ddp: DDP) -> bool:
    """Whether `join(divide_by_initial_world_size=False)` holds. DDP leaves that to its hook."""
    return ddp._join_config.enable and not ddp._divide_by_initial_world_size


def comm_hook_of(ddp: DDP) -> tuple[str, object]:
    """The name and state of `ddp`'s communication hook, or ("", None) if it has none.

    The name comes from DDP's logger. `_comm_hooks` alone would mislead, since a copy of a DDP still
    lists the hooks that it has lost.
    """
    name = ddp._get_ddp_logging_data().get("comm_hook", "") if vars(ddp).get("logger") else ""
    return name, ddp._comm_hooks[-1][1] if name and ddp._comm_hooks else None


def why_no_hook(ddp: DDP) -> str:
    """Why `ddp` cannot use a communication hook, or an empty string if it can."""
    if ddp._delay_all_reduce_all_params:
        return "delays the all-reduce of every parameter"
    if ddp._use_python_reducer:
        return "uses torch.compile's Python reducer"
    if any(hasattr(p, "_in_backward_optimizers") for p in ddp._module_parameters):
        return "steps its optimiser in backward"
    return ""


def reduced_by(ddp: DDP) -> list[torch.Tensor]:
    """The parameters that `ddp` reduces: those that were trainable when it was built."""
    known, count = ddp._module_parameters, ddp._get_ddp_logging_data()["num_parameter_tensors"]
    if len(known) == count:
        return list(known)
    try:
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
    except RuntimeError:  # a sparse or lazily allocated bucket has no tensor yet
        trainable = [parameter for parameter in known if parameter.requires_grad]
        if len(trainable) != count:
            raise RuntimeError(
                "parameters were frozen or thawed after wrapping in DDP, which cannot yet say "
                "which it reduces. Run a backward first."
            ) from None
        return trainable
    return [parameter for bucket in buckets for parameter in bucket.parameters()]


def may_be_accumulating(ddp: DDP) -> bool:
    """Whether only `ddp`'s reducer may know which parameters were used under `no_sync`."""
    held = any(p.grad is not None for p in ddp._module_parameters)
    return ddp.find_unused_parameters and not ddp.require_forward_param_sync and held


def renew_reducer(ddp: DDP, finish_backward: bool) -> None:
    """Remove `ddp`'s communication hook, by building a new reducer as unpickling does.

    DDP has no other way to remove one. With `finish_backward`, the old reducer keeps its autograd
    hooks until the next forward, in case a backward is still due.
    """
    old, reduced = ddp.reducer, set(map(id, reduced_by(ddp)))
    if finish_backward:
        _AtNextForward(ddp, old._remove_autograd_hooks)
    else:
        old._remove_autograd_hooks()
    with contextlib.ExitStack() as stack:
        for parameter in ddp.module.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(id(parameter) in reduced)
        parameters, sparse = ddp._build_params_for_reducer()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    ddp._comm_hooks, ddp._has_rebuilt_buckets = [], False
    if finalized_manually(ddp):
        ddp.require_manual_backward_finalization = True  # type: ignore[misc]
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()  # type: ignore[union-attr]


def free_old_reducers(ddp: DDP) -> None:
    """Do what `renew_reducer` has left for the next forward, once a whole step has run since.

    That is needed if nothing calls the wrapper itself, as under torch's composable `replicate`.
    """
    for hook in list(ddp._forward_pre_hooks.values()):
        if isinstance(hook, _AtNextForward):
            hook(ddp, ())


def empty_buckets(ddp: DDP) -> list[dist.GradBucket]:
    """New buckets like those that `ddp` sends. There are none if it has a sparse one."""
    try:
        return ddp.reducer._get_zeros_like_grad_buckets()
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return []


def match_unused_parameters(ddp: DDP) -> None:
    """Take part in the all-reduce by which ranks that finish a backward find unused parameters."""
    if ddp.find_unused_parameters and not ddp.static_graph:
        ddp.process_group.allreduce(ddp.reducer._get_local_used_map()).wait()


def abandon_backward(ddp: DDP) -> None:
    """Let `ddp` start the next step alike on every rank, wherever each has stopped."""
    ddp.reducer._reset_state()
    ddp.require_forward_param_sync = True


def forbid_backward(ddp: DDP, reason: str) -> None:
    """Make any backward raise `reason` until the next forward.

    A new reducer has not seen the last forward, and would let its backward pass unreduced.
    """

    @unserializable_hook
    def refuse(_: torch.Tensor) -> None:
        raise RuntimeError(reason)

    hooks = contextlib.ExitStack()
    for parameter in ddp._module_parameters:
        if parameter.requires_grad:
            hooks.callback(parameter.register_hook(refuse).remove)
    # On both, since either may be called alone. A scripted module takes no hooks.
    for module in (ddp, ddp.module):
        if not isinstance(module, torch.jit.ScriptModule):
            _AtNextForward(module, hooks.close)


class _AtNextForward:
    """A forward pre-hook that calls `action` once. In a copy of the module it does nothing."""

    def __init__(self, module: nn.Module | None = None, action: Callable[[], object] = int) -> None:
        self._action = action
        self._handle = None if module is None else module.register_forward_pre_hook(self)

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: object) -> None:
        if self._handle is not None:
            self._action()
            self._handle.remove()
            self._action = int  # what it holds is freed here, where no finalizer gets compiled

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _AtNextForward, ()


class HookedDDP:
    """Runs stock DDP through forward hooks on `model`, so that callers need not use the wrapper.

    `compare` uses it to run a replicated model's step under stock DDP.
    """

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup, buffers: bool, **options: Any
    ) -> None:
        renamed = "forward_sync_buffers" in inspect.signature(DDP).parameters
        options["forward_sync_buffers" if renamed else "broadcast_buffers"] = buffers
        self.ddp = DDP(model, process_group=group, init_sync=False, **options)
        self.called = False
        self._handles = [
            model.register_forward_pre_hook(self._before_forward),
            model.register_forward_hook(lambda _, __, output: self.ddp._post_forward(output)),
        ]

    def _before_forward(self, *_: object) -> None:
        self.called = True
        self.ddp._pre_forward()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.ddp._remove_autograd_hooks()
