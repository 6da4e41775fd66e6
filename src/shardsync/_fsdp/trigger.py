"""When an FSDP group reduces. This file mirrors FSDP2's engine, and `reducer.py` does the work.

A group is reduced if backward has entered it, or if it holds unreduced gradients. FSDP2 calls
`post_backward` on every group after every backward, so without that rule a chunked loss would send
a whole model of zeros for each chunk. Every decision here follows from state that all ranks share.
"""

import contextlib
import enum
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn
from torch.autograd.graph import Node

from .._reduce.reducer import failure
from .._torch import autograd, pipelining
from .._torch.fsdp_group import ParamGroup, untyped
from .._torch.fsdp_param import ShardedParam
from . import outputs
from .planner import prepare_groups
from .reducer import FSDPReducer
from .watcher import GroupWatcher


class GroupState(enum.Enum):
    """Where one parameter group stands in a step."""

    IDLE = enum.auto()  # no reduction is due, though a backward without a sync may have left sums
    BACKWARD = enum.auto()  # the running backward has entered the group
    POSTPONED = enum.auto()  # backward has ended, and left the reduction to `finalize_backward`


_IDLE, _BACKWARD, _POSTPONED = GroupState


def trigger_of(group: ParamGroup) -> "Trigger | None":
    """`group`'s trigger, or None if stock FSDP2 reduces it."""
    return group.hooks if isinstance(group.hooks, Trigger) else None


def reducer_of(group: ParamGroup) -> FSDPReducer | None:
    """`group`'s reducer, or None if stock FSDP2 reduces it."""
    return None if (trigger := trigger_of(group)) is None else trigger.reducer


class Trigger:
    """Receives FSDP2's calls for one parameter group, and tells `reducer` when to reduce.

    A change of policy keeps the trigger, and replaces only its `reducer`.
    """

    def __init__(self, reducer: FSDPReducer) -> None:
        self.group, self.reducer, self.state = reducer.group, reducer, _IDLE
        self.watcher = GroupWatcher(self.group, self.check_finished, lambda: self.reducer)
        # For each forward call whose backward is still to come, the autograd node at which that
        # backward ends. Oldest first.
        self._calls: weakref.WeakKeyDictionary[Node, None] = weakref.WeakKeyDictionary()
        # The node in `_calls` that `_another_call_follows` last found, to try first next time.
        self._later_call: Callable[[], Node | None] = _nothing
        self._first_node, self._output_type = 0, "unknown"  # of the last forward
        self._split_pass = ""  # "input" or "weight", while a pipeline stage runs such a pass

    @property
    def keeps_dtypes(self) -> bool:
        """Whether autograd should leave gradients' dtypes alone in a backward that does not sync.

        That is so under `accumulate="host"`, which sends them at once. Otherwise autograd must
        widen them as under stock, because torchtitan's `Linear` adds into the wide `.grad`. A
        pipeline's weight pass also assigns `.grad` in the wide dtype.
        """
        return self.reducer.sums_in_host and self._split_pass != "weight"

    def install(self) -> None:
        self.group.install(self)
        self.watcher.start()

    def uninstall(self) -> None:
        self.group.uninstall()
        self.watcher.stop()
        pipelining.stop_listening(self)

    def modules(self) -> Sequence[nn.Module]:
        return self.group.modules

    # Forward

    def before_forward(self) -> None:
        """Check that the last backward ended properly, and set the groups up on first use."""
        self._first_node = autograd.next_node_number()
        reducer, training = self.reducer, torch.is_grad_enabled()
        if not autograd.in_backward():
            self.check_finished(reducer.params)
            reducer.planner.policy_for(self.group.settings())  # refuses what cannot be honoured
            pipelining.listen(self)
            self.watcher.before_forward()
            if self.state is _POSTPONED and training:
                reducer.accumulate()
                self.group.restore_grad_dtypes()
        if reducer.planner.agreed_on is None or (training and not reducer.planner.connected):
            relatives = list(filter(None, map(trigger_of, self.group.relatives())))
            with autograd.outside_functorch():
                prepare_groups([each.reducer.planner for each in relatives], connect=training)
                for each in relatives:  # the loss may use a group whose own forward never runs
                    each.watcher.prepare()
        if reducer.policy.watch and training:
            self._work()

    def _work(self) -> None:
        """Count the time from now on as this rank's own work."""
        self.reducer.start_watching()
        assert self.reducer.ledger is not None
        self.reducer.ledger.clock.work()

    def note_inputs(self, inputs: object) -> None:
        """Remember the node that FSDP2 has put on this call's inputs, where its backward ends."""
        if torch.is_grad_enabled():
            nodes = (getattr(item, "grad_fn", None) for item, _ in outputs.walk(inputs, False))
            if (node := next(filter(self.group.owns, nodes), None)) is not None:
                self._calls[node] = None

    def hidden_outputs(self, output: object) -> list[torch.Tensor]:
        """The tensors in `output` that need FSDP2's backward hook, and that it may overlook."""
        self._output_type = type(output).__name__
        if isinstance(output, torch.Tensor) or not torch.is_grad_enabled():
            return []
        if not any(self.reducer.trainable()):
            return []
        return outputs.hidden_tensors(output, self._first_node, self.group.name)

    # Backward

    def before_backward(self) -> None:
        self._join_backward()
        self.state = _BACKWARD

    def after_backward(self, *unused: object) -> None:
        """Reduce or accumulate the group's gradients. It replaces FSDP2's `post_backward`."""
        group, reducer, node = self.group, self.reducer, autograd.current_node()
        if autograd.in_backward():
            self._join_backward()
        if ends_a_call := group.owns(node):
            self.state = _BACKWARD
        settings = group.settings()
        with torch.set_grad_enabled(False), untyped():
            group.end_backward()
            if ends_a_call and self._another_call_follows(node):
                return
            entered, self.state = self.state is not _IDLE, _IDLE
            # With nothing to scatter, holding back the all-reduce is plain accumulation.
            syncs = settings.reduce and (settings.all_reduce or not reducer.planner.only_replicated)
            if not (syncs or (reducer.sums_in_host and self._split_pass != "input")):
                if entered or reducer.holds_gradients():
                    reducer.accumulate()
            elif entered or reducer.owes_reduction(settings):
                if not (entered or reducer.holds_gradients()):
                    group.defer_upcasts()  # as on the ranks whose backward did enter
                self.watcher.before_reduction()
                reducer.reduce(settings)
            group.restore_grad_dtypes()
            group.set_pending(not syncs or reducer.held is not None)

    def wait(self) -> None:
        self.reducer.wait()

    @contextlib.contextmanager
    def around_split_backward(self, kind: str) -> Iterator[None]:
        """Follow a pipeline's split backward, or refuse one that would skip these parameters."""
        group, reducer = self.group, self.reducer
        if kind == "input" and group.resharded_after_forward and any(reducer.trainable()):
            raise RuntimeError(
                f"shardsync: this schedule splits backward, and {group.name} has been "
                "resharded since its forward, so torch would compute no gradient for its weights. "
                "Pass reshard_after_forward=False for every module of the stage."
            )
        self._split_pass = kind
        if reducer.policy.watch:
            self._work()
        try:
            yield
        finally:
            self._split_pass = ""
        if kind == "weight" and reducer.sums_in_host:  # that pass has run none of the hooks
            with torch.no_grad(), untyped():
                reducer.accumulate()
                reducer.reduce(group.settings()._replace(reduce=False))
            group.set_pending(True)

    def _join_backward(self) -> None:
        """Make sure that `_end_backward` is called when the running backward ends."""
        root = self.reducer.root
        if root.backward.failed:
            raise failure()
        if root.backward.enter():
            root.passes += 1
            if autograd.in_compiled_autograd():
                raise NotImplementedError(
                    "shardsync does not run under compiled autograd. Set "
                    "torch._dynamo.config.compiled_autograd = False; torch.compile itself works."
                )
        if torch.is_grad_enabled() and autograd.current_node() is not None:
            root.create_graph = True
        root.at_end[self] = Trigger._end_backward
        if (ledger := self.reducer.ledger) is not None:
            root.watch_backward(ledger)

    def _end_backward(self) -> None:
        """Reduce any gradients that are left when backward ends, and wait if it is the last one.

        FSDP2's own final callback can miss some, because it may run too early or skip this group.
        """
        group, reducer = self.group, self.reducer
        if self.state is _BACKWARD or (not reducer.accumulating and reducer.holds_gradients()):
            self.state = _BACKWARD
            if group.finalized_manually and group.sync[0]:
                self.state = _POSTPONED
                group.set_pending(True)
            else:
                self.after_backward()
            group.rest()
        if group.last_backward:
            reducer.wait()
        elif not group.finalized_manually:
            reducer.resolve_unused()

    def _another_call_follows(self, node: Node | None) -> bool:
        """Whether this backward will reach another forward call of the group.

        The gradients are complete only after the last such call.
        """
        self._calls.pop(node, None)  # type: ignore[arg-type]
        # The call that was found last time runs late in the pass, so a long loop searches once.
        if (known := self._later_call()) and known in self._calls and autograd.will_run(known):
            return True
        found = next(filter(autograd.will_run, self._calls), None)
        self._later_call = _nothing if found is None else weakref.ref(found)
        return found is not None

    # Between steps

    def check_finished(self, params: Sequence[ShardedParam]) -> None:
        """Raise if the last backward failed, or left any of `params` unreduced by mistake."""
        group, reducer = self.group, self.reducer
        if reducer.planner.agreed_on is None:
            return
        if reducer.root.backward.failed or (
            not autograd.in_backward() and group.backward_unfinished()
        ):
            raise failure()
        held_back = reducer.accumulating or self.state is _POSTPONED or not group.sync[0]
        if not held_back and any(map(ShardedParam.holds_gradient, params)):
            raise RuntimeError(
                f"{group.name} holds gradients that were never reduced, because backward did "
                f"not pass through its output (a {self._output_type}). Compute the loss from "
                "tensors that it returns, then call shardsync.reset(model)."
            )

    def reset(self) -> None:
        """Forget the backward that is under way, and drop every gradient that is not reduced."""
        self.state = _IDLE
        self._calls.clear()
        self.reducer.reset()


def _nothing() -> None:
    return None
