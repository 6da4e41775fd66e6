"""When an FSDP group reduces. Every decision here follows from state that all ranks share.

A group is reduced if its backward was entered, or if it holds unreduced gradients. FSDP2 calls
`post_backward` on every group after every backward, so without that rule a chunked loss would send
a whole model of zeros for each chunk.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from shardsync_kernels import Slot

from .._core import marks
from .._core.agreement import agree
from .._core.axis import Axis, ModelAxes
from .._core.backward import current_node, failure, in_backward
from .._core.bucket import Bucket
from .._core.context import Context, Scratch
from .._core.engine import Engine
from .._core.entry import Entry
from .._core.policy import ReducePolicy
from .._core.ranges import stage
from . import outputs, seam
from .family import Family
from .pipeline import Pipeline
from .precision import Precision


class Reducer(Engine):
    def __init__(self, group: seam.Group, policy: ReducePolicy) -> None:
        super().__init__()
        self.group, self.policy, self.params = group, policy, group.params()
        self._shard, self._replicas = group.axes()
        self._pipeline: Pipeline | None = None
        self._planned_for: Any = None
        self._plans = 0
        self._agreed_on: Any = None
        self._trainable = [False] * len(self.params)
        self._entered = False
        self._accumulated = any(param.holds_gradient() for param in self.params)
        self._calls: list[weakref.ref[Any]] = []  # forward calls whose backward is still to come
        self._forward_began = 0
        self._output_type = "unknown"
        self._watched_pass = -1
        self._connected = False

    def succeed(self, other: "Reducer") -> None:
        """Carry on where the reducer with the previous policy stopped."""
        self.stepper = other.stepper
        self._accumulated, self._trainable = other._accumulated, other._trainable
        self._entered = other._entered

    @functools.cached_property
    def _family(self) -> Family:
        """Not before the first forward, when FSDP2 links its groups."""
        return Family.of(self.group)

    # Forward

    def before_forward(self) -> None:
        self._forward_began = torch.autograd._get_sequence_nr()
        if not in_backward():
            self.check_idle()
            self.group.settings()
            if self._postponed and torch.is_grad_enabled():
                self._accumulate(entered=True)
                self.group.restore_grad_dtypes()
        if self._agreed_on is None:
            self._agree(self._relatives())
        if not self._connected and torch.is_grad_enabled():
            for reducer in self._relatives():
                reducer._connect()

    def note_inputs(self, inputs: Any) -> None:
        if torch.is_grad_enabled():
            nodes = (getattr(item, "grad_fn", None) for item, _ in outputs.walk(inputs, False))
            if (node := next(filter(self.group.owns, nodes), None)) is not None:
                self._calls = [*(call for call in self._calls if call()), weakref.ref(node)]

    def hidden_outputs(self, output: Any) -> list[torch.Tensor]:
        self._output_type = type(output).__name__
        if isinstance(output, torch.Tensor) or not torch.is_grad_enabled():
            return []
        if not any(param.trainable for param in self.params):
            return []
        return outputs.hidden_tensors(output, self._forward_began, self.group.name)

    # Backward

    def before_backward(self) -> None:
        self._entered = True
        self._join_pass()

    def after_backward(self, *_: Any) -> None:
        """Takes the place of FSDP2's `post_backward`."""
        node = current_node()
        owned = self.group.owns(node)
        self._entered |= owned
        if in_backward():
            self._join_pass()
        settings = self.group.settings()
        with torch.set_grad_enabled(False), seam.untyped():
            self.group.end_backward()
            if owned and self._another_call_follows(node):
                return
            entered, self._entered = self._entered, False
            syncs = settings.reduce and (settings.all_reduce or not self._only_replicated)
            if not syncs:
                self._accumulate(entered)
            elif entered or self._owes(settings):
                with stage("bucket", self.group.name):
                    self._reduce(settings)
            self.group.restore_grad_dtypes()
            self.group.set_pending(not syncs or self.busy)

    def end_backward(self) -> None:
        """FSDP2's own last callback may have run early, or skipped this group, or not run."""
        if self._entered or (not self._accumulated and self._holds_gradients()):
            self._entered = True
            if self.group.finalized_manually and self.group.sync[0]:
                self.group.set_pending(True)
            else:
                self.after_backward()
            self.group.rest()
        if self.group.last_backward:
            self.settle()
        elif self._pipeline is not None and not self.group.finalized_manually:
            self._pipeline.decide()

    def settle(self) -> None:
        if self._pipeline is not None:
            self._pipeline.settle()

    def _join_pass(self) -> None:
        if self._family.backward.enter():
            _refuse_compiled_autograd()
        self._family.create_graph |= torch.is_grad_enabled() and current_node() is not None
        self._family.touched[self] = None

    def _another_call_follows(self, node: Any) -> bool:
        """Autograd sums a parameter's uses before it sets `.grad`: only the last call has any."""
        calls = [call for ref in self._calls if (call := ref()) is not None and call is not node]
        self._calls = [weakref.ref(call) for call in calls]
        return any(map(torch._C._will_engine_execute_node, calls))

    @property
    def _postponed(self) -> bool:
        """Whether the last backward's reduction is left to `finalize_backward`."""
        return self._entered and self.group.finalized_manually

    def _holds_gradients(self) -> bool:
        return any(param.holds_gradient() for param in self.params)

    def _owes(self, settings: seam.Settings) -> bool:
        return self._accumulated or (self.busy and settings.all_reduce) or self._holds_gradients()

    def _accumulate(self, entered: bool) -> None:
        if entered or self._holds_gradients():
            self._update_trainable()
            self._accumulated = True
            for param in self.params:
                param.keep_gradient()

    def _reduce(self, settings: seam.Settings) -> None:
        self._update_trainable()
        if any(self._trainable):
            pipeline = self._plan()
            pipeline.stepper = self.stepper
            if pipeline.bucket.axis is self._shard:
                self._shard.group = self.group.scatter_group()
            if self.policy.watch:
                self._start_watching(pipeline.bucket)
            pipeline.reduce(self._accumulated, settings)
        self._accumulated = False

    def _start_watching(self, bucket: Bucket) -> None:
        family = self._family
        if self._watched_pass != family.passes and not self.busy:
            bucket.watch = None
        self._watched_pass = family.last_reducing_pass = family.passes

    # Planning

    @property
    def _only_replicated(self) -> bool:
        """With nothing to scatter, holding back the all-reduce is plain accumulation."""
        alone = self._shard is None or self._shard.size == 1
        return alone and self._replicas is not None

    def _update_trainable(self) -> None:
        """A parameter that is frozen halfway through an accumulation stays in until its end."""
        midway = self._accumulated or self.busy
        now = [param.trainable for param in self.params]
        self._trainable = [a or b for a, b in zip(now, self._trainable)] if midway else now

    def _plan(self) -> Pipeline:
        key = (self._trainable, marks.version)
        if self._pipeline is not None and key == self._planned_for:
            return self._pipeline
        if self.busy:
            raise RuntimeError(
                f"the trainable or marked parameters of {self.group.name} changed while "
                "set_requires_all_reduce(False) was holding gradients. Change them after a step."
            )
        self.settle()
        if self._describe() != self._agreed_on:
            self._agree([self])
        params = [param for param, kept in zip(self.params, self._trainable) if kept]
        bucket = self._bucket(params, self._family.scratch, self._family.model_axes)
        self._pipeline = Pipeline(self.group, self._family, bucket, params)
        self._planned_for, self._plans = key, self._plans + 1
        return self._pipeline

    def _bucket(self, params: list[seam.Param], scratch: Scratch, model_axes: ModelAxes) -> Bucket:
        entries = [self._entry(param, model_axes) for param in params]
        precision = Precision(params)
        context = Context(self.policy, scratch, f"{entries[0].name}/{self._plans}")
        first, *second = self.data_axes()
        bucket = Bucket(
            context, entries, precision.reduce_dtype, first,
            gathers=first is self._replicas, replicas=second[0] if second else None,
        )  # fmt: skip
        bucket.last_inputs = precision.expected()[0]
        return bucket

    def _connect(self) -> None:
        """Make the communicators before activations fill the memory that they need."""
        params = [param for param in self.params if param.sharded.requires_grad]
        if params and not self._connected:
            bucket = self._bucket(params, self._family.scratch, self._family.model_axes)
            bucket.connect(Precision(params).expected())
        self._connected = True

    def _relatives(self) -> list["Reducer"]:
        """The reducers under the same root."""
        return [group.reducer for group in self.group.family() if group.reducer]

    def _entry(self, param: seam.Param, model_axes: ModelAxes) -> Entry:
        slot, marked = Slot(param.shape, param.dim, param.name), marks.marked_mesh(param.places)
        return Entry(slot, param.sharded.dtype, param.placed, marked, model_axes)

    def _describe(self) -> list[str]:
        return [f"{self.policy} for {self.group.name}"] + [
            f"{p.name} (shape {tuple(p.sharded.shape)}, placed {p.sharded.placements}, "  # type: ignore[attr-defined]
            f"dtypes {p.sharded.dtype}, {p.compute_dtype}, {p.reduce_dtype}, "
            f"requires_grad={p.sharded.requires_grad}, "
            f"marked={marks.marked_mesh(p.places) is not None})"
            for p in self.params
        ]

    def _agree(self, reducers: list["Reducer"]) -> None:
        descriptions = [reducer._describe() for reducer in reducers]
        axes = [axis for reducer in reducers for axis in reducer.data_axes()]
        entries = [r._entry(p, self._family.model_axes) for r in reducers for p in r.params]
        axes += [axis for entry in entries for axis in entry.model_axes]
        agree(axes, [line for description in descriptions for line in description])
        for reducer, description in zip(reducers, descriptions):
            reducer._agreed_on = description

    # For the tools

    def parameters(self) -> list[nn.Parameter]:
        return [param.sharded for param in self.params]

    def data_axes(self) -> list[Axis]:
        """Those with more than one rank, or failing that any one."""
        axes = [axis for axis in (self._shard, self._replicas) if axis is not None]
        return [axis for axis in axes if axis.size > 1] or axes[:1]

    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        if self._pipeline is not None:
            return [(self._pipeline.bucket, [param.sharded for param in self._pipeline.params])]
        if not (params := [param for param in self.params if param.sharded.requires_grad]):
            return []
        device = self.group.device
        bucket = self._bucket(params, Scratch(device), ModelAxes(device))
        return [(bucket, [param.sharded for param in params])]

    @property
    def busy(self) -> bool:
        """Whether HSDP sums are waiting for their all-reduce."""
        return self._pipeline is not None and self._pipeline.carry is not None

    def check_idle(self) -> None:
        if self._agreed_on is None:
            return
        self._family.backward.check()
        if self.group.backward_unfinished():
            raise failure()
        expected = self._accumulated or self._postponed or not self.group.sync[0]
        if not expected and self._holds_gradients():
            raise RuntimeError(
                f"{self.group.name} holds gradients that were never reduced, because backward did "
                f"not pass through its output (a {self._output_type}). Compute the loss from "
                "tensors that it returns, then call shardsync.reset(model)."
            )

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.check_idle()
        if self.group.finalized_manually and self.stepper is None:
            raise RuntimeError(
                f"the gradients of {self.group.name} are not ready, because manual backward "
                "finalization is on. Call finalize_backward() on the root module before the "
                "optimiser steps, and wait() on its handle if it returns one."
            )

    def reset(self) -> None:
        self._entered = self._accumulated = False
        self._calls = []
        for param in self.params:
            param.drop_gradient()
        if self._pipeline is not None:
            self._pipeline.forget()
        if self._agreed_on is not None:
            self._family.backward.reset()
            self._family.forget()
            self.settle()

    def watched(self) -> list[tuple[nn.Parameter, bool]]:
        recent = (
            self._agreed_on is not None and self._watched_pass == self._family.last_reducing_pass
        )
        return super().watched() if recent else []


def _refuse_compiled_autograd() -> None:
    if torch._dynamo.compiled_autograd.in_compiled_autograd_region:
        raise NotImplementedError(
            "shardsync does not run under compiled autograd. Set "
            "torch._dynamo.config.compiled_autograd = False; torch.compile itself works."
        )
