"""A bucket's sums, left in the one row that the backend's own reduction gives.

This is how stock FSDP2 works, and it takes the least: the gradients are divided as they are packed,
HSDP's all-reduce runs on the row in place, and each `.grad` is a view of the row. A second kernel
is needed only to cast the sums, or to add them to a `.grad` that exists already.
"""

import math
from collections.abc import Sequence

import torch

from shardsync_kernels import Layout
from shardsync_kernels.layout import per_layout

from .._comm.algorithms import Packed
from .._plan.bucket import BucketPlan
from .._torch.autograd import profiled
from .bucket import Bucket


class ResultRow:
    """The row for one reduction of `bucket`, whose `plan` is `in_row`."""

    def __init__(self, bucket: Bucket, plan: BucketPlan, packed: Packed) -> None:
        self._bucket, self._plan = bucket, plan
        self._collective = collective = bucket.collective(plan.data[0].collective)
        assert collective.native is not None
        self.values = rows = packed.rows
        if plan.spec.op == "reduce-scatter":
            self.values = collective.native.allocate((1, rows.shape[1]), rows.dtype, lasting=True)
        cut, start = self.values.as_strided, self.values.storage_offset()
        places = _places(collective.plan.layout, plan.spec.axis.rank)
        # One for each gradient, and then one for each vector of flags.
        self.views = [cut(shape, strides, start + offset) for shape, strides, offset in places]

    def sum_shards(self, packed: Packed, earlier: "ResultRow | None") -> None:
        """The DP stage. The sums of an `earlier` backward that skipped its all-reduce are added."""
        self._collective.sum_natively(packed, self.values)
        if earlier is not None:
            self.values.add_(earlier.values)

    def sum_replicas(self) -> None:
        """HSDP's all-reduce."""
        stage = self._plan.later[0].collective
        native = self._bucket.collective(stage).native
        assert native is not None
        with profiled("send", stage.request.axis.name):
            native.all_reduce(self.values)

    def write(self, targets: Sequence[torch.Tensor], accumulate: Sequence[bool]) -> None:
        """Write or add the sums to `targets`, unless those are the row's own views."""
        if targets[0] is not self.views[0]:
            flags = [torch.empty_like(view) for view in self.views[len(targets) :]]
            adding = [*accumulate, *[False] * len(flags)]
            self._collective.write(self.values, [*targets, *flags], adding)


@per_layout
def _places(layout: Layout, rank: int) -> list[tuple[torch.Size, list[int], int]]:
    """The shape, the strides and the offset of each of `rank`'s shards in a row."""
    return [
        (shape, [math.prod(shape[dim + 1 :]) for dim in range(len(shape))], offset)
        for shape, offset in zip(layout.shard_shapes(rank), layout.offsets)
    ]
