"""What `all_reduce` keeps between calls, how large that gets, and when it ends."""

import gc
import math
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardsync
from shardsync import ReducePolicy
from shardsync._all_reduce import communicator, memory
from shardsync._comm import registry
from shardsync._comm.shared_memory import SharedMemory
from shardsync._demo import meters
from shardsync._reduce.spans import divide
from shardsync._torch import capture
from shardsync_kernels import Layout
from tests.support.pool import COLLECTIVE_TIMEOUT as TIMEOUT
from tests.support.sums import check, floats, small_buckets


def communicator_of(group):
    (found,) = registry._attached[group].values()
    return found


def leave(group):
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.ranks
def test_a_repeated_call_plans_nothing():
    make, policy = floats((30, 7), (), (5000,)), ReducePolicy(transport="group")
    check(make, reduce=policy)
    with mock.patch.object(Layout, "__init__", side_effect=AssertionError("it plans")):
        with meters.Collectives() as seen:
            check(floats((30, 7), (), (5000,), step=1), reduce=ReducePolicy(transport="group"))
        with pytest.raises(AssertionError, match="it plans"):
            check(floats((30, 7), (), (5001,)), reduce=policy)
    assert not any("gather" in call for call in seen.calls)
    assert sum(call.startswith("alltoall") for call in seen.calls) <= 2


@pytest.mark.ranks
def test_a_new_list_cannot_be_captured():
    check(floats((5,)))
    with (
        mock.patch.object(capture, "capturing", lambda: True),
        pytest.raises(RuntimeError, match="eagerly first"),
    ):
        shardsync.all_reduce(torch.ones(12345))


@pytest.mark.ranks
def test_what_it_keeps_is_bounded_however_many_lists_there_are():
    group, plans, views = dist.new_group(), [], []
    with mock.patch.object(communicator, "KNOWN_CALLS", 4):
        for size in range(1, 14):
            check(floats((8 * size,)), group=group, reduce=ReducePolicy(seed=size))
            check(floats((3,)), group=group)
            kept = communicator_of(group)
            lanes = [lane for peers in kept._pool.peers.values() for lane in peers.lanes.values()]
            plans.append(len(kept._plans))
            views.append(sum(len(lane._views) for lane in lanes))
    assert max(plans) == 4 and max(views) <= 2 * (4 + 1)
    leave(group)


class Allocations(TorchDispatchMode):
    """The most bytes that tensors made inside it have held at once."""

    def __init__(self, known):
        super().__init__()
        self.live, self.peak = {tensor.untyped_storage()._cdata: 0 for tensor in known}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if (
                isinstance(leaf, torch.Tensor)
                and (s := leaf.untyped_storage())._cdata not in self.live
            ):
                self.live[s._cdata] = s.nbytes()
                weakref.finalize(s, self.live.pop, s._cdata)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


LISTS = {
    "one large tensor": lambda: [torch.ones(2000, 2000)],
    "a strided one": lambda: [torch.ones(2000, 2000).t()],
    "a long list": lambda: [torch.ones(40_000) for _ in range(100)],
    "integers": lambda: [torch.ones(2000, 2000, dtype=torch.int16).t()],
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("policy", [{}, {"transport": "group"}, {"wire": "int8"}], ids=str)
@pytest.mark.parametrize("name", LISTS)
def test_buffers_stay_a_few_buckets_large(name, policy):
    group, tensors, bucket = dist.new_group(), LISTS[name](), 2**20
    mapping = mock.patch.object(SharedMemory, "map", autospec=True, side_effect=SharedMemory.map)
    with small_buckets(bucket), mapping as mapped, Allocations(tensors) as made:
        shardsync.all_reduce(tensors, group=group, reduce=ReducePolicy(**policy))
    assert all(tensor.sub(2).abs().max() < 0.05 for tensor in tensors)
    assert 0 < made.peak <= 5 * bucket  # of 16, with both ranks' two buffers in shared memory
    assert all(call.args[1] <= bucket for call in mapped.call_args_list)
    leave(group)


def test_buckets_cover_each_tensor_once_and_count_padding():
    generator = random.Random(0)
    for _ in range(200):
        sizes = [generator.choice([0, 1, 511, 512, generator.randrange(9000)]) for _ in range(9)]
        reached = [0] * len(sizes)
        for spans in divide(sizes, 2048):
            assert sum(math.ceil((stop - start) / 512) for _, start, stop in spans) <= 4
            for number, start, stop in spans:
                assert start == reached[number] and start % 512 == 0
                reached[number] = stop
        assert reached == sizes


def test_any_range_of_a_strided_tensor_is_copied_in_a_few_blocks():
    tensor = torch.arange(60).view(5, 3, 4).permute(2, 0, 1)
    for start in range(60):
        for stop in range(start + 1, 61):
            flat = torch.empty(stop - start, dtype=torch.int64)
            blocks = [copy.copy_(block) for block, copy in memory._blocks(tensor, start, flat)]
            assert torch.equal(flat, tensor.flatten()[start:stop]) and len(blocks) <= 5


@pytest.mark.ranks
def test_subgroups_need_only_their_members():
    members = [[0, 1, 3], [1, 2], [2]]
    for group, ranks in [(dist.new_group(ranks), ranks) for ranks in members]:
        if dist.get_rank() in ranks:
            check(floats((9,), (3000,)), ReduceOp.AVG, group)
            assert shardsync.all_reduce(torch.ones(2), group=group, async_op=True).wait()
        elif dist.get_rank() == 0:
            with pytest.warns(UserWarning, match="not in `group`"):
                assert shardsync.all_reduce(torch.ones(2), group=group, async_op=True) is None
    check(floats((9,), (3000,)))


@pytest.mark.ranks
def test_it_ends_with_its_group():
    counts = []
    for _ in range(4):
        group = dist.new_group()
        check(floats((9,)), group=group)
        kept = weakref.ref(communicator_of(group))
        leave(group)
        with pytest.raises(ValueError, match="destroyed"):
            shardsync.all_reduce(torch.ones(9), group=group)
        del group
        gc.collect()
        assert kept() is None
        counts.append(len(dist.distributed_c10d._world.pg_map))
    assert counts[-1] <= counts[1]


@pytest.mark.ranks(3, fresh=True)
def test_a_new_default_group_after_the_first_is_destroyed(tmp_path):
    check(floats((9,), (3000,)))
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="init_process_group"):
        shardsync.all_reduce(torch.ones(9))
    if rank > 0:  # a smaller job, in which the ranks have other numbers
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=2 - rank, world_size=2, timeout=TIMEOUT)
        check(floats((9,), (3000,)))
        dist.barrier()
