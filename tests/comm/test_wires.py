"""The rotated wires under each front end, and which hops a narrow wire narrows."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardsync
from shardsync import ReducePolicy
from shardsync._comm.transport import GroupTransport
from shardsync._plan.agreement import agree
from shardsync._plan.axis import Axis
from shardsync_kernels import Wire
from tests.support.collectives import CPU, LARGE, Case
from tests.support.handover import Handover
from tests.support.oracle import (
    BF16,
    FRONT_ENDS,
    WITH_DDP,
    Experts,
    Net,
    assert_equal_everywhere,
    assert_grads,
    assert_near,
    backward,
    data,
    hosts,
    parallelise,
    shard,
    twins,
    whole,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks

ERROR = {"hadamard8": 0.007, "hadamard4": 0.12, "hadamard2": 0.58}  # of one coding


@pytest.mark.parametrize("how", WITH_DDP)
@pytest.mark.parametrize("wire", ERROR)
def test_untouched_rows_of_a_table_stay_zero_and_replicas_equal(how, wire):
    """The table lies between parameters of odd sizes, and is large enough to be coded twice."""
    shapes = [(37,), (1500, 64), (5,)]
    model = Handover(*map(torch.zeros, shapes))
    policy = ReducePolicy(wire=wire)
    if how == "ddp":  # with all three in one bucket
        wrapped = shardsync.attach(nn.parallel.DistributedDataParallel(model), reduce=policy)
    else:
        wrapped = getattr(shardsync, how)(model, mesh=mesh(dp=4), reduce=policy)
    touched = torch.arange(1500)[:, None] % 3 == 1
    by_rank = [[data(rank, shape=shape) for shape in shapes] for rank in range(4)]
    for gradients in by_rank:
        gradients[1] *= touched
    wrapped(*by_rank[dist.get_rank()]).backward()
    got = whole(model.p1.grad)
    assert torch.equal((got != 0).any(1, keepdim=True), touched)
    assert_near(got, sum(each[1] for each in by_rank) / 4, 2**0.5 * ERROR[wire])
    assert_equal_everywhere([whole(p.grad) for p in model.parameters()])


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_flags_ride_on_two_bits(how):
    model = Experts()
    parallelise(how, model, reduce=ReducePolicy(wire="hadamard2"))
    model(data(), int(dist.get_rank() == 3)).backward()
    assert [expert.weight.grad is not None for expert in model.experts] == [True, True, False]
    assert all(whole(p.grad).isfinite().all() for p in model.experts[:2].parameters())


@pytest.mark.parametrize("how", WITH_DDP)
def test_a_nan_arrives_and_is_blamed_on_its_parameter_and_rank(how):
    model = Handover(torch.zeros(70), torch.zeros(5), torch.zeros(3))
    wrapped = parallelise(how, model, reduce=ReducePolicy(wire="hadamard2", watch=True))
    gradients = [data(shape=p.shape) for p in model.parameters()]
    if dist.get_rank() == 2:
        gradients[1][4] = torch.nan
    wrapped(*gradients).backward()
    assert [bool(whole(p.grad).isfinite().all()) for p in model.parameters()] == [True, False, True]
    assert [*shardsync.find_nonfinite(wrapped).values()] == [[2]]


@pytest.mark.parametrize(("accumulate", "in_host"), [("local", "float32"), ("host", "bfloat16")])
def test_accumulation_in_bf16_across_hosts(accumulate, in_host):
    model, single = twins(Net())
    with hosts(*"aabb"):
        shard(model, reduce=ReducePolicy(wire="hadamard8", accumulate=accumulate), mp_policy=BF16)
        for step in range(3):
            model.set_requires_gradient_sync(step == 2)
            backward(model, single, step)
    assert shardsync.explain(model).buckets[0].transfers[0].wire == f"{in_host}, then hadamard8"
    assert_grads(model, single, 3e-2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wire", ERROR)
def test_two_ranks_code_an_all_reduce_once(wire):
    case = Case(LARGE, True, on="ab", wire=wire)
    got = case.run()
    assert_near(got, case.expected(), ERROR[wire])
    assert_equal_everywhere([got])
    assert case.sent() == pytest.approx(Wire.named(wire).nbytes(len(got)), rel=0.01)


@contextlib.contextmanager
def bytes_to_each_rank():
    """Counts what this rank's exchanges address to each other rank."""
    sent, exchange = Counter(), GroupTransport.exchange

    def counting(transport, rows, *buffer):
        ranks = transport._axis.ranks
        sent.update({rank: rows.nbytes // len(ranks) for rank in ranks if rank != dist.get_rank()})
        return exchange(transport, rows, *buffer)

    with mock.patch.object(GroupTransport, "exchange", counting):
        yield sent


@pytest.mark.parametrize("wire", ["bf16", "int8", "hadamard4"])
@pytest.mark.parametrize("layout", ["aabb", "abab", "abcd", "aaab", "aaaa"])
def test_hsdp_narrows_only_the_hops_between_hosts(layout, wire):
    """In "aaab", rank 0 shares a host with both its peers, and must learn of rank 3 from them."""
    model, rank, values = Handover(torch.zeros(512, 256)), dist.get_rank(), 512 * 256 // 2
    policy = ReducePolicy(wire=wire, transport="group")
    with hosts(*layout):
        shardsync.fully_shard(model, mesh=mesh(replicate=2, shard=2), reduce=policy)
        model(data(shape=(512, 256))).backward()
    model.zero_grad()
    with bytes_to_each_rank() as sent:
        model(data(shape=(512, 256))).backward()
    transfers = shardsync.explain(model).buckets[0].transfers
    for transfer, peer in zip(transfers, (rank ^ 1, rank ^ 2), strict=True):
        narrowed = layout[peer] != layout[rank] or layout == "aaaa"
        expected = Wire.named(wire) if narrowed else Wire(torch.float32)
        assert transfer.wire == str(expected)
        assert ("inside a host" in transfer.reason) != narrowed
        assert sent[peer] == transfer.bytes == pytest.approx(expected.nbytes(values), rel=0.02)
    want = sum(data(each, shape=(512, 256)) for each in range(4)) / 4
    assert_near(model.p0.grad, want, 2**0.5 * {"bf16": 4e-3, "int8": 1e-2, "hadamard4": 0.12}[wire])


def test_ranks_agree_on_hosts_when_their_axes_form_no_grid():
    """Only ranks 2 and 3 differ in host, and they meet on the last axis."""
    rank, pairs = dist.get_rank(), mesh(outer=2, inner=2)["inner"].get_group()
    first = Axis("first", dist.group.WORLD, CPU, "first", [0, 1, 2] if rank < 3 else [3])
    last = Axis("last", pairs, CPU)
    with hosts(*"aaab"):
        agree([first, last], [])
    assert first.model_spans_hosts
