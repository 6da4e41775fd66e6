"""Where an FSDP group's reduced shards are put, and what FSDP2 does with them afterwards."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._reduce.writer import GradWriter
from .._torch.autograd import accumulation_hooks
from .._torch.fsdp_param import ShardedParam
from .._torch.tensors import local_of
from .precision import Precision


class _NotDifferentiable(torch.autograd.Function):
    """Gives `.grad` the graph that `create_graph=True` promises, and raises if it is used."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, gradient: list[torch.Tensor]) -> torch.Tensor:
        return gradient.pop()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise RuntimeError(
            "shardsync cannot differentiate through a reduction under fully_shard. "
            "Use shardsync.replicate for higher-order derivatives."
        )


class Targets:
    """The tensors that one reduction writes its shards to.

    If a parameter has a `.grad` already, that is its target, and the shard is added to it. With
    `native`, `views` are the places where the backend leaves the sums. They are used as the
    gradients without a copy if no `.grad` exists and the dtypes match.
    """

    def __init__(
        self,
        params: Sequence[ShardedParam],
        shapes: Sequence[tuple[int, ...]],
        precision: Precision,
        device: torch.device,
        create_graph: bool,
        views: Sequence[torch.Tensor] | None = None,
    ) -> None:
        self._params, self._create_graph = params, create_graph
        self.offloading = False  # a copy to the host is under way
        parameters, stored = [param.parameter for param in params], precision.stored_dtype()
        dtypes = [parameter.grad_dtype or stored for parameter in parameters]
        existing = [
            None if parameter.grad is None else _addable(param, shape)
            for param, parameter, shape in zip(params, parameters, shapes)
        ]
        self.accumulate = [local is not None for local in existing]
        if views is not None and not any(self.accumulate) and {views[0].dtype} == set(dtypes):
            self.tensors = views
        else:
            self.tensors = [
                torch.empty(size=shape, dtype=dtype, device=device) if local is None else local
                for local, shape, dtype in zip(existing, shapes, dtypes)
            ]
        # What the reduction is to write, and whether it is to add to each.
        self.outputs = self.tensors, self.accumulate

    def stage_for_hook(self, dtype: torch.dtype) -> None:
        """Let the reduction write to a flat tensor, laid out as stock FSDP2 gives it to a hook.

        A shard with padding inside its rows is not contiguous there. It is written to a temporary
        tensor, which `run_hook` copies in.
        """
        size = sum(param.padded_shape.numel() for param in self._params)
        self._flat = self.tensors[0].new_zeros(size, dtype=dtype)
        shards = [shard.contiguous() for shard in self._shards(self._flat)]
        self.outputs = shards, [False] * len(shards)

    def run_hook(self, hook: Callable[[torch.Tensor], None]) -> None:
        """Call an all-reduce `hook` on that flat tensor, and pass its result on to the targets."""
        shards = self._shards(self._flat)
        for shard, total in zip(shards, self.outputs[0]):
            if not shard.is_contiguous():
                shard.copy_(total)
        hook(self._flat)
        for target, shard, adds in zip(self.tensors, shards, self.accumulate):
            (target.add_ if adds else target.copy_)(shard)

    def depends_on_presence(self, index: int, writer: GradWriter) -> bool:
        """Whether this rank must find out if any other rank had this gradient.

        It need not if the shard is added to an existing `.grad`, and no hook or stepper would run.
        """
        hooks = accumulation_hooks(self._params[index].parameter)
        return not self.accumulate[index] or writer.stepper is not None or bool(hooks)

    def write(self, indices: Iterable[int], writer: GradWriter) -> None:
        """Set the `.grad` of the parameters at `indices`, on the CPU if they are offloaded."""
        pairs = [(self._params[index], self.tensors[index]) for index in indices]
        if self._params[0].offloaded:
            pairs = [(param, self._offload(param, local, writer)) for param, local in pairs]
        writer.write(pairs, self._run_hooks)

    def _offload(
        self, param: ShardedParam, local: torch.Tensor, writer: GradWriter
    ) -> torch.Tensor:
        # The copy may overlap backward only if nothing on the host reads it meanwhile.
        read = accumulation_hooks(param.parameter) or writer.stepper is not None
        overlap = param.pinned and param.parameter.grad is None and not read
        self.offloading |= overlap
        return local.to("cpu", non_blocking=overlap)

    def _run_hooks(self, sharded: nn.Parameter) -> None:
        """Run the post-accumulate-grad hooks, as autograd would after setting a `.grad`."""
        if self._create_graph and sharded.grad is not None:
            with torch.enable_grad():
                anchor = torch.empty(0, requires_grad=True)
                sharded.grad = _NotDifferentiable.apply(anchor, [sharded.grad.detach()])
        if hooks := accumulation_hooks(sharded):
            for hook in list(hooks.values()):
                hook(sharded)

    def _shards(self, flat: torch.Tensor) -> list[torch.Tensor]:
        pieces = flat.split([param.padded_shape.numel() for param in self._params])
        return [
            piece.view(param.padded_shape).narrow(param.dim, 0, target.shape[param.dim])
            for piece, param, target in zip(pieces, self._params, self.tensors)
        ]


def _addable(param: ShardedParam, shape: tuple[int, ...]) -> torch.Tensor | None:
    """The local tensor of the `.grad` that is there, if a kernel can add to it."""
    gradient = param.parameter.grad
    local = local_of(gradient) if isinstance(gradient, DTensor) else None
    if local is not None and local.numel() == math.prod(shape) == 0:
        local = local.view(shape)
    if local is None or local.shape != shape:
        raise ValueError(
            f"the existing .grad of {param.name} is not sharded like the parameter, so nothing can "
            "be added to it. Set it to None, or to torch.zeros_like(parameter)."
        )
    return local if local.is_contiguous() and not param.offloaded else None
