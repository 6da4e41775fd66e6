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
from .._reduce.reducer import Reducer, Watched, failure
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

# Oldest first: an order on which all ranks agree.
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
    """Averages `model`'s gradients over `ranks`, which `mesh_axes` span.

    Its parameters take the first rank's values, unless the ranks are `in_step` already. It leaves
    the model untouched until `take_up` is called.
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
        self._round: BackwardState | None = None  # the open one
        self._own = Header()  # this rank's header for that round
        self._synced_local_forward = False  # that round's forward ran inside `no_sync`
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
        if self.hook_name is not None:
            raise RuntimeError("model already has a communication hook; combine the two into one")
        if self._rounds.count:
            raise RuntimeError(
                "register_comm_hook must be called before the model's first backward"
            )
        _check_policy_beside_hook(self.policy)
        self._rounds.use_hook(hook)

    def inherit(self, earlier: "DDPReducer") -> None:
        """Take over what the user gave to the reducer of a process group that is gone."""
        self.writer.stepper, self.sync = earlier.writer.stepper, earlier.sync
        if self.writer.stepper is not None:
            self.writer.stepper.begin_step()
        if (hook := earlier._rounds.comm_hook) is not None:
            self.use_hook(hook.restarted())

    def stand_in(self, policy: ReducePolicy) -> "DDPReducer":
        """Another reducer for the same model, while this one is retired. Collective."""
        options = self.options._replace(policy=policy)
        return DDPReducer(self.model, self.mesh, self._mesh_axes, self.axis.ranks, options, True)

    def take_up(self) -> None:
        """Hook the parameters, and claim the modules. The opposite of `retire`."""
        self._rounds.hooks.install()
        self._watcher.start()
        for module in self.planner.registry.modules.values():
            vars(module)[OWNER] = self  # any part of the model keeps the whole in step

    def retire(self) -> None:
        self._rounds.hooks.remove()
        self._watcher.stop()
        pipelining.stop_listening(self)
        for module in self.planner.registry.modules.values():
            vars(module).pop(OWNER, None)

    def _adopt(self, options: Options) -> None:
        self._rounds.settle()
        old = self.planner.registry
        self._plan(old, options)
        self._rounds.follow_registry()
        self.take_up()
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
        """`call` is the frame that lasts as long as this call of the model."""
        self._calls.enter(call)
        if in_backward() or self._backward.running:  # a checkpoint, or another thread's call
            return
        if training := torch.is_grad_enabled():
            self._check()
            self._prepare_for_backward()
        if self.options.broadcast_buffers == "before_forward" and not self._joining:
            if self._buffers_due:
                self._rounds.settle()
                self._rounds.buffers.check_and_send()
            self._buffers_due = training and self.sync  # DDP's rule

    def after_forward(self) -> None:
        self._calls.leave()

    def _prepare_for_backward(self) -> None:
        rounds = self._rounds
        rounds.settle()
        if rounds.join is not None:
            rounds.join.notify(at_forward=True)
        if self.planner.registry.needs_adopting():
            # A rank whose model has not changed will start a round next, so meet it in one.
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
        timing, inside = self.options.broadcast_buffers, self._calls.around_backward()
        forward_seen = (self.state is _FORWARD or inside) and not self._joining
        due = not forward_seen if timing == "before_forward" else bool(timing)
        return Header(training=True, inside_forward=inside, buffers_due=due)

    def _end_backward(self) -> None:
        """Finish every model of this backward: first all send, then all wait, oldest first.

        So no rank waits on one model while a peer waits for its buckets of another. Within `Join`
        they wait in the order of its list, which a rank that has joined follows.
        """
        live = list(_reducers.values())
        ending = [each for each in live if each.state is _BACKWARD and each._backward.ending]
        ending.sort(key=lambda each: each._rounds.join.number if each._rounds.join else 0)
        sent = []
        with torch.set_grad_enabled(False):
            for each in ending:
                state, each._round = each._round, None
                assert state is not None
                each.state = _FAILED  # until the round has come through
                sent.append((each, state, each._rounds.send(state, each._own, len(ending) == 1)))
            for each, state, own in sent:
                each._rounds.finish(state, own)
                each.state = _IDLE
        for each in ending:
            each._backward.reset()  # the step is whole, even if the warning is raised as an error
        for each in ending:
            each._warn_of_local_forward()

    def _warn_of_local_forward(self) -> None:
        cause = Cause.FORWARD_ONLY_NO_SYNC
        if self._synced_local_forward and self.axis.size > 1 and cause not in self._watcher.warned:
            warn(cause.message([type(self.model).__name__]))
            self._watcher.warned.add(cause)

    def modules(self) -> Sequence[nn.Module]:
        return [self.model]

    @contextlib.contextmanager
    def around_split_backward(self, kind: str) -> Iterator[None]:
        """Let a pipeline's weight pass, which adds to `.grad` by hand, count as a backward."""
        if kind == "weight":
            self._rounds.hooks.expect_direct_writes()
        yield
        if kind == "weight" and self.sync:
            own, self.state = self._own_header(), _IDLE
            self._whole_round(own)

    def _whole_round(self, own: Header) -> None:
        """A round outside backward. It takes gradients only if it is `training`."""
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
        self._rounds.settle()
        shadow = functools.partial(self._whole_round, Header())
        join = JoinContext(
            self.model, self.axis, divide_by_initial_world_size, shadow, self._end_join
        )
        self._rounds.enter_join(join)
        return join

    @property
    def _joining(self) -> bool:
        return self._rounds.join is not None and self._rounds.join.enabled

    def _end_join(self, source: int) -> None:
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

    def watched(self) -> list[Watched]:
        return self._rounds.watched

    def reset(self) -> None:
        """See [Note: reset under replicate]."""
        state, self._round, self.state = self._round, None, _IDLE
        self._backward.reset()
        if not c10d.is_destroyed(self.axis.parent):
            with torch.no_grad():
                self._rounds.reset(state)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy of the model has no ranks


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
