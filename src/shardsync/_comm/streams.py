"""Running reductions beside backward, and keeping their memory alive meanwhile."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

_T = TypeVar("_T")


def has_streams(device: torch.device) -> bool:
    """Whether work on `device` is queued on streams, rather than done when it is called."""
    return device.type != "cpu"


class CommStream:
    """Runs jobs in order: on `stream`, on a side stream of its own, or on the CPU in a thread."""

    def __init__(self, device: torch.device, stream: torch.Stream | None = None) -> None:
        self._device = torch.get_device_module(device)
        own = stream is None and has_streams(device)
        self.stream = self._device.Stream(priority=-1) if own else stream
        self._worker = None if self.stream else ThreadPoolExecutor(1, "shardsync")
        self._latest: Future[object] | None = None
        self._producers: set[torch.Stream] = set()
        self._used = False  # a graph being captured may wait only for a stream that it has used

    @property
    def threaded(self) -> bool:
        """Whether jobs run in a thread, and not on a stream."""
        return self.stream is None

    def submit(self, job: Callable[[], _T], may_block: bool = False) -> "Future[_T]":
        """Run `job` after the caller's work so far. If it `may_block`, no thread is needed."""
        if self._worker is not None and not may_block:
            self._latest = submitted = self._worker.submit(torch.no_grad()(job))  # type: ignore[assignment]
            return submitted
        if self.threaded:
            self.wait()
        future: Future[_T] = Future()
        with self.following(), torch.no_grad():
            future.set_result(job())
        return future

    def following(self) -> contextlib.AbstractContextManager[object]:
        """A context whose work follows the finished jobs', and the caller's so far."""
        if self.stream is None:
            return contextlib.nullcontext()
        self.note_producer()
        self._used = True
        while self._producers:
            self.stream.wait_stream(self._producers.pop())
        return self._device.stream(self.stream)

    def note_producer(self) -> None:
        """Let the next job follow the current stream too. A model may run branches on several."""
        if self.stream is not None:
            self._producers.add(self._device.current_stream())

    def record_stream(self, tensors: Iterable[torch.Tensor | None]) -> None:
        """Keep the allocator from reusing `tensors` before this stream has done with them."""
        for tensor in tensors if self.stream is not None else ():
            if tensor is not None:
                tensor.record_stream(self.stream)  # type: ignore[arg-type]

    def read(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor | None]:
        """Start copying a finished job's result to the host. The function gives it when done."""
        if self.stream is None:
            return lambda: tensor
        with self._device.stream(self.stream):
            copy, event = tensor.to("cpu", non_blocking=True), self.stream.record_event()
        return lambda: copy if event.query() else None

    def wait(self) -> None:
        """Let the caller's work follow every job. A job's error stays with its future."""
        if self._latest is not None:
            wait([self._latest])
            self._latest = None
        if self._used:
            self._device.current_stream().wait_stream(self.stream)
            self._used = False


class InFlight:
    """Tensors that a side stream still uses, in batches.

    The allocator hands freed memory straight back to the stream that allocated it. So each is held
    until the compute stream, which every side stream follows, has waited for its last use. Unlike
    `record_stream`, this frees memory at a point that does not depend on how far the host is ahead.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = torch.get_device_module(device)
        self._batches: collections.deque[list[tuple[torch.Event, object]]] = collections.deque([[]])

    def hold(self, tensors: object) -> torch.Event:
        """Keep `tensors` until the current stream's work so far is done. Gives that event."""
        event = self._device.current_stream().record_event()
        self._batches[-1].append((event, tensors))
        return event

    def release(self, keep: int = 0) -> None:
        """Wait for all but the last `keep` batches, let them go, and begin another."""
        if not keep and not any(self._batches):
            return
        while len(self._batches) > keep:
            for event, _ in self._batches[0]:
                self._device.current_stream().wait_event(event)
            self._batches.popleft()
        self._batches.append([])
