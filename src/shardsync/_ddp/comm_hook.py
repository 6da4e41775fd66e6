"""DDP's communication hooks under `replicate`, in place of the DP stage."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._torch.autograd import Future
from .param import ReplicatedParam


class GradBucket:
    """The interface of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(
        self, index: int, buffer: torch.Tensor, params: Sequence[ReplicatedParam], last: bool
    ) -> None:
        self._index, self._buffer, self._params, self._last = index, buffer, params, last

    def index(self) -> int:
        return self._index

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[torch.Tensor]:
        return [] if self._buffer.is_sparse else views_of(self._buffer, self._params)

    def parameters(self) -> list[nn.Parameter]:
        return [param.parameter for param in self._params]

    def is_last(self) -> bool:
        return self._last


def views_of(flat: torch.Tensor, params: Sequence[ReplicatedParam]) -> list[torch.Tensor]:
    """Each parameter's part of a hook's buffer."""
    pieces = flat.split([param.shape.numel() for param in params])
    return [piece.view(param.shape) for piece, param in zip(pieces, params)]


Hook = Callable[[Any, Any], "torch.futures.Future[torch.Tensor]"]  # of the state and a `GradBucket`


class CommHook:
    """A user's hook with its state. It gets gradients that are summed over TP, and undivided."""

    def __init__(self, state: object, hook: Hook) -> None:
        self._state, self._hook = state, hook
        self.name = getattr(hook, "__name__", type(hook).__name__)
        self._under_way: Future | None = None
        self.raised = False  # in its last call

    @property
    def would_block(self) -> bool:
        """Whether `call` would wait for the last call.

        Hooks such as PowerSGD start further collectives from callbacks. On the CPU those run on the
        backend's threads, so two buckets' would interleave differently on each rank.
        """
        return self._under_way is not None

    def restarted(self) -> "CommHook":
        """The same hook and state, with no call under way."""
        return CommHook(self._state, self._hook)

    def forget_error(self) -> None:
        self.raised = False

    def call(self, bucket: GradBucket) -> Callable[[], torch.Tensor]:
        """Start the hook. Gives a function that waits for its result."""
        if (previous := self._under_way) is not None:
            self._under_way = None
            previous.wait()
        self.raised = True
        sent, future = bucket.buffer(), self._hook(self._state, bucket)
        if not isinstance(future, Future):
            raise TypeError(
                f"hook {self.name} returned a {type(future).__name__}. "
                "It must return a torch.futures.Future of the reduced tensor."
            )
        self.raised = False
        # Whether a collective's future is done depends on timing, which must decide nothing.
        if sent.is_cpu and not (type(future) is torch.futures.Future and future.done()):
            self._under_way = future

        def wait() -> torch.Tensor:
            self._under_way = None
            value = future.wait()
            if isinstance(value, list | tuple) and len(value) == 1:
                value = value[0]
            if not isinstance(value, torch.Tensor) or value.shape != sent.shape:
                raise ValueError(
                    f"hook {self.name} must give a tensor of the bucket's shape "
                    f"{tuple(sent.shape)}, not {getattr(value, 'shape', type(value).__name__)}"
                )
            return value

        return wait
