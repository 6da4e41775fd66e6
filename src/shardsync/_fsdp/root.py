"""What the parameter groups under one FSDP root share: a backward pass, streams and buffers."""

from collections.abc import Callable

from .._comm import peer
from .._comm.streams import CommStream, InFlight
from .._comm.transport import BufferPool
from .._plan.axis import ModelAxes
from .._torch.autograd import BackwardPass
from .._torch.fsdp_group import ParamGroup


class RootState:
    """Get it with `of`, and not before the first forward, when FSDP2 links its groups."""

    def __init__(self, group: ParamGroup) -> None:
        self.pool, self.model_axes = BufferPool(group.device), ModelAxes(group.device)
        self.stream = CommStream(group.device, group.side_streams()[0])
        self.inputs, self.results = InFlight(group.device), InFlight(group.device)
        self.backward = BackwardPass(self._end_backward)
        self.at_end: dict[Callable[[], None], None] = {}  # of this backward, in order
        self.passes = self.last_reducing_pass = 0
        self.create_graph = self._ends_step = False
        self._reducing: list[ParamGroup] = []  # the groups of the module that reduced last

    @staticmethod
    def of(group: ParamGroup) -> "RootState":
        shared = vars(group.shared)
        if "_shardsync" not in shared:
            shared["_shardsync"] = RootState(group)
        return shared["_shardsync"]

    @staticmethod
    def take(group: ParamGroup) -> "RootState | None":
        """Remove it, so that later reducers start afresh."""
        return vars(group.shared).pop("_shardsync", None)

    @staticmethod
    def put(group: ParamGroup, root: "RootState | None") -> None:
        if root is not None:
            vars(group.shared)["_shardsync"] = root

    def make_room(self, group: ParamGroup, buffers: int) -> None:
        """Wait for earlier modules' reductions, so that `group`'s can reuse their memory.

        A module's groups reduce back to back. Waiting between them would stall backward on a
        collective that has only just been issued.
        """
        earlier = self._reducing
        if not earlier or earlier[0].module is not group.module or group in earlier:
            self._reducing = []
            self.inputs.release(keep=buffers - 1)
            self.results.release(keep=buffers)
        self._reducing.append(group)

    def wait(self) -> None:
        """Wait for every reduction so far, and end peer memory's step.

        Inside backward the step ends with the pass. One group may be finalized before another has
        reduced, and a barrier between the two would come on some ranks only.
        """
        self.inputs.release()
        self.results.release()
        if self.backward.running:
            self._ends_step = True
        else:
            peer.end_step(self.pool)

    def forget_backward(self) -> None:
        self.at_end.clear()
        self.create_graph = self._ends_step = False

    def _end_backward(self) -> None:
        for callback in list(self.at_end):
            callback()
        if self._ends_step:
            self.wait()
            peer.end_step(self.pool)
        self.forget_backward()
