"""Measuring a reduction from outside, in the same way for stock FSDP2 and for shardsync."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._comm.peer import DoubleBuffer
from .._torch.autograd import TorchDispatchMode
from .._torch.fsdp_group import groups_of

_IO = Path("/proc/self/io")


def bytes_written() -> int | None:
    """All that this process has written, on Linux. gloo's sends count; NCCL's do not."""
    if not _IO.exists():
        return None
    return int(dict(line.split(": ") for line in _IO.read_text().splitlines())["wchar"])


@contextlib.contextmanager
def peer_messages(note: Callable[[int], object]) -> Iterator[None]:
    """Call `note` for each message in peer memory, with the bytes that peers read of it."""
    publish = DoubleBuffer.publish

    def noting(buffers: DoubleBuffer, *args: Any) -> list[torch.Tensor]:
        views = publish(buffers, *args)
        note(sum(view.nbytes for view in views[1:]))
        return views

    with mock.patch.object(DoubleBuffer, "publish", noting):
        yield


def bytes_sent(run: Callable[[], object]) -> int:
    """What `run` makes this process write to sockets, on Linux, or its peers read from it."""
    read: list[int] = []
    before = bytes_written() or 0
    with peer_messages(read.append):
        run()
    return (bytes_written() or 0) - before + sum(read)


def synchronize() -> None:
    """Wait for this rank's device, and then for every rank."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))


class Collectives(TorchDispatchMode):
    """Lists this thread's collectives, point-to-point sends and messages in peer memory."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Collectives":
        def note(_: int) -> None:
            self.calls += ["peer"] * (threading.get_ident() == thread)

        thread = threading.get_ident()
        self._stack.enter_context(peer_messages(note))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:  # type: ignore[override]
        super().__exit__(*error)
        self._stack.close()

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
        """Measure the backward in this block.

        With `count`, its collectives are listed too. That slows them, so take times in another
        backward.
        """
        self.seconds, self.bytes, self._counting = 0.0, 0, count
        if count:
            self.collectives.calls.clear()
        try:
            yield
        finally:
            self._counting = None

    def _wrap(self, reduce: Callable[..., None]) -> Callable[..., None]:
        def measured(*args: Any) -> None:
            def timed() -> None:
                start = time.perf_counter()
                with self.collectives if self._counting else contextlib.nullcontext():
                    reduce(*args)
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                self.seconds += time.perf_counter() - start

            if self._counting is None:
                return reduce(*args)
            synchronize()
            self.bytes += bytes_sent(timed)

        return measured
