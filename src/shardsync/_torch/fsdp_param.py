"""One parameter as FSDP2 holds it, in torch 2.11 to 2.16."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor

from .tensors import Placed
from .version import require

# From 2.15, gradients accumulate in the unsharded `.grad`, and follow their `grad_dtype`.
FOLLOWS_GRAD_DTYPE = hasattr(FSDPParam, "unsharded_grad_dtype")
_PARAM_NAMES = """sharded_param unsharded_accumulated_grad fsdp_placement padded_sharded_param_size
    offload_to_cpu pin_memory is_dtensor _sharding_spec _orig_size _module_info _param_fqn
    mp_policy"""
# Up to 2.14, a sum over microbatches that needs a wider dtype lies apart from `.grad`, here.
_KEPT = "unsharded_accumulated_grad"
_NOT_GATHERED = SimpleNamespace(grad=None)  # for a parameter that has never been unsharded


class ShardedParam:
    """A view of an `FSDPParam`: the sharded parameter, and the unsharded one's gradient."""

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
    def parameter(self) -> nn.Parameter:
        """The sharded one, which an optimiser sees."""
        return self._inner.sharded_param

    @property
    def trainable(self) -> bool:
        """Whether the unsharded parameter requires grad. Autograd reads that one."""
        return self._fields.get("_unsharded_param", self._inner.sharded_param).requires_grad

    @property
    def compute_dtype(self) -> torch.dtype:
        stored = self.parameter.dtype
        return (self._inner.mp_policy.param_dtype or stored) if stored.is_floating_point else stored

    @property
    def reduce_dtype(self) -> torch.dtype | None:
        """What the installed torch would reduce in. None is whatever the gradient has."""
        default = self.parameter.grad_dtype if FOLLOWS_GRAD_DTYPE else self.compute_dtype
        return self._inner.mp_policy.reduce_dtype or default

    @property
    def unsharded_grad_dtype(self) -> torch.dtype | None:
        """What autograd casts this backward's gradient to. None is no cast."""
        unsharded = self._fields.get("_unsharded_param")
        return self.compute_dtype if unsharded is None else unsharded.grad_dtype

    def wrap(self, shard: torch.Tensor) -> DTensor:
        """`shard` as a gradient of the sharded parameter."""
        # FSDP2 gives an empty shard a different shape than we do
        if shard.numel() == 0:
            shard = shard.view(self._inner.sharded_size)
        if shard.dtype != self._inner.sharded_param.dtype:
            return self._inner.to_sharded_dtensor(shard)
        # `__init__` sets nothing, and takes longer than the rest of a parameter's reduction.
        return DTensor.__new__(DTensor, shard, self._inner._sharding_spec, requires_grad=False)

    def holds_gradient(self) -> bool:
        """Whether there is an unsharded gradient that has not been reduced."""
        fresh = self._fields.get("_unsharded_param", _NOT_GATHERED).grad
        return fresh is not None or self._fields.get(_KEPT) is not None

    def gradient(self) -> torch.Tensor | None:
        """The unsharded gradient, summed since the last reduction. `drop_gradient` frees it."""
        gradient = self._merge()
        if self._typed and gradient is not None and self.placed is not None:
            mesh, _, shape, _ = self.placed
            stride = torch.empty(shape, device="meta").stride()
            placements = self._inner._spmd_grad_placements
            return DTensor.from_local(gradient, mesh, placements, shape=shape, stride=stride)  # type: ignore[arg-type]
        return gradient

    def keep_gradient(self) -> None:
        """Accumulate as the installed torch does, so that backward and `detach` find the same.

        From 2.15 the sum stays in `.grad`, and `ParamGroup.restore_grad_dtypes` widens it.
        """
        if FOLLOWS_GRAD_DTYPE or (gradient := self._merge()) is None:
            return
        if gradient.dtype != self.reduce_dtype:
            self.drop_gradient()
            self._fields[_KEPT] = gradient.to(self.reduce_dtype)

    def drop_gradient(self) -> None:
        self._fields[_KEPT] = self._fields.get("_unsharded_param", _NOT_GATHERED).grad = None

    def _merge(self) -> torch.Tensor | None:
        """Add the last backward's gradient to the kept sum, if there are both. Gives the total."""
        unsharded = self._fields.get("_unsharded_param", _NOT_GATHERED)
        kept, fresh = self._fields.get(_KEPT), unsharded.grad
        if kept is None or fresh is None:
            return fresh if kept is None else kept
        if kept.is_sparse:
            kept = self._fields[_KEPT] = kept.to_dense()
        kept += fresh
        unsharded.grad = None
        return kept
