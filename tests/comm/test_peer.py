"""The transport over peer memory: its bits, its races, and how it fails."""

import contextlib
import copy
import errno
import gc
import itertools
import os
import random
import resource
import signal
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import shardsync
from shardsync import ReducePolicy
from shardsync._comm import peer, shared_memory
from shardsync._comm.symmetric_memory import SymmetricMemory
from shardsync._plan.axis import Axis
from shardsync._torch import c10d, symmetric
from shardsync._torch.tensors import local_of
from shardsync_kernels import Slot
from tests.support.collectives import CPU, KINDS, LARGE, SMALL, WORLDS, Case
from tests.support.handover import Handover, from_local, placed
from tests.support.interpreter import quick_interpreter
from tests.support.oracle import (
    BF16,
    FRONT_ENDS,
    Net,
    assert_grads,
    backward,
    data,
    hosts,
    parallelise,
    twins,
)
from tests.support.pool import mesh

pytestmark = [
    pytest.mark.ranks,
    pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux"),
]
PEER = ReducePolicy(transport="peer")
ALL_FRONT_ENDS = pytest.mark.parametrize("how", [*FRONT_ENDS, "ddp_hook"])


def wrap(how, model, policy):
    if how != "ddp_hook":
        return parallelise(how, model, reduce=policy)
    ddp = nn.parallel.DistributedDataParallel(model)
    ddp.register_comm_hook(shardsync.HookState(None, policy), shardsync.ddp_hook)
    return ddp


def transfers(model):
    return [each for bucket in shardsync.explain(model).buckets for each in bucket.transfers]


def assert_same_bits_as_group(slots, gathers, on, kernels="auto", **policy):
    ours = Case(
        slots,
        gathers,
        torch.bfloat16,
        torch.float32,
        on,
        transport="peer",
        kernels=kernels,
        **policy,
    )
    theirs = Case(slots, gathers, torch.bfloat16, torch.float32, on, kernels="torch", **policy)
    for start in (None, 3, None):
        assert torch.equal(ours.run(start=start), theirs.run(start=start))
    assert ours.collective.choices[0].name == "peer"


@KINDS
@WORLDS
@pytest.mark.parametrize("wire", ["exact", "int4", "hadamard2"])
@pytest.mark.slow
def test_the_bits_are_the_groups(gathers, world, wire):
    for slots, kernels in itertools.product((SMALL, LARGE), ("numba", "torch")):
        assert_same_bits_as_group(slots, gathers, "aaaa", kernels, wire=wire)


@KINDS
@pytest.mark.parametrize("wire", ["exact", "int8", "hadamard4"])
@pytest.mark.slow
def test_the_inner_hop_of_two_levels(gathers, wire):
    assert_same_bits_as_group(LARGE, gathers, "abba", wire=wire)


@KINDS
@pytest.mark.ranks(3)
@pytest.mark.slow
def test_the_triton_kernels_read_other_processes_memory(gathers):
    if not pytest.importorskip("shardsync_kernels.triton_ops").INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    with quick_interpreter(), mock.patch("shardsync._plan.collective.ONE_SHOT_BYTES", 0):
        assert_same_bits_as_group([*SMALL, Slot((90, 77), 1)], gathers, "aaa", "triton")


@KINDS
def test_no_gradient_goes_through_a_socket_or_a_receive_buffer(gathers):
    case = Case(LARGE, gathers, on="aaaa", transport="auto")
    case.run()
    assert case.sent() < 1000 and not case.pool.free


@ALL_FRONT_ENDS
@pytest.mark.parametrize("on", ["aaaa", "aabb"])
def test_every_front_end(how, on):
    found = {}
    for transport in ("peer", "group"):
        with hosts(*on), mock.patch.object(peer.PeerTransport, "release", autospec=True) as read:
            model, single = twins(Net())
            wrapped = wrap(how, model, ReducePolicy(transport=transport))
            for step in range(3):
                backward(wrapped, single, step)
        assert_grads(model, single)
        assert read.called == (transport == "peer")
        found[transport] = torch.cat([local_of(p.grad).flatten() for p in model.parameters()])
    assert torch.equal(found["peer"], found["group"])


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_tensor_parallel_sums_inside_a_host_and_data_parallel_ones_across(how):
    on = mesh(dp=2, tp=2)
    model = Handover(*(placed(torch.zeros(4, 6), on["tp"], p) for p in (Replicate(), Shard(0))))
    with hosts(*"aabb"):
        getattr(shardsync, how)(model, mesh=on["dp"], reduce=PEER)
        model(*[from_local(data(), on["tp"], Partial())] * 2).backward()
    for parameter in model.parameters():
        torch.testing.assert_close(parameter.grad.full_tensor(), sum(map(data, range(4))) / 2)
    found = [(each.axis, each.transport) for each in transfers(model)]
    assert found == [("tp", "peer"), ("dp", "group"), ("tp", "peer")]


# Races


@contextlib.contextmanager
def random_delays():
    """Each rank dawdles at random before it packs, publishes or reads, and after it has read."""
    rng = random.Random(dist.get_rank())

    def dawdling(name):
        def method(self, *args):
            time.sleep(rng.choice([0, 0, 0, 0.003]))
            result = original(self, *args)
            time.sleep(rng.choice([0, 0, 0, 0.003]))
            return result

        original = getattr(peer.PeerTransport, name)
        return method

    names = ["allocate", "exchange", "gather", "release"]
    with mock.patch.multiple(peer.PeerTransport, **{name: dawdling(name) for name in names}):
        yield


def wrong_results_under_stress(sabotage=contextlib.nullcontext):
    """Steps of five buckets, which share their buffers and at first outgrow them."""
    cases, wrong = [], torch.zeros(1)
    with mock.patch("shardsync._plan.collective.ONE_SHOT_BYTES", 4000):
        for size, gathers in zip((8, 100, 1000, 3000, 5000), itertools.cycle([False, True])):
            pool = cases[0].pool if cases else None
            cases.append(Case([Slot((size,), 0)], gathers, on="aaaa", transport="peer", pool=pool))
    with random_delays():
        for step in range(12):
            with sabotage() if step else contextlib.nullcontext():
                for number, case in enumerate(cases):
                    value = 16.0 * step + number
                    got = case.run([torch.full(case.slots[0].shape, value + 2 * case.axis.rank)])
                    wrong += not (got == value + case.world - 1).all()
    dist.all_reduce(wrong)
    return int(wrong)


@pytest.mark.parametrize("world", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (3, 4)])
@pytest.mark.slow
def test_random_delays_an_odd_number_of_buckets_and_growing_buckets(world):
    assert wrong_results_under_stress() == 0


def test_without_its_barrier_the_results_are_wrong():
    def sabotage():
        return mock.patch.object(shared_memory.SharedMemory, "barrier", lambda *_: None)

    assert wrong_results_under_stress(sabotage) > 0


def test_with_one_buffer_the_results_are_wrong():
    def publish(self, *args):
        views, self._turn = original(self, *args), 1 - self._turn
        return views

    original = peer.DoubleBuffer.publish
    assert wrong_results_under_stress(
        lambda: mock.patch.object(peer.DoubleBuffer, "publish", publish)
    )


def test_ranks_that_reduce_different_buckets_all_raise():
    first = Case([Slot((8,), 0, "first")], False, on="aaaa", transport="peer")
    second = Case([Slot((8,), 0, "second")], False, on="aaaa", transport="peer", pool=first.pool)
    first.run(), second.run()
    with pytest.raises(RuntimeError, match="different buckets"):
        (second if dist.get_rank() == 2 else first).run()
    assert torch.equal(first.run(), first.expected())


# Peers that stall or die


@pytest.mark.ranks(3)
@pytest.mark.parametrize("how", FRONT_ENDS)
def test_a_stalled_peer_raises_within_the_groups_timeout(how):
    model = parallelise(how, Net(layers=0), reduce=PEER)
    model(data()).backward()
    loss = model(data())
    with mock.patch.object(c10d, "timeout_of", lambda *_: timedelta(seconds=0.3)):
        if dist.get_rank() == 2:
            dist.barrier()  # which the others enter only once they have given up
        with pytest.raises(RuntimeError, match=r"after 0.3 s waiting for rank|lost its connection"):
            loss.backward()
        if dist.get_rank() != 2:
            dist.barrier()


def test_the_timeout_is_the_groups():
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=17))
    assert shared_memory.SharedMemory(Axis("dp", group, CPU, "timed"))._timeout() == 17


@pytest.mark.slow
@pytest.mark.ranks(2, dying=1)
def test_a_killed_peer_raises_at_once_and_leaves_no_file():
    before = set(os.listdir("/dev/shm"))
    case = Case(LARGE, False, on="aa", transport="peer")
    case.run()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="lost its connection to rank 1"):
        case.run()
    assert set(os.listdir("/dev/shm")) <= before


def segments():
    return Path("/proc/self/maps").read_text().count("memfd:shardsync")


@ALL_FRONT_ENDS
def test_segments_have_no_name_and_go_with_their_model(how):
    gc.collect()
    before, model = segments(), wrap(how, Net(), PEER)
    for _ in range(2):
        model(data()).backward()
    assert segments() == before + 2 * 4
    del model
    deadline = time.monotonic() + 5  # the worker thread may still be leaving the last bucket
    while segments() != before and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert segments() == before


def test_the_buffers_of_ddps_first_step_are_not_kept():
    ddp = nn.parallel.DistributedDataParallel(Net(layers=4, hidden=2**15), bucket_cap_mb=1)
    state = shardsync.HookState(None, PEER)
    ddp.register_comm_hook(state, shardsync.ddp_hook)
    held = []
    for _ in range(3):
        ddp(data()).backward()
        reducer = state._sender._reducer
        lane = peer.peers_of(reducer._resources.pool, reducer.axis).lane("data")
        held.append(lane._capacity)
    assert held[2] < held[0] / 3


# When it is not available


@contextlib.contextmanager
def fault_on_rank_3(fault):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def private(files, nbytes):
        return torch.zeros(nbytes, dtype=torch.uint8)

    patch = {
        "No space left": mock.patch.object(os, "posix_fallocate", full),
        "another machine": mock.patch("socket.socket.connect_ex", lambda *_: errno.ECONNREFUSED),
        "another user": mock.patch.object(os, "geteuid", lambda: 54321),
        "cannot be read": mock.patch.object(shared_memory, "_mapped", private),
        "Linux only": mock.patch.object(shared_memory, "sys", mock.Mock(platform="darwin")),
    }[fault]
    with patch if dist.get_rank() == 3 else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize(
    "fault", ["No space left", "another machine", "another user", "cannot be read", "Linux only"]
)
def test_auto_falls_back_and_says_why(how, fault):
    model, single = twins(Net())
    with fault_on_rank_3(fault):
        backward(parallelise(how, model), single)
    assert_grads(model, single)
    assert all(t.transport == "group" and fault in t.transport_reason for t in transfers(model))
    assert fault in str(shardsync.explain(model))


@ALL_FRONT_ENDS
@pytest.mark.parametrize("on", ["aaaa", "aabb"])
def test_peer_raises_on_every_rank_also_of_other_hosts(how, on):
    error = pytest.raises(RuntimeError, match=r"rank 3: .*No space left.*transport='auto'")
    with hosts(*on), fault_on_rank_3("No space left"), error:
        model = wrap(how, Net(), PEER)
        model(data()).backward()


@ALL_FRONT_ENDS
@pytest.mark.parametrize(("on", "cause"), [("abcd", "share a host"), ("aaab", "same number")])
def test_peer_is_refused_where_it_cannot_serve(how, on, cause):
    with hosts(*on), pytest.raises((ValueError, RuntimeError), match=f"transport='peer'.*{cause}"):
        model = wrap(how, Net(), PEER)
        model(data()).backward()


def test_a_bucket_that_outgrows_the_memory_falls_back_alone():
    small = Case(SMALL, False, on="aaaa", transport="auto")
    large = Case(LARGE, False, on="aaaa", transport="auto", pool=small.pool)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20 if dist.get_rank() else limits[0], limits[1]))
    try:
        for case in (small, large, small, large):
            assert torch.equal(case.run(), case.expected())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [case.collective.choices[0].name for case in (small, large)] == ["peer", "group"]
    assert "rank 1: [Errno 27] File too large" in large.collective.choices[0].reason


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_it_is_the_default_and_explain_says_so(how):
    model, single = twins(Net(hidden=4096))
    backward(parallelise(how, model), single)
    assert_grads(model, single)
    assert {(t.transport, t.transport_reason) for t in transfers(model)} == {
        ("peer", "the ranks share a host")
    }


# The GPU's side, with shared memory standing in for symmetric memory


@contextlib.contextmanager
def stand_in_for_symmetric_memory():
    def rendezvous(own, group):
        return shared_memory.SharedMemory(Axis("any", group, CPU)).map(len(own))

    with (
        mock.patch.object(peer, "memory_type", lambda device: SymmetricMemory),
        mock.patch.object(SymmetricMemory, "rendezvous_count", 0),
        mock.patch.object(symmetric, "empty", lambda size, _: torch.empty(size, dtype=torch.uint8)),
        mock.patch.object(symmetric, "rendezvous", rendezvous),
    ):
        yield


def test_a_collective_serves_as_the_barrier():
    with stand_in_for_symmetric_memory():
        assert wrong_results_under_stress() == 0


def test_ranks_that_have_met_unequally_often_do_not_try_again():
    with stand_in_for_symmetric_memory():
        SymmetricMemory.rendezvous_count = dist.get_rank() % 2
        with pytest.raises(RuntimeError, match="more often than others"):
            Case(SMALL, False, on="aaaa", transport="peer").run()


def test_torchs_own_symmetric_memory_fails_its_probe_cleanly_on_the_cpu():
    case = Case(SMALL, False, on="aaaa", transport="auto")
    with mock.patch.object(peer, "memory_type", lambda device: SymmetricMemory):
        assert torch.equal(case.run(), case.expected())
    assert "not available: rank 0" in case.collective.choices[0].reason


@pytest.mark.parametrize("how", [*FRONT_ENDS, "ddp_hook"])
def test_memory_that_cannot_be_freed_is_mapped_once(how):
    """Buckets grow toward the root, accumulation widens them, and `replicate` and DDP reorder."""
    model = Net(layers=3)
    model.layers[2] = nn.Sequential(nn.Linear(6, 90), nn.Linear(90, 6))
    single = copy.deepcopy(model).double()
    with stand_in_for_symmetric_memory():
        if how == "fully_shard":
            wrapped = parallelise(how, model, reduce=PEER, mp_policy=BF16)
        else:
            wrapped = wrap(how, model, PEER)
        for step in range(4):
            with shardsync.no_sync(wrapped) if step == 2 else contextlib.nullcontext():
                backward(wrapped, single, step)
        # Under fully_shard the few flags by which ranks compare their microbatches have a lane too.
        assert SymmetricMemory.rendezvous_count == (4 if how == "fully_shard" else 2)
    assert_grads(model, single, 3e-2)


def test_roots_on_one_group_share_their_buffers_and_sockets():
    def used(roots):
        gc.collect()
        model, single = twins(Net(layers=roots))
        for module in (*model.layers, model.out):
            shardsync.fully_shard(module, mesh=mesh(dp=4), reduce=PEER)
        backward(model, single)
        assert_grads(model, single)
        return segments(), len(os.listdir("/proc/self/fd"))

    assert used(1) == used(8)


def test_buffers_are_shared_only_if_every_rank_still_has_them():
    """Ranks collect a dropped model at different times."""
    old = parallelise("fully_shard", Net(), reduce=PEER)
    old(data()).backward()
    old = old if dist.get_rank() == 2 else None
    gc.collect()
    model, single = twins(Net(hidden=40))
    backward(parallelise("fully_shard", model, reduce=PEER), single)
    assert_grads(model, single)
