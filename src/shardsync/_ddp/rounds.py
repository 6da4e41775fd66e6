"""The protocol between the ranks of a replicated model.

A round sends every bucket once, and ends with a header that all ranks share. Rounds are the only
thing that a rank starts by itself. It asks for anything else in the header, and then all ranks do
that together: drop the round, raise, plan anew, send what was left behind, or go round again.
"""

import warnings
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import nn

from .._comm.streams import CommStream
from .._plan.agreement import union
from .._reduce.writer import GradWriter
from .._torch import capture
from .._torch.heap import instances
from .._torch.tensors import local_of
from .backward import BackwardState, Results, RoundContext
from .buffers import BufferSync
from .comm_hook import CommHook
from .differentiable import Adjoint
from .header import Header
from .hooks import ParamHooks
from .join import JoinContext
from .planner import Planner
from .work import Work


class Rounds:
    """Runs rounds over `planner`'s buckets: `begin`, then `send`, then `finish`."""

    hooks: ParamHooks
    buffers: BufferSync

    def __init__(self, planner: Planner, writer: GradWriter) -> None:
        self.planner, self.stream, self._writer = planner, CommStream(planner.axis.device), writer
        self.comm_hook: CommHook | None = None
        self.join: JoinContext | None = None
        self.count = 0
        self.watched: list[tuple[Sequence[nn.Parameter], torch.Tensor]] = []
        self.stepped: bool | None = None  # since the last round. None says nothing to the peers
        self._has_stepped = False  # between any two rounds
        self.expected: dict[int, int] = {}  # for gradients that arrive more than once a backward
        self._has_optimizer = True  # as far as is known
        self._doubts = 0  # for how many more rounds the ranks compare their weights

    def begin(
        self, early: bool = False, create_graph: bool = False, withholds: bool = False
    ) -> BackwardState:
        """A new round. If `early`, its buckets may leave during backward. Blocks nothing."""
        planner = self.planner
        if self.join is not None:
            self.join.notify(at_forward=False)
            early &= self.join.divides_by_all
        planner.buckets, planner.next = planner.next or planner.buckets, None
        self.count, self.watched, withholds = self.count + 1, [], withholds or not planner.fits()
        # A first use uploads tables, loads kernels and connects peers, which all block the host.
        early &= planner.ordered and not (create_graph or withholds)
        # A thread that waits for no network would only contend with backward for the GIL.
        early &= not (planner.buckets.brief and self.stream.threaded and not self._writer.stepper)
        return self._state(self.expected if early else None, withholds, create_graph)

    def send(self, state: BackwardState, own: Header, may_block: bool = True) -> Header:
        """Issue the rest of a round, with `own` and what this rank has to add. Gives the whole."""
        if own.training:
            fits = not (state.withholds or self.planner.has_frozen()) and self.buffers.fits()
            own = own._replace(
                changed=not fits or bool(state.left_behind()),
                stepped=self.stepped is True,
                not_stepped=self.stepped is False and self._has_optimizer,
            )
            self.stepped = False
        if own.changed or own.adopting:
            capture.refuse("a step that differs from its warm-up", capture.WARM_UP)
        state.send_rest(Header() if capture.capturing() else own, may_block)
        return own

    def finish(self, state: BackwardState, own: Header) -> None:
        """Wait for the round, and do what its header asks of all ranks."""
        header = state.wait()
        header = own if capture.capturing() else header
        if header.failed:
            self._poison(state)
            return
        self._check_in_step(header, own)
        if header.adopting:
            state.results_before_failure()
            return
        passes = [(state, state.results())]
        if header.changed and self._replan():
            rest = self._state(None, state.withholds and not own.training, state.create_graph)
            rest.send_rest(Header(), may_block=True)
            rest.wait()
            passes.append((rest, rest.results()))
        active = self.join.active_ranks() if self.join and self.join.enabled else None
        for each, results in passes if own.training else ():
            if active is not None and self.join and not self.join.divides_by_all:
                results = [
                    (p, result.mul_(self.planner.axis.size / len(active))) for p, result in results
                ]
            self._write(each, results)
        if header.buffers_due:
            self.buffers.send(active[0] if active else 0)
        self._learn(state)
        if header.inside_forward and own.training and not own.inside_forward:
            # A peer's backward is still to come. Means are linear, so one can be taken again.
            again, self.stepped = self.begin(create_graph=state.create_graph), None
            self.finish(again, self.send(again, own))

    def abandon(self, state: BackwardState) -> None:
        """Complete a round whose backward has failed, so that the ranks stay in step."""
        if self.comm_hook is not None and self.comm_hook.raised:
            self.comm_hook.raised = False  # it would only raise again
            return
        state.withholds = True
        self.finish(state, self.send(state, Header(failed=True)))

    def _state(
        self, expected: dict[int, int] | None, withholds: bool, create_graph: bool
    ) -> BackwardState:
        context = RoundContext(
            self.planner.buckets, self.hooks, self.stream, self._writer, self.comm_hook
        )
        return BackwardState(context, expected, withholds, create_graph)

    def _check_in_step(self, header: Header, own: Header) -> None:
        """Raise on every rank if their rounds cannot belong together."""
        if header.adopting and header.training:
            raise RuntimeError(
                "shardsync: the ranks differ. Modules or parameters were added or replaced on some "
                "ranks only. Change the model alike on all, and call shardsync.replicate again."
            )
        self._has_stepped |= own.stepped
        inert = False  # this rank has missed a step, and its weights could not show that
        if header.stepped and header.not_stepped:
            if own.not_stepped:
                group = _param_group_with(self.planner.registry.index.keys())
                self._has_optimizer = group is not None
                inert = self._has_stepped and group is not None and bool(group.get("lr") == 0)
            if True in union(self.planner.axes, {own.not_stepped and self._has_optimizer}):
                self._doubts = 3  # since a first step at a learning rate of 0 changes nothing
        if not self._doubts or self.join is not None or capture.capturing():
            return
        # A rank that does not step may get its weights from one that does.
        self._doubts -= 1
        weights = [local_of(p).detach().real for p in self.planner.registry.parameters]
        sums = [each.sum(dtype=torch.float64).item() for each in weights]
        differ = len(union([self.planner.axis], {repr(sums)})) > 1
        if True in union(self.planner.axes, {differ or inert}):
            self._doubts = 0
            raise RuntimeError(
                "shardsync: some ranks have stepped the optimiser since their last backward and "
                "others have not, so gradients of different steps were mixed, in the last step "
                "too. Put a backward that only some ranks run, as for a saliency map, under "
                "shardsync.no_sync(model), or use torch.autograd.grad."
            )

    def _replan(self) -> bool:
        """Plan for what any rank has changed. True if any has gradients left to send."""
        hooks, parameters = self.hooks, self.planner.registry.parameters
        hooks.install()
        hooks.unreduced -= {index for index in hooks.unreduced if parameters[index].grad is None}
        self.buffers.update()
        return self.planner.update(hooks.unreduced)

    def _write(self, state: BackwardState, results: Results) -> None:
        self.watched += state.watched
        if not state.create_graph:
            self._writer.write(results)
            return
        capture.refuse("backward(create_graph=True)", "Run that step eagerly.")
        params = [param for param, _ in results]
        adjoint = Adjoint(params, self.planner.options.policy, self.planner.axis, f"{self.count}")
        means = [param.wrap(local.to_dense()) for param, local in results]
        with torch.enable_grad():
            for param, mean in zip(
                params, adjoint.attach(means, [state.taken.get(p.index) for p in params])
            ):
                old = param.parameter.grad
                param.parameter.grad = mean if old is None or mean is None else old + mean

    def _poison(self, state: BackwardState) -> None:
        """After some rank's failure, leave no gradient that could be taken for the mean."""
        whole, self.stepped = state.results_before_failure(), None
        if self._writer.stepper is not None:
            for param in state.buckets.params:
                param.parameter.grad = None
            self._writer.write(whole)  # some ranks may have stepped these already
            warnings.warn(
                "backward failed on some rank, so the model was stepped only in part, or not at "
                "all. Call shardsync.reset(model) on every rank.",
                stacklevel=1,
            )
            return
        for param in state.buckets.params:
            if (parameter := param.parameter).requires_grad:
                nan = torch.full_like(local_of(parameter), torch.nan, dtype=parameter.grad_dtype)
                parameter.grad = param.wrap(nan)

    def _learn(self, state: BackwardState) -> None:
        """Let later rounds send each bucket as soon as it is full."""
        for index, count in state.arrivals.items():
            if count > 1:
                self.expected[index] = max(count, self.expected.get(index, 0))
        if not self.planner.ordered:
            self.planner.adopt_order(state.arrivals)
            if self.planner.next is not None and not self.stream.threaded:
                self._rehearse(state.taken.keys())

    def _rehearse(self, present: Set[int]) -> None:
        """Reduce zeros in the new buckets, so that their first real use blocks nothing."""
        buckets = self.planner.next
        assert buckets is not None
        for each in buckets.dense:
            flags = [param.index in present for param in each.params or buckets.params]
            gradients = [None] * len(each.params)
            work = Work(
                each, gradients, flags, Header(), stream=self.stream, data_axis=buckets.axis
            )
            self.stream.wait()
            work.reduction.present_anywhere()  # a CUDA graph may need the answer
        buckets.dense[-1].bucket.resources.end_step()


def _param_group_with(ids: Set[int]) -> dict[str, Any] | None:
    """An optimiser's group with any of the parameters with these `id`s, if there is one. Slow."""
    optimizers = instances(torch.optim.Optimizer)
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return next((group for group in groups if not ids.isdisjoint(map(id, group["params"]))), None)
