"""What accumulating over microbatches costs a sharded model, in each mode. For `explain`."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from .._plan.bucket import Inputs, plan_bucket
from .._plan.collective import CollectivePlan
from .._reduce.bucket import Bucket


@dataclass(frozen=True)
class Accumulation:
    """One rank's bytes under one value of `ReducePolicy.accumulate`.

    A step of n microbatches sends `in_host + (n - 1) * microbatch` inside the host.
    """

    mode: str
    held: int  # between microbatches
    microbatch: int  # sent by each backward that does not sync
    in_host: int  # sent to this host's ranks by the backward that syncs
    across_hosts: int  # and to other hosts


def accumulations(buckets: Sequence[Bucket]) -> tuple[Accumulation, ...]:
    """The costs of both modes, or of `local` alone if the hosts have unequal numbers of ranks."""
    even = all(bucket.spec.axis.hosts.even for bucket in buckets)
    return tuple(
        Accumulation(mode, *map(sum, zip(*(_costs(bucket, mode) for bucket in buckets))))
        for mode in (["local", "host"] if even else ["local"])
        if buckets
    )


def _costs(bucket: Bucket, mode: str) -> tuple[int, int, int, int]:
    """One bucket's share of the four byte counts of `Accumulation`, in their order."""
    spec, inputs = bucket.spec, Inputs(bucket.spec.reduce_dtype)
    policy = dataclasses.replace(spec.policy, accumulate="local")
    if mode == "host" and spec.op == "reduce-scatter" and spec.axis.hosts.widest > 1:
        policy = dataclasses.replace(policy, algorithm="auto", accumulate="host")
        inputs = bucket.inputs if spec.accumulates else bucket.fresh
    plan = plan_bucket(spec._replace(policy=policy), inputs)
    data = [stage.collective for stage in plan.data]
    held, microbatch = sum(math.prod(grad.slot.shape) for grad in spec.grads), 0
    if plan.spec.accumulates:
        held = sum(each.layout.size for each in data) * len(spec.axis.hosts.rows)
        microbatch = sum(each.hop_bytes[0] for each in data)
        microbatch += sum(each.bytes_sent for each in bucket.tp_scatters)
    held *= (spec.sum_dtype if plan.spec.accumulates else spec.reduce_dtype).itemsize
    everything = [*bucket.tp_scatters, *data, *(stage.collective for stage in plan.later)]
    across = sum(map(_across_hosts, everything))
    return held, microbatch, sum(each.bytes_sent for each in everything) - across, across


def _across_hosts(plan: CollectivePlan) -> int:
    """The bytes that this rank sends to other hosts under `plan`.

    A ring leaves each host through one rank only, so for `native` it is the mean over the ranks.
    """
    total = 0
    for (axis, _, _), sent in zip(plan.hops, plan.hop_bytes):
        if len(rows := axis.hosts.rows) > 1 and plan.choice.name == "native":
            total += sent * len(rows) // axis.size
        elif len(rows) > 1:
            near = next(row for row in rows if axis.rank in row)
            total += sent * (axis.size - len(near)) // (axis.size - 1)
    return total
