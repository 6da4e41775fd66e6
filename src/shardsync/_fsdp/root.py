"""What the parameter groups under one FSDP root share: a backward pass, streams and buffers."""

from collections.abc import Callable, Hashable
from typing import Any

from .._comm.buffers import BufferPool
from .._comm.streams import CommStream, InFlight
from .._plan.axis import ModelAxes
from .._reduce.causes import Cause
from .._reduce.ledger import Ledger
from .._torch.autograd import BackwardPass
from .._torch.fsdp_group import ParamGroup
from .microbatches import MicrobatchPoll


class RootState:
    """The state that all parameter groups under one FSDP root share.

    Get it with `of`, but not before the first forward, which is when FSDP2 links its groups.
    """

    def __init__(self, group: ParamGroup) -> None:
        self.model_axes = ModelAxes(group.device)
        self.stream = CommStream(group.device, group.side_streams()[0])
        # The groups' buffer pools, in an order that is the same on every rank.
        self.pools: dict[BufferPool, None] = {}
        self.polls: dict[Hashable, MicrobatchPoll] = {}  # by the ranks that they ask
        # The tensors that the side streams may still be reading, and those that they may be
        # writing.
        self.inputs, self.results = InFlight(group.device), InFlight(group.device)
        self.backward = BackwardPass(self._end_backward)
        # For each object that the running backward has reached, what to call on it at the end.
        self.at_end: dict[Any, Callable[[Any], None]] = {}
        self.passes = 0  # how many backward passes have begun
        self.ledger: Ledger | None = None  # once any group has had `watch=True`
        # The keys of the watched groups whose reduction is held back, or has not been waited for.
        self.unfinished: set[int] = set()
        self._watched_pass = 0  # the number of the last one that reached a watched group
        self.create_graph = False  # whether the running backward records a graph
        self._ends_step = False  # whether its end is also the end of a step
        self.warned: set[Cause] = set()  # the warnings that any of the groups has given
        self._reducing: list[ParamGroup] = []  # the groups of the module that reduced last

    @staticmethod
    def of(group: ParamGroup) -> "RootState":
        """The state of `group`'s root. The first call makes it."""
        shared = vars(group.shared)
        if "_shardsync" not in shared:
            shared["_shardsync"] = RootState(group)
        return shared["_shardsync"]

    @staticmethod
    def take(group: ParamGroup) -> "RootState | None":
        """Remove and return the state of `group`'s root, so that later reducers start afresh."""
        return vars(group.shared).pop("_shardsync", None)

    @staticmethod
    def put(group: ParamGroup, root: "RootState | None") -> None:
        """Put back what `take` returned."""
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
        """Wait for every reduction so far, and end the step of the peer buffers.

        On a GPU, ending that step takes a barrier. Inside backward it is put off until the pass
        ends. FSDP2 may finalize one group before another has reduced, and a barrier between the two
        would come on some ranks only.
        """
        self.inputs.release()
        self.results.release()
        if self.backward.running:
            self._ends_step = True
        else:
            self._end_step()

    def watch_backward(self, ledger: Ledger) -> None:
        """Note that the running backward has reached a watched group."""
        if self._watched_pass != self.passes:
            self._watched_pass = self.passes
            ledger.open()
        ledger.clock.work()

    def finish(self, group: ParamGroup) -> None:
        """Note that the gradients of a watched `group` are ready."""
        if self.ledger is not None and group.key in self.unfinished:
            self.unfinished.remove(group.key)
            # A pipeline reduces after its last backward, so the lap may end outside of one.
            if not (self.unfinished or self.backward.running):
                self._end_lap(self.ledger)

    def reset(self) -> None:
        """Forget the backward pass that is under way, if one is."""
        self.backward.reset()
        self._forget_pass()
        self.unfinished.clear()
        if self.ledger is not None:
            self.ledger.clear()

    def _end_backward(self) -> None:
        for owner, callback in list(self.at_end.items()):
            callback(owner)
        if self._ends_step:
            self.wait()
            self._end_step()
        self._forget_pass()
        if self.ledger is not None and self._watched_pass == self.passes:
            self._end_lap(self.ledger)

    def _end_lap(self, ledger: Ledger) -> None:
        if not self.unfinished:
            ledger.seal()
        ledger.end_lap()

    def _end_step(self) -> None:
        for pool in self.pools:
            pool.end_step()

    def _forget_pass(self) -> None:
        self.at_end.clear()
        self.create_graph = self._ends_step = False
