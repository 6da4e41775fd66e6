"""One collective on known inputs, below the front ends."""

import pytest
import torch
import torch.distributed as dist

from shardsync import ReducePolicy
from shardsync._comm.algorithms import Collective, Resources
from shardsync._comm.buffers import BufferPool
from shardsync._demo.meters import bytes_written
from shardsync._plan.agreement import agree
from shardsync._plan.axis import Axis
from shardsync._plan.collective import Request, plan_collective
from shardsync_kernels import Slot

from .oracle import data, hosts

WORLDS = pytest.mark.parametrize(
    "world", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (2, 3, 4)]
)


CPU = torch.device("cpu")
SMALL = [Slot((7, 5), 0), Slot((3, 9, 2), 1), Slot((2,), 0)]
LARGE = [*SMALL, Slot((1001, 541), 0), Slot((96, 1024), 1)]
KINDS = pytest.mark.parametrize("gathers", [False, True], ids=["reduce_scatter", "all_reduce"])


class Case:
    def __init__(
        self, slots, gathers, dtype=torch.float32, summed=None, on="aabb", pool=None, **policy
    ):
        policy = ReducePolicy(**{"transport": "group", **policy})
        self.slots = [slot._replace(dim=None) for slot in slots] if gathers else slots
        self.dtype, self.axis = dtype, Axis("dp", dist.group.WORLD, CPU)
        with hosts(*on):
            agree([self.axis], [])
        op, self.world = "all-reduce" if gathers else "reduce-scatter", self.axis.size
        request = Request(self.axis, self.slots, op, dtype, summed or dtype, self.world)
        self.plan, self.pool = plan_collective(policy, request), pool or BufferPool(CPU)
        self.collective = Collective(self.plan, Resources(policy, self.pool, "test"))

    def inputs(self, rank):
        return [data(rank, i, self.dtype, slot.shape) for i, slot in enumerate(self.slots)]

    def run(self, inputs=None, start=None, dtype=torch.float32):
        shapes = [slot.shard_shape(self.world, self.axis.rank) for slot in self.slots]
        targets = [torch.full(shape, start or torch.nan, dtype=dtype) for shape in shapes]
        packed = self.collective.pack(inputs or self.inputs(self.axis.rank))
        self.collective.finish(packed, targets, [start is not None] * len(targets))
        return torch.cat([target.flatten() for target in targets])

    def expected(self):
        """The sum in rank order, in fp32."""
        shards = []
        for slot, terms in zip(self.slots, zip(*map(self.inputs, range(self.world)))):
            mean = sum(terms[1:], terms[0].float()) / self.world
            chunks = [mean] * self.world if slot.dim is None else mean.chunk(self.world, slot.dim)
            shards += chunks[self.axis.rank : self.axis.rank + 1]
        return torch.cat([shard.flatten() for shard in shards])

    def sent(self):
        dist.barrier()
        before = bytes_written()
        if before is None:
            pytest.skip("needs Linux's I/O counters")
        self.run()
        return bytes_written() - before
