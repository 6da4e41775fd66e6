"""What the reducers under one FSDP root share: a backward pass, scratch, and work in flight."""

import collections
from typing import TYPE_CHECKING, Any

from .._core.axis import ModelAxes
from .._core.backward import BackwardPass
from .._core.context import Scratch
from . import seam

if TYPE_CHECKING:
    from .reducer import Reducer


class InFlight:
    """Tensors that a side stream still uses.

    The allocator hands freed memory straight back to the stream that allocated it. So each is held
    until the compute stream, which every side stream follows, has waited for its last use.
    """

    def __init__(self, streams: Any) -> None:
        self._streams = streams
        self._modules: collections.deque[list[tuple[Any, Any]]] = collections.deque()

    def next_module(self, keep: int) -> None:
        """Release all but the last `keep` modules' tensors, and begin to hold another's."""
        self.release(keep)
        self._modules.append([])

    def hold(self, event: Any, tensors: Any) -> None:
        if not self._modules:
            self._modules.append([])
        self._modules[-1].append((event, tensors))

    def release(self, keep: int = 0) -> None:
        while len(self._modules) > keep:
            for event, _ in self._modules[0]:
                self._streams.current_stream().wait_event(event)
            self._modules.popleft()


class Family:
    def __init__(self, group: seam.Group) -> None:
        self.scratch = Scratch(group.device)
        self.model_axes = ModelAxes(group.device)
        self.backward = BackwardPass(self._end_backward)
        self.messages, self.results = InFlight(group.streams), InFlight(group.streams)
        self.touched: dict[Reducer, None] = {}  # in this pass, in order
        self.passes = self.last_reducing_pass = 0
        self.create_graph = False
        self._reducing: list[seam.Group] = []  # the groups of the module that reduced last

    def make_room(self, group: seam.Group, buffers: int) -> None:
        """Wait for earlier modules' reductions, so that `group`'s can reuse their memory.

        A module's groups reduce back to back. Waiting between them would stall backward on a
        collective that has only just been issued.
        """
        if (
            not self._reducing
            or self._reducing[0].module is not group.module
            or group in self._reducing
        ):
            self._reducing = []
            self.messages.next_module(keep=buffers - 1)
            self.results.next_module(keep=buffers)
        self._reducing.append(group)

    @staticmethod
    def of(group: seam.Group) -> "Family":
        shared = vars(group.shared)
        if "_shardsync" not in shared:
            shared["_shardsync"] = Family(group)
        return shared["_shardsync"]

    def _end_backward(self) -> None:
        for reducer in list(self.touched):
            reducer.end_backward()
        self.forget()

    def forget(self) -> None:
        self.touched.clear()
        self.create_graph = False
        self.passes += 1
