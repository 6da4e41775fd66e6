"""The reducer behind one `replicate` call. It follows the model's steps, and starts the rounds."""

import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.hooks import RemovableHandle

from .._plan.agreement import union
from .._plan.axis import Axis
from .._plan.policy import ReducePolicy
from .._reduce.bucket import Bucket
from .._reduce.reducer import Reducer, State, failure
from .._torch import c10d
from .._torch.autograd import BackwardPass, in_backward
from .._torch.ddp import running_ddp
from .._torch.modules import ignored_by_ddp, in_functional_call
from .._torch.pipelining import listen_to_calling_stage
from .backward import BackwardState
from .buffers import BufferSync, broadcast, describe
from .channels import claim_channel
from .header import Header
from .hooks import ParamHooks
from .join import JoinContext
from .planner import Options, Planner
from .registry import OWNER, ParamRegistry
from .rounds import Rounds

# Oldest first: an order on which all ranks agree.
_reducers: "weakref.WeakValueDictionary[int, DDPReducer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class DDPReducer(Reducer):
    """Averages `model`'s gradients over `ranks`, which `mesh_axes` span.

    Unless the ranks are `in_step` already, its parameters take the first rank's values.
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
        super().__init__(options.policy)
        self.model, self.mesh, self.sync = model, mesh, True
        self.handles: list[RemovableHandle] = []  # of its hooks on `model`
        self._mesh_axes = mesh_axes
        name, first = " x ".join(axis.name for axis in mesh_axes), mesh_axes[0]
        self.axis = Axis(name, first.parent, first.device, claim_channel(self, mesh_axes), ranks)
        self.planner = Planner(self.axis, options)
        self.protocol = Rounds(self.planner, self.writer)
        self._backward = BackwardPass(self._end_backward)
        self._round: BackwardState | None = None
        self._forward_depth = 0
        self._buffers_due = True  # under "before_forward", at the next forward
        self._wrapper: weakref.ref[nn.Module] | None = None  # a stock DDP around the model
        try:
            self._adopt(None, in_step)
        except BaseException:
            super().retire()
            raise
        _reducers[next(_numbers)] = self

    @property
    def rounds(self) -> int:
        return self.protocol.count

    @property
    def _registry(self) -> ParamRegistry:
        return self.planner.registry

    # Keeping up with the model

    def reconfigure(self, options: Options) -> None:
        self._check()
        self.policy, self.planner.options = options.policy, options
        self._adopt(self._registry)

    def stand_in(self, policy: ReducePolicy) -> "DDPReducer":
        """Another reducer for the same model, while this one is retired. Collective."""
        options = self.planner.options._replace(policy=policy)
        return DDPReducer(self.model, self.mesh, self._mesh_axes, self.axis.ranks, options, True)

    def take_up(self) -> None:
        """The opposite of `retire`."""
        super().take_up()
        self.protocol.hooks.install()
        for module in self._registry.modules.values():
            vars(module)[OWNER] = self  # any part of the model keeps the whole in step

    def retire(self) -> None:
        super().retire()
        self.protocol.hooks.remove()
        for module in self._registry.modules.values():
            vars(module).pop(OWNER, None)

    def _adopt(self, old: ParamRegistry | None, in_step: bool = False) -> None:
        """Take on the model's present parameters, and give new ones the first rank's values."""
        registry, protocol = ParamRegistry(self.model, self), self.protocol
        new = registry.parameters if old is None else old.strangers(registry.parameters)
        buffers = registry.buffers if self.planner.options.broadcast_buffers else dict
        remarks = [f"buffer {name} {kind}" for name, kind in describe(buffers()).items()]
        self.planner.adopt(registry, [*remarks, f"{len(new)} new parameters"])
        # Whether any rank may have parameters of its own, so that all must take part in a norm.
        self.ignores = True in union([self.axis], {bool(ignored_by_ddp(self.model))})
        broadcast([] if in_step else [*new, *buffers().values()], self.axis)
        hooks = ParamHooks(registry, self._on_gradient)
        if old is not None:
            protocol.hooks.remove()
            kept = (registry.index.get(id(old.parameters[i])) for i in protocol.hooks.unreduced)
            hooks.unreduced.update(index for index in kept if index is not None)
            if any(place in registry.sharded for info in old.infos for place in info.places):
                _warn_of_wrapper("fully_shard", "FSDP2 alone reduces the parameters that it took")
        protocol.hooks, protocol.buffers, protocol.expected = (
            hooks,
            BufferSync(self.axis, buffers),
            {},
        )
        self.take_up()

    # Forward

    def before_forward(self) -> None:
        self._forward_depth += 1
        if in_backward():
            return
        if training := torch.is_grad_enabled():
            self._check()
            self._prepare_for_backward()
        if self.planner.options.broadcast_buffers == "before_forward" and not self._joining:
            if self._buffers_due:
                self.protocol.buffers.check_and_send()
            self._buffers_due = training and self.sync  # DDP's rule

    def after_forward(self) -> None:
        self._forward_depth = max(self._forward_depth - 1, 0)

    def _prepare_for_backward(self) -> None:
        protocol = self.protocol
        if protocol.join is not None:
            protocol.join.notify(at_forward=True)
        if self._registry.stale() and not in_functional_call():
            # By way of a round, which is where a rank whose model has not changed will turn up.
            self._whole_round(Header(adopting=True))
            self._adopt(self._registry)
        protocol.hooks.install()
        listen_to_calling_stage(self, self._around_stage_backward)
        ddp = running_ddp() if self._wrapper is None else None
        if ddp is not None and any(module is self.model for module in ddp.modules()):
            self._wrapper = weakref.ref(ddp)
            _warn_of_wrapper("DistributedDataParallel", "every gradient is reduced twice")
        self.move_to(State.FORWARD if self.sync else State.IDLE)

    # Backward

    def _on_gradient(self, index: int, parameter: nn.Parameter) -> None:
        if not self.sync:
            return
        if self.state is not State.BACKWARD or self._backward.failed:
            self._begin_round()
        assert self._round is not None
        if self.writer.stepper is not None and parameter.grad is not None:
            self.writer.stepper.admit([parameter])
        self._round.arrive(index, parameter)

    def _begin_round(self) -> None:
        self._check()
        if self.state is not State.FORWARD and self._registry.stale():
            raise _replaced()
        create_graph = torch.is_grad_enabled()
        if create_graph and (self.protocol.comm_hook or self.writer.stepper):
            raise RuntimeError(
                "backward(create_graph=True) needs a .grad that can be differentiated, which a "
                "communication hook or step_in_backward cannot give. Use one or the other."
            )
        self._own = self._own_header()
        # A stock DDP around the model must find each `.grad` in place.
        self._round = self.protocol.begin(not (self._wrapper and self._wrapper()), create_graph)
        self._backward.enter()
        self.move_to(State.BACKWARD)

    def _own_header(self) -> Header:
        timing, inside = self.planner.options.broadcast_buffers, self._forward_depth > 0
        forward_seen = (self.state is State.FORWARD or inside) and not self._joining
        due = not forward_seen if timing == "before_forward" else bool(timing)
        return Header(training=True, inside_forward=inside, buffers_due=due)

    def _end_backward(self) -> None:
        """Finish every model of this backward: first all send, then all wait, oldest first.

        So no rank waits on one model while a peer waits for its buckets of another. Within `Join`
        they wait in the order of its list, which a rank that has joined follows.
        """
        live = list(_reducers.values())
        ending = [each for each in live if each.state is State.BACKWARD and each._backward.ending]
        ending.sort(key=lambda each: each.protocol.join.number if each.protocol.join else 0)
        sent = []
        with torch.no_grad():
            for each in ending:
                state, each._round = each._round, None
                assert state is not None
                each.move_to(State.FAILED)  # until it has come through
                sent.append((each, state, each.protocol.send(state, each._own, len(ending) == 1)))
            for each, state, own in sent:
                each.protocol.finish(state, own)
                each.move_to(State.IDLE)

    @contextlib.contextmanager
    def _around_stage_backward(self, kind: str) -> Iterator[None]:
        """Let a pipeline's weight pass, which adds to `.grad` by hand, count as a backward."""
        if vars(self.model).get(OWNER) is not self:
            kind = ""  # retired
        if kind == "weight":
            self.protocol.hooks.expect_direct_writes()
        yield
        if kind == "weight" and self.sync:
            own = self._own_header()
            self.move_to(State.IDLE)
            self._whole_round(own)

    def _whole_round(self, own: Header) -> None:
        """A round outside backward. It takes gradients only if it is `training`."""
        with torch.no_grad():
            state = self.protocol.begin(withholds=not own.training)
            self.protocol.finish(state, self.protocol.send(state, own))

    def _check(self) -> None:
        if self.state is State.FAILED or self._backward.failed:
            raise failure()
        if c10d.is_destroyed(self.axis.parent):
            raise RuntimeError(
                "the process group of this replicated model has been destroyed. Call "
                "shardsync.replicate on it again."
            )

    # For torch's Join

    def join_hook(self, divide_by_initial_world_size: bool = True, **others: object) -> JoinContext:
        shadow = functools.partial(self._whole_round, Header())
        join = JoinContext(
            self.model, self.axis, divide_by_initial_world_size, shadow, self._end_join
        )
        self.protocol.join = join
        return join

    @property
    def _joining(self) -> bool:
        return self.protocol.join is not None and self.protocol.join.enabled

    def _end_join(self, source: int) -> None:
        self.protocol.join, self.protocol.stepped = None, None
        broadcast(self._registry.parameters, self.axis, source)
        self.protocol.buffers.check_and_send(source)

    # For the tools

    def parameters(self) -> list[nn.Parameter]:
        return ParamRegistry(self.model, self).parameters

    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        dense = self.planner.buckets.dense
        return [(bucket, [p.parameter for p in params]) for params, bucket in dense if params]

    def before_step(self, stepped: Mapping[int, nn.Parameter]) -> None:
        if not stepped.keys().isdisjoint(self._registry.index):
            if self.state is State.FAILED or self._backward.failed:
                raise failure()
            if self.protocol.stepped is not None:
                self.protocol.stepped = True
        # Looking through the model is slow, and needless if all that is stepped is hooked.
        strangers = list(stepped.values())
        for each in list(_reducers.values()):
            strangers = each._registry.strangers(strangers)
        if strangers and self._registry.stale():
            own = self._registry.strangers(self.parameters())
            if any(p.grad is not None and id(p) in stepped for p in own):
                raise _replaced()

    def reset(self) -> None:
        state, self._round = self._round, None
        if self.state is State.FORWARD:  # backward failed before its first gradient
            state = self.protocol.begin()
        self._backward.reset()
        self.move_to(State.IDLE)
        if state is not None:
            with torch.no_grad():
                self.protocol.abandon(state)
        self.protocol.stream.wait()
        self.protocol.hooks.unreduced.clear()
        self.protocol.stepped, self._forward_depth = None, 0

    def nonfinite(self) -> list[nn.Parameter]:
        self.watched = self.protocol.watched
        return super().nonfinite()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy of the model has no ranks


def _replaced() -> RuntimeError:
    return RuntimeError(
        "modules or parameters were replaced after shardsync.replicate, and the model has not "
        "been called since (or only through torch.compile), so they are not kept in step. "
        "Call shardsync.replicate on it again."
    )


def _warn_of_wrapper(wrapper: str, effect: str) -> None:
    warnings.warn(
        f"{wrapper} was applied after shardsync.replicate, so {effect}. Leave replicate out, and "
        "call shardsync.attach on the model instead.",
        stacklevel=1,
    )
