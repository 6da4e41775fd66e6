"""`all_reduce` beside training, and inside its hooks."""

import contextlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp

import shardsync
from shardsync import ReducePolicy
from tests.support.oracle import (
    WITH_DDP,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    parallelise,
    shard,
    twins,
    whole,
)
from tests.support.pool import mesh
from tests.support.streams import StreamCheck, no_host_synchronisation
from tests.support.sums import assert_sums, check, floats

pytestmark = pytest.mark.ranks


def test_the_handle_is_like_torchs():
    make = floats((5,), (2, 3))
    check(make)  # a group's first call waits for all its ranks
    tensors, rank = make(dist.get_rank()), dist.get_rank()
    if rank == 0:  # the others are held at the barrier, so this call cannot end before it
        handle = shardsync.all_reduce(tensors, async_op=True)
        assert not handle.is_completed() and not handle.get_future().done()
        with pytest.raises(RuntimeError, match="within timeout"):
            handle.wait(timedelta(milliseconds=10))
    dist.barrier()
    if rank != 0:
        handle = shardsync.all_reduce(tensors, async_op=True)
    assert isinstance(handle, dist.Work)
    assert_sums(handle.get_future().then(lambda done: done.value()).wait(), make)
    assert handle.wait() is True and handle.wait(timedelta(0)) and handle.is_completed()
    assert handle.is_success() and handle.exception() is None
    assert all(got is given for got, given in zip(handle.result(), tensors, strict=True))


def test_calls_run_in_order_whether_or_not_anyone_waits():
    tensor = data().t()
    handles = [shardsync.all_reduce(tensor, async_op=True) for _ in range(3)]
    del handles[1]
    shardsync.all_reduce(tensor)
    assert all(handle.is_completed() for handle in handles)
    assert_sums([tensor.t() / 4**3], floats((4, 6)))


def test_a_failure_reaches_the_future():
    handle = shardsync.all_reduce(torch.ones(1 + dist.get_rank()), async_op=True)
    with pytest.raises(RuntimeError, match="differ"):
        handle.get_future().wait()
    assert not handle.is_success() and "differ" in str(handle.exception())


def test_a_call_from_a_callback_raises_and_does_not_hang():
    check(floats((5,)))
    if dist.get_rank() == 0:
        future = shardsync.all_reduce(torch.ones(5), async_op=True).get_future()
        future = future.then(lambda done: shardsync.all_reduce(done.value()))
        dist.barrier()
        with pytest.raises(RuntimeError, match="from a callback"):
            future.wait()
    else:
        dist.barrier()
        shardsync.all_reduce(torch.ones(5))


@pytest.mark.parametrize("transport", ["auto", "group"])
@pytest.mark.parametrize("how", WITH_DDP)
def test_beside_training_on_the_same_group(how, transport):
    policy, (model, single) = ReducePolicy(transport=transport), twins(Net())
    wrapped, make = parallelise(how, model, reduce=policy), floats((400, 800), (7,))
    for step in range(3):
        tensors, count = make(dist.get_rank()), torch.ones(())
        # After the first call, ranks may even place it differently among their other collectives.
        late = step > 0 and dist.get_rank() % 2
        handle = None if late else shardsync.all_reduce(tensors, async_op=True, reduce=policy)
        backward(wrapped, single, step)
        dist.all_reduce(count)
        (handle or shardsync.all_reduce(tensors, async_op=True, reduce=policy)).wait()
        assert count == 4
        assert_sums(tensors, make)
    assert_grads(model, single)


@pytest.mark.parametrize(("wire", "tolerance"), [("exact", 1e-5), ("int8", 3e-2)])
@pytest.mark.parametrize("reduce", [None, "shardsync"])
def test_inside_fsdp2s_all_reduce_hook(reduce, wire, tolerance):
    grid, (model, single) = mesh(replicate=2, shard=2), twins(Net())
    group, policy = grid.get_group("replicate"), ReducePolicy(wire=wire)
    shard(model, grid["shard"], reduce=reduce and shardsync)
    for module in (*model.layers, model):
        module.set_all_reduce_hook(
            lambda flat: shardsync.all_reduce(flat, ReduceOp.AVG, group, reduce=policy)
        )
    for step in range(2):
        backward(model, single, step)
    # The hook's flat tensor has one scale for several of these tiny parameters.
    got, want = (
        torch.cat([whole(p.grad).flatten() for p in m.parameters()]) for m in (model, single)
    )
    assert_near(got, want, tolerance)


def test_as_a_communication_hook_of_stock_ddp():
    def hook(state, bucket):
        handle = shardsync.all_reduce(bucket.buffer(), ReduceOp.AVG, async_op=True)
        return handle.get_future().then(lambda done: done.value()[0])

    model, single = twins(Net())
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=3e-4)
    ddp.register_comm_hook(None, hook)
    for step in range(3):
        backward(ddp, single, step)
    assert_grads(model, single)


@pytest.mark.slow
def test_inside_a_compiled_function():
    @torch.compile(backend="eager")
    def doubled_sum(x):
        x = x * 2
        shardsync.all_reduce(x)
        return x + 0

    assert_sums([doubled_sum(data()) / 2], floats((4, 6)))


@pytest.mark.slow
@pytest.mark.parametrize("policy", [{}, {"algorithm": "native"}, {"wire": "int8"}], ids=str)
@pytest.mark.parametrize("waits", [True, False])
def test_on_streams_a_repeated_call_has_no_race_and_never_blocks_the_host(policy, waits):
    group, policy = dist.new_group(), ReducePolicy(**policy)
    with StreamCheck().recording() as streams:
        for step in range(3):
            tensors = [data() + 0, data().t() * 2, data().long()]
            with no_host_synchronisation() if step else contextlib.nullcontext():
                shardsync.all_reduce(tensors, group=group, reduce=policy)
                handle = shardsync.all_reduce(tensors, group=group, async_op=True, reduce=policy)
                assert not waits or handle.wait()
            tensors[0].add_(1)
    assert bool(streams.races) != waits  # so the check can fail
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.slow
def test_on_streams_a_rank_that_knows_its_list_leaves_the_check_to_the_device():
    group, odd = dist.new_group(), dist.get_rank() == 2
    with StreamCheck().recording():
        shardsync.all_reduce(torch.ones(3), group=group)
        # The CPU's assertion raises at once. A GPU's stops the stream before any data is sent.
        with pytest.raises(RuntimeError, match="differ. " + ("Rank 0's is not" if odd else "Pass")):
            shardsync.all_reduce(torch.ones(3 + odd), group=group)
        with pytest.raises(RuntimeError, match=r"rank 2 has .*\(6,\)"):
            shardsync.all_reduce(torch.ones(5 + odd), group=group)
    dist.barrier()
    dist.destroy_process_group(group)
