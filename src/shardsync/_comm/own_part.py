"""A large all-reduce on the CPU, in which a rank does not copy the part that it sums itself.

The row is cut into one part for each rank. Each rank receives the others' copies of its part, sums
them, and gives the sum to all. Its own copy never leaves it, so it is read straight from the
gradients, and its sum is written straight to the targets. On two ranks that saves over a quarter of
the memory traffic, which is what limits a CPU. The bits are those of `Collective`'s usual way.
"""

import functools
from collections.abc import Sequence

import torch

from shardsync_kernels import Kernels

from .._plan.collective import CollectivePlan
from .._torch.autograd import profiled
from .transport import GroupTransport, Transport


def applies_to(plan: CollectivePlan) -> bool:
    """Whether `plan` is such an all-reduce. All ranks give the same answer."""
    (axis, wire, _), *others = plan.hops
    on_cpu = axis.backend == "gloo" and axis.device.type == "cpu"
    return on_cpu and not others and plan.sum_wire == wire and not wire.narrow


class OwnPart:
    """Carries out a `plan` that `applies_to` accepts."""

    def __init__(self, plan: CollectivePlan, kernels: Kernels) -> None:
        self._layout, self._kernels = plan.layout, kernels
        self._axis, self._wire, _ = plan.hops[0]
        size, self._rank = plan.layout.size // self._axis.size, self._axis.rank
        self.columns = range(self._rank * size, (self._rank + 1) * size)
        # Only some kernels can leave the part out. The messages are the same with the others.
        self.skips = kernels.can_reduce_part([plan.request.input_dtype], self._wire, self._wire)

    def finish(
        self,
        transport: Transport,
        row: torch.Tensor,
        tensors: Sequence[torch.Tensor | None] | None,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> None:
        """Reduce the packed `row`. `tensors` are its source, if their own part was left out."""
        layout, wire, kernels, rank = self._layout, self._wire, self._kernels, self._rank

        def add(sources: Sequence[torch.Tensor], out: torch.Tensor) -> None:
            if tensors is None:
                self._relay(sources, out, divisor)
                return
            others = [*sources[:rank], *sources[rank + 1 :]]
            with profiled("relay"):
                kernels.reduce_part(
                    layout, tensors, others, wire, out, wire, targets, accumulate,
                    part=rank, divisor=divisor,
                )  # fmt: skip

        if isinstance(transport, GroupTransport):
            parts: Sequence[torch.Tensor] = row.view(self._axis.size, 1, -1).unbind()
            transport.reduce_parts(parts, functools.partial(add, out=parts[rank]))
            used: Sequence[torch.Tensor] = [row]
        else:
            with profiled("send", self._axis.name):
                sources = transport.exchange(row)
                out = transport.allocate((1, len(self.columns)), wire.dtype)
            add(sources, out)
            with profiled("send", self._axis.name):
                transport.release(sources)
                parts = used = transport.gather(out)
        with profiled("unpack"):
            skip = None if tensors is None else self.columns
            kernels.unpack(layout, parts, wire, targets, accumulate, skip=skip)
        transport.release(used)

    def in_place(self, sockets: GroupTransport, flat: torch.Tensor, divisor: float) -> None:
        """Reduce the one tensor of the plan where it lies, with no packing at all."""
        parts = flat.view(1, -1).tensor_split(self._axis.size, dim=1)
        sockets.reduce_parts(
            parts, lambda sources: self._relay(sources, parts[self._rank], divisor)
        )

    def _relay(self, sources: Sequence[torch.Tensor], out: torch.Tensor, divisor: float) -> None:
        with profiled("relay"):
            self._kernels.relay(sources, self._wire, out, self._wire, divisor=divisor)
