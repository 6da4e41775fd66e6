"""`exchange` for an all-reduce on two ranks, in host memory.

Trading whole rows sends as many bytes as a reduce-scatter and an all-gather, and waits only once.
"""

from collections.abc import Sequence

import torch

from shardsync_kernels import Wire, plan, twin

from ..context import Context
from ..ranges import stage
from ..topology import Choice
from .base import Collective, Request


class Swap(Collective):
    def __init__(self, context: Context, request: Request, choice: Choice) -> None:
        super().__init__(context, request, choice)
        self.wire = Wire(request.first)
        self.layout = plan(request.slots, 1, self.wire)

    def finish(
        self,
        packed: torch.Tensor,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> None:
        own, other = packed[0], self._swap(packed)[0]
        with stage("reduce"):
            twin.sum_into(own, [other, own] if self.axis.rank else [own, other], divisor)
        with stage("unpack"):
            twin.unpack(self.layout, own, self.wire, targets, accumulate)

    def average(self, tensors: Sequence[torch.Tensor], watch: torch.Tensor | None = None) -> None:
        # Adding straight into the tensors takes a pass less, if each is wide and appears once.
        wide = {self.wire.dtype, *[tensor.dtype for tensor in tensors]} == {self.wire.sum_dtype}
        if not wide or len({tensor.data_ptr() for tensor in tensors}) < len(tensors):
            super().average(tensors, watch)
            return
        other = self._swap(self.pack(tensors, watch))
        with stage("reduce"):
            twin.average_with(self.layout, other, tensors)

    def _swap(self, row: torch.Tensor) -> torch.Tensor:
        received = self._take("receive", 1, self.layout.size, self.wire)
        with stage("send", self.axis.name):
            self.axis.swap(row, received)
        return received

    def bytes_sent(self) -> int:
        return self.wire.nbytes(self.layout.size)
