"""A bucket: parameters whose gradients travel together, from autograd's tensors to the targets.

    pack           resolve placements, and copy into one message
    reduce_first   early model-parallel steps, if any; then the first data-parallel axis
    reduce_rest    HSDP's replicas; then the late model-parallel sums

Nothing that shapes a data-parallel collective depends on the gradients at hand. A missing gradient
is sent as zeros, and a vector of presence flags rides along as one more tensor.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardsync_kernels import Slot, twin

from . import capture
from .axis import Axis
from .collectives import Collective, Request, plan_collective, plan_mixed
from .collectives.base import headroom
from .context import Context
from .early import EarlySteps
from .entry import Entry, Local
from .presence import Presence
from .ranges import stage


class Inputs(NamedTuple):
    """The dtypes that hold a bucket's gradients exactly. The same on every rank."""

    dtype: torch.dtype
    wider: frozenset[int] = frozenset()  # the entries that need the reduce dtype instead


class Packed(NamedTuple):
    """A bucket's gradients on their way. Hold it for as long as a side stream may read it."""

    inputs: Inputs
    flags: torch.Tensor
    message: Any
    unpacked: Local | None = None  # instead of a message, if early steps must come first


class Stage(NamedTuple):
    collective: Collective
    members: list[int]  # indices of entries; the flags come after them
    divides: bool


class Bucket:
    """Scatters over `axis` as the entries' slots say, or with `gathers` all-reduces over it."""

    def __init__(
        self,
        context: Context,
        entries: Sequence[Entry],
        reduce_dtype: torch.dtype,
        axis: Axis,
        *,
        gathers: bool = False,
        replicas: Axis | None = None,
    ) -> None:
        self.context, self.entries, self.reduce_dtype = context, entries, reduce_dtype
        self.axis, self.gathers, self.replicas = axis, gathers, replicas
        self.data_axes = [axis] if replicas is None else [axis, replicas]
        self.model_axes = list({a: 0 for e in entries for a in e.model_axes})
        self.wide = torch.promote_types(reduce_dtype, torch.float32)
        self.early = EarlySteps(context, entries)
        self.watch: torch.Tensor | None = None  # entries this rank sent an inf or NaN for
        self.last_inputs = Inputs(reduce_dtype)
        self.presence = Presence()
        self.learned = all(entry.learned for entry in entries)

        self._slots = [e.slot._replace(dim=None) if gathers else e.slot for e in entries]
        self._slots.append(Slot((len(entries),), None, "the presence flags"))
        self.shapes = [slot.shard_shape(axis.size, axis.rank) for slot in self._slots]
        self._first: dict[Inputs, Collective] = {}
        self._early_divisor = 1 if replicas is None else headroom(reduce_dtype, axis.size)
        for entry in entries:
            for marked in entry.marked:
                if any(len(set(marked.ranks) & set(a.ranks)) > 1 for a in self.data_axes):
                    raise ValueError(
                        f"mark_partial: the mesh given for {entry.name} overlaps the data-parallel "
                        "mesh. Pass the tensor-parallel mesh alone, such as mesh['tp']."
                    )

    def learn(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Agree on which sums are taken late. Collective, once, and synchronises the host.

        A rank that lacks a gradient cannot see that its peers' is Partial, yet its shard will hold
        their partial sums. So the late sums are fixed now, from what every rank has seen.
        """
        capture.refuse("a bucket's first reduction", capture.WARM_UP)
        seen = [entry.observe(gradient) for entry, gradient in zip(self.entries, gradients)]
        depth = 1 + max(e.placed.mesh.ndim for e in self.entries if e.placed is not None)
        table = [[found >> bit & 1 for bit in range(depth)] for found in seen]
        bits = torch.tensor(table, dtype=torch.int32, device=self.context.device)
        for axis in (*self.data_axes, *self.model_axes):
            if axis.size > 1:
                dist.all_reduce(bits, dist.ReduceOp.MAX, group=axis.group)
        for entry, (anywhere, *partial) in zip(self.entries, bits.tolist()):
            if not entry.learned:
                entry.learn(bool(anywhere), [dim for dim, bit in enumerate(partial) if bit])
        self.learned = True
        self._first.clear()  # a preview may have planned for other late sums
        for name in ("later", "_last_stage"):
            vars(self).pop(name, None)

    def connect(self, expected: Sequence[Inputs]) -> None:
        """Make the communicators for these inputs. Collective, and blocks the host."""
        for collective in [*map(self.first, expected), *(each.collective for each in self.later)]:
            for part in collective.parts():
                part.connect()

    def check(self, gradients: Sequence[torch.Tensor | None]) -> None:
        for entry, gradient in zip(self.entries, gradients):
            if gradient is not None:
                entry.check(gradient)

    def localize(self, gradients: Sequence[torch.Tensor | None]) -> Local:
        local = Local(list(gradients), {})
        with stage("resolve"):
            for index, entry in enumerate(self.entries):
                entry.localize(local, index)
        return local

    def pack(self, local: Local, present: Sequence[bool], inputs: Inputs) -> Packed:
        flags = self._begin(present, inputs)
        if any(work.steps for work in local.work.values()):
            return Packed(inputs, flags, None, local)
        self.early.last_used = []
        return Packed(inputs, flags, self._pack([*local.tensors, flags], local, inputs, self.watch))

    def reduce_first(
        self,
        packed: Packed,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
        carry: dict[int, torch.Tensor] | None = None,
    ) -> dict[int, torch.Tensor]:
        """Fill the targets that are then complete; return the other sums, added to `carry`."""
        message = packed.message
        if packed.unpacked is not None:
            message = self._pack_after_early_steps(packed, packed.unpacked)
        adds = carry is not None
        if carry is None:
            carry, device = {}, self.context.device
            for index in self._last_stage:
                carry[index] = torch.empty(self.shapes[index], dtype=self.wide, device=device)
        spare = [packed.flags] * (len(self._slots) - len(targets))  # all replaced from `carry`
        outputs, adding = [*targets, *spare], [*accumulate, *[False] * len(spare)]
        for index, tensor in carry.items():
            outputs[index], adding[index] = tensor, adds
        now = divisor if self.replicas is None else self._early_divisor
        self.first(packed.inputs).finish(message, outputs, adding, now)
        return carry

    def reduce_rest(
        self,
        carry: dict[int, torch.Tensor],
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> torch.Tensor:
        """Fill the remaining targets. The result is nonzero for entries that any rank had."""
        last = self._last_stage
        for number, (collective, members, divides) in enumerate(self.later):
            collective.finish(
                collective.pack([carry[i] for i in members]),
                [targets[i] if last[i] == number else carry[i] for i in members],
                [last[i] == number and accumulate[i] for i in members],
                divisor / self._early_divisor if divides else 1,
            )
        return carry[len(self.entries)]

    def average(self, gradients: Sequence[torch.Tensor]) -> None:
        """All three steps in place, for an all-reduce of plain gradients that are all here."""
        flags = self._begin([True] * len(gradients), inputs := Inputs(self.reduce_dtype))
        self.first(inputs).average([*gradients, flags.clone()], self.watch)

    def first(self, inputs: Inputs) -> Collective:
        if inputs not in self._first:
            # Sums that are not final stay wide, so that how they were sent leaves no trace.
            summed = self.wide if self.gathers and self.later else self.reduce_dtype
            first = self.wide if self.axis.size == 1 and self.model_axes else inputs.dtype
            request = Request(self.axis, self._slots, self.gathers, first, summed)
            self._first[inputs] = plan_mixed(self.context, request, inputs.wider)
        return self._first[inputs]

    @functools.cached_property
    def later(self) -> list[Stage]:
        def all_reduce(axis: Axis, members: list[int], dtype: torch.dtype) -> Stage:
            members = [*members, len(self.entries)]
            slots = [Slot(self.shapes[i], None, self._slots[i].name) for i in members]
            data = axis is self.replicas
            request = Request(axis, slots, True, dtype, dtype, exact=not data)
            return Stage(plan_collective(self.context, request), members, divides=data)

        stages = []
        if self.replicas is not None:
            stages.append(all_reduce(self.replicas, [*range(len(self.entries))], self.reduce_dtype))
        for axis in self.model_axes:
            if members := [i for i, entry in enumerate(self.entries) if axis in entry.late]:
                stages.append(all_reduce(axis, members, self.wide))
        return stages

    @functools.cached_property
    def _last_stage(self) -> dict[int, int | None]:
        """The later stage that completes each entry, for those that have one. Flags have none."""
        last: dict[int, int | None] = {
            i: number for number, later in enumerate(self.later) for i in later.members
        }
        return {**last, len(self.entries): None}

    def _begin(self, present: Sequence[bool], inputs: Inputs) -> torch.Tensor:
        self.last_inputs = inputs
        flags = self.presence.flags(present, inputs.dtype, self.context.device)
        if self.context.policy.watch and self.watch is None:
            self.watch = flags.new_zeros(len(self._slots), dtype=torch.uint8)
        return flags

    def _pack_after_early_steps(self, packed: Packed, local: Local) -> Any:
        wire, wider = packed.inputs
        if any(work.steps and index in wider for index, work in local.work.items()):
            wire = self.reduce_dtype
        tensors = self.early.run(local, packed.flags, wire)
        if self.watch is None:
            return self._pack(tensors, local, packed.inputs, None)
        noted = torch.zeros_like(self.watch)
        message = self._pack(tensors, local, packed.inputs, noted)
        for index, work in local.work.items():
            if work.steps and (own := local.tensors[index]) is not None:
                noted[index] = twin.holds_nonfinite(own)  # pack saw the peers' values too
        self.watch |= noted
        return message

    def _pack(
        self,
        tensors: list[torch.Tensor | None],
        local: Local,
        inputs: Inputs,
        watch: torch.Tensor | None,
    ) -> Any:
        for index, work in local.work.items():
            if not work.counts:
                tensors[index] = None
            elif work.divisor != 1 and (tensor := tensors[index]) is not None:
                tensors[index] = tensor.to(self.wide) / work.divisor
        return self.first(inputs).pack(tensors, watch)
