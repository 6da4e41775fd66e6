"""Runs reductions in order, beside backward."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from .._core import context

_T = TypeVar("_T")


class Lane:
    """A side stream on a GPU, and a worker thread on the CPU.

    Backward must never block on a bucket: a rank that lacks one of its gradients sends it later,
    and may meanwhile be waiting for this rank in one of the model's own collectives.
    """

    def __init__(self, device: torch.device) -> None:
        self._streams: Any = torch.get_device_module(device)
        self._stream = self._streams.Stream(priority=-1) if context.has_streams(device) else None
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="shardsync")
        self._latest: Future[Any] | None = None
        self._producers: set[Any] = set()
        self._used = False  # a graph being captured may wait only for a stream that it has used

    @property
    def threaded(self) -> bool:
        return self._stream is None

    def submit(self, job: Callable[[], _T], may_block: bool = False) -> "Future[_T]":
        """Run `job` after the caller's work so far. With streams, it is queued before returning."""
        if self.threaded and not may_block:
            self._latest = self._worker.submit(torch.no_grad()(job))
            return self._latest
        if self.threaded:
            self.join()
        future: Future[_T] = Future()
        with self.following(), torch.no_grad():
            future.set_result(job())
        return future

    def following(self) -> Any:
        """A context whose work follows the finished jobs', and the caller's so far."""
        if self._stream is None:
            return contextlib.nullcontext()
        self.note_producer()
        self._used = True
        while self._producers:
            self._stream.wait_stream(self._producers.pop())
        return self._streams.stream(self._stream)

    def note_producer(self) -> None:
        """The next job must follow the current stream too: a model may run branches on several."""
        if self._stream is not None:
            self._producers.add(self._streams.current_stream())

    def lend(self, tensors: Iterable[torch.Tensor | None]) -> None:
        """Keep the allocator from reusing `tensors` before the lane has done with them."""
        for tensor in tensors if self._stream is not None else ():
            if tensor is not None:
                tensor.record_stream(self._stream)  # type: ignore[arg-type]

    def join(self) -> None:
        """Let the caller's work follow every job. A job's error stays with its future."""
        if self._latest is not None:
            wait([self._latest])
            self._latest = None
        if self._used:
            self._streams.current_stream().wait_stream(self._stream)
            self._used = False
