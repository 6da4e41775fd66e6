"""Carrying out a `CollectivePlan` with kernels and transports."""

import hashlib
import itertools
import zlib
from collections.abc import Sequence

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
from . import peer
from .peer_memory import Unavailable
from .transport import BufferPool, GroupTransport, Transport

_KEY_STEP = 0x1E3779B97F4A7C15  # odd, so a key returns only after 2**64 steps


class Resources:
    """What collectives run with. `label` tells their rounding noise from other owners'."""

    def __init__(self, policy: ReducePolicy, pool: BufferPool, label: str) -> None:
        self.policy, self.pool, self.device = policy, pool, pool.device
        self.kernels = select_kernels(policy.kernels, self.device.type)
        self._label, self._keys = label, itertools.count()

    def end_step(self) -> None:
        """Call it once every reduction so far has been waited for."""
        peer.end_step(self.pool)

    def new_key(self) -> torch.Tensor:
        """63 bits that differ by seed, rank, owner and call, and by nothing else."""
        text = f"{self.policy.seed}/{dist.get_rank()}/{self._label}/{next(self._keys)}"
        bits = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1
        return torch.full((), bits, dtype=torch.int64, device=self.device)


class Collective:
    """Runs in two halves, so that `pack` can stay on the compute stream while `finish` sends."""

    def __init__(self, plan: CollectivePlan, resources: Resources) -> None:
        self.plan, self._resources, self._kernels = plan, resources, resources.kernels
        self.choices = plan_transports(resources.policy, plan)  # until `reserve` knows better
        self._groups = [GroupTransport(hop.axis, resources.pool) for hop in plan.hops]
        self._transports: list[Transport] = [*self._groups]
        self._keys: dict[str, torch.Tensor] = {}
        self._reserved = False
        self._warm = False  # it has run, so its tables, kernels and connections exist

    def connect(self) -> None:
        """Make the communicators that it needs. Collective, and blocks the host."""
        for group, choice in zip(self._groups, self.choices):
            if self.plan.choice.name != "native" and choice.name == "group":
                group.connect()

    def reserve(self, axes: Sequence[Axis]) -> None:
        """Get the peer memory that is planned, or fall back. Collective, and may block the host.

        If the policy forbids falling back, every rank of the grid of `axes` raises.
        """
        if self._reserved:
            return
        plan, pool, problems = self.plan, self._resources.pool, set()
        if self.choices[0].name == "peer":
            try:
                lane = peer.peers_of(pool, plan.hops[0].axis).lane(plan.request.lane)
                lane.reserve(plan.message_bytes)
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
        self, tensors: Sequence[torch.Tensor | None], watch: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The rows that `finish` takes. A missing tensor counts as zeros."""
        if capture.capturing():
            if not self._warm:
                capture.refuse("a bucket's first reduction", capture.WARM_UP)
            capture.keep(self)
        self.reserve([self.plan.request.axis])
        plan, layout, wire, self._warm = self.plan, self.plan.layout, self.plan.hops[0].wire, True
        rows = self._transports[0].allocate((layout.world, wire.units(layout.size)), wire.dtype)
        with profiled("pack"):
            self._kernels.pack(
                layout, tensors, rows, wire,
                scale=plan.scale, order=plan.order, key=self._key("pack", wire), watch=watch,
            )  # fmt: skip
        return rows

    def finish(
        self,
        rows: torch.Tensor,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float | None = None,
    ) -> None:
        """Write or add the sum over ranks to `targets`. `divisor` replaces the last hop's."""
        plan, transports, axis = self.plan, self._transports, self.plan.request.axis
        (_, wire, planned), last = plan.hops[-1], transports[-1]
        divisor = planned if divisor is None else divisor
        with profiled("send", axis.name):
            if plan.choice.name == "native":
                sources: Sequence[torch.Tensor] = [self._groups[0].reduce(rows, plan.request.op)]
            elif plan.request.op == "all-reduce" and plan.sum_wire is None:
                sources = last.gather(rows)
            else:
                sources = transports[0].exchange(rows)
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

    def accumulate(self, rows: torch.Tensor, sums: torch.Tensor | None) -> torch.Tensor:
        """A reduce-scatter's first hop alone. Gives its undivided sum, added to `sums` if any."""
        request, wire, transport = self.plan.request, self.plan.hops[0].wire, self._transports[0]
        with profiled("send", request.axis.name):
            sources = transport.exchange(rows)
        dtype = torch.promote_types(request.reduce_dtype, torch.float32)
        out = rows.new_empty((1, sources[0].shape[1]), dtype=dtype) if sums is None else sums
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
