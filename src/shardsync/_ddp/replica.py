"""The state behind one `replicate` call: its hooks, its plan and its ranks."""

import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._core import marks
from .._core.agreement import agree
from .._core.axis import Axis, ModelAxes
from .._core.backward import BackwardPass, in_backward
from .._core.bucket import Bucket
from .._core.context import Context, Scratch
from .._core.engine import Engine
from .._core.entry import local_of
from .._core.policy import ReducePolicy
from .._core.presence import Presence
from .batches import Batch, Plan, divide
from .channels import claim_channel, owners
from .comm_hook import CommHook
from .lane import Lane
from .listener import Listener
from .member import Member
from .roster import OWNER, Found, Roster, check_materialised, describe, in_functional_call
from .round import Round

_BROADCAST_BYTES = 64 * 2**20


class Options(NamedTuple):
    policy: ReducePolicy
    bucket_bytes: float
    broadcast_buffers: bool


class Replica(Engine):
    plan: Plan

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh | None,
        mesh_axes: Sequence[Axis],
        ranks: Sequence[int],
        options: Options,
    ) -> None:
        self.model = model
        self.policy, self.bucket_bytes, self._broadcasts_buffers = options
        self.mesh, self.sync, self.rounds = mesh, True, 0
        self.hook: CommHook | None = None
        self._round: Round | None = None
        parent, device = mesh_axes[0].parent, mesh_axes[0].device
        name = " x ".join(axis.name for axis in mesh_axes)
        purpose = claim_channel(self, mesh_axes)
        self.axis = Axis(name, parent, device, purpose, ranks)
        self.second_order_axis = Axis(name, parent, device, f"{purpose}-second", ranks)
        self.lane = Lane(device)
        self._model_axes, self._scratch = ModelAxes(device, self._claim), Scratch(device)
        self._backward = BackwardPass(self._end_backward)
        self._roster: Roster | None = None
        self._round_due = False  # a forward has run whose backward will sync
        self._accumulating = False  # a backward has run under `no_sync`
        self._checked = False  # the roster, since the last backward
        self._listener = Listener(self, Replica._on_gradient)
        self._node_handles: list[Any] = []
        self._next_plan: Plan | None = None
        self.adopt()
        super().__init__()
        model.register_forward_pre_hook(_BeforeForward(self))

    def _claim(self, axis: Axis) -> str:
        return claim_channel(self, [axis])

    def reconfigure(self, options: Options) -> None:
        self._backward.check()
        self.policy, self.bucket_bytes, self._broadcasts_buffers = options
        self.adopt()

    # Keeping up with the model

    def adopt(self) -> None:
        """Take on the model's present parameters, and give new ones the first rank's values."""
        roster = Roster(self.model, self)
        for name, parameter, _ in roster.found:
            check_materialised(name, parameter, self.axis.device)
        new = [item.parameter for item in roster.found]
        if self._roster is not None:
            new = self._roster.strangers(new)
        self._replan(roster, [f"{len(new)} new parameters"])
        self._roster = roster
        _broadcast([*new, *self._buffers(roster)], self.axis)
        self._listener.listen_to(item.parameter for item in roster.found)
        for module in roster.modules.values():
            vars(module)[OWNER] = self  # any part of the model keeps the whole in step

    def _replan(self, roster: Roster, remarks: Sequence[str] = ()) -> None:
        # A parameter that is frozen halfway through an accumulation stays in until its end.
        kept = self.plan.by_id if self._accumulating else {}
        found = [i for i in roster.found if i.parameter.requires_grad or id(i.parameter) in kept]
        members = [self._member(item) for item in found]
        description = [f"{self.policy} and {self.bucket_bytes / 2**20:g} MB buckets"]
        description += [describe(item) for item in roster.found]
        buffers = roster.buffer_names().items() if self._broadcasts_buffers else ()
        description += [f"buffer {name} ({tuple(b.shape)}, {b.dtype})" for name, b in buffers]
        model_axes = [axis for m in members for axis in m.entry.model_axes]
        agree([self.axis, *model_axes], [*description, *remarks])

        self.plan = self._arrange(members, members[::-1])
        settled = all(item.parameter.requires_grad for item in found)
        self._planned_for = (roster.properties() if settled else None, marks.version)
        self.presence = Presence()  # for reductions that carry no flags
        self._next_plan, self._ordered = None, False
        for _, handle in self._node_handles:
            handle.remove()
        self._node_handles = []
        for member in members:
            if member.entry.model_axes and member.parameter.requires_grad:
                node = torch.autograd.graph.get_gradient_edge(member.parameter).node
                prepare = functools.partial(_before_accumulation, weakref.ref(member))
                self._node_handles.append((node, node.register_prehook(prepare)))

    def _member(self, item: Found) -> Member:
        sparse = item.sparse and type(item.parameter) is nn.Parameter
        marked = marks.marked_mesh(item.places)
        member = Member(item.name, item.parameter, sparse, marked, self._model_axes)
        for axis in member.entry.axes.values():
            if len(set(axis.ranks) & set(self.axis.ranks)) > 1:
                raise ValueError(
                    f"{item.name} is a DTensor on mesh axis {axis.name!r}, which overlaps the "
                    "ranks to replicate over. Pass the data-parallel mesh alone: mesh=mesh['dp']."
                )
        if hasattr(self, "plan") and (old := self.plan.by_id.get(id(item.parameter))):
            member.holds_sum = old.holds_sum
        return member

    def _arrange(self, members: list[Member], order: list[Member]) -> Plan:
        context = Context(self.policy, self._scratch, f"replicate/{self.rounds}")
        buckets = divide([member for member in order if not member.sparse], self.bucket_bytes)
        batches = [Batch(bucket, context, self.axis) for bucket in buckets]
        for batch in batches:
            batch.connect()
        return Plan(members, batches)

    def _buffers(self, roster: Roster) -> list[torch.Tensor]:
        return roster.buffers() if self._broadcasts_buffers else []

    # A step

    def before_forward(self) -> None:
        if torch.is_grad_enabled() and not in_backward() and self._roster is not None:
            self._backward.check()
            self._round_due = self.sync
            if self._roster.stale():
                if not in_functional_call():
                    self.adopt()
            elif self._node_handles or marks.version != self._planned_for[1]:
                self._refresh(self._roster)  # their hooks must be in place before backward
            self._checked = True

    def _refresh(self, roster: Roster) -> None:
        if (roster.properties(), marks.version) != self._planned_for:
            for name, parameter, _ in roster.found:
                check_materialised(name, parameter, self.axis.device)
            self._replan(roster)

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        if not self.sync:
            self._accumulating = True
            return
        if self._backward.enter():
            self._begin_round()
            if self._round is not None and self._round.passive and self._listener.alone():
                self._listener.mute(self._backward.alive())
        if self._round is not None:
            self._round.arrive(parameter)

    def _begin_round(self) -> None:
        assert self._roster is not None
        checked, self._checked = self._checked, False
        if not checked and self._roster.stale():
            self._backward.reset()
            raise self._changed()
        self._refresh(self._roster)
        if self._next_plan is not None:
            self.plan, self._next_plan = self._next_plan, None
        if self.policy.watch:
            for batch in self.plan.batches:
                batch.bucket.watch = None
        self.rounds, self._round_due, self._accumulating = self.rounds + 1, False, False
        self._round = Round(self, self._ordered)

    def _end_backward(self) -> None:
        """Finishing blocks, so models in one backward finish in one order on every rank."""
        for owner in owners():
            if isinstance(owner, Replica) and owner._round is not None and owner._backward.ending:
                owner._finish_round()

    def _finish_round(self) -> None:
        assert self._round is not None and self._roster is not None
        self._listener.unmute()
        with torch.set_grad_enabled(False):
            self._round.finish()
            _broadcast(self._buffers(self._roster), self.axis)
            if not self._ordered and len(self.plan.batches) > 1:
                self._adopt_order(self._round.arrivals, self._round.present)
        self._round, self._ordered = None, True

    def _adopt_order(self, arrivals: dict[Member, None], present: set[Member]) -> None:
        """From now on, fill buckets in the order in which the first rank's gradients came.

        Model-parallel peers sum each other's buckets, so they take that order too.
        """
        members = self.plan.members
        position = {member: index for index, member in enumerate(arrivals)}
        order = torch.tensor(
            [position.get(m, len(members)) for m in members], device=self.axis.device
        )
        axes = [self.axis, *dict.fromkeys(axis for m in members for axis in m.entry.model_axes)]
        for axis in axes:
            _broadcast([order], axis)
        arrival = [members[index] for index in order.argsort(stable=True).tolist()]
        if len(axes) > 2:  # axes of unrelated meshes need not form a grid
            agree(axes, [f"{member.name} next in its buckets" for member in arrival])
        self._next_plan = self._arrange(members, arrival)
        if self.hook is None and not self.lane.threaded:  # the next backward must not block
            for batch in self._next_plan.batches:
                batch.rehearse(self.lane, [member in present for member in batch.members])

    def _changed(self) -> RuntimeError:
        return RuntimeError(
            "modules or parameters were replaced after shardsync.replicate, and the model has not "
            "been called since (or only through torch.compile), so they are not kept in step. "
            "Call shardsync.replicate on it again."
        )

    # For the tools

    def parameters(self) -> list[nn.Parameter]:
        return [item.parameter for item in Roster(self.model, self).found]

    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        return [(b.bucket, [member.parameter for member in b.members]) for b in self.plan.batches]

    def check_idle(self) -> None:
        self._backward.check()
        if self._roster is not None and self._roster.stale():
            strangers = self._roster.strangers(self.parameters())
            if any(parameter.grad is not None for parameter in strangers):
                raise self._changed()

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Looking through the model is slow, and needless if all that is stepped is hooked."""
        self._backward.check()
        stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for owner in owners():
            if isinstance(owner, Replica) and owner._roster is not None:
                stepped = owner._roster.strangers(stepped)
        if stepped:
            self.check_idle()

    def reset(self) -> None:
        self._listener.unmute()
        with torch.no_grad():
            if self._round is None and self._round_due and self._checked:
                self._begin_round()  # backward failed before its first gradient
            if self._round is not None and self._round.spoil():
                self._finish_round()
        self._round, self._round_due, self._accumulating = None, False, False
        self._backward.reset()

    def watched(self) -> list[tuple[nn.Parameter, bool]]:
        sparse = [(m.parameter, bool(noted)) for m, noted in self.plan.sparse_watch.items()]
        return super().watched() + sparse

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the model has no ranks


class _BeforeForward:
    """Process groups cannot be copied or pickled, so a copy of the model says that it is alone."""

    def __init__(self, replica: Replica | None = None) -> None:
        self._replica = replica

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._replica is not None:
            self._replica.before_forward()
        elif not vars(module).get(OWNER):
            trains = any(parameter.requires_grad for parameter in module.parameters())
            if trains and torch.is_grad_enabled():
                warnings.warn(
                    "this is a copy of a replicated model, and its gradients are not reduced. "
                    "Call shardsync.replicate on the copy to train it.",
                    stacklevel=2,
                )

    def __reduce__(self) -> Any:
        return _BeforeForward, ()


def _broadcast(tensors: Sequence[torch.Tensor], axis: Axis) -> None:
    # Through `.data`, since a graph that is still to be differentiated may have saved them.
    local = [local_of(tensor).data for tensor in tensors]
    local = [t for t in local if t.numel() and t.device.type == axis.device.type]
    if local and axis.size > 1:
        dist._broadcast_coalesced(axis.group, local, _BROADCAST_BYTES, 0)


def _before_accumulation(member: "weakref.ref[Member]", incoming: Any) -> None:
    if (alive := member()) is not None:
        alive.before_accumulation(incoming[0])
