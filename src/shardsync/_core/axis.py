"""One mesh axis as this rank sees it, and the ways in which rows move along it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from . import topology
from .groups import backend_name, own_group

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
_connected: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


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
        max_channels: int | None = None,
    ) -> None:
        self.name, self.parent, self.device, self.purpose = name, parent, device, purpose
        self.ranks = tuple(ranks or dist.get_process_group_ranks(parent))
        self.size, self.rank = len(self.ranks), self.ranks.index(dist.get_rank())
        backend = backend_name(parent, device)
        self.backend = "nccl" if backend.startswith("nccl") else backend
        self._max_channels = max_channels
        self.hosts = topology.Hosts([None] * self.size)  # until `agreement.agree` learns better

    @functools.cached_property
    def group(self) -> dist.ProcessGroup:
        if self.purpose is None:
            return self.parent
        return own_group(self.ranks, self.purpose, self.parent, self.device, self._max_channels)

    def for_exchange(self, members: Sequence[int] | None = None) -> "Axis":
        """Where an exchange among `members` runs, or among all.

        A subset needs a group of its own, or an all-to-all would message every rank. So does NCCL:
        uncapped, it would set aside buffers for every channel to every peer.
        """
        if members is None and (self.backend != "nccl" or self.size == 1):
            return self
        ranks = self.ranks if members is None else [self.ranks[member] for member in members]
        purpose = f"{self.purpose or 'fsdp'}-exchange"
        return Axis(self.name, self.parent, self.device, purpose, ranks, topology.MAX_CHANNELS)

    def connect(self) -> None:
        """Make the group, and on NCCL its connections, which a first exchange would wait for."""
        if self.size > 1 and self.group not in _connected and self.backend == "nccl":
            send, receive = torch.zeros(2, self.size, 1, device=self.device)
            self.exchange(send, receive)
            _connected.add(self.group)

    def exchange(self, send: torch.Tensor, receive: torch.Tensor) -> None:
        """Send row `i` to rank `i`, and receive row `i` from it."""
        if self.size <= topology.MAX_PEERS:
            _all_to_all(self.group, send.contiguous(), receive, [])
            return
        receive[self.rank].copy_(send[self.rank])
        for first in range(1, self.size, topology.MAX_PEERS):
            steps = range(first, min(first + topology.MAX_PEERS, self.size))
            ahead, behind = ([(self.rank + way * s) % self.size for s in steps] for way in (1, -1))
            self.transfer([(send[i], i) for i in ahead], [(receive[i], i) for i in behind])

    def gather(self, row: torch.Tensor, receive: torch.Tensor) -> None:
        """Send `row` to every rank, and receive row `i` from rank `i`."""
        # gloo's all-gather is a ring with two more copies, and slower than an exchange.
        if self.backend != "gloo":
            all_gather(receive.view(-1), row.view(-1), group=self.group)
        else:
            self.exchange(row.view(1, -1).expand_as(receive), receive)

    def swap(self, send: torch.Tensor, receive: torch.Tensor) -> None:
        """Trade one row with the other of two ranks."""
        _all_to_all(self.group, send, receive, [self.rank, 1 - self.rank])

    def transfer(self, sends: Messages, receives: Messages) -> None:
        """Point-to-point messages, all at once. Between two ranks they are matched in order."""
        if self.backend == "gloo" and self.device.type != "cpu":
            raise NotImplementedError(
                "gloo cannot send GPU tensors point to point, as an exchange among over "
                f"{topology.MAX_PEERS} ranks does. Use NCCL, or algorithm='native'."
            )
        operations = [
            dist.P2POp(operation, tensor, group=self.group, tag=_TAG, group_peer=peer)
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in messages
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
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
