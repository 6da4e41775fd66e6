"""Dividing a replicated model's parameters into buckets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._comm.algorithms import Resources
from .._plan.axis import Axis
from .._plan.bucket import BucketSpec
from .._plan.spec import model_axes_of
from .._reduce.bucket import Bucket
from .header import Header
from .param import ReplicatedParam

SMALL_TENSOR = 32 * 1024  # bytes


class ParamBucket(NamedTuple):
    """A bucket, and the parameters whose gradients fill it."""

    params: Sequence[ReplicatedParam]
    bucket: Bucket


class Buckets:
    """The buckets of `params`, in the order in which they are sent.

    Usually each bucket carries the presence flags of its own parameters. That is not possible with
    a communication hook, which replaces the DP stage and sends only gradients, nor for a sparse
    gradient. In those cases an extra last bucket has no parameters, and carries the flags of all.
    """

    def __init__(
        self,
        params: Sequence[ReplicatedParam],
        axis: Axis,
        resources: Resources,
        limit: float,
        hooked: bool,
    ) -> None:
        self.params, self.axis = params, axis
        self.model_axes = model_axes_of([param.spec for param in params])

        def bucket(members: Sequence[ReplicatedParam], last: bool) -> ParamBucket:
            spec = BucketSpec(
                resources.policy, [param.spec for param in members],
                members[0].spec.dtype if members else torch.float32, "all-reduce",
                axis.alone() if hooked and members else axis,
                flags=[len(members or params), len(Header._fields)],
                flag_axes=self.model_axes if last else (),
            )  # fmt: skip
            return ParamBucket(members, Bucket(spec, resources))

        divided = divide([param for param in params if not param.sparse], limit)
        self.sparse = [bucket([param], last=False) for param in params if param.sparse]
        if hooked or self.sparse or not divided:
            divided.append([])
        self.dense = [bucket(members, members is divided[-1]) for members in divided]
        # The number of each dense parameter's bucket, by the parameter's index.
        self.position = {p.index: at for at, each in enumerate(self.dense) for p in each.params}
        self.indices = {param.index for param in params}
        # Reserve peer memory for the largest bucket that any order of the parameters could give,
        # because the buckets are rearranged after the first backward.
        largest = max([bucket_limit(params, limit), *(param.nbytes for param in params)])
        for _, each in self.dense:
            each.expect([each.inputs], int(largest) + 2**20)
        for _, each in self.dense:
            each.connect([each.inputs])
        local = all(
            choice.name == "peer"
            for _, each in self.dense
            for stage in each.plan(each.inputs).data
            for choice in each.collective(stage.collective).choices
        )
        total = sum(param.nbytes for param in params)
        # Whether a thread that sends during backward would cost more than it hides. A model that
        # fits in one bucket is split only so that the buffers stay small, and DDP would send nearly
        # all of it at the end too. The thread then gains nothing if no message leaves the host, or
        # if the tensors are so small that backward is mostly Python, and contends for the GIL.
        self.too_small_to_overlap = total <= limit and (local or total < len(params) * SMALL_TENSOR)

    def keep_agreed_specs(self) -> None:
        """Store what the ranks have agreed about each gradient, so that new buckets keep it."""
        for params, bucket in self.dense:
            for param, spec in zip(params, bucket.spec.grads):
                param.spec = spec


def bucket_limit(params: Sequence[ReplicatedParam], limit: float) -> float:
    """The size limit in bytes for a bucket of several of `params`, given the user's `limit`.

    A model that would fit in one bucket is still split into about three. The send buffers take
    twice a bucket's size, so they then need less memory than DDP's copy of all gradients.
    """
    return min(limit, max(sum(param.nbytes for param in params) / 2.9, 2**20))


def divide(params: Sequence[ReplicatedParam], limit: float) -> list[list[ReplicatedParam]]:
    """Split `params` into buckets of one dtype each, sorted by when each would be full."""
    limit = bucket_limit(params, limit)
    filling: dict[torch.dtype, tuple[list[ReplicatedParam], int]] = {}
    buckets = []
    for param in params:
        bucket, size = filling.pop(param.spec.dtype, ([], 0))
        if bucket and size + param.nbytes > limit:
            buckets.append(bucket)
            bucket, size = [], 0
        bucket.append(param)
        filling[param.spec.dtype] = bucket, size + param.nbytes
    position = {param: index for index, param in enumerate(params)}
    buckets += [bucket for bucket, _ in filling.values()]
    return sorted(buckets, key=lambda bucket: position[bucket[-1]])
