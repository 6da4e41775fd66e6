"""Every private name of FSDP2 that shardsync relies on, for torch 2.11 to 2.16.

shardsync replaces a parameter group's `post_backward`, and listens to a few other methods. It does
so with attributes on that group alone, so a model that did not opt in runs torch's code unchanged.
All-gather, prefetch, resharding and checkpoints stay torch's.
"""

import contextlib
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor

from .._core.axis import Axis, axis_name
from .._core.entry import Placed
from .._core.version import require

# From 2.15, gradients accumulate in the unsharded `.grad`, and follow their `grad_dtype`.
_FOLLOWS_GRAD_DTYPE = hasattr(FSDPParam, "unsharded_grad_dtype")

# Names that are written or replaced would not fail by themselves if torch had moved them.
_GROUP_NAMES = """post_backward pre_backward pre_forward finalize_backward reshard fsdp_params
    mesh_info comm_ctx reduce_grads all_reduce_grads reshard_after_backward
    gradient_divide_factor _training_state _all_reduce_hook _all_reduce_hook_stream
    _reduce_scatter_comm _all_gather_result _post_forward_indices _module_fqn"""
_STATE_NAMES = "_training_state _state_ctx _comm_ctx _register_pre_backward_hook _modules"
_PARAM_NAMES = """sharded_param unsharded_accumulated_grad fsdp_placement padded_sharded_param_size
    offload_to_cpu pin_memory is_dtensor _sharding_spec _orig_size _module_info _param_fqn
    mp_policy"""
_SETTERS = {
    "DefaultReduceScatter": None,
    "SymmMemReduceScatter": "set_symm_mem_for_comm",
    "ProcessGroupAllocReduceScatter": "set_allocate_memory_from_process_group_for_comm",
}
_DEFAULT_INPUT_FN = getattr(_fsdp_collectives, "_default_reduce_scatter_input_fn", None)
_NOT_GATHERED = SimpleNamespace(grad=None)  # for a parameter that has never been unsharded

untyped: Callable[[], Any] = getattr(dist, "_spmd_no_typecheck", contextlib.nullcontext)


def _groups_of_state(state: Any) -> list["Group"]:
    if hasattr(state, "_fsdp_param_groups"):
        found = state._fsdp_param_groups
    else:  # torch 2.11 has at most one
        require(state, "_fsdp_param_group")
        found = [state._fsdp_param_group] if state._fsdp_param_group else []
    return [Group(state, group) for group in found]


def groups_of(*modules: nn.Module) -> list["Group"]:
    """The parameter groups of exactly these modules, each once."""
    states = {m._get_fsdp_state(): 0 for m in modules if isinstance(m, FSDPModule)}
    return [group for state in states for group in _groups_of_state(state)]


class Settings(NamedTuple):
    """What `FSDPModule.set_*` can change between two backward passes."""

    reduce: bool
    all_reduce: bool
    divide_factor: float | None
    fill_unused: bool
    hook: Callable[[torch.Tensor], None] | None
    buffers: int


class Param:
    def __init__(self, inner: Any) -> None:
        require(inner, _PARAM_NAMES)
        self._inner, self._fields = inner, vars(inner)
        info = inner._module_info
        self.places: list[tuple[nn.Module, str]] = [
            (info.module, info.param_name),
            *zip(info.shared_modules, info.shared_param_names),
        ]
        self.shape = tuple(inner._orig_size)
        self.dim: int = inner.fsdp_placement.dim
        self.padded_shape: torch.Size = inner.padded_sharded_param_size
        self.offloaded: bool = inner.offload_to_cpu
        self.pinned: bool = inner.pin_memory
        self.placed = None
        if inner.is_dtensor:
            spec = getattr(inner, "_unsharded_dtensor_spec", None) or inner._tp_spec
            data_axes = getattr(inner, "_dp_dim_indices", ())
            self.placed = Placed(spec.mesh, spec.placements, tuple(spec.shape), data_axes)
        self._typed = getattr(inner, "is_spmd_types", False)

    @property
    def name(self) -> str:
        return self._inner._param_fqn or self.places[0][1]

    @property
    def sharded(self) -> nn.Parameter:
        return self._inner.sharded_param

    @property
    def trainable(self) -> bool:
        """As autograd sees it."""
        return self._fields.get("_unsharded_param", self._inner.sharded_param).requires_grad

    @property
    def compute_dtype(self) -> torch.dtype:
        stored = self.sharded.dtype
        return (self._inner.mp_policy.param_dtype or stored) if stored.is_floating_point else stored

    @property
    def reduce_dtype(self) -> torch.dtype | None:
        """What the installed torch would reduce in. None is whatever the gradient has."""
        default = self.sharded.grad_dtype if _FOLLOWS_GRAD_DTYPE else self.compute_dtype
        return self._inner.mp_policy.reduce_dtype or default

    @property
    def unsharded_grad_dtype(self) -> torch.dtype | None:
        """What autograd casts this backward's gradient to. None is no cast."""
        unsharded = self._fields.get("_unsharded_param")
        return self.compute_dtype if unsharded is None else unsharded.grad_dtype

    def to_dtensor(self, shard: torch.Tensor) -> DTensor:
        if shard.numel() == 0:  # FSDP2 has its own idea of an empty shard's shape
            shard = shard.view(self._inner.sharded_size)
        if shard.dtype != self._inner.sharded_param.dtype:
            return self._inner.to_sharded_dtensor(shard)
        # `__init__` sets nothing, and takes longer than the rest of a parameter's reduction.
        return DTensor.__new__(DTensor, shard, self._inner._sharding_spec, requires_grad=False)

    def holds_gradient(self) -> bool:
        fresh = self._fields.get("_unsharded_param", _NOT_GATHERED).grad
        return fresh is not None or self._fields.get("unsharded_accumulated_grad") is not None

    def gradient(self) -> torch.Tensor | None:
        """All that has arrived since the last reduction. It stays here until `drop_gradient`."""
        gradient = self._merge()
        if self._typed and gradient is not None and self.placed is not None:
            mesh, _, shape, _ = self.placed
            stride = torch.empty(shape, device="meta").stride()
            placements = self._inner._spmd_grad_placements
            return DTensor.from_local(gradient, mesh, placements, shape=shape, stride=stride)  # type: ignore[arg-type]
        return gradient

    def keep_gradient(self) -> None:
        """Accumulate in the reduce dtype, where torch does, so that `detach` loses nothing."""
        if _FOLLOWS_GRAD_DTYPE:
            return  # `Group.restore_grad_dtypes` widens it in place
        gradient = self._merge()
        if gradient is not None and gradient.dtype != self.reduce_dtype:
            self.drop_gradient()
            self._inner.unsharded_accumulated_grad = gradient.to(self.reduce_dtype)

    def drop_gradient(self) -> None:
        if not _FOLLOWS_GRAD_DTYPE:
            self._inner.unsharded_accumulated_grad = None
        self._fields.get("_unsharded_param", _NOT_GATHERED).grad = None

    def _merge(self) -> torch.Tensor | None:
        kept = self._fields.get("unsharded_accumulated_grad")
        fresh = self._fields.get("_unsharded_param", _NOT_GATHERED).grad
        if kept is None or fresh is None:
            return fresh if kept is None else kept
        if kept.is_sparse:
            kept = self._inner.unsharded_accumulated_grad = kept.to_dense()
        kept += fresh
        self._inner._unsharded_param.grad = None
        return kept


class Group:
    """A view of one `FSDPParamGroup` and the state of its module."""

    def __init__(self, state: Any, inner: Any) -> None:
        require(state, _STATE_NAMES)
        require(inner, _GROUP_NAMES)
        if _FOLLOWS_GRAD_DTYPE:
            require(inner, "_post_backward_pending _set_unsharded_grad_dtypes")
        self._state, self._inner = state, inner
        self._phase = type(inner._training_state)
        self.device: torch.device = inner.device
        self.streams: Any = inner.device_handle  # torch.cuda, torch.cpu, ...

    # What is there

    @property
    def name(self) -> str:
        return self._inner._module_fqn or type(self._state._modules[0]).__name__

    @property
    def reducer(self) -> Any:
        return vars(self._inner).get("_shardsync")

    @property
    def shared(self) -> Any:
        """An object that all groups under one root share, once the root has run."""
        return self._inner.comm_ctx

    @property
    def module(self) -> object:
        """The same for all groups of one `fully_shard` call."""
        return self._state

    def params(self) -> list[Param]:
        return [Param(param) for param in self._inner.fsdp_params]

    def family(self) -> list["Group"]:
        """All groups under the same root."""
        states = self._state._state_ctx.all_states or [self._state]
        return [group for state in states for group in _groups_of_state(state)]

    def axes(self) -> tuple[Axis | None, Axis | None]:
        """The axis that parameters are sharded over, and the one they are replicated over."""
        info = self._inner.mesh_info

        def axis(kind: str, dim: int | None, default: str) -> Axis | None:
            if dim is None:
                return None
            name = axis_name(info.mesh, dim, default)
            return Axis(name, getattr(info, f"{kind}_process_group"), self.device)

        shard = axis("shard", info.shard_mesh_dim, "dp")
        return shard, axis("replicate", info.replicate_mesh_dim, "replicate")

    def settings(self) -> Settings:
        inner = self._inner
        setter = _SETTERS.get(
            type(inner._reduce_scatter_comm).__name__, "set_custom_reduce_scatter"
        )
        if type(vars(inner).get("_all_reduce_comm")).__name__ not in (
            "NoneType",
            "DefaultAllReduce",
        ):
            setter = "set_custom_all_reduce"
        if vars(inner).get("_prepare_reduce_scatter_inputs") not in (None, _DEFAULT_INPUT_FN):
            setter = "set_reduce_scatter_input_fn"
        if setter:
            raise NotImplementedError(
                f"{setter} was called on {self.name}, but shardsync does that module's "
                "reduction itself. Remove the call, or shardsync.detach that module."
            )
        return Settings(
            inner.reduce_grads,
            inner.all_reduce_grads,
            inner.gradient_divide_factor,
            getattr(inner, "reduce_scatter_unused_params", False),
            inner._all_reduce_hook,
            getattr(inner, "reduce_scatter_max_input_buffers", 1),
        )

    def scatter_group(self) -> dist.ProcessGroup:
        return self._inner._reduce_scatter_process_group

    def side_streams(self) -> tuple[Any, Any]:
        """For the reduce-scatter, and for HSDP's all-reduce or the user's hook."""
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
        return self._state._state_ctx.post_backward_final_callback_queued

    def holds_partial_sum(self) -> bool:
        return self._inner._partial_reduce_output is not None

    def owns(self, node: Any) -> bool:
        """Whether `node` is the autograd node that ends one of this group's forward calls."""
        return getattr(node, "param_group", None) is self._inner

    @property
    def sync(self) -> tuple[bool, bool]:
        return self._inner.reduce_grads, self._inner.all_reduce_grads

    @sync.setter
    def sync(self, flags: tuple[bool, bool]) -> None:
        self._inner.reduce_grads, self._inner.all_reduce_grads = flags

    # What is changed

    def end_backward(self) -> None:
        """`post_backward`'s bookkeeping."""
        self._inner._training_state = self._phase.POST_BACKWARD
        # torch leaves the module in PRE_BACKWARD, and then sets no hooks if reentrant checkpointing
        # runs it again. That call's gradient would never be reduced.
        if self._state._training_state is self._phase.PRE_BACKWARD:
            self._state._training_state = self._phase.IDLE
        if self._inner.reshard_after_backward:
            self._inner.reshard()

    def set_pending(self, pending: bool) -> None:
        """Tell torch whether `finalize_backward` must call `post_backward` again."""
        if _FOLLOWS_GRAD_DTYPE:
            self._inner._post_backward_pending = pending

    def restore_grad_dtypes(self) -> None:
        """Let autograd cast to the reduce dtype again, and widen the gradients that it has not."""
        if hasattr(self._inner, "_restore_unsharded_grad_dtypes"):
            self._inner._restore_unsharded_grad_dtypes()
        elif _FOLLOWS_GRAD_DTYPE:  # torch 2.15
            self._inner._set_unsharded_grad_dtypes(defer_upcast=False)

    def rest(self) -> None:
        self._inner._training_state = self._phase.IDLE

    def install(self, reducer: Any) -> None:
        inner, state, stock = self._inner, self._state, type(self._inner)
        # Its wrapper, which is slow, switches off a compiler that its caller has switched off.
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
            reducer.settle()

        def reset_iter_state() -> None:
            stock._reset_iter_state(inner)
            reducer.reset()

        def register_pre_backward_hook(output: Any) -> Any:
            register = type(state)._register_pre_backward_hook
            if hidden := reducer.hidden_outputs(output):
                register(state, hidden)
            return register(state, output)

        vars(inner).update(
            _shardsync=reducer,
            pre_forward=pre_forward,
            pre_backward=pre_backward,
            post_backward=torch.compiler.disable(reducer.after_backward),
            finalize_backward=finalize_backward,
        )
        if hasattr(stock, "_reset_iter_state"):
            inner._reset_iter_state = reset_iter_state
        state._register_pre_backward_hook = register_pre_backward_hook

    def uninstall(self) -> None:
        names = "_shardsync pre_forward pre_backward post_backward finalize_backward"
        for name in (*names.split(), "_reset_iter_state"):
            vars(self._inner).pop(name, None)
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
        if _FOLLOWS_GRAD_DTYPE:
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
