"""A mesh axis as this rank sees it: its ranks, their hosts, and the process group to use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._torch import c10d
from . import topology


class Axis:
    """The ranks of the process group `parent`, or the given `ranks`, as this rank sees them.

    Without a `purpose` the axis talks on `parent`. With one it talks on a group of its own, which
    it shares with every axis that has the same ranks, `purpose` and `scope`.
    """

    def __init__(
        self,
        name: str,
        parent: dist.ProcessGroup,
        device: torch.device,
        purpose: str | None = None,
        ranks: Sequence[int] | None = None,
        max_channels: int | None = None,
        scope: str = "",
    ) -> None:
        self.name, self.parent, self.device, self.purpose = name, parent, device, purpose
        self.ranks = tuple(ranks or dist.get_process_group_ranks(parent))
        self.size, self.rank = len(self.ranks), self.ranks.index(dist.get_rank())
        backend = c10d.backend_name(parent, device)
        self.backend = "nccl" if backend.startswith("nccl") else backend
        self.hosts = topology.Hosts([None] * self.size)  # until `agreement.agree` learns better
        # Whether this axis, or another that it was agreed with, has ranks on several hosts. All the
        # ranks of this axis have the same answer.
        self.model_spans_hosts = False
        # The object that the user has given FSDP2 for the backend's own reduction, if any.
        self.custom_comm: Any = None
        self._max_channels, self._scope = max_channels, scope

    @functools.cached_property
    def group(self) -> dist.ProcessGroup:
        """The process group. One of its own is made at first use, which waits for all ranks."""
        if self.purpose is None:
            return self.parent
        return c10d.own_group(
            self.ranks, self.purpose, self.parent, self.device, self._max_channels, self._scope
        )

    def alone(self) -> "Axis":
        """This rank by itself, for a stage that sends nothing."""
        return Axis(self.name, self.parent, self.device, ranks=[dist.get_rank()])

    def overlaps(self, other: "Axis") -> bool:
        """Whether the two share another rank than this one."""
        return len(set(self.ranks) & set(other.ranks)) > 1

    def for_exchange(self, members: Sequence[int] | None = None) -> "Axis":
        """Where an exchange among `members` runs, or among all.

        A subset needs a group of its own, or an all-to-all would message every rank. So does NCCL:
        uncapped, it would set aside buffers for every channel to every peer.
        """
        if members is None and (self.backend != "nccl" or self.size == 1):
            return self
        ranks = self.ranks if members is None else [self.ranks[member] for member in members]
        purpose = f"{self.purpose or 'fsdp'}-exchange"
        # Models on different process groups may reduce at the same time, so they must not share.
        scope = self._scope if self.purpose else self.parent.group_name
        axis = Axis(
            self.name, self.parent, self.device, purpose, ranks, topology.MAX_CHANNELS, scope
        )
        axis.hosts = topology.Hosts([self.hosts.names[i] for i in members or range(self.size)])
        return axis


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

    @property
    def known(self) -> list[Axis]:
        return list(self._by_ranks.values())

    def get(self, mesh: DeviceMesh, dim: int) -> Axis:
        group = mesh.get_group(dim)
        ranks = tuple(dist.get_process_group_ranks(group))
        if ranks not in self._by_ranks:
            name = axis_name(mesh, dim, "tp")
            purpose = self._purpose(Axis(name, group, self._device))
            self._by_ranks[ranks] = Axis(name, group, self._device, purpose, scope=group.group_name)
        return self._by_ranks[ranks]
