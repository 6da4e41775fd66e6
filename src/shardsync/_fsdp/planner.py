"""Which of an FSDP group's parameters form its bucket, and the ranks' agreement on that."""

import itertools
from collections.abc import Sequence

from shardsync_kernels import Slot

from .._comm.algorithms import Resources
from .._comm.transport import BufferPool
from .._plan import marks
from .._plan.agreement import agree, check_host_accumulation, check_neighbours
from .._plan.axis import Axis, ModelAxes, axis_name
from .._plan.bucket import BucketSpec
from .._plan.policy import ReducePolicy
from .._plan.spec import GradSpec, model_axes_of
from .._reduce.bucket import Bucket
from .._torch.fsdp_group import ParamGroup
from .._torch.fsdp_param import ShardedParam
from .host_sums import HEADER_FLAGS
from .precision import Precision
from .root import RootState


class Planner:
    """Makes the buckets of one parameter group."""

    def __init__(self, group: ParamGroup, policy: ReducePolicy) -> None:
        self.group, self.policy, self.params = group, policy, group.params()
        self.shard, self.replicas = self._axis("shard", "dp"), self._axis("replicate", "replicate")
        axes = [axis for axis in (self.shard, self.replicas) if axis is not None]
        self.data_axes = [axis for axis in axes if axis.size > 1] or axes[:1]
        self.only_replicated = self.replicas is not None and (
            not self.shard or self.shard.size == 1
        )
        self.agreed_on: list[str] | None = None
        self.connected = False
        self._numbers = itertools.count()

    def bucket(self, params: Sequence[ShardedParam], root: RootState | None) -> Bucket:
        """The bucket of `params`. Without a `root`, a preview that must not be run."""
        device, precision = self.group.device, Precision(params)
        grads = _specs(params, root.model_axes if root else ModelAxes(device))
        first, *second = self.data_axes
        spec = BucketSpec(
            self.policy, grads, precision.reduce_dtype,
            "all-reduce" if first is self.replicas else "reduce-scatter",
            first, second[0] if second else None, flags=[len(grads)],
        )  # fmt: skip
        if spec.accumulates:
            spec = spec._replace(flags=[len(grads), HEADER_FLAGS])
        label = f"{grads[0].name}/{next(self._numbers) if root else ''}"
        resources = Resources(self.policy, root.pool if root else BufferPool(device), label)
        return Bucket(spec, resources, precision.expected()[0])

    @property
    def accumulates(self) -> bool:
        """Whether a backward that does not sync scatters inside each host."""
        first = self.data_axes[0]
        return self.policy.accumulate == "host" and first is self.shard and first.hosts.widest > 1

    def trainable(self) -> list[ShardedParam]:
        return [param for param in self.params if param.parameter.requires_grad]

    def connect(self) -> None:
        """Make the communicators, before activations fill the memory that they need."""
        if not self.connected and (params := self.trainable()):
            self.bucket(params, RootState.of(self.group)).connect(Precision(params).expected())
        self.connected = True

    def describe(self) -> list[str]:
        """All that must be equal on every rank."""
        return [f"{self.policy} for {self.group.name}"] + [
            f"{p.name} (shape {tuple(p.parameter.shape)}, placed {p.parameter.placements}, "  # type: ignore[attr-defined]
            f"dtypes {p.parameter.dtype}, {p.compute_dtype}, {p.reduce_dtype}, "
            f"requires_grad={p.parameter.requires_grad}, "
            f"marked={marks.marked_mesh(p.places) is not None})"
            for p in self.params
        ]

    def _axis(self, kind: str, default_name: str) -> Axis | None:
        if (found := self.group.data_group(kind)) is None:
            return None
        mesh, dim, group = found
        return Axis(axis_name(mesh, dim, default_name), group, self.group.device)


def agree_on_groups(planners: Sequence[Planner]) -> None:
    """Raise on every rank unless all have these groups alike. Synchronises the host."""
    descriptions = [planner.describe() for planner in planners]
    params = [param for planner in planners for param in planner.params]
    specs = _specs(params, RootState.of(planners[0].group).model_axes)
    axes = [*(axis for planner in planners for axis in planner.data_axes), *model_axes_of(specs)]
    agree(axes, [line for description in descriptions for line in description])
    for policy in {planner.policy for planner in planners if planner.agreed_on is None}:
        check_neighbours(policy, axes)
    distinct = [*{axis.ranks: axis for axis in axes}.values()]
    shards = {(p.policy, p.shard.ranks): p.shard for p in planners if p.shard and p.shard.size > 1}
    for (policy, _), shard in shards.items():
        check_host_accumulation(policy, shard, distinct)
    for planner, description in zip(planners, descriptions):
        planner.agreed_on = description


def _specs(params: Sequence[ShardedParam], axes: ModelAxes) -> list[GradSpec]:
    return [
        GradSpec.of(
            Slot(p.shape, p.dim, p.name),
            p.parameter.dtype,
            p.placed,
            marks.marked_mesh(p.places),
            axes,
        )
        for p in params
    ]
