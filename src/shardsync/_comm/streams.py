"""Running reductions beside backward, and keeping their memory alive meanwhile."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from shardsync_kernels.worker import Worker

from .._torch.autograd import profiled
from .fork import refuse_in_child

_T = TypeVar("_T")
_Held = tuple[torch.Event, Sequence[torch.Stream], object]


def has_streams(device: torch.device) -> bool:
    """Whether work on `device` is queued on streams, rather than done when it is called."""
    return device.type != "cpu"


class CommStream:
    """Runs jobs in order: on `stream`, on a side stream of its own, or on the CPU in a thread."""

    def __init__(self, device: torch.device, stream: torch.Stream | None = None) -> None:
        self._device = torch.get_device_module(device)
        own = stream is None and has_streams(device)
        self.stream = self._device.Stream(priority=-1) if own else stream
        self._worker = None if self.stream else Worker("shardsync")
        self._process = os.getpid()
        self._latest: Future[Any] | None = None  # of the last job that the thread was given
        self._producers: set[torch.Stream] = set()  # the streams that the next job must follow
        self._used = False  # a graph being captured may wait only for a stream that it has used

    @property
    def threaded(self) -> bool:
        """Whether jobs run in a thread, and not on a stream."""
        return self.stream is None

    def submit(self, job: Callable[[], _T], may_block: bool = False) -> "Future[_T]":
        """Run `job` after the caller's work so far. If it `may_block`, no thread is needed."""
        refuse_in_child(self._process)
        if self._worker is not None and not may_block:
            self._latest = self._worker.submit(functools.partial(_without_grad, job))
            return self._latest
        if self.threaded:
            self.wait()
        future: Future[_T] = Future()
        with self.following():
            future.set_result(_without_grad(job))
        return future

    def following(
        self, current: torch.Stream | None = None
    ) -> contextlib.AbstractContextManager[object]:
        """A context whose work follows the finished jobs', and that of the `current` stream."""
        if self.stream is None:
            return contextlib.nullcontext()
        self._producers.add(current or self._device.current_stream())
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
            with profiled("wait"):  # the default profiler does not see the thread's own ranges
                self._latest.exception()
            self._latest = None
        if self._used:
            self._device.current_stream().wait_stream(self.stream)
            self._used = False

    def synchronize(self) -> None:
        """Block the host until every job has ended."""
        self.wait()
        if self.stream is not None:
            self.stream.record_event().synchronize()


def _without_grad(job: Callable[[], _T]) -> _T:
    with torch.set_grad_enabled(False):
        return job()


class InFlight:
    """Tensors that a side stream still uses, in batches of one for each module.

    The allocator hands freed memory straight back to the stream that allocated it. So a tensor is
    held until that stream has waited for its last use. Unlike `record_stream`, this frees memory at
    a point that does not depend on how far the host is ahead of the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = torch.get_device_module(device)
        self._batches: collections.deque[list[_Held]] = collections.deque([[]])

    def hold(
        self, tensors: object, user: torch.Stream, allocators: Sequence[torch.Stream]
    ) -> torch.Event:
        """Keep `tensors` until the work that is now queued on the stream `user` is done.

        `allocators` are the streams on which they were allocated. Returns the event for that work.
        """
        event = user.record_event()
        self._batches[-1].append((event, allocators, tensors))
        return event

    def release(self, keep: int = 0) -> None:
        """Let go of all but the last `keep` batches, and begin another.

        The current stream waits for them too, which limits how many reductions are in flight.
        """
        if not keep and not any(self._batches):
            return
        while len(self._batches) > keep:
            for event, allocators, _ in self._batches[0]:
                for stream in {self._device.current_stream(), *allocators}:
                    stream.wait_event(event)
            self._batches.popleft()
        self._batches.append([])
