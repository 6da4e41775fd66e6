"""One mesh axis as this rank sees it, and the ways in which rows move along it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from . import topology
from .groups import backend_of, own_group

# torch 2.13 renamed these two.
all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

Messages = Sequence[tuple[torch.Tensor, int]]  # each with the peer's rank on the axis
_TAG = 0x5353  # apart from the user's own sends on the same group
_ALL_TO_ALL = (
    "all_to_all_single" if hasattr(dist.ProcessGroup, "all_to_all_single") else "alltoall_base"
)
_BLOCKING: Any = dist.distributed_c10d.AllToAllOptions()
_BLOCKING.asyncOp = False  # NCCL then runs on the current stream


def _all_to_all(
    group: dist.ProcessGroup, send: torch.Tensor, receive: torch.Tensor, splits: list[int]
) -> None:
    """`dist.all_to_all_single` without its argument checks, which cost more than the call."""
    if send.is_complex():
        send, receive = torch.view_as_real(send), torch.view_as_real(receive)
    if (work := getattr(group, _ALL_TO_ALL)(receive, send, splits, splits, _BLOCKING)) is not None:
        work.wait()


class Axis:
    """The ranks of `parent`, or `ranks`. With a `purpose`, it talks on a group of its own."""

    def __init__(
        self,
        name: str,
        parent: dist.ProcessGroup,
        device: torch.device,
        purpose: str | None = None,
        ranks: Sequence[int] | None = None,
    ) -> None:
        self.name, self.parent, self.device, self.purpose = name, parent, device, purpose
        self.ranks = tuple(ranks or dist.get_process_group_ranks(parent))
        self.size, self.rank = len(self.ranks), self.ranks.index(dist.get_rank())
        self.backend: str = backend_of(parent, device).name()
        self.hosts = topology.Hosts([None] * self.size)  # until `agreement.agree` learns better

    @functools.cached_property
    def group(self) -> dist.ProcessGroup:
        if self.purpose is None:
            return self.parent
        return own_group(self.ranks, self.purpose, self.parent, self.device)

    def exchange(
        self, send: torch.Tensor, receive: torch.Tensor, members: Sequence[int] | None = None
    ) -> None:
        """Send row `i` to member `i`, and receive row `i` from it. By default all are members."""
        if members is None and self.size <= topology.MAX_PEERS:
            _all_to_all(self.group, send.contiguous(), receive, [])
            return
        if send.is_complex():
            send, receive = torch.view_as_real(send), torch.view_as_real(receive)
        # An all-to-all with empty splits will not do: NCCL would still message every rank.
        members = members or range(self.size)
        count, mine = len(members), members.index(self.rank)
        receive[mine].copy_(send[mine])
        for first in range(1, count, topology.MAX_PEERS):
            steps = range(first, min(first + topology.MAX_PEERS, count))
            ahead, behind = ([(mine + way * step) % count for step in steps] for way in (1, -1))
            self.transfer(
                [(send[row], members[row]) for row in ahead],
                [(receive[row], members[row]) for row in behind],
            )

    def gather(
        self, row: torch.Tensor, receive: torch.Tensor, members: Sequence[int] | None = None
    ) -> None:
        """Send `row` to every member, and receive row `i` from member `i`."""
        # gloo's all-gather is a ring with two more copies, and slower than an exchange.
        if members is None and self.backend != "gloo":
            all_gather(receive.view(-1), row.view(-1), group=self.group)
        else:
            self.exchange(row.view(1, -1).expand_as(receive), receive, members)

    def swap(self, send: torch.Tensor, receive: torch.Tensor) -> None:
        """Trade one row with the other of two ranks."""
        _all_to_all(self.group, send, receive, [self.rank, 1 - self.rank])

    def transfer(self, sends: Messages, receives: Messages) -> None:
        """Point-to-point messages, all at once. Between two ranks they are matched in order."""
        group, device = self.group, self.device
        if self.backend == "gloo" and device.type != "cpu":
            raise NotImplementedError(
                "gloo cannot send GPU tensors point to point, as algorithm='two_level' and groups "
                f"of over {topology.MAX_PEERS} ranks do. Use NCCL, or algorithm='native'."
            )
        # What `dist.batch_isend_irecv` does, which takes only the groups that torch made.
        batched = backend_of(group, device).supports_coalescing
        if batched:
            group._start_coalescing(device)
        pending = [group.recv([tensor], peer, _TAG) for tensor, peer in receives]
        pending += [group.send([tensor], peer, _TAG) for tensor, peer in sends]
        for work in [group._end_coalescing(device)] if batched else pending:
            if work is not None:
                work.wait()


def axis_name(mesh: DeviceMesh, dim: int, default: str) -> str:
    return mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else default


class ModelAxes:
    """Makes each model-parallel axis once, so that the parameters on it share collectives.

    `purpose` is given the axis on the model's own group, and names the group to use instead.
    """

    def __init__(
        self, device: torch.device, purpose: Callable[[Axis], str] = lambda axis: "tp"
    ) -> None:
        self._device, self._purpose = device, purpose
        self._by_ranks: dict[tuple[int, ...], Axis] = {}

    def get(self, mesh: DeviceMesh, dim: int) -> Axis:
        group = mesh.get_group(dim)
        ranks = tuple(dist.get_process_group_ranks(group))
        if ranks not in self._by_ranks:
            name = axis_name(mesh, dim, "tp")
            purpose = self._purpose(Axis(name, group, self._device))
            self._by_ranks[ranks] = Axis(name, group, self._device, purpose)
        return self._by_ranks[ranks]
