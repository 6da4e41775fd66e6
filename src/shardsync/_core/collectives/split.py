"""A bucket whose inputs have two dtypes, sent as one collective for each."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from shardsync_kernels import Slot

from .base import Collective


def only(slots: Sequence[Slot], kept: Collection[int]) -> list[Slot]:
    """`slots` with all but `kept` emptied, so that each keeps its index."""
    return [
        slot if i in kept else slot._replace(shape=(0,), dim=None) for i, slot in enumerate(slots)
    ]


class Split(Collective):
    """`wide` carries the slots in `wider`, and `narrow` all the others."""

    def __init__(self, narrow: Collective, wide: Collective, wider: Collection[int]) -> None:
        self._narrow, self._wide, self._wider = narrow, wide, wider
        self._empty = torch.empty(0, device=narrow.context.device)
        wide.send_buffer = "send wide"  # both are packed before either is sent

    def parts(self) -> list[Collective]:
        return [self._narrow, self._wide]

    def pack(
        self, tensors: Sequence[torch.Tensor | None], watch: torch.Tensor | None = None
    ) -> list[Any]:
        return [part.pack(self._pick(part, tensors, None), watch) for part in self.parts()]

    def finish(
        self,
        packed: list[Any],
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> None:
        for part, message in zip(self.parts(), packed):
            part.finish(message, self._pick(part, targets, self._empty), accumulate, divisor)

    def bytes_sent(self) -> int:
        return sum(part.bytes_sent() for part in self.parts())

    def _pick(self, part: Collective, tensors: Sequence[Any], blank: Any) -> list[Any]:
        wide = part is self._wide
        return [each if (i in self._wider) == wide else blank for i, each in enumerate(tensors)]
