"""The reducer behind one `replicate` call. It follows the model's steps, and starts the rounds."""

import contextlib
import enum
import functools
import itertools
import warnings
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.hooks import RemovableHandle

from .._comm.registry import claim_channel
from .._plan.axis import Axis
from .._plan.policy import ReducePolicy, as_code, require_local_accumulation, select_kernels
from .._reduce.bucket import Bucket
from .._reduce.causes import Cause
from .._reduce.clock import waiting
from .._reduce.ledger import Ledger
from .._reduce.reducer import Reducer, failure
from .._reduce.warning import warn
from .._reduce.writer import GradWriter
from .._torch import c10d, pipelining
from .._torch.autograd import BackwardPass, in_backward
from .._torch.ddp import running_ddp
from .backward import BackwardState
from .buffers import broadcast, describe
from .calls import OpenCalls
from .comm_hook import CommHook
from .header import Header
from .join import JoinContext
from .planner import Options, Planner
from .registry import OWNER, ParamRegistry
from .replica_watcher import ReplicaWatcher, replaced
from .rounds import Rounds

# Every live reducer, oldest first. `replicate` is collective, so all ranks have the same order.
_reducers: "weakref.WeakValueDictionary[int, DDPReducer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class StepState(enum.Enum):
    """Where a replicated model stands in a step. `reset` leads from any state to IDLE."""

    IDLE = enum.auto()  # no forward has run since the last backward
    FORWARD = enum.auto()  # the last forward ran outside `no_sync`, and its backward is to come
    LOCAL_FORWARD = enum.auto()  # the same, but it ran inside `no_sync`
    BACKWARD = enum.auto()  # a round is open, and gradients are arriving
    FAILED = enum.auto()  # the end of a round has raised


_IDLE, _FORWARD, _LOCAL_FORWARD, _BACKWARD, _FAILED = StepState


class DDPReducer(Reducer):
    """Averages the gradients of one replicated model, by starting a round in each backward.

    Building it is collective: it plans the buckets, and gives every rank the first rank's weights.
    It puts no hook on the model until `install` is called.

    Args:
        model: The module that was given to `replicate`.
        mesh: The user's mesh, or None for all ranks.
        mesh_axes: The axes of that mesh. They are merged into the one `axis` to average over.
        ranks: The global ranks that those axes span.
        options: The other arguments of `replicate`.
        in_step: Whether the ranks have equal weights already, so that none need be broadcast.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh | None,
        mesh_axes: Sequence[Axis],
        ranks: Sequence[int],
        options: Options,
        in_step: bool = False,
    ) -> None:
        self.model, self.mesh, self.writer = model, mesh, GradWriter()
        self.state, self.sync = _IDLE, True
        self.handles: list[RemovableHandle] = []  # of its hooks on `model`
        self._mesh_axes = mesh_axes
        name, first = " x ".join(axis.name for axis in mesh_axes), mesh_axes[0]
        self.axis = Axis(name, first.parent, first.device, claim_channel(self, mesh_axes), ranks)
        self.planner = Planner(self.axis, options)
        self._plan(None, options, in_step)
        self._rounds = Rounds(self.planner, self.writer, self._on_gradient)
        self._watcher = ReplicaWatcher(model, self._rounds, self._check_not_failed)
        self._backward = BackwardPass(self._end_backward)
        self._round: BackwardState | None = None  # the round that is open, if any
        self._own = Header()  # this rank's header for that round
        self._synced_local_forward = False  # that round's forward ran inside `no_sync`
        # The calls of the model that are running, to tell if a backward was started inside one.
        self._calls = OpenCalls()
        self._buffers_due = True  # under "before_forward", at the next forward
        self._wrapper: weakref.ref[nn.Module] | None = None  # a stock DDP around the model
        _reducers[next(_numbers)] = self

    @property
    def options(self) -> Options:
        return self.planner.options

    @property
    def policy(self) -> ReducePolicy:  # type: ignore[override]
        return self.planner.options.policy

    @property
    def hook_name(self) -> str | None:  # type: ignore[override]
        return None if self._rounds.comm_hook is None else self._rounds.comm_hook.name

    @property
    def rounds(self) -> int:
        """How many rounds have begun."""
        return self._rounds.count

    # Keeping up with the model

    def check_policy(self, policy: ReducePolicy) -> None:
        """Raise if `policy` could not take the place of the present one. Communicates nothing."""
        self._check()
        require_local_accumulation(policy, "replicate")
        select_kernels(policy.kernels, self.axis.device.type)
        if self.hook_name is not None:
            _check_policy_beside_hook(policy)

    def reconfigure(self, options: Options) -> None:
        """Take on `options` and the model's present parameters, or raise and change nothing."""
        self.check_policy(options.policy)
        self._adopt(options)

    def use_hook(self, hook: CommHook) -> None:
        """Let a user's communication hook do the sending, or raise and change nothing."""
        if self.hook_name is not None:
            raise RuntimeError("model already has a communication hook; combine the two into one")
        if self._rounds.count:
            raise RuntimeError(
                "register_comm_hook must be called before the model's first backward"
            )
        _check_policy_beside_hook(self.policy)
        self._rounds.use_hook(hook)

    def inherit(self, earlier: "DDPReducer") -> None:
        """Keep the stepper, hook and sync setting of `earlier`, whose process group is gone."""
        self.writer.stepper, self.sync = earlier.writer.stepper, earlier.sync
        if self.writer.stepper is not None:
            self.writer.stepper.begin_step()
        if (hook := earlier._rounds.comm_hook) is not None:
            self.use_hook(hook.restarted())

    def stand_in(self, policy: ReducePolicy) -> "DDPReducer":
        """A temporary reducer for `compare`, while this one is uninstalled. Collective."""
        options = self.options._replace(policy=policy)
        return DDPReducer(self.model, self.mesh, self._mesh_axes, self.axis.ranks, options, True)

    def install(self) -> None:
        """Hook the parameters, start the watcher, and record this reducer on every module."""
        self._rounds.hooks.install()
        self._rounds.watch(self.policy.watch)
        self._watcher.start()
        for module in self.planner.registry.modules.values():
            # This lets the tools find the reducer from any submodule, and keeps it alive.
            vars(module)[OWNER] = self

    def uninstall(self) -> None:
        """Undo `install`."""
        self._rounds.hooks.remove()
        self._rounds.watch(False)
        self._watcher.stop()
        pipelining.stop_listening(self)
        for module in self.planner.registry.modules.values():
            vars(module).pop(OWNER, None)

    def _adopt(self, options: Options) -> None:
        """Plan for the parameters that the model has now, and hook them. Collective."""
        self._rounds.settle()
        old = self.planner.registry
        self._plan(old, options)
        self._rounds.follow_registry()
        self.install()
        if any(p in self.planner.registry.sharded for info in old.infos for p in info.places):
            _warn_of_wrapper("fully_shard", "FSDP2 alone reduces the parameters that it took")

    def _plan(self, old: ParamRegistry | None, options: Options, in_step: bool = False) -> None:
        """Plan for the model's present parameters, and give new ones the first rank's values."""
        registry = ParamRegistry(self.model, self)
        new = registry.parameters if old is None else old.unregistered(registry.parameters)
        buffers = registry.buffers() if options.broadcast_buffers else {}
        remarks = [f"buffer {name} {kind}" for name, kind in describe(buffers).items()]
        self.planner.adopt(registry, options, [*remarks, f"{len(new)} new parameters"])
        broadcast([] if in_step else [*new, *buffers.values()], self.axis)

    # Forward

    def before_forward(self, call: FrameType) -> None:
        """Prepare for the backward that will follow, and broadcast buffers if they are due.

        `call` is a Python frame that runs for as long as this call of the model does.
        """
        self._calls.enter(call)
        # A checkpoint's recomputation, or another thread's call, does not begin a step.
        if in_backward() or self._backward.running:
            return
        if training := torch.is_grad_enabled():
            self._check()
            self._prepare_for_backward()
        if self.options.broadcast_buffers == "before_forward" and not self.joining:
            if self._buffers_due:
                self._rounds.settle()
                with waiting(self._rounds.clock if training else None):
                    self._rounds.buffers.check_and_send()
            # As in DDP, buffers go out at the forward after a training forward that syncs.
            self._buffers_due = training and self.sync
        if training and (clock := self._rounds.clock) is not None:
            clock.work()

    def after_forward(self) -> None:
        self._calls.leave()

    def _prepare_for_backward(self) -> None:
        rounds = self._rounds
        rounds.settle()
        if rounds.join is not None:
            rounds.join.notify(at_forward=True)
        if self.planner.registry.needs_adopting():
            # A rank whose model has not changed will start a round next. Announcing the change in a
            # round gives both ranks a matching collective, so they raise and do not hang.
            self._whole_round(Header(adopting=True))
            self._adopt(self.options)
        rounds.hooks.install()
        pipelining.listen(self)
        ddp = running_ddp() if self._wrapper is None else None
        if ddp is not None and any(module is self.model for module in ddp.modules()):
            self._wrapper = weakref.ref(ddp)
            _warn_of_wrapper("DistributedDataParallel", "every gradient is reduced twice")
        if self.state is not _BACKWARD:  # another thread may have begun one meanwhile
            self.state = _FORWARD if self.sync or self.state is _FORWARD else _LOCAL_FORWARD

    # Backward

    def _on_gradient(self, index: int, parameter: nn.Parameter) -> None:
        """Pass a gradient that autograd has just written to the open round, or begin one."""
        if not self.sync:
            if self.state is _LOCAL_FORWARD:
                self.state = _IDLE
            return
        if self.state is not _BACKWARD or self._backward.failed:
            self._begin_round()
        assert self._round is not None
        if self.writer.stepper is not None and parameter.grad is not None:
            self.writer.stepper.admit([parameter])
        self._round.arrive(index, parameter)

    def _begin_round(self) -> None:
        self._check()
        if self.state is _IDLE and self.planner.registry.stale():
            raise replaced()
        create_graph = torch.is_grad_enabled()
        if create_graph and (self.hook_name or self.writer.stepper):
            raise RuntimeError(
                "backward(create_graph=True) needs a .grad that can be differentiated, which a "
                "communication hook or step_in_backward cannot give. Use one or the other."
            )
        self._own, self._synced_local_forward = self._own_header(), self.state is _LOCAL_FORWARD
        # A stock DDP around the model must find each `.grad` in place.
        self._round = self._rounds.begin(not (self._wrapper and self._wrapper()), create_graph)
        self._backward.enter()
        self.state = _BACKWARD

    def _own_header(self) -> Header:
        """This rank's header for a round in backward. `Rounds.send` adds more flags later."""
        timing, inside = self.options.broadcast_buffers, self._calls.around_backward()
        forward_seen = (self.state is _FORWARD or inside) and not self.joining
        # Under "before_forward", the round sends the buffers if no forward hook has done so.
        due = not forward_seen if timing == "before_forward" else bool(timing)
        return Header(training=True, inside_forward=inside, buffers_due=due)

    def _end_backward(self) -> None:
        """End the rounds of all replicated models that this backward has reached.

        All models send their buckets before any model waits. Otherwise a rank could wait on one
        model while its peer waits for the buckets of another. The models go oldest first. Within
        `Join` they go in the order of its list, because a rank without data uses that order.
        """
        live = list(_reducers.values())
        ending = [each for each in live if each.state is _BACKWARD and each._backward.ending]
        ending.sort(key=lambda each: each._rounds.join.number if each._rounds.join else 0)
        sent = []
        with torch.set_grad_enabled(False):
            for each in ending:
                state, each._round = each._round, None
                assert state is not None
                each.state = _FAILED  # it becomes IDLE below, unless something raises
                sent.append((each, state, each._rounds.send(state, each._own, len(ending) == 1)))
            for each, state, own in sent:
                each._rounds.finish(state, own)
                each.state = _IDLE
        for each in ending:
            # Do this before warning: the step has succeeded, even if the warning is an error.
            each._backward.reset()
        for each in ending:
            each._warn_of_local_forward()

    def _warn_of_local_forward(self) -> None:
        """Warn once if `no_sync` covered the forward but not the backward, as DDP allows."""
        cause = Cause.FORWARD_ONLY_NO_SYNC
        if self._synced_local_forward and self.axis.size > 1 and cause not in self._watcher.warned:
            warn(cause.message([type(self.model).__name__]))
            self._watcher.warned.add(cause)

    def modules(self) -> Sequence[nn.Module]:
        return [self.model]

    @contextlib.contextmanager
    def around_split_backward(self, kind: str) -> Iterator[None]:
        """Let a pipeline's weight pass, which adds to `.grad` by hand, count as a backward."""
        if kind != "weight":
            yield
            return
        intake = self._rounds.intake
        with contextlib.nullcontext() if intake is None else intake.adding_by_hand():
            self._rounds.hooks.expect_direct_writes()
            yield
        if self.sync:
            own, self.state = self._own_header(), _IDLE
            self._whole_round(own)
        elif intake is not None:
            intake.end_reduction()

    def _whole_round(self, own: Header) -> None:
        """Run a whole round outside backward. It sends zeros unless `own.training` is set."""
        with torch.no_grad():
            state = self._rounds.begin(withholds=not own.training)
            self._rounds.finish(state, self._rounds.send(state, own))

    def _check_not_failed(self) -> None:
        if self.state is _FAILED or self._backward.failed:
            raise failure()

    def _check(self) -> None:
        self._check_not_failed()
        if c10d.is_destroyed(self.axis.parent):
            raise RuntimeError(
                "the process group of this replicated model has been destroyed. Call "
                "shardsync.replicate on it again."
            )

    # For torch's Join

    def join_hook(self, divide_by_initial_world_size: bool = True, **others: object) -> JoinContext:
        """Make the hook by which a rank without data keeps matching the other ranks' rounds."""
        self._rounds.settle()
        shadow = functools.partial(self._whole_round, Header())
        join = JoinContext(
            self.model, self.axis, divide_by_initial_world_size, shadow, self._end_join
        )
        self._rounds.enter_join(join)
        return join

    @property
    def joining(self) -> bool:
        """Whether the model is inside torch's `Join`."""
        return self._rounds.join is not None and self._rounds.join.enabled

    def _end_join(self, source: int) -> None:
        """Give all ranks the weights and buffers of `source`, which trained the longest."""
        self._rounds.leave_join()
        broadcast(self.planner.registry.parameters, self.axis, source)
        self._rounds.buffers.check_and_send(source)

    # For the tools

    def parameters(self) -> list[nn.Parameter]:
        return ParamRegistry(self.model, self).parameters

    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        dense = self.planner.buckets.dense
        return [(bucket, [p.parameter for p in params]) for params, bucket in dense if params]

    def sparse_parameters(self) -> list[nn.Parameter]:
        return [params[0].parameter for params, _ in self.planner.buckets.sparse]

    @property
    def ledger(self) -> Ledger | None:
        return self.writer.ledger

    def reset(self) -> None:
        """See [Note: reset under replicate]."""
        state, self._round, self.state = self._round, None, _IDLE
        self._backward.reset()
        self._buffers_due = True  # the ranks' last forwards may have left different values here
        if not c10d.is_destroyed(self.axis.parent):
            with torch.no_grad():
                self._rounds.reset(state)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # process groups cannot be copied, so a copy gets None


def _check_policy_beside_hook(policy: ReducePolicy) -> None:
    if policy.wire != "exact" or policy.algorithm != "auto":
        raise ValueError(
            f"the communication hook would do the sending, so {as_code(policy)} would be ignored. "
            "Leave algorithm and wire at their defaults, or do without the hook."
        )


def _warn_of_wrapper(wrapper: str, effect: str) -> None:
    warnings.warn(
        f"{wrapper} was applied after shardsync.replicate, so {effect}. Leave replicate out, and "
        "call shardsync.attach on the model instead.",
        stacklevel=1,
    )
