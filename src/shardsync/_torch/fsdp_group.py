"""One of FSDP2's parameter groups, and how shardsync takes over its reduction: torch 2.11 to 2.16.

shardsync replaces a parameter group's `post_backward`, and listens to a few other methods. It does
so with attributes on that group alone, so a model that did not opt in runs torch's code unchanged.
All-gather, prefetch, resharding and checkpoints stay torch's.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

from .fsdp_param import FOLLOWS_GRAD_DTYPE, ShardedParam
from .version import require

# The attributes that must exist. Assigning to one that torch has renamed would raise no error.
_GROUP_NAMES = """post_backward pre_backward pre_forward finalize_backward reshard fsdp_params
    unshard wait_for_unshard mesh_info comm_ctx reduce_grads all_reduce_grads reshard_after_backward
    gradient_divide_factor _training_state _all_reduce_hook _all_reduce_hook_stream
    _reduce_scatter_comm _all_gather_result _post_forward_indices _module_fqn"""
_STATE_NAMES = "_training_state _state_ctx _comm_ctx _register_pre_backward_hook _modules"
_DEFAULT_COMMS = (
    type(None),
    _fsdp_collectives.DefaultReduceScatter,
    getattr(_fsdp_collectives, "DefaultAllReduce", None),
)
# These reduce as the default does, and differ only in the memory that they allocate.
_ALLOCATING_COMMS = ("SymmMemReduceScatter", "ProcessGroupAllocReduceScatter")
_DEFAULT_INPUT_FN = getattr(_fsdp_collectives, "_default_reduce_scatter_input_fn", None)

untyped: Callable[[], Any] = getattr(dist, "_spmd_no_typecheck", contextlib.nullcontext)


def _groups_of_state(state: Any) -> list["ParamGroup"]:
    if hasattr(state, "_fsdp_param_groups"):
        found = state._fsdp_param_groups
    else:  # torch 2.11 has at most one
        require(state, "_fsdp_param_group")
        found = [state._fsdp_param_group] if state._fsdp_param_group else []
    return [ParamGroup(state, group) for group in found]


def states_of(*modules: nn.Module) -> list[object]:
    """`ParamGroup.module` for each of these that is sharded, each once."""
    return list({m._get_fsdp_state(): 0 for m in modules if isinstance(m, FSDPModule)})


def groups_of(*modules: nn.Module) -> list["ParamGroup"]:
    """The parameter groups of exactly these modules, each once."""
    return [group for state in states_of(*modules) for group in _groups_of_state(state)]


class GroupHooks(Protocol):
    """The methods that a parameter group calls once shardsync is installed, in a step's order.

    `Trigger` in `_fsdp/trigger.py` implements and documents them.
    """

    @property
    def keeps_dtypes(self) -> bool:
        """Whether autograd is to leave gradients' dtypes alone in a backward that does not sync."""

    def before_forward(self) -> None: ...
    def note_inputs(self, inputs: object) -> None: ...
    def hidden_outputs(self, output: object) -> list[torch.Tensor]: ...
    def before_backward(self) -> None: ...
    def after_backward(self, *unused: object) -> None: ...
    def wait(self) -> None: ...
    def reset(self) -> None: ...


class Settings(NamedTuple):
    """What `FSDPModule.set_*` can change between two backward passes."""

    # From `set_requires_gradient_sync` and `set_requires_all_reduce`.
    reduce: bool
    all_reduce: bool
    divide_factor: float | None
    # Whether unused parameters get a zero gradient, from `set_reduce_scatter_unused_params`.
    fill_unused: bool
    hook: Callable[[torch.Tensor], None] | None
    # How many modules' reductions may be in flight at once.
    buffers: int
    scatter_comm: Any  # what the user has set in place of the default reduce-scatter, or None
    replicas_comm: Any  # and in place of HSDP's all-reduce

    @property
    def custom_setter(self) -> str:
        """The setter by which the user has replaced a collective itself, or an empty string."""
        if type(self.scatter_comm).__name__ not in ("NoneType", *_ALLOCATING_COMMS):
            return "set_custom_reduce_scatter"
        return "" if self.replicas_comm is None else "set_custom_all_reduce"


class ParamGroup:
    """A view of one `FSDPParamGroup` and the state of its module."""

    def __init__(self, state: Any, inner: Any) -> None:
        require(state, _STATE_NAMES)
        require(inner, _GROUP_NAMES)
        if FOLLOWS_GRAD_DTYPE:
            require(inner, "_post_backward_pending _set_unsharded_grad_dtypes")
        self._state, self._inner = state, inner
        self._phase = type(inner._training_state)
        self.key = id(inner)
        self.device: torch.device = inner.device
        self.streams: Any = inner.device_handle  # torch.cuda, torch.cpu, ...

    # What is there

    @property
    def name(self) -> str:
        return self._inner._module_fqn or type(self._state._modules[0]).__name__

    @property
    def hooks(self) -> GroupHooks | None:
        """What has been installed, if anything."""
        return vars(self._inner).get("_shardsync")

    @property
    def shared(self) -> object:
        """An object that all groups under one root share, once the root has run."""
        return self._inner.comm_ctx

    @property
    def module(self) -> object:
        """An object that identifies the `fully_shard` call that made this group."""
        return self._state

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        """The modules that were passed to that `fully_shard` call."""
        return self._state._modules

    @property
    def root_modules(self) -> tuple[nn.Module, ...]:
        """The outermost sharded modules around this group, once they have run."""
        return (self._state._state_ctx.all_states or [self._state])[0]._modules

    def params(self) -> list[ShardedParam]:
        return [ShardedParam(param) for param in self._inner.fsdp_params]

    def relatives(self) -> list["ParamGroup"]:
        """All groups under the same root."""
        states = self._state._state_ctx.all_states or [self._state]
        return [group for state in states for group in _groups_of_state(state)]

    def data_group(self, kind: str) -> tuple[DeviceMesh, int, dist.ProcessGroup] | None:
        """The mesh, dimension and group over which parameters are `shard`ed or `replicate`d."""
        info = self._inner.mesh_info
        dim = getattr(info, f"{kind}_mesh_dim")
        return None if dim is None else (info.mesh, dim, getattr(info, f"{kind}_process_group"))

    def settings(self) -> Settings:
        """The settings as they are now. Raises if `set_reduce_scatter_input_fn` has been used."""
        fields = vars(self._inner)
        if fields.get("_prepare_reduce_scatter_inputs") not in (None, _DEFAULT_INPUT_FN):
            raise NotImplementedError(
                f"set_reduce_scatter_input_fn was called on {self.name}, but shardsync packs that "
                "module's gradients itself. Remove the call, or shardsync.detach that module."
            )
        inner, replicas = self._inner, fields.get("_all_reduce_comm")
        return Settings(
            inner.reduce_grads,
            inner.all_reduce_grads,
            inner.gradient_divide_factor,
            getattr(inner, "reduce_scatter_unused_params", False),
            inner._all_reduce_hook,
            getattr(inner, "reduce_scatter_max_input_buffers", 1),
            None if type(scatter := inner._reduce_scatter_comm) in _DEFAULT_COMMS else scatter,
            None if type(replicas) in _DEFAULT_COMMS else replicas,
        )

    def scatter_group(self) -> dist.ProcessGroup:
        return self._inner._reduce_scatter_process_group

    def side_streams(self) -> tuple[Any, Any]:
        """FSDP2's reduce-scatter stream, and its stream for HSDP's all-reduce or a hook."""
        shared = self._inner.comm_ctx
        second = self._inner._all_reduce_hook_stream or shared.all_reduce_stream
        return shared.reduce_scatter_stream, second

    @property
    def last_backward(self) -> bool:
        """Whether `.grad` must be ready when this backward ends."""
        return self._state._state_ctx.is_last_backward and not self.finalized_manually

    @property
    def finalized_manually(self) -> bool:
        """Whether a backward has begun that only the user's `finalize_backward` will end."""
        return bool(getattr(self._state._state_ctx, "manual_backward_finalization_active", False))

    def backward_unfinished(self) -> bool:
        """Whether a backward has begun and FSDP2's final callback for it has not run."""
        return self._state._state_ctx.post_backward_final_callback_queued

    @property
    def was_gathered(self) -> bool:
        """Whether the parameters have ever been unsharded."""
        return any("_unsharded_param" in vars(param) for param in self._inner.fsdp_params)

    @property
    def sharded(self) -> bool:
        """Whether the modules hold the sharded parameters, and no gathered copy is kept."""
        return self._inner.is_sharded

    @property
    def resharded_after_forward(self) -> bool:
        """Whether a forward awaits its backward, and the modules hold the sharded parameters."""
        return bool(self._inner._post_forward_indices) and not self._inner.is_unsharded

    def holds_partial_sum(self) -> bool:
        """Whether stock FSDP2 holds a reduce-scatter's result that still awaits its all-reduce."""
        return self._inner._partial_reduce_output is not None

    def owns(self, node: object) -> bool:
        """Whether `node` is the autograd node that ends one of this group's forward calls."""
        return getattr(node, "param_group", None) is self._inner

    @property
    def sync(self) -> tuple[bool, bool]:
        """Whether the next backward reduce-scatters, and whether it all-reduces over replicas."""
        return self._inner.reduce_grads, self._inner.all_reduce_grads

    @sync.setter
    def sync(self, flags: tuple[bool, bool]) -> None:
        self._inner.reduce_grads, self._inner.all_reduce_grads = flags

    # What is changed

    def end_backward(self) -> None:
        """Do what torch's `post_backward` does besides reducing: note the state, and reshard."""
        self._inner._training_state = self._phase.POST_BACKWARD
        # torch leaves the module in PRE_BACKWARD, and then sets no hooks if reentrant checkpointing
        # runs it again. That call's gradient would never be reduced.
        if self._state._training_state is self._phase.PRE_BACKWARD:
            self._state._training_state = self._phase.IDLE
        if self._inner.reshard_after_backward:
            self._inner.reshard()

    def set_pending(self, pending: bool) -> None:
        """Tell torch whether `finalize_backward` must call `post_backward` again."""
        if FOLLOWS_GRAD_DTYPE:
            self._inner._post_backward_pending = pending

    def restore_grad_dtypes(self) -> None:
        """Let autograd cast to the reduce dtype again, and widen the gradients that it has not."""
        if hasattr(self._inner, "_restore_unsharded_grad_dtypes"):
            self._inner._restore_unsharded_grad_dtypes()
        elif FOLLOWS_GRAD_DTYPE:  # torch 2.15
            self._inner._set_unsharded_grad_dtypes(defer_upcast=False)

    def defer_upcasts(self) -> None:
        """Keep autograd from widening this backward's gradients.

        Only torch 2.15 needs this. From 2.16, torch decides it in forward, on every rank.
        """
        if FOLLOWS_GRAD_DTYPE and not hasattr(self._inner, "_restore_unsharded_grad_dtypes"):
            self._inner._set_unsharded_grad_dtypes(defer_upcast=True)

    def rest(self) -> None:
        """Mark the group as idle, as torch does when backward ends."""
        self._inner._training_state = self._phase.IDLE

    def install(self, reducer: GroupHooks) -> None:
        """Route this group's forward and backward through `reducer`, by instance attributes."""
        inner, state, stock = self._inner, self._state, type(self._inner)
        # Skip torch's slow wrapper around `pre_backward`. It only disables the compiler, which the
        # caller has done already.
        unwrapped_pre_backward = inspect.unwrap(stock.pre_backward)

        def pre_forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
            reducer.before_forward()
            inputs = stock.pre_forward(inner, module, args, kwargs)
            reducer.note_inputs(inputs)
            return inputs

        def pre_backward(*args: Any) -> None:
            reducer.before_backward()
            unwrapped_pre_backward(inner, *args)

        def finalize_backward() -> None:
            stock.finalize_backward(inner)
            reducer.wait()

        def reset_iter_state() -> None:
            stock._reset_iter_state(inner)
            reducer.reset()

        def set_unsharded_grad_dtypes(*args: Any, **kwargs: Any) -> None:
            # torch makes autograd widen the gradients of a backward that does not sync.
            syncs = inner.reduce_grads
            inner.reduce_grads = syncs or reducer.keeps_dtypes
            try:
                stock._set_unsharded_grad_dtypes(inner, *args, **kwargs)
            finally:
                inner.reduce_grads = syncs

        def register_pre_backward_hook(output: Any) -> Any:
            # With per-parameter meshes, one module has several groups and only one such method.
            register = type(state)._register_pre_backward_hook
            found = (group.hooks.hidden_outputs(output) for group in siblings if group.hooks)
            if hidden := next(filter(None, found), None):
                register(state, hidden)
            return register(state, output)

        siblings = _groups_of_state(state)
        vars(inner).update(
            _shardsync=reducer,
            pre_forward=pre_forward,
            pre_backward=pre_backward,
            post_backward=torch.compiler.disable(reducer.after_backward),
            finalize_backward=finalize_backward,
        )
        if hasattr(stock, "_reset_iter_state"):
            inner._reset_iter_state = reset_iter_state
        if FOLLOWS_GRAD_DTYPE:
            inner._set_unsharded_grad_dtypes = set_unsharded_grad_dtypes
        state._register_pre_backward_hook = register_pre_backward_hook

    def time_gathers(self, waiting: Callable[[], Any] | None) -> None:
        """Run each all-gather, and each wait for one, inside `waiting()`. None ends that."""
        inner = self._inner

        def timed(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with waiting():  # type: ignore[misc]
                stock(inner, *args, **kwargs)

        for name in ("unshard", "wait_for_unshard"):
            vars(inner).pop(name, None)
            if waiting is not None:
                vars(inner)[name] = functools.partial(timed, getattr(type(inner), name))

    def uninstall(self) -> None:
        """Undo `install` and `time_gathers`."""
        self.time_gathers(None)
        names = "_shardsync pre_forward pre_backward post_backward finalize_backward"
        for name in (*names.split(), "_reset_iter_state", "_set_unsharded_grad_dtypes"):
            vars(self._inner).pop(name, None)
        if not any(group.hooks for group in _groups_of_state(self._state)):
            vars(self._state).pop("_register_pre_backward_hook", None)

    def abandon_iteration(self) -> None:
        """Return torch's own state to idle. torch 2.13 can do this for a root module only."""
        inner, state, shared = self._inner, self._state, self._inner.comm_ctx
        self.streams.synchronize()  # so that whatever is in flight can simply be dropped
        if inner._all_gather_result and inner._all_gather_result.all_gather_work:
            inner._all_gather_result.all_gather_work.wait()
        inner._all_gather_result = inner._partial_reduce_output = None
        inner._post_forward_indices.clear()
        self.rest()
        inner.reshard()
        for each in state._state_ctx.all_states:
            each._training_state = self._phase.IDLE
            each._modules_to_run_forward.clear()
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        if FOLLOWS_GRAD_DTYPE:
            self.set_pending(False)
            self.restore_grad_dtypes()
            state._state_ctx.manual_backward_finalization_active = None
            state._state_ctx.gradient_reduction_pending = False
            shared.active_gradient_reduction = None
        if hasattr(shared, "post_forward_order"):
            shared.post_forward_order.clear()
            shared.all_gather_state = None

    def wrap_reduction(self, wrapper: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
        """Wrap whichever `post_backward` is in place, to measure it."""
        self._inner.post_backward = wrapper(self._inner.post_backward)
