"""`set_manual_backward_finalization` and `finalize_backward`."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardsync
from shardsync._fsdp.microbatches import MicrobatchPoll
from tests.support.oracle import (
    BF16,
    TORCH,
    Boom,
    Experts,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    reductions,
    shard,
    twins,
)
from tests.support.pool import mesh

pytestmark = [pytest.mark.ranks, pytest.mark.skipif(TORCH < (2, 15), reason="new in torch 2.15")]


def manual(model, *args, **kwargs):
    shard(model, *args, **kwargs).set_manual_backward_finalization(True)
    return model


def finalize(model, async_op):
    if handle := model.finalize_backward(async_op=async_op):
        handle.wait()


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("sizes", [{"dp": 4}, {"r": 2, "s": 2}], ids=str)
@pytest.mark.slow
def test_reductions_come_when_stocks_do(sizes, sync, async_op):
    def count(run):
        """Without the flags by which ranks agree on a 16-bit wire, which are sent at most once."""
        asking = mock.patch.object(MicrobatchPoll, "_ask", autospec=True, side_effect=ask)
        with asking as polls:
            found = len(reductions(run))
        assert polls.call_count <= 1
        return found - polls.call_count

    counts, ask = [], MicrobatchPoll._ask
    for reduce in (None, shardsync):
        model, single = twins(Net())
        manual(model, mesh(**sizes), reduce=reduce, mp_policy=BF16)
        for microbatches in (1, 3):
            model.set_requires_gradient_sync(sync)
            for step in range(microbatches):
                counts.append(count(lambda m=model, s=single, i=step: backward(m, s, i)))
            model.set_requires_gradient_sync(True)
            counts.append(count(lambda m=model: finalize(m, async_op)))
            assert_grads(model, single, 3e-2)
    assert counts[:6] == counts[6:], counts


@pytest.mark.parametrize("async_op", [False, True])
def test_ranks_use_different_experts(async_op):
    model, single = twins(Experts())
    manual(model)
    for step in range(2):
        backward(model, single, step, lambda model, x, rank: model(x, int(rank == 3)))
    finalize(model, async_op)
    assert_grads(model, single)


def test_a_step_before_the_gradients_are_ready_is_an_error():
    model, single = twins(Net())
    optimizer = torch.optim.SGD(manual(model).parameters(), lr=0)
    backward(model, single)
    with pytest.raises(RuntimeError, match=r"Call finalize_backward\(\)"):
        optimizer.step()
    handle = model.finalize_backward(async_op=True)
    with pytest.raises(RuntimeError, match=r"wait\(\) on its handle"):
        optimizer.step()
    handle.wait()
    optimizer.step()
    assert_grads(model, single)


def test_sums_that_await_their_all_reduce_are_not_left_behind():
    model, single = twins(Net())
    manual(model, mesh(r=2, s=2)).set_requires_all_reduce(False)
    backward(model, single)
    with pytest.raises(RuntimeError, match=r"set_requires_all_reduce\(True\)"):
        model.finalize_backward()
    model.set_requires_all_reduce(True)
    model.finalize_backward()
    assert_grads(model, single)


def test_stepping_in_backward():
    model, single = twins(Experts())
    shardsync.step_in_backward(manual(model), torch.optim.SGD, lr=0.5)
    backward(model, single, loss=lambda model, x, rank: model(x, rank % 2))
    model.finalize_backward()
    torch.optim.SGD(single.parameters(), lr=0.5).step()
    for got, want in zip(model.parameters(), single.parameters()):
        assert_near(got, want)


@pytest.mark.parametrize("change", ["attach", "detach", "policy"])
def test_changing_hands_before_finalization_loses_nothing(change):
    model, single = twins(Net())
    manual(model, reduce=None if change == "attach" else shardsync, mp_policy=BF16)
    backward(model, single)
    if change == "detach":
        shardsync.detach(model)
    else:
        shardsync.attach(model, reduce=shardsync.ReducePolicy(seed=1))
    backward(model, single, 1)
    model.finalize_backward()
    assert_grads(model, single, 3e-2)


def test_reset_after_an_exception():
    model, single = twins(Net())
    manual(model, mp_policy=BF16)
    with pytest.raises(ArithmeticError):
        model(data(dist.get_rank(), 5), lambda layer, x: Boom.apply(layer(x))).backward()
    shardsync.reset(model)
    model.set_manual_backward_finalization(False)
    backward(model, single)
    assert_grads(model, single, 3e-2)
