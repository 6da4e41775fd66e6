"""A large all-reduce on the CPU, in which a rank does not copy the part that it sums itself.

The row is cut into one part for each rank. Each rank receives the others' copies of its part, sums
them, and gives the sum to all. Its own copy never leaves it, so it is read straight from the
gradients, and its sum is written straight to the targets. On two ranks that saves over a quarter of
the memory traffic, which is what limits a CPU. The bits are those of `Collective`'s usual way.
"""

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
        sockets = transport if isinstance(transport, GroupTransport) else None
        with profiled("send", self._axis.name):
            if sockets is not None:
                parts: Sequence[torch.Tensor] = row.view(self._axis.size, 1, -1).unbind()
                sources, out = sockets.swap_parts(parts), parts[rank]
            else:
                sources = transport.exchange(row)
                out = transport.allocate((1, len(self.columns)), wire.dtype)
        with profiled("relay"):
            if tensors is None:
                kernels.relay(sources, wire, out, wire, divisor=divisor)
            else:
                others = [*sources[:rank], *sources[rank + 1 :]]
                kernels.reduce_part(
                    layout, tensors, others, wire, out, wire, targets, accumulate,
                    part=rank, divisor=divisor,
                )  # fmt: skip
        with profiled("send", self._axis.name):
            if sockets is not None:
                sockets.share_part(parts, sources)
            else:
                transport.release(sources)
                parts = transport.gather(out)
        with profiled("unpack"):
            skip = None if tensors is None else self.columns
            kernels.unpack(layout, parts, wire, targets, accumulate, skip=skip)
        transport.release(parts if sockets is None else [row])

    def in_place(self, sockets: GroupTransport, flat: torch.Tensor, divisor: float) -> None:
        """Reduce the one tensor of the plan where it lies, with no packing at all."""
        parts, wire = flat.view(1, -1).tensor_split(self._axis.size, dim=1), self._wire
        with profiled("send", self._axis.name):
            sources = sockets.swap_parts(parts)
        with profiled("relay"):
            self._kernels.relay(sources, wire, parts[self._rank], wire, divisor=divisor)
        with profiled("send", self._axis.name):
            sockets.share_part(parts, sources)
