"""Calls of `all_reduce` that are wrong on one rank, or that differ between ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import ReduceOp

import shardsync
from shardsync import ReducePolicy
from tests.support.oracle import data, hosts, in_forked_child, reductions
from tests.support.sums import check, floats

pytestmark = pytest.mark.ranks


def test_bad_arguments_change_nothing_and_send_nothing():
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    good = data()
    cases = [
        (ValueError, "op must be .*MAX", {"op": ReduceOp.MAX}),
        (ValueError, "op must be .*PRODUCT", {"op": ReduceOp(ReduceOp.PRODUCT)}),
        (TypeError, "op must be", {"op": "sum"}),
        (TypeError, "op must be", {"op": dist.group.WORLD}),
        (TypeError, "group must be", {"group": [0, 1]}),
        (TypeError, "async_op must be", {"async_op": "yes"}),
        (TypeError, "reduce=None", {"reduce": None}),
        (ValueError, "watch=False", {"reduce": ReducePolicy(watch=True)}),
        (ValueError, "accumulate='local'", {"reduce": ReducePolicy(accumulate="host")}),
        (TypeError, "tensors must be", {"tensors": 3.0}),
        (TypeError, "cannot hold a mean", {"tensors": [good, good.long()], "op": ReduceOp.AVG}),
    ]
    cases += [
        (error, rf"tensors\[1\] .*{text}", {"tensors": [good, bad], "async_op": async_op})
        for async_op in (False, True)
        for error, text, bad in [
            (TypeError, "sparse.*to_dense", torch.eye(2).to_sparse()),
            (TypeError, "nested", nested),
            (TypeError, "not NoneType", None),
            (TypeError, "cannot sum", good.to(torch.float8_e4m3fn)),
            (ValueError, "no memory", torch.ones(2, device="meta")),
            (ValueError, "no memory", FakeTensorMode().from_tensor(torch.ones(2))),
            (ValueError, "no memory", freed),
        ]
    ]

    def call_each():
        for error, text, arguments in cases:
            with pytest.raises(error, match=text):
                shardsync.all_reduce(**{"tensors": good, **arguments})

    if dist.get_rank() == 1:  # alone, so a message from here would put the ranks out of step
        assert reductions(call_each) == []
    assert torch.equal(good, data())
    check(floats((5,)), ReduceOp(ReduceOp.AVG))


def usual():
    return {"tensors": [data(), data(shape=(300_000,))]}


DIFFERENCES = {
    r"shape \(4, 6\), rank 2 has .*\(6, 4\)": lambda a, b: {"tensors": [a.t(), b]},
    r"shape \(300000,\), rank 2 has .*\(9,\)": lambda a, b: {"tensors": [a, b[:9]]},
    "float32.*rank 2 has .*int32": lambda a, b: {"tensors": [a.int(), b]},
    r"tensors\[1\].*rank 2 has no more tensors": lambda a, b: {"tensors": [a]},
    r"tensors\[0\].*rank 2 has no more tensors": lambda a, b: {"tensors": []},
    "op=SUM, rank 2 has op=AVG": lambda a, b: {"tensors": [a, b], "op": ReduceOp.AVG},
    "rank 2 has .*int8": lambda a, b: {"tensors": [a, b], "reduce": ReducePolicy(wire="int8")},
}


@pytest.mark.parametrize("layout", ["aaaa", "abcd"])
@pytest.mark.parametrize("known", ["neither", "the usual one", "the odd one", "both"])
def test_calls_that_differ_raise_on_every_rank_whichever_are_known(known, layout):
    with hosts(*layout):
        group = dist.new_group()
        if known in ("the usual one", "both"):
            shardsync.all_reduce(**usual(), group=group)
        for number, (text, change) in enumerate(DIFFERENCES.items()):
            if known in ("the odd one", "both"):
                shardsync.all_reduce(**change(*usual()["tensors"]), group=group)
            call = change(*usual()["tensors"]) if dist.get_rank() == 2 else usual()
            before = [tensor.clone() for tensor in call["tensors"]]
            with pytest.raises(RuntimeError, match=f"differ. Where rank 0 has .*{text}"):
                shardsync.all_reduce(**call, group=group, async_op=number % 2 == 0).wait()
            assert all(map(torch.equal, call["tensors"], before))
    check(floats((4, 6), (300_000,)), group=group)
    dist.barrier()
    dist.destroy_process_group(group)


def test_a_policy_that_the_hosts_cannot_serve_changes_nothing():
    tensors = [torch.ones(3, dtype=torch.int64), data()]
    with hosts(*"aaab"):
        group = dist.new_group()
        with pytest.raises(ValueError, match="same number of ranks on every host"):
            shardsync.all_reduce(tensors, group=group, reduce=ReducePolicy("two_level"))
    assert tensors[0].tolist() == [1, 1, 1] and torch.equal(tensors[1], data())
    check(floats((5,)), group=group)
    dist.barrier()
    dist.destroy_process_group(group)


def test_a_forked_child_is_refused():
    def call():
        with pytest.raises(RuntimeError, match="forked"):
            shardsync.all_reduce(torch.ones(5))

    check(floats((5,)))
    assert in_forked_child(call) == 0
    check(floats((5,)))


@pytest.mark.slow
@pytest.mark.ranks(2, dying=1, fresh=True)
def test_wait_raises_when_a_peer_has_died():
    check(floats((5,)))
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    handle = shardsync.all_reduce(torch.ones(5), async_op=True)
    with pytest.raises(RuntimeError, match=r"(?i)connection"):
        handle.wait()
    assert handle.is_completed() and not handle.is_success()
