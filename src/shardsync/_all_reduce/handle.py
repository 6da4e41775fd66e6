"""What `all_reduce` returns with `async_op=True`."""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


class Handle(dist.Work):
    """One call that may still be under way. Its methods mean what they do on torch's handles."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self._tensors, self._device = tensors, device
        self._error: Exception | None = None
        self._ended = threading.Event()  # on a GPU, it is set once the work has been queued
        self._event: torch.Event | None = None  # on a GPU, it follows that work
        # A future that knows its device makes its callbacks' streams follow the work.
        devices: Any = None if device.type == "cpu" else [device]
        self._future: torch.futures.Future[Any] = torch.futures.Future(devices=devices)

    def end(self, error: Exception | None, stream: torch.Stream | None) -> None:
        """Note that the call has run, or has been queued on `stream`, which is the current one."""
        self._error, self._event = error, stream.record_event() if stream else None
        self._ended.set()
        self._future.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Let the caller's later work follow the call. On a GPU that does not block the host.

        Args:
            timeout: How long to wait. With none or zero, only the group's own timeout applies.

        Returns:
            True.

        Raises:
            RuntimeError: If the call has failed. Also if `timeout` has passed; the call goes on.
        """
        if not self._ended.wait(timeout.total_seconds() if timeout else None):
            raise RuntimeError(
                f"shardsync: all_reduce has not ended within timeout={timeout}. It is still under "
                "way, so wait again before you use its tensors."
            )
        if self._error is not None:
            raise self._error
        if self._event is not None:
            torch.get_device_module(self._device).current_stream().wait_event(self._event)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._ended.is_set() and (self._event is None or self._event.query())

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        """The tensors that were passed, once they have been reduced."""
        self.wait()
        return self._tensors

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        """A future for `result()`. On the CPU, its callbacks run on the thread that reduces."""
        return self._future.then(lambda _: self.result())
