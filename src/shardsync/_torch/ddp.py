"""Stock DistributedDataParallel: its communication hook, and its reducer in C++."""

import gc
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from .modules import children_of


def running_ddp() -> DDP | None:
    """The wrapper whose forward is running, if one is."""
    return DDP._active_ddp_module


def _wrappers() -> list[DDP]:
    return [each for each in gc.get_objects() if issubclass(type(each), DDP)]


def ddp_around(model: nn.Module) -> DDP | None:
    """The wrapper of `model`, if it has one. Slow."""
    return next((ddp for ddp in _wrappers() if children_of(ddp).get("module") is model), None)


def ddp_with_hook_state(state: object) -> DDP | None:
    """The wrapper whose communication hook has `state`. Slow, but a hook is not told."""
    hooked = ((ddp, each) for ddp in _wrappers() for _, each in vars(ddp).get("_comm_hooks", ()))
    return next((ddp for ddp, each in hooked if each is state), None)


def divides_by_active_ranks(ddp: DDP) -> bool:
    """Whether `join(divide_by_initial_world_size=False)` holds. DDP leaves that to its hook."""
    return ddp._join_config.enable and not ddp._divide_by_initial_world_size


def comm_hook_of(ddp: DDP) -> tuple[str, object]:
    """The name of the hook in force, if any, and its state. A copy lists hooks that it has lost."""
    name = ddp._get_ddp_logging_data().get("comm_hook", "") if vars(ddp).get("logger") else ""
    return name, ddp._comm_hooks[-1][1] if name and ddp._comm_hooks else None


def why_no_hook(ddp: DDP) -> str:
    """What keeps a communication hook from serving `ddp`, other than another hook."""
    if ddp._delay_all_reduce_all_params:
        return "delays the all-reduce of every parameter"
    if ddp._use_python_reducer:
        return "uses torch.compile's Python reducer"
    if any(hasattr(p, "_in_backward_optimizers") for p in ddp._module_parameters):
        return "steps its optimiser in backward"
    return ""


def reduced_by(ddp: DDP) -> list[torch.Tensor]:
    """The parameters that were trainable at wrapping, and those that it was told to leave alone."""
    named = list(ddp.module.named_parameters())
    others = [p for name, p in named if name in ddp.parameters_to_ignore]
    known = [p for p in ddp._module_parameters if p.requires_grad]
    if len(known) == len(ddp._build_params_for_reducer()[0]) == _count(ddp):
        return [*known, *others]
    buckets = ddp.reducer._get_zeros_like_grad_buckets()  # costs memory, so only after a change
    return [*(p for bucket in buckets for p in bucket.parameters()), *others]


def _count(ddp: DDP) -> int:
    return ddp._get_ddp_logging_data()["num_parameter_tensors"]


def may_be_accumulating(ddp: DDP) -> bool:
    """Whether its reducer may hold the only record of what `no_sync` steps have used."""
    held = any(p.grad is not None for p in ddp._module_parameters)
    return ddp.find_unused_parameters and not ddp.require_forward_param_sync and held


def renew_reducer(ddp: DDP, finish_backward: bool) -> None:
    """Give `ddp` a reducer without a hook, as unpickling does. A hook cannot be removed.

    With `finish_backward` the old one stays until the next forward, for a backward that is due.
    """
    old = ddp.reducer
    if finish_backward:
        _Retirement(old, ddp)
    else:
        old._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    ddp._comm_hooks, ddp._has_rebuilt_buckets = [], False
    if vars(ddp).get("_require_manual_backward_finalization"):
        ddp.require_manual_backward_finalization = True  # type: ignore[misc]
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()  # type: ignore[union-attr]


def abandon_backward(ddp: DDP) -> None:
    ddp.reducer._reset_state()


class _Retirement:
    """A forward pre-hook that lets a replaced reducer go. In a copy of the model it has none."""

    def __init__(self, reducer: Any = None, ddp: DDP | None = None) -> None:
        self._reducer, self._handle = reducer, ddp and ddp.register_forward_pre_hook(self)

    def __call__(self, module: nn.Module, args: object) -> None:
        if self._handle:
            self._reducer._remove_autograd_hooks()
            self._handle.remove()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Retirement, ()


class HookedDDP:
    """Stock DDP for a model that is called directly, and not through its wrapper `ddp`."""

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup, buffers: bool, **options: Any
    ) -> None:
        renamed = "forward_sync_buffers" in inspect.signature(DDP).parameters
        options["forward_sync_buffers" if renamed else "broadcast_buffers"] = buffers
        self.ddp = DDP(model, process_group=group, init_sync=False, **options)
        self._handles = [
            model.register_forward_pre_hook(lambda *_: self.ddp._pre_forward() and None),
            model.register_forward_hook(lambda _, __, output: self.ddp._post_forward(output)),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.ddp._remove_autograd_hooks()
