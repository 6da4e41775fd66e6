"""When an FSDP group reduces. Every decision here follows from state that all ranks share.

A group is reduced if its backward was entered, or if it holds unreduced gradients. FSDP2 calls
`post_backward` on every group after every backward, so without that rule a chunked loss would send
a whole model of zeros for each chunk.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.autograd.graph import Node

from .._plan import marks
from .._plan.policy import ReducePolicy, select_kernels
from .._reduce.bucket import Bucket
from .._reduce.reducer import Reducer, State, failure
from .._torch import autograd
from .._torch.fsdp_group import ParamGroup, Settings, untyped
from .._torch.fsdp_param import ShardedParam
from .._torch.pipelining import listen_to_calling_stage
from . import outputs
from .local_sums import LocalSums
from .planner import Planner, agree_on_groups
from .root import RootState
from .schedule import Schedule

_IN_HOST, _FOR_REPLICAS = "accumulate='host'", "set_requires_all_reduce(False)"


def reducer_of(group: ParamGroup) -> "FSDPReducer | None":
    return group.hooks if isinstance(group.hooks, FSDPReducer) else None


class FSDPReducer(Reducer):
    """The hooks of one parameter group. It takes over from `previous`, which had another policy."""

    def __init__(
        self, group: ParamGroup, policy: ReducePolicy, previous: "FSDPReducer | None"
    ) -> None:
        super().__init__(policy)
        self.group, self._planner = group, Planner(group, policy)
        self._params = self._planner.params
        self._kernels = select_kernels(policy.kernels, group.device.type)
        self._local_sums = LocalSums(self._params)
        self._schedule: Schedule | None = None
        self._planned_for: tuple[list[bool], int] | None = None
        # Which parameters were trainable in a backward whose gradients have not been sent, if any.
        self._accumulated: list[bool] | None = None
        self._calls: list[weakref.ref[Node]] = []  # forward calls whose backward is still to come
        self._first_node, self._output_type = 0, "unknown"  # of the last forward
        self._watched_pass = -1
        self.stage_pass = ""  # while a pipeline stage runs backward: "input", "weight" or "full"
        if previous is not None:
            self.writer, self.state = previous.writer, previous.state
            self._accumulated = previous._accumulated
        elif self._holds_gradients():
            self._accumulated = self._trainable()

    @functools.cached_property
    def _root(self) -> RootState:
        return RootState.of(self.group)

    # Forward

    def before_forward(self) -> None:
        self._first_node = autograd.next_node_number()
        if not autograd.in_backward():
            self.check_idle()
            listen_to_calling_stage(self.group.key, self._around_stage_backward)
            self.group.settings()  # refuses the setters that cannot be honoured
            if self.state is State.POSTPONED and torch.is_grad_enabled():
                self._accumulate()
                self.group.restore_grad_dtypes()
        if self._planner.agreed_on is None:
            agree_on_groups(self._planners())
        if not self._planner.connected and torch.is_grad_enabled():
            with autograd.outside_functorch():
                for planner in self._planners():
                    planner.connect()

    def _planners(self) -> list[Planner]:
        """Those of all reducers under the same root."""
        return [each._planner for each in map(reducer_of, self.group.relatives()) if each]

    def note_inputs(self, inputs: object) -> None:
        if torch.is_grad_enabled():
            nodes = (getattr(item, "grad_fn", None) for item, _ in outputs.walk(inputs, False))
            if (node := next(filter(self.group.owns, nodes), None)) is not None:
                self._calls = [*(call for call in self._calls if call()), weakref.ref(node)]

    def hidden_outputs(self, output: object) -> list[torch.Tensor]:
        self._output_type = type(output).__name__
        if isinstance(output, torch.Tensor) or not torch.is_grad_enabled():
            return []
        if not any(self._trainable()):
            return []
        return outputs.hidden_tensors(output, self._first_node, self.group.name)

    # Backward

    def before_backward(self) -> None:
        self._join_backward()
        self.move_to(State.BACKWARD)
        self._local_sums.before_backward()

    def after_backward(self, *unused: object) -> None:
        """Takes the place of FSDP2's `post_backward`."""
        node = autograd.current_node()
        if autograd.in_backward():
            self._join_backward()
        if owned := self.group.owns(node):
            self.move_to(State.BACKWARD)
        settings = self.group.settings()
        with torch.set_grad_enabled(False), untyped():
            self.group.end_backward()
            if owned and self._another_call_follows(node):
                return
            entered = self.state is not State.IDLE
            self.move_to(State.IDLE)
            # With nothing to scatter, holding back the all-reduce is plain accumulation.
            syncs = settings.reduce and (settings.all_reduce or not self._planner.only_replicated)
            if not (syncs or (self._planner.accumulates and self.stage_pass != "input")):
                if entered or self._holds_gradients():
                    self._accumulate()
            elif entered or self._owes_reduction(settings):
                if not (entered or self._holds_gradients()):
                    self.group.defer_upcasts()  # as on the ranks whose backward did enter
                self._reduce(settings)
            self.group.restore_grad_dtypes()
            self.group.set_pending(not syncs or bool(self.holds_sums))

    def wait(self) -> None:
        if self._schedule is not None:
            self._schedule.wait()

    @contextlib.contextmanager
    def _around_stage_backward(self, kind: str) -> Iterator[None]:
        """Follow a split backward, or refuse one that would skip these parameters as sharded."""
        resharded = (
            kind == "input" and self.group.hooks is self and self.group.resharded_after_forward
        )
        if resharded and any(self._trainable()):
            raise RuntimeError(
                f"shardsync: this schedule splits backward, and {self.group.name} has been "
                "resharded since its forward, so torch would compute no gradient for its weights. "
                "Pass reshard_after_forward=False for every module of the stage."
            )
        self.stage_pass = kind
        try:
            yield
        finally:
            self.stage_pass = ""
        if kind == "weight" and self.group.hooks is self and self._planner.accumulates:
            self._accumulated = self._trainable()  # that pass runs no hook, and casts by itself
            with torch.no_grad(), untyped():
                self._reduce(self.group.settings()._replace(reduce=False))
            self.group.set_pending(True)

    def _join_backward(self) -> None:
        root = self._root
        if root.backward.failed:
            raise failure()
        if root.backward.enter():
            root.passes += 1
            if autograd.in_compiled_autograd():
                raise NotImplementedError(
                    "shardsync does not run under compiled autograd. Set "
                    "torch._dynamo.config.compiled_autograd = False; torch.compile itself works."
                )
        root.create_graph |= torch.is_grad_enabled() and autograd.current_node() is not None
        root.at_end[self._end_backward] = None

    def _end_backward(self) -> None:
        """Catch up: FSDP2's own last callback may have run early, or skipped this group."""
        unnoticed = self._accumulated is None and self._holds_gradients()
        if self.state is State.BACKWARD or unnoticed:
            self.move_to(State.BACKWARD)
            if self.group.finalized_manually and self.group.sync[0]:
                self.move_to(State.POSTPONED)
                self.group.set_pending(True)
            else:
                self.after_backward()
            self.group.rest()
        if self.group.last_backward:
            self.wait()
        elif self._schedule is not None and not self.group.finalized_manually:
            self._schedule.resolve_unused()

    def _another_call_follows(self, node: Node | None) -> bool:
        """Whether backward will reach this group again. Only its last call has the gradients."""
        calls = [call for ref in self._calls if (call := ref()) is not None and call is not node]
        self._calls = [weakref.ref(call) for call in calls]
        return any(map(autograd.will_run, calls))

    def _holds_gradients(self) -> bool:
        return any(map(ShardedParam.holds_gradient, self._params))

    def _owes_reduction(self, settings: Settings) -> bool:
        """Whether to reduce although backward did not enter this group, on this rank at least."""
        return (
            self._accumulated is not None
            or (self.holds_sums == _IN_HOST and settings.reduce)
            or (self.holds_sums == _FOR_REPLICAS and settings.reduce and settings.all_reduce)
            or (settings.fill_unused and self.group.was_gathered)  # as stock does
            or self._holds_gradients()
        )

    def _trainable(self) -> list[bool]:
        """Which parameters to reduce. One frozen during an accumulation stays in until its end."""
        now = [param.trainable for param in self._params]
        before = self._planned_for[0] if self._planned_for and self.holds_sums else None
        for earlier in filter(None, (self._accumulated, before)):
            now = [a or b for a, b in zip(now, earlier)]
        return now

    def _accumulate(self) -> None:
        self._accumulated = self._trainable()
        self._local_sums.keep(self._kernels)

    def _reduce(self, settings: Settings) -> None:
        self._local_sums.finish(self._kernels)
        if any(trainable := self._trainable()):
            schedule, root = self._plan(trainable), self._root
            if (axis := schedule.bucket.spec.axis) is self._planner.shard:
                axis.group = self.group.scatter_group()
            if self._watched_pass != root.passes and not self.holds_sums:
                self.watched = []
            self._watched_pass = root.last_reducing_pass = root.passes
            with autograd.profiled("bucket", self.group.name):
                watch = schedule.reduce(self._accumulated is not None, settings).watch
            if watch is not None:
                self.watched.append(([param.parameter for param in schedule.params], watch))
        self._accumulated = None

    def _plan(self, trainable: list[bool]) -> Schedule:
        if self._schedule is not None and self._planned_for == (trainable, marks.version):
            return self._schedule
        if self.holds_sums:
            raise RuntimeError(
                f"the trainable or marked parameters of {self.group.name} changed while "
                f"{self.holds_sums} was holding gradients. Change them after a step."
            )
        self.wait()
        if self._planner.describe() != self._planner.agreed_on:
            agree_on_groups([self._planner])
        params = list(itertools.compress(self._params, trainable))
        bucket = self._planner.bucket(params, self._root)
        self._schedule = Schedule(self.group, bucket, params, self.writer)
        self._planned_for = (trainable, marks.version)
        return self._schedule

    # For the tools

    @property
    def holds_sums(self) -> str:
        """The setting for whose sake sums over some of the ranks await the rest, if any do."""
        if (schedule := self._schedule) is None:
            return ""
        if schedule.host_sums is not None and schedule.host_sums.held:
            return _IN_HOST
        return "" if schedule.partial is None else _FOR_REPLICAS

    def retire(self) -> None:
        super().retire()
        for param in self._params:
            if param.kept is not None:
                param.keep_gradient()

    def parameters(self) -> list[nn.Parameter]:
        return [param.parameter for param in self._params]

    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        params = self._schedule.params if self._schedule else self._planner.trainable()
        if not params:
            return []
        bucket = self._schedule.bucket if self._schedule else self._planner.bucket(params, None)
        return [(bucket, [param.parameter for param in params])]

    def check_idle(self) -> None:
        """Raise if the last backward left gradients that it should have reduced."""
        if self._planner.agreed_on is None:
            return
        if self._root.backward.failed or (
            not autograd.in_backward() and self.group.backward_unfinished()
        ):
            raise failure()
        held_back = self._accumulated is not None or self.state is State.POSTPONED
        if not held_back and self.group.sync[0] and self._holds_gradients():
            raise RuntimeError(
                f"{self.group.name} holds gradients that were never reduced, because backward did "
                f"not pass through its output (a {self._output_type}). Compute the loss from "
                "tensors that it returns, then call shardsync.reset(model)."
            )

    def before_step(self, stepped: Mapping[int, nn.Parameter]) -> None:
        if not any(id(param.parameter) in stepped for param in self._params):
            return
        self.check_idle()
        if self.group.finalized_manually and self.writer.stepper is None:
            raise RuntimeError(
                f"the gradients of {self.group.name} are not ready, because manual backward "
                "finalization is on. Call finalize_backward() on the root module before the "
                "optimiser steps, and wait() on its handle if it returns one."
            )

    def reset(self) -> None:
        self.move_to(State.IDLE)
        self._accumulated, self._calls = None, []
        self._local_sums.forget()
        for param in self._params:
            param.drop_gradient()
        if self._schedule is not None:
            self._schedule.forget()
        if self._planner.agreed_on is not None:
            self._root.backward.reset()
            self._root.forget_backward()
            self.wait()

    def nonfinite(self) -> list[nn.Parameter]:
        recent = self.watched and self._watched_pass == self._root.last_reducing_pass
        return super().nonfinite() if recent else []
