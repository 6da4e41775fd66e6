"""Every algorithm on two to four ranks, below the front ends."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from shardsync import ReducePolicy
from shardsync._comm.algorithms import Collective, Resources
from shardsync._comm.buffers import BufferPool
from shardsync._comm.transport import GroupTransport
from shardsync._demo.meters import Collectives
from shardsync._plan import topology
from shardsync._plan.agreement import agree
from shardsync._plan.axis import Axis
from shardsync._reduce import tensor_reducer
from shardsync._reduce.tensor_reducer import TensorReducer
from shardsync_kernels import Slot
from tests.support.collectives import CPU, KINDS, LARGE, SMALL, WORLDS, Case
from tests.support.oracle import assert_near, data, everyones

pytestmark = pytest.mark.ranks


@contextlib.contextmanager
def bytes_leaving(on):
    """Counts what this rank's exchanges address to ranks on other hosts."""
    total, exchange = [0], GroupTransport.exchange

    def counting(transport, rows, *buffer):
        ranks = transport._axis.ranks
        away = [rank for rank in ranks if on[rank] != on[dist.get_rank()]]
        total[0] += len(away) * rows.nbytes // len(ranks)
        return exchange(transport, rows, *buffer)

    with mock.patch.object(GroupTransport, "exchange", counting):
        yield total


@KINDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("route", ["small", "large", "in batches"])
@WORLDS
def test_exchange_gives_the_bits_of_a_sum_in_rank_order(gathers, dtype, route, world):
    assert dist.get_world_size() == world
    with mock.patch.object(topology, "MAX_PEERS", world // 2 if route == "in batches" else 64):
        case = Case(SMALL if route == "small" else LARGE, gathers, dtype, torch.float32, "aaaa")
        assert torch.equal(case.run(), case.expected())
        assert torch.equal(case.run(start=3), case.expected() + 3)
        assert torch.equal(case.run(dtype=torch.bfloat16), case.expected().bfloat16())


@KINDS
@pytest.mark.parametrize("on", ["aa", "ab"])
@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [({"algorithm": "native"}, 1e-7), ({"algorithm": "two_level"}, 0), ({"wire": "int8"}, 2e-2)],
    ids=str,
)
@pytest.mark.ranks(2)
def test_the_other_algorithms_on_two_ranks(gathers, on, policy, tolerance):
    case = Case(LARGE, gathers, on=on, **policy)
    assert_near(case.run(start=1), case.expected() + 1, tolerance)


@KINDS
@pytest.mark.parametrize("algorithm", ["exchange", "native", "two_level"])
def test_two_buffers_serve_every_call(gathers, algorithm):
    case = Case(LARGE, gathers, algorithm=algorithm)
    case.run()
    kept = [storage.data_ptr() for storage in case.pool.free]
    case.run()
    assert 0 < len(kept) <= 2 and sorted(kept) == sorted(s.data_ptr() for s in case.pool.free)


def test_the_all_gather_that_nccl_would_use():
    for slots in (SMALL, LARGE):
        case = Case(slots, gathers=True, on="aaaa")
        case.axis.backend = "nccl"
        case.collective = Collective(
            case.plan, Resources(ReducePolicy(transport="group"), case.pool, "test")
        )
        with Collectives() as seen:
            assert torch.equal(case.run(), case.expected())
        assert "gather" in seen.calls[-1]


@KINDS
@pytest.mark.parametrize(
    ("algorithm", "on"),
    [("native", "aabb"), *(("two_level", on) for on in ("aabb", "abab", "abba", "aaaa", "abcd"))],
)
def test_other_algorithms(gathers, algorithm, on):
    case = Case(LARGE, gathers, torch.bfloat16, torch.float32, on, algorithm=algorithm)
    assert_near(case.run(start=1), case.expected() + 1, 1e-7)


@KINDS
@pytest.mark.parametrize("algorithm", ["exchange", "native", "two_level"])
def test_fp16_sums_do_not_overflow(gathers, algorithm):
    case = Case([Slot((64,), 0)], gathers, torch.float16, algorithm=algorithm)
    value = 30_000 if algorithm == "native" and not gathers else 60_000
    assert (case.run([torch.full((64,), value, dtype=torch.float16)]) == value).all()


class Posted(TorchDispatchMode):
    """Lists every call of the process group."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += [func.overloadpacket.__name__] * (func.namespace == "c10d")
        return func(*args, **(kwargs or {}))


@KINDS
def test_long_rows_cross_hosts_on_gloo_with_their_receives_posted_first(gathers):
    case = Case([Slot((1024, 256), None if gathers else 0)], gathers, on="abcd")
    with Posted() as seen:
        assert torch.equal(case.run(), case.expected())
    assert seen.calls == ["recv_"] * 3 * (1 + gathers) + ["send"] * 3 * (1 + gathers)


@KINDS
def test_two_level_makes_an_all_to_all_on_a_group_for_each_hop(gathers):
    case = Case(LARGE, gathers, on="abba", algorithm="two_level")
    as_on_nccl = mock.patch.object(GroupTransport, "_would_take_turns", lambda *_: False)
    near, far = (dist.get_process_group_ranks(hop.axis.group) for hop in case.plan.hops)
    assert near in ([0, 3], [1, 2]) and far in ([0, 1], [2, 3])
    with as_on_nccl, Collectives() as seen:
        case.run()
    assert seen.calls == ["alltoall_base_"] * (4 if gathers else 2)


def test_two_level_halves_the_bytes_between_hosts_of_two_ranks():
    slots, crossing = [Slot((256, 256), 0)], {}
    for algorithm in ("exchange", "two_level"):
        case = Case(slots, False, on="abba", algorithm=algorithm)
        with bytes_leaving("abba") as total:
            case.run()
        crossing[algorithm] = 2 * total[0]
        load = topology.Load(256 * 256, 4, 4)
        assert crossing[algorithm] == topology.link_bytes(algorithm, case.axis.hosts, load)
    assert crossing["exchange"] == 2 * crossing["two_level"]


@KINDS
@pytest.mark.parametrize(
    "policy",
    [
        *({"algorithm": a} for a in ("exchange", "native", "two_level")),
        {"on": "abcd", "wire": "int4"},
    ],
    ids=str,
)
def test_planned_bytes_are_the_bytes_sent(gathers, policy):
    case = Case(LARGE, gathers, **policy)
    assert case.sent() == pytest.approx(case.plan.bytes_sent, rel=0.01)


NARROW = pytest.mark.parametrize(
    ("wire", "saving", "limit"),
    [
        ("bf16", 1.9, 4e-3),
        ("int8", 3.7, 1.5e-2),
        ("int4", 7, 0.2),
        ("hadamard8", 3.8, 7e-3),
        ("hadamard4", 7.4, 0.12),
        ("hadamard2", 13.5, 0.58),  # the sockets' own headers count too
    ],
)


@KINDS
@NARROW
def test_narrow_wires(gathers, wire, saving, limit):
    slots = [Slot((512, 256), 0)]
    exact, case = (Case(slots, gathers, on="abcd", wire=each) for each in ("exact", wire))
    assert exact.sent() / case.sent() >= saving
    state = torch.get_rng_state()
    runs, want = torch.stack([case.run() for _ in range(16)]), case.expected()
    assert torch.equal(state, torch.get_rng_state())
    single, mean = (float((x - want).norm() / want.norm()) for x in (runs[0], runs.mean(0)))
    assert 0 < single <= limit * (2**0.5 if gathers else 1)
    assert mean == pytest.approx(single / 4, rel=0.1)
    if gathers:
        assert all(torch.equal(runs[0], theirs) for theirs in everyones(runs[0].clone()))


def test_noise_follows_the_seed_and_differs_by_rank():
    def run(seed, inputs=None):
        return Case(SMALL, True, on="abcd", wire="int4", seed=seed).run(inputs)

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))
    # With the same noise on every rank, the mean of equal inputs would be a whole number of steps.
    same = [torch.full(slot.shape, 0.5) for slot in SMALL]
    same[0][0, 0] = 7
    assert (run(1, same)[:35] % 1 != 0).any()


@KINDS
def test_two_level_narrows_only_the_hop_between_hosts(gathers):
    slots = [Slot((512, 256), 0)]
    one_host = Case(slots, gathers, on="aaaa", algorithm="two_level", wire="int8")
    assert torch.equal(one_host.run(), one_host.expected())
    case = Case(slots, gathers, algorithm="two_level", wire="int8")
    assert list(map(str, case.plan.wires)) == ["float32", "int8"]
    with bytes_leaving("aabb") as total:
        got = case.run()
    assert total[0] == (2 if gathers else 1) * 512 * 256 // 4 * 132 // 128
    assert_near(got, case.expected(), 1.5e-2 * 2**0.5)
    if gathers:
        assert all(torch.equal(got, theirs) for theirs in everyones(got))


@pytest.mark.parametrize("transport", ["group", "peer"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@WORLDS
def test_an_all_reduce_that_leaves_its_own_part_unpacked_gives_the_same_bits(
    world, dtype, transport
):
    """Rank 0's kernels cannot leave it out, and the ranks must meet all the same."""
    kernels = "auto" if dist.get_rank() else "torch"
    case = Case(LARGE, True, dtype, on="aaaa", transport=transport, kernels=kernels)
    want, tensors = case.run(dtype=dtype), case.inputs(dist.get_rank())
    packed = case.collective.pack(tensors, skippable=True)
    skipped = case.collective._kernels.name == "numba" and dtype != torch.float64
    assert (packed.unpacked is not None) == skipped
    case.collective.finish(packed, tensors, [False] * len(tensors))
    assert torch.equal(torch.cat([tensor.flatten() for tensor in tensors]), want)


@pytest.mark.parametrize("policy", [{}, {"transport": "group"}, {"algorithm": "native"}], ids=str)
@pytest.mark.parametrize("sizes", [[700_001], [0, 300_000, 1, 0, 450_000, 7], [3]], ids=str)
@pytest.mark.ranks(3)
def test_the_mean_of_a_list_goes_in_buckets_of_bounded_size(sizes, policy):
    axis, policy = Axis("dp", dist.group.WORLD, CPU), ReducePolicy(**policy)
    agree([axis], [])
    reducer = TensorReducer(axis, Resources(policy, BufferPool(CPU), "test"))
    for step in range(2):
        by_rank = [[data(r, step + n, shape=(n,)) for n in sizes] for r in range(3)]
        tensors = [each.clone() for each in by_rank[dist.get_rank()]]
        with mock.patch.object(tensor_reducer, "BUCKET_BYTES", 2**20):
            pieces = reducer.mean(tensors)
        for got, *terms in zip(tensors, *by_rank):
            torch.testing.assert_close(got, sum(terms) / 3)
    largest = max(4 * sum(stop - start for _, start, stop in piece.spans) for piece in pieces)
    assert pieces[0].native or largest <= 2**20 + 4096
