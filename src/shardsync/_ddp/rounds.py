"""The protocol between the ranks of a replicated model.

A round sends every bucket once, and ends with a header that all ranks share. A rank that needs any
further collective does not start it alone, because the others would not match it. It sets a flag in
the header. All ranks then act on that flag together: they drop the round, raise, plan anew, send
the gradients that were left behind, or run a second round.
"""

import warnings
from collections.abc import Callable, Mapping, Set

import torch
from torch import nn

from .._comm.streams import CommStream
from .._reduce.clock import Clock, waiting
from .._reduce.ledger import Ledger
from .._reduce.writer import GradWriter
from .._torch import capture
from .._torch.tensors import local_of
from .backward import BackwardState, Results, RoundContext
from .buffers import BufferSync
from .comm_hook import CommHook
from .differentiable import Adjoint
from .header import Header
from .hooks import ParamHooks
from .intake import Intake
from .join import JoinContext
from .lockstep import Lockstep
from .planner import Planner
from .work import Work


class Rounds:
    """Runs rounds over `planner`'s buckets: `begin`, then `send`, then `finish`.

    Only its own methods change its fields. `on_gradient` is told of each gradient that arrives.
    """

    def __init__(
        self, planner: Planner, writer: GradWriter, on_gradient: Callable[[int, nn.Parameter], None]
    ) -> None:
        self.planner, self.stream, self._writer = planner, CommStream(planner.axis.device), writer
        self.hooks = ParamHooks(planner.registry, on_gradient)
        self.buffers = BufferSync(planner.axis, self._find_buffers)
        self.lockstep = Lockstep(planner)
        self.comm_hook: CommHook | None = None
        self.join: JoinContext | None = None
        self.count = 0  # how many rounds have begun
        self.intake: Intake | None = None  # under `watch=True`, while the model is hooked
        # How many times a gradient arrives in one backward, by parameter index, if more than once.
        # That happens to a layer that is reused under reentrant checkpointing.
        self._expected: dict[int, int] = {}
        self._reset_round: BackwardState | None = None  # see [Note: reset under replicate]
        self._met_reset = False  # the last round carried another rank's `reset`

    def follow_registry(self) -> None:
        """Move the hooks and the buffer broadcast to the planner's new registry."""
        self.hooks, self._expected = self.hooks.moved_to(self.planner.registry), {}
        self.buffers = BufferSync(self.planner.axis, self._find_buffers)

    def watch(self, on: bool) -> None:
        """Begin or end measuring the registry's parameters. Earlier figures are dropped."""
        if self.intake is not None:
            self.intake.stop()
        self.intake = self._writer.ledger = None
        if on:
            planner = self.planner
            self._writer.ledger = Ledger(planner.axis.device, planner.options.policy.kernels)
            self.intake = Intake(planner.registry.parameters, self._writer.ledger)

    @property
    def clock(self) -> Clock | None:
        return None if self.intake is None else self.intake.ledger.clock

    def use_hook(self, hook: CommHook) -> None:
        """Let a user's communication hook do the sending from now on. Collective."""
        self.settle()
        self.planner.use_hook()
        self.comm_hook = hook

    def enter_join(self, join: JoinContext) -> None:
        self.join = join

    def leave_join(self) -> None:
        self.join = None
        self.lockstep.forget()

    def begin(
        self, early: bool = False, create_graph: bool = False, withholds: bool = False
    ) -> BackwardState:
        """Start a round.

        Args:
            early: Whether full buckets may leave during backward. Otherwise all wait for `send`.
            create_graph: Whether the results must be differentiable.
            withholds: Whether to send zeros, and leave this rank's gradients in `.grad`.
        """
        self.settle()
        planner, self._met_reset = self.planner, False
        if self.join is not None:
            self.join.notify(at_forward=False)
            early &= self.join.divides_by_all
        planner.begin_round()
        self.count, withholds = self.count + 1, withholds or not planner.fits()
        if self.intake is not None:
            if self.join is not None and self.join.joined:
                self.intake.ledger.stand_by()
            self.intake.begin_reduction()
        # New buckets wait for the end of backward. Their first use uploads tables, loads kernels
        # and connects peers, and each of those blocks the host.
        early &= planner.ordered and not (create_graph or withholds)
        # On the CPU a small model waits too, since a sending thread would cost more than it hides.
        early &= not (
            planner.buckets.too_small_to_overlap
            and self.stream.threaded
            and not self._writer.stepper
        )
        return self._state(self._expected if early else None, withholds, create_graph)

    def send(self, state: BackwardState, own: Header, may_block: bool = True) -> Header:
        """Issue the buckets that have not left yet, and return the header that they carry.

        That is `own`, with `changed` and the flags of `Lockstep` added. With `may_block`, the
        reductions may run on the calling thread.
        """
        if own.training:
            fits = not (state.withholds or self.planner.has_frozen()) and self.buffers.fits()
            own = self.lockstep.report(own._replace(changed=bool(state.left_behind()) or not fits))
        if own.changed or own.adopting:
            capture.refuse("a step that differs from its warm-up", capture.WARM_UP)
        with waiting(self.clock):
            state.send_rest(Header() if capture.capturing() else own, may_block)
        return own

    def finish(self, state: BackwardState, own: Header) -> None:
        """Wait for the round, do what its header asks of all ranks, and set `.grad`.

        `own` is the header that `send` returned.
        """
        with waiting(self.clock):
            self._finish(state, own)
        if self.intake is not None:
            self.intake.end_reduction()

    def _finish(self, state: BackwardState, own: Header) -> None:
        header, size = state.wait(), self.planner.axis.size
        header = own if capture.capturing() else header
        if header.failed:
            self._met_reset = not own.failed
            self._poison(state)
            return
        if header.adopting and header.training:
            raise RuntimeError(
                "shardsync: the ranks differ. Modules or parameters were added or replaced on some "
                "ranks only. Change the model alike on all, and call shardsync.replicate again."
            )
        active = self.join.active_ranks() if self.join and self.join.enabled else range(size)
        if len(active) == size:  # under `Join`, a rank without data rightly takes no step
            self.lockstep.check(header, own)
        if header.adopting:
            state.results_before_failure()
            return
        passes = [(state, state.results())]
        # A second pass sends the gradients that were left behind. Its means are added to the
        # first's.
        if header.changed and self._replan():
            rest = self._state(None, state.withholds and not own.training, state.create_graph)
            rest.first_pass = state
            rest.send_rest(Header(), may_block=True)
            rest.wait()
            passes.append((rest, rest.results()))
        for each, results in passes if own.training else ():
            if len(active) < size and self.join and not self.join.divides_by_all:
                results = [(p, result.mul_(size / len(active))) for p, result in results]
            self._write(each, results)
        if header.buffers_due:
            self.buffers.send(active[0])
        self._learn(state)
        if header.inside_forward and own.training and not own.inside_forward:
            # Some rank ran this backward inside its forward, and so has one more to run. This rank
            # sends its buckets a second time to match that. The mean of a mean is the same mean.
            self.lockstep.forget()
            again = self.begin(create_graph=state.create_graph)
            self._finish(again, self.send(again, own))

    def reset(self, state: BackwardState | None) -> None:
        """Bring the ranks back in step. `state` is the round whose backward has failed, if any.

        [Note: reset under replicate] Every rank calls this, but a rank cannot know where the others
        are. They may have failed too, or be waiting for it at the end of a backward. So each call
        counts as exactly one round, whose header says `failed`, whatever this rank has done before:

        - A rank that is in the middle of a round completes that one, with zeros.
        - A rank whose last round already carried another rank's reset sends nothing.
        - Any other rank sends a new round of zeros. It does not wait for that before the model is
          next used, so that several models can be reset in any order.
        """
        if self.comm_hook is not None and self.comm_hook.raised:
            self.comm_hook.forget_error()  # it raised on every rank, and would only raise again
            self.stream.wait()
        elif state is not None:
            state.withhold()
            self.finish(state, self.send(state, Header(failed=True)))
        elif not self._met_reset:
            state = self.begin(withholds=True)
            self.send(state, Header(failed=True), may_block=False)
            self._reset_round = state
        self._met_reset = False
        self.hooks.unreduced.clear()
        if self.intake is not None:
            self.intake.reset()
        self.lockstep.forget()

    def settle(self) -> None:
        """Wait for a round that `reset` has left in flight. Call it before any other collective."""
        if (state := self._reset_round) is not None:
            self._reset_round = None
            state.wait()
            state.results_before_failure()

    def _find_buffers(self) -> Mapping[str, torch.Tensor]:
        return self.planner.registry.buffers() if self.planner.options.broadcast_buffers else {}

    def _state(
        self, expected: dict[int, int] | None, withholds: bool, create_graph: bool
    ) -> BackwardState:
        context = RoundContext(
            self.planner.buckets, self.hooks, self.stream, self._writer, self.comm_hook, self.intake
        )
        return BackwardState(context, expected, withholds, create_graph)

    def _replan(self) -> bool:
        """Update the plan on all ranks, and return whether any rank has gradients left to send."""
        self.hooks.install()
        self.hooks.forget_dropped()
        self.buffers.update()
        return self.planner.update(self.hooks.unreduced)

    def _write(self, state: BackwardState, results: Results) -> None:
        """Put `results` into `.grad`. Under `create_graph`, give them a graph first."""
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
        """Fill every `.grad` with NaN after a rank has failed, so that none passes for the mean.

        Under `step_in_backward`, NaN would reach the weights. There the buckets that all ranks
        completed are applied, and the other gradients are dropped.
        """
        whole = state.results_before_failure()
        self.lockstep.forget()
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
        """Note how often and in what order gradients arrived, so later buckets can leave early."""
        for index, count in state.arrivals.items():
            if count > 1:
                self._expected[index] = max(count, self._expected.get(index, 0))
        if not self.planner.ordered:
            self.planner.adopt_order(state.arrivals)
            if self.planner.next is not None and not self.stream.threaded:
                self._rehearse(state.taken.keys())

    def _rehearse(self, present: Set[int]) -> None:
        """Reduce zeros in the new buckets, so that their first real use does not block the host.

        `present` holds the indices of the parameters that had a gradient in this round.
        """
        buckets = self.planner.next
        assert buckets is not None
        for each in buckets.dense:
            flags = [param.index in present for param in each.params or buckets.params]
            gradients = [None] * len(each.params)
            work = Work(
                each, gradients, flags, Header(), stream=self.stream, data_axis=buckets.axis
            )
            self.stream.wait()
            # Read the flags now, because a CUDA graph's capture could not read them.
            work.reduction.present_anywhere()
        self.planner.pool.end_step()
