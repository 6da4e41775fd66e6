"""The last step of an FSDP reduction: from reduced shards to `.grad`, hooks and the optimiser."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._core.engine import Stepper
from .precision import Precision
from .seam import Param


class _NotDifferentiable(torch.autograd.Function):
    """Gives `.grad` the graph that `create_graph=True` promises, and raises if it is used."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, gradient: list[DTensor]) -> DTensor:
        return gradient.pop()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "shardsync cannot differentiate through a reduction under fully_shard. "
            "Use shardsync.replicate for higher-order derivatives."
        )


class Delivery:
    """One reduction's targets. An existing `.grad` is a target itself, and is added to."""

    def __init__(
        self,
        params: Sequence[Param],
        shapes: Sequence[tuple[int, ...]],
        precision: Precision,
        device: torch.device,
        create_graph: bool,
    ) -> None:
        self._params, self._create_graph = params, create_graph
        self.targets: list[torch.Tensor] = []
        self.accumulate: list[bool] = []
        self.offloading = False  # a copy to the host is under way
        for param, shape in zip(params, shapes):
            sharded: Any = param.sharded
            local = None if sharded.grad is None else _local(param, shape)
            adds = local is not None and not param.offloaded and local.is_contiguous()
            if local is None or not adds:
                dtype = sharded.grad_dtype or precision.stored_dtype()
                local = torch.empty(shape, dtype=dtype, device=device)
            self.targets.append(local)
            self.accumulate.append(adds)

    def through_hook(self, dtype: torch.dtype) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """A flat tensor laid out as stock FSDP2 gives it to an all-reduce hook, and its shards.

        A shard with padding inside its rows is not contiguous there, and gets a stand-in.
        """
        size = sum(param.padded_shape.numel() for param in self._params)
        flat = self.targets[0].new_zeros(size, dtype=dtype)
        return flat, [shard.contiguous() for shard in self._shards(flat)]

    def run_hook(
        self, hook: Callable[[torch.Tensor], None], flat: torch.Tensor, sums: Sequence[torch.Tensor]
    ) -> None:
        """Call `hook` on what `through_hook` gave, and pass its result on to the targets."""
        shards = self._shards(flat)
        for shard, total in zip(shards, sums):
            if not shard.is_contiguous():
                shard.copy_(total)
        hook(flat)
        for target, shard, adds in zip(self.targets, shards, self.accumulate):
            (target.add_ if adds else target.copy_)(shard)

    def _shards(self, flat: torch.Tensor) -> list[torch.Tensor]:
        pieces = flat.split([param.padded_shape.numel() for param in self._params])
        return [
            piece.view(param.padded_shape).narrow(param.dim, 0, target.shape[param.dim])
            for piece, param, target in zip(pieces, self._params, self.targets)
        ]

    def matters(self, index: int, stepper: Stepper | None) -> bool:
        """Whether anything depends on knowing that some rank had this gradient."""
        hooks = self._params[index].sharded._post_accumulate_grad_hooks
        return not self.accumulate[index] or stepper is not None or bool(hooks)

    def deliver(self, indices: Iterable[int], stepper: Stepper | None) -> None:
        ready = []
        for index in indices:
            param, local = self._params[index], self.targets[index]
            sharded: Any = param.sharded
            hooks = sharded._post_accumulate_grad_hooks
            if param.offloaded:
                # The copy may overlap backward only if nothing on the host reads it meanwhile.
                overlap = param.pinned and sharded.grad is None and not hooks and stepper is None
                local = local.to("cpu", non_blocking=overlap)
                self.offloading |= overlap
            if sharded.grad is None:
                sharded.grad = param.to_dtensor(local)
            elif not self.accumulate[index] and local.numel():
                sharded.grad._local_tensor.add_(local)
            if self._create_graph:
                with torch.enable_grad():
                    anchor = torch.empty(0, requires_grad=True)
                    sharded.grad = _NotDifferentiable.apply(anchor, [sharded.grad.detach()])
            for hook in list(hooks.values()) if hooks else ():
                hook(sharded)
            ready.append(sharded)
        if stepper is not None and ready:
            stepper.step(ready)


def _local(param: Param, shape: tuple[int, ...]) -> torch.Tensor:
    gradient = param.sharded.grad
    if isinstance(gradient, DTensor) and gradient._local_tensor.numel() == math.prod(shape) == 0:
        return gradient._local_tensor.view(shape)
    if not isinstance(gradient, DTensor) or gradient._local_tensor.shape != shape:
        raise ValueError(
            f"the existing .grad of {param.name} is not sharded like the parameter, so nothing can "
            "be added to it. Set it to None, or to torch.zeros_like(parameter)."
        )
    return gradient._local_tensor
