"""The backend's own reduce-scatter and all-reduce.

Only `SUM` is used. gloo lacks `PREMUL_SUM`, some NCCL builds are reported to zero bf16 with it, and
the kernel that follows divides at no cost.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from shardsync_kernels import Wire, plan

from ..axis import reduce_scatter
from ..context import Context
from ..ranges import stage
from ..topology import Choice
from .base import Collective, Request, headroom


def native_bytes(nbytes: int, world: int, gathers: bool, backend: str) -> int:
    """What a rank sends in a ring over `nbytes`. gloo's reduce-scatter is an all-reduce."""
    return (2 if gathers or backend == "gloo" else 1) * nbytes * (world - 1) // world


class Native(Collective):
    def __init__(self, context: Context, request: Request, choice: Choice) -> None:
        super().__init__(context, request, choice)
        self.gathers, self.wire = request.gathers, Wire(request.summed)
        self.layout = plan(request.slots, 1 if self.gathers else self.axis.size, self.wire)
        # Half of the headroom before an fp16 sum risks overflow and underflow about equally.
        self.scale = 0.5 ** math.ceil(math.log2(headroom(request.summed, self.axis.size)) / 2)

    def finish(
        self,
        packed: torch.Tensor,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> None:
        total = packed if self.gathers else self._take("receive", 1, self.layout.size, self.wire)
        with stage("send", self.axis.name):
            if self.gathers:
                dist.all_reduce(_real(total), group=self.axis.group)
            else:
                reduce_scatter(_real(total), _real(packed), group=self.axis.group)
        with stage("reduce"):
            self.context.kernels.reduce(
                self.layout, total, self.wire, targets, accumulate,
                rank=self.axis.rank, divisor=divisor * self.scale,
            )  # fmt: skip

    def bytes_sent(self) -> int:
        nbytes = self.wire.nbytes(self.layout.world * self.layout.size)
        return native_bytes(nbytes, self.axis.size, self.gathers, self.axis.backend)


def _real(rows: torch.Tensor) -> torch.Tensor:
    return rows.view(rows.dtype.to_real()) if rows.is_complex() else rows
