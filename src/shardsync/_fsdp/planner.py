"""Which of an FSDP group's parameters form its bucket, and the ranks' agreement on that."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

from shardsync_kernels import Slot

from .._comm.algorithms import Resources
from .._comm.buffers import BufferPool
from .._comm.registry import shared_pool
from .._comm.streams import has_streams
from .._plan import marks
from .._plan.agreement import agree, check_host_accumulation, check_neighbours
from .._plan.axis import Axis, ModelAxes, axis_name
from .._plan.bucket import BucketSpec
from .._plan.policy import ReducePolicy, allows_native, as_code
from .._plan.spec import GradSpec, model_axes_of
from .._reduce.bucket import Bucket
from .._torch.fsdp_group import ParamGroup, Settings
from .._torch.fsdp_param import ShardedParam
from .host_sums import HEADER_FLAGS
from .precision import Precision
from .root import RootState

# A group is outsized if it has more elements than this, and this many times the median group's.
OUTSIZED_ELEMENTS, OUTSIZED_RATIO = 4 * 2**20, 4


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
        # What `describe` returned when the ranks last compared it, or None before they have.
        self.agreed_on: list[str] | None = None
        self.pool: BufferPool | None = None  # set when the ranks first compare their groups
        self.connected = False
        self.outsized = False  # see `_mark_outsized`
        self._numbers = itertools.count()
        # The policy to use if the user sets a collective or an allocator, which only `native`
        # calls. It is None if this policy rules `native` out.
        self._native = (
            dataclasses.replace(policy, algorithm="native") if allows_native(policy) else None
        )

    @property
    def shares_host(self) -> bool:
        """Whether some host has several of the ranks that the parameters are sharded over."""
        return self.data_axes[0] is self.shard and self.data_axes[0].hosts.widest > 1

    def policy_for(self, settings: Settings) -> ReducePolicy:
        """The policy to plan with, given the objects that the user has set for FSDP2's collectives.

        Such an object needs `native`. If the policy rules that out, a custom collective raises
        NotImplementedError. An object that only allocates, such as `set_symm_mem_for_comm`'s, is
        ignored instead, and still serves torch's all-gather.
        """
        if settings.scatter_comm is None and settings.replicas_comm is None:
            return self.policy
        if self._native is None and settings.custom_setter:
            raise NotImplementedError(
                f"{settings.custom_setter} was called on {self.group.name}, but "
                f"{as_code(self.policy)} does not use that collective. Remove the call, use the "
                "default policy, or shardsync.detach that module."
            )
        return self._native or self.policy

    def follow(self, settings: Settings) -> None:
        """Let the next reduction use FSDP2's present process group and custom collectives."""
        if self.data_axes[0] is self.shard:
            self.shard.group = self.group.scatter_group()
            self.shard.custom_comm = settings.scatter_comm if self._native else None
        if self.replicas is not None:
            self.replicas.custom_comm = settings.replicas_comm

    def bucket(self, params: Sequence[ShardedParam], root: RootState | None) -> Bucket:
        """The bucket of `params`. Without a `root`, a preview that must not be run."""
        device, precision = self.group.device, Precision(params)
        policy = self.policy_for(self.group.settings())
        grads = _specs(params, root.model_axes if root else ModelAxes(device))
        first, *second = self.data_axes
        spec = BucketSpec(
            policy, grads, precision.reduce_dtype,
            "all-reduce" if first is self.replicas else "reduce-scatter",
            first, second[0] if second else None, flags=[len(grads)], views_allowed=True,
        )  # fmt: skip
        if spec.accumulates:
            spec = spec._replace(flags=[len(grads), HEADER_FLAGS])
        label = f"{grads[0].name}/{next(self._numbers) if root else ''}"
        pool = BufferPool(device, transient=True) if self.outsized else self.pool
        resources = Resources(policy, pool or BufferPool(device), label)
        return Bucket(spec, resources, precision.expected()[0])

    def trainable(self) -> list[ShardedParam]:
        """The group's parameters that require a gradient."""
        return [param for param in self.params if param.parameter.requires_grad]

    def describe(self) -> list[str]:
        """Lines with everything about the group that must be equal on all ranks."""
        return [f"{self.policy_for(self.group.settings())} for {self.group.name}"] + [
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


def prepare_groups(planners: Sequence[Planner], connect: bool) -> None:
    """Set up the groups of one root at its first forward. Collective, and blocks the host.

    With `connect`, it also creates the communicators and the peer memory. That is done now, because
    activations may later fill the memory that they need.
    """
    if any(planner.agreed_on is None for planner in planners):
        agree_on_groups(planners)
    if not connect:
        return
    _mark_outsized(planners)
    buckets = [
        (planner.bucket(params, RootState.of(planner.group)), Precision(params).expected())
        for planner in planners
        if not planner.connected and (params := planner.trainable())
    ]
    for bucket, expected in buckets:
        bucket.expect(expected)
    for bucket, expected in buckets:
        bucket.connect(expected)
    for planner in planners:
        planner.connected = True


def _mark_outsized(planners: Sequence[Planner]) -> None:
    """Find the groups that are far larger than the others, as a language model's embedding is.

    On the CPU, buffers are kept from step to step, at the size of the largest bucket. That would
    add twice such a group's size to the peak, so it gets buffers that are freed after each use.
    """
    sizes = {each: sum(map(_mean_elements, each.trainable())) for each in planners}
    typical = statistics.median_low([size for size in sizes.values() if size] or [0])
    limit = max(OUTSIZED_RATIO * typical, OUTSIZED_ELEMENTS)
    large = [planner for planner, size in sizes.items() if size > limit]
    if 2 * sum(sizes[planner] for planner in large) > sum(sizes.values()):
        return  # they are the bulk of the model, as an MoE's experts are, and need the speed
    for planner in large:
        keeps = planner.policy.transport != "peer" and not has_streams(planner.group.device)
        planner.outsized |= keeps and not planner.connected


def _mean_elements(param: ShardedParam) -> int:
    """The elements of an average model-parallel shard. All ranks find the same number."""
    return param.parameter.numel() // (param.placed.shards if param.placed else 1)


def agree_on_groups(planners: Sequence[Planner]) -> None:
    """Check that all ranks have the same groups, and give each group its buffer pool.

    Collective, and synchronises the host. If the ranks differ, all of them raise.
    """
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
    firsts = {p.data_axes[0].parent: p.data_axes[0] for p in planners if p.pool is None}
    pools = {
        parent: shared_pool([first, *(axis for axis in distinct if axis.ranks != first.ranks)])
        for parent, first in firsts.items()
    }
    for planner, description in zip(planners, descriptions):
        planner.pool = planner.pool or pools[planner.data_axes[0].parent]
        RootState.of(planner.group).pools[planner.pool] = None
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
