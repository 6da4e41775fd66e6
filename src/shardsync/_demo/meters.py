"""Measuring a reduction from outside, in the same way for stock FSDP2 and for shardsync."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._torch.autograd import TorchDispatchMode
from .._torch.fsdp_group import groups_of

_IO = Path("/proc/self/io")


def bytes_written() -> int | None:
    """All that this process has written, on Linux. gloo's sends count; NCCL's do not."""
    if not _IO.exists():
        return None
    return int(dict(line.split(": ") for line in _IO.read_text().splitlines())["wchar"])


def synchronize() -> None:
    """Wait for this rank's device, and then for every rank."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))


class Collectives(TorchDispatchMode):
    """Lists the collectives and point-to-point sends that this thread issues."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # so that the collectives inside it are seen
        name = func.overloadpacket.__name__
        silent = name.startswith(("wait", "recv", "_wrap"))
        if "c10d" in func.namespace and not silent:
            self.calls.append(name)
        return func(*args, **(kwargs or {}))


class ReductionMeter:
    """Adds up what a model's FSDP groups do after their backward: time, bytes and collectives.

    Ranks are lined up before each group, so a measured backward overlaps nothing.
    """

    def __init__(self, model: nn.Module) -> None:
        self.seconds, self.bytes, self.collectives = 0.0, 0, Collectives()
        self._counting: bool | None = None
        for group in groups_of(*model.modules()):
            group.wrap_reduction(self._wrap)

    @contextlib.contextmanager
    def measuring(self, count: bool) -> Iterator[None]:
        """Counting collectives slows them, so do it in a backward of its own."""
        self.seconds, self.bytes, self._counting = 0.0, 0, count
        if count:
            self.collectives.calls.clear()
        try:
            yield
        finally:
            self._counting = None

    def _wrap(self, reduce: Callable[..., None]) -> Callable[..., None]:
        def measured(*args: Any) -> None:
            if self._counting is None:
                return reduce(*args)
            synchronize()
            before, start = bytes_written() or 0, time.perf_counter()
            with self.collectives if self._counting else contextlib.nullcontext():
                reduce(*args)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.seconds += time.perf_counter() - start
            self.bytes += (bytes_written() or 0) - before

        return measured
