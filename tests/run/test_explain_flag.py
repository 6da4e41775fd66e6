"""`shardsync run --explain`."""

import pytest
import torch
import torch.distributed as dist

import shardsync
from tests.support.attachment import stock
from tests.support.following import assert_said, following
from tests.support.oracle import Net, data

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("kind", ["FSDP2", "DDP", "replicate"])
def test_rank_0_prints_the_plan_once_after_the_first_step(kind):
    with following("explain") as output:
        model = shardsync.replicate(Net()) if kind == "replicate" else stock(kind, Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            with shardsync.no_sync(model):
                model(data()).backward()
            model(data()).backward()
            assert step or "--explain" not in output.getvalue()
            optimizer.step()
            if step == 0 and dist.get_rank() == 0:
                assert str(shardsync.explain(model)) in output.getvalue()
    assert_said(output, "--explain", "the plan for")


def test_a_model_that_is_stepped_in_backward_gets_its_whole_plan():
    with following("explain") as output:
        model = shardsync.attach(stock("FSDP2", Net()))
        shardsync.step_in_backward(model, torch.optim.SGD, lr=0.1)
        model(data()).backward()
    assert_said(output, "--explain", str(shardsync.explain(model)))


def test_it_says_at_exit_that_no_optimiser_stepped():
    with following("explain") as output:
        stock("DDP", Net())(data()).backward()
    assert_said(output, "--explain has no plan for Net: no optimiser")
