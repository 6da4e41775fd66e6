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


class ParamBucket(NamedTuple):
    """A bucket, and the parameters whose gradients fill it."""

    params: Sequence[ReplicatedParam]
    bucket: Bucket


class Buckets:
    """The buckets of `params`, in the order in which they are sent.

    A communication hook replaces the DP stage, so with one a bucket's own plan leaves that out. Its
    flags then cannot cross the DP axis, nor can a sparse gradient carry any. In both cases a last
    bucket of flags alone serves all the parameters.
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
        self.position = {p.index: at for at, each in enumerate(self.dense) for p in each.params}
        self.indices = {param.index for param in params}
        # Another order of the parameters gives other buckets, but none larger than this.
        largest = max([share(params, limit), *(param.nbytes for param in params)])
        for _, each in self.dense:
            each.expect([each.inputs], int(largest) + 2**20)
        for _, each in self.dense:
            each.connect([each.inputs])
        # Whether the whole model would fit in one bucket, and nothing leaves the host. The model is
        # then split only so that the buffers stay small, and sending early would gain nothing.
        self.brief = sum(param.nbytes for param in params) <= limit and all(
            choice.name == "peer"
            for _, each in self.dense
            for stage in each.plan(each.inputs).data
            for choice in each.collective(stage.collective).choices
        )

    def keep_agreed_specs(self) -> None:
        """Let later buckets of the same parameters start from what these have agreed on."""
        for params, bucket in self.dense:
            for param, spec in zip(params, bucket.spec.grads):
                param.spec = spec


def share(params: Sequence[ReplicatedParam], limit: float) -> float:
    """The most bytes for a bucket of several of `params`, given the user's `limit`.

    A model that would fit one bucket still gets about three. Then the buffers, at twice a
    bucket, stay below the copy of all gradients that DDP keeps.
    """
    return min(limit, max(sum(param.nbytes for param in params) / 2.9, 2**20))


def divide(params: Sequence[ReplicatedParam], limit: float) -> list[list[ReplicatedParam]]:
    """Buckets of one dtype each, in the order in which they fill."""
    limit = share(params, limit)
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
