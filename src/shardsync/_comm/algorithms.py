"""Carrying out a `CollectivePlan` with kernels and transports."""

import contextlib
import hashlib
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardsync_kernels import Wire

from .._plan.agreement import union
from .._plan.axis import Axis
from .._plan.collective import CollectivePlan, plan_transports
from .._plan.policy import ReducePolicy, select_kernels
from .._plan.topology import Choice
from .._torch import capture
from .._torch.autograd import profiled
from . import own_part, peer, streams
from .buffers import BufferPool
from .native import Native
from .peer_memory import Unavailable
from .transport import GroupTransport, Transport

_KEY_STEP = 0x1E3779B97F4A7C15  # odd, so a key returns only after 2**64 steps


class Resources:
    """What collectives run with. `label` tells their rounding noise from other owners'."""

    def __init__(self, policy: ReducePolicy, pool: BufferPool, label: str) -> None:
        self.policy, self.pool, self.device = policy, pool, pool.device
        self.kernels = select_kernels(policy.kernels, self.device.type)
        self._label, self._keys = label, itertools.count()

    def new_key(self) -> torch.Tensor:
        """63 bits that differ by seed, rank, owner and call, and by nothing else."""
        text = f"{self.policy.seed}/{dist.get_rank()}/{self._label}/{next(self._keys)}"
        bits = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1
        return torch.full((), bits, dtype=torch.int64, device=self.device)


class Packed(NamedTuple):
    """A message that is ready to be sent. Both buffers belong to the stream that packed it."""

    rows: torch.Tensor
    # Allocated with the rows, because memory that a side stream allocates is lost to the model.
    received: torch.Tensor | None = None
    # The tensors themselves, if the part of them that this rank sums has been left out of the rows.
    unpacked: Sequence[torch.Tensor | None] | None = None


class Collective:
    """Carries out `plan` in two halves, so that `pack` can stay on the compute stream."""

    def __init__(self, plan: CollectivePlan, resources: Resources) -> None:
        self.plan, self._resources, self._kernels = plan, resources, resources.kernels
        self.choices = plan_transports(resources.policy, plan)  # until `reserve` knows better
        if resources.pool.transient and self.choices[0].name == "peer":
            self.choices[0] = Choice("group", "so large a bucket would tie up peer memory")
        is_native = plan.choice.name == "native"
        self.native = Native(plan.request.axis, resources.pool) if is_native else None
        self._groups = [GroupTransport(hop.axis, resources.pool) for hop in plan.hops]
        self._transports: list[Transport] = [*self._groups]
        self._keys: dict[str, torch.Tensor] = {}
        self._reserved = False
        self.warm = False  # it has run, so its tables, kernels and connections exist
        self._shape = (plan.layout.world, plan.hops[0].wire.units(plan.layout.size))  # of the rows
        # Such an all-reduce gives every rank all the rows, and each then sums them by itself.
        self._one_shot = plan.request.op == "all-reduce" and plan.sum_wire is None
        on_host = own_part.applies_to(plan) and not streams.has_streams(resources.device)
        self._own_part = own_part.OwnPart(plan, self._kernels) if on_host else None

    def connect(self) -> None:
        """Make the communicators that it needs. Collective, and blocks the host."""
        for group, choice in zip(self._groups, self.choices):
            if self.native is None and choice.name == "group":
                group.connect()

    def expect(self, nbytes: int = 0) -> None:
        """Let peer memory be sized for this collective, or `nbytes`, before any is reserved."""
        if self.choices[0].name == "peer":
            with contextlib.suppress(Unavailable):  # `reserve` reports that
                self._lane().expect(max(self.plan.message_bytes, nbytes))

    def _lane(self) -> peer.DoubleBuffer:
        peers = peer.peers_of(self._resources.pool, self.plan.hops[0].axis)
        return peers.lane(self.plan.request.lane)

    def reserve(self, axes: Sequence[Axis]) -> None:
        """Get the peer memory that is planned, or fall back. Collective, and may block the host.

        If the policy forbids falling back, every rank of the grid of `axes` raises.
        """
        if self._reserved:
            return
        plan, pool, problems = self.plan, self._resources.pool, set()
        if self.choices[0].name == "peer":
            try:
                (lane := self._lane()).reserve(plan.message_bytes)
                tag = zlib.crc32(repr((plan.layout.slots, plan.hops[0].wire)).encode())
                self._transports[0] = peer.PeerTransport(lane, pool, tag)
            except Unavailable as error:
                problems.add(f"peer memory is not available: {error}")
        if self._resources.policy.transport == "peer" and (problems := union(axes, problems)):
            raise RuntimeError(
                f"transport='peer' was asked for, but {min(problems)}. Use transport='auto', "
                "which falls back to the process group."
            )
        if problems:
            self.choices[0] = Choice("group", min(problems))
        self._reserved = True

    def pack(
        self,
        tensors: Sequence[torch.Tensor | None],
        watch: torch.Tensor | None = None,
        scale: float | None = None,
        lasting: bool = False,
        skippable: bool = False,
    ) -> Packed:
        """Copy `tensors` into the message that `finish` takes. A missing tensor counts as zeros.

        `scale` replaces the plan's. Rows that are `lasting` are the caller's to keep. If
        `skippable`, the tensors stay as they are until `finish`, and the targets have their dtypes.
        """
        if capture.capturing():
            if not self.warm:
                capture.refuse("a bucket's first reduction", capture.WARM_UP)
            capture.keep(self)
        plan, wire, first = self.plan, self.plan.hops[0].wire, self._transports[0]
        if not self.warm:
            self.reserve([plan.request.axis])
            self.warm, first = True, self._transports[0]
        skip = None
        if self.native is not None:
            packed = Packed(self.native.allocate(self._shape, wire.dtype, lasting))
        elif self._own_part is not None:
            packed = Packed(first.allocate(self._shape, wire.dtype))
            prepared = self._kernels.prepare(plan.layout, tensors)
            # `prepare` hands a list back as it is if the kernels have no code for its dtypes.
            if skippable and self._own_part.skips and prepared is not tensors:
                packed, skip = Packed(packed.rows, None, prepared), self._own_part.columns
            tensors = prepared
        else:
            rows = first.allocate(self._shape, wire.dtype)
            packed = Packed(rows, None if self._one_shot else first.receive_buffer(rows))
        with profiled("pack"):
            self._kernels.pack(
                plan.layout, tensors, packed.rows, wire,
                scale=plan.scale if scale is None else scale, order=plan.order,
                key=self._key("pack", wire) if wire.narrow else None, watch=watch, skip=skip,
            )  # fmt: skip
        return packed

    def finish(
        self,
        packed: Packed,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float | None = None,
    ) -> None:
        """Write or add the sum over ranks to `targets`. `divisor` replaces the last hop's."""
        plan, transports, axis = self.plan, self._transports, self.plan.request.axis
        (_, wire, planned), last = plan.hops[-1], transports[-1]
        divisor = planned if divisor is None else divisor
        if self.native is not None:
            total = self.sum_natively(packed)
            self.write(total, targets, accumulate, divisor)
            self.native.release(total)
            return
        if self._own_part is not None:
            targets = self._kernels.prepare(plan.layout, targets, 0)
            self._own_part.finish(last, packed.rows, packed.unpacked, targets, accumulate, divisor)
            return
        with profiled("send", axis.name):
            if self._one_shot:
                sources = last.gather(packed.rows)
            else:
                sources = transports[0].exchange(packed.rows, packed.received)
                if len(transports) > 1:
                    sources = last.exchange(self._relay(0, sources, plan.hops[0].divisor, wire))
        if plan.sum_wire is None:
            with profiled("reduce"):
                self._kernels.reduce(
                    plan.layout, sources, wire, targets, accumulate, rank=axis.rank, divisor=divisor
                )
            last.release(sources)
            return
        # Every rank, the owner too, unpacks the same stored sums, so all get equal bits.
        parts: Sequence[torch.Tensor] = [self._relay(-1, sources, divisor, plan.sum_wire)]
        with profiled("send", axis.name):
            for transport in reversed(transports):
                parts = transport.gather(*parts)
        with profiled("unpack"):
            self._kernels.unpack(plan.layout, parts, plan.sum_wire, targets, accumulate)
        transports[0].release(parts)

    @property
    def works_in_place(self) -> bool:
        """Whether `finish_in_place` can serve. Ask after `reserve`. All ranks answer alike."""
        aligned_only = self._resources.policy.kernels == "triton"
        return self._own_part is not None and self.choices[0].name == "group" and not aligned_only

    def finish_in_place(self, flat: torch.Tensor) -> None:
        """`pack` and `finish` for an all-reduce of one contiguous tensor of the wire's dtype."""
        assert self._own_part is not None
        self._own_part.in_place(self._groups[0], flat, self.plan.hops[0].divisor)

    def sum_natively(self, packed: Packed, total: torch.Tensor | None = None) -> torch.Tensor:
        """The backend's sum, as one row. A reduce-scatter writes it to `total`, if given."""
        native, rows, request = self.native, packed.rows, self.plan.request
        assert native is not None
        with profiled("send", request.axis.name):
            if request.op == "all-reduce":
                native.all_reduce(rows)
                return rows
            total = native.allocate((1, rows.shape[1]), rows.dtype) if total is None else total
            native.reduce_scatter(rows, total)
        return total

    def write(
        self,
        total: torch.Tensor,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float = 1,
    ) -> None:
        """Write or add the row that `sum_natively` gave to `targets`."""
        plan = self.plan
        with profiled("reduce"):
            self._kernels.reduce(
                plan.layout, [total], plan.hops[0].wire, targets, accumulate,
                rank=plan.request.axis.rank, divisor=divisor,
            )  # fmt: skip

    def accumulate(self, packed: Packed, sums: torch.Tensor | None) -> torch.Tensor:
        """A reduce-scatter's first hop alone. Gives its undivided sum, added to `sums` if any."""
        request, wire, transport = self.plan.request, self.plan.hops[0].wire, self._transports[0]
        with profiled("send", request.axis.name):
            sources = transport.exchange(packed.rows, packed.received)
        dtype = torch.promote_types(request.reduce_dtype, torch.float32)
        shape = (1, sources[0].shape[1])
        out = packed.rows.new_empty(shape, dtype=dtype) if sums is None else sums
        with profiled("relay"):
            self._kernels.relay(sources, wire, out, Wire(dtype), accumulate=sums is not None)
        transport.release(sources)
        return out

    def finish_sums(
        self,
        sums: torch.Tensor,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float | None = None,
    ) -> None:
        """As `finish`, from what `accumulate` gave."""
        (first, *across), axis, last = self.plan.hops, self.plan.request.axis, self._transports[-1]
        divisor = self.plan.hops[-1].divisor if divisor is None else divisor
        sources: Sequence[torch.Tensor] = [sums]
        wire = across[0].wire if across else Wire(sums.dtype)
        if across:
            with profiled("send", axis.name):
                sources = last.exchange(
                    self._onward(sources, Wire(sums.dtype), first.divisor, wire)
                )
        with profiled("reduce"):
            self._kernels.reduce(
                self.plan.layout, sources, wire, targets, accumulate,
                rank=axis.rank, divisor=divisor,
            )  # fmt: skip
        if across:
            last.release(sources)

    def _relay(
        self, hop: int, sources: Sequence[torch.Tensor], divisor: float, out_wire: Wire
    ) -> torch.Tensor:
        """The sum of what hop number `hop` has brought, which it then releases."""
        out = self._onward(sources, self.plan.hops[hop].wire, divisor, out_wire)
        self._transports[hop].release(sources)
        return out

    def _onward(
        self, sources: Sequence[torch.Tensor], wire: Wire, divisor: float, out_wire: Wire
    ) -> torch.Tensor:
        """The sum of `sources`, as a row to send on the last hop."""
        onward = self._transports[-1]
        out = onward.allocate((1, out_wire.units(wire.values(sources[0].shape[1]))), out_wire.dtype)
        with profiled("relay"):
            key = self._key("relay", out_wire)
            self._kernels.relay(sources, wire, out, out_wire, divisor=divisor, key=key)
        return out

    def _key(self, kernel: str, wire: Wire) -> torch.Tensor | None:
        """Fresh rounding noise, advanced on the device. Kernels on two streams share no key."""
        if not wire.narrow:
            return None
        if kernel not in self._keys:
            self._keys[kernel] = self._resources.new_key()
        return self._keys[kernel].add_(_KEY_STEP)
