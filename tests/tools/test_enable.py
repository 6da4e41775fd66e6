"""`enable` and `disable`."""

import contextlib
import logging
import warnings
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import shardsync
from shardsync import ReducePolicy
from tests.support.oracle import Net, assert_grads, data, shard, twins
from tests.tools.test_attach import is_attached, steps

pytestmark = pytest.mark.ranks
KINDS = pytest.mark.parametrize("kind", ["FSDP2", "DDP"])
NATIVE = ReducePolicy("native")


def stock(kind, model):
    return DDP(model) if kind == "DDP" else shard(model, fully_shard=fsdp.fully_shard)


def algorithms(model):
    return {bucket.transfers[0].algorithm for bucket in shardsync.explain(model).buckets}


@contextlib.contextmanager
def enabled(*policy):
    handler = BufferingHandler(99)
    logging.getLogger("shardsync").addHandler(handler)
    shardsync.enable(*policy)
    try:
        yield handler.buffer
    finally:
        shardsync.disable()
        logging.getLogger("shardsync").removeHandler(handler)


@KINDS
def test_models_are_taken_whenever_they_were_built(kind):
    (early, single), late, after = twins(Net()), Net(), Net()
    early, methods = stock(kind, early), (DDP._pre_forward, DDP.register_comm_hook)
    with enabled(NATIVE) as log:
        late = stock(kind, late)
        for model in (early, late):
            steps(model, single)
            assert algorithms(model) == {"native"}
    lines = [record.getMessage() for record in log]
    assert len(lines) == (2 if dist.get_rank() == 0 else 0)
    assert all(f"Net from {kind}" in line and "(algorithm='native')" in line for line in lines)
    steps(after := stock(kind, after), single)
    assert not is_attached(after) and is_attached(late)
    assert methods == (DDP._pre_forward, DDP.register_comm_hook)


@KINDS
def test_the_users_own_choice_stands(kind):
    with enabled(NATIVE):
        attached, detached = (
            shardsync.attach(stock(kind, Net())),
            shardsync.detach(stock(kind, Net())),
        )
        models = [attached, detached, shard(Net(), reduce=None)]
        for model in models:
            model(data()).backward()
    assert algorithms(attached) == {"exchange"} and not any(map(is_attached, models[1:]))


@pytest.mark.parametrize("late", [False, True])
def test_a_ddp_with_a_hook_of_its_own_is_left_to_stock(late):
    model, single = twins(Net())
    with enabled(), pytest.warns(UserWarning, match="left to stock.*communication hook"):
        ddp = DDP(model)
        steps(ddp, single, count=late)
        ddp.register_comm_hook(None, allreduce_hook)
        steps(ddp, single)
    assert not is_attached(ddp)


def test_a_sharded_model_that_cannot_be_taken_is_left_whole():
    model, single = twins(Net())
    stock("FSDP2", model).layers[1].set_custom_reduce_scatter(Custom())
    with enabled(), pytest.warns(UserWarning, match="left to stock: set_custom_reduce_scatter"):
        steps(model, single)
    assert not is_attached(model)


class Custom:
    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        dist.all_reduce(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])


@pytest.mark.slow
@KINDS
def test_a_compiled_model(kind):
    model, single = twins(Net())
    with enabled(), warnings.catch_warnings():
        warnings.filterwarnings("error", "shardsync|nothing reduces")
        steps(compiled := torch.compile(stock(kind, model), backend="aot_eager"), single)
    assert is_attached(compiled)


def test_enable_takes_only_a_policy():
    with pytest.raises(TypeError, match=r"shardsync\.disable\(\)"):
        shardsync.enable(None)
    shardsync.disable()


def test_a_rank_that_joins_before_any_forward():
    model, single = twins(Net())
    with enabled(), (ddp := DDP(model)).join():
        if dist.get_rank():
            ddp(data()).backward()
    sum(single(data(rank).double()) / 4 for rank in (1, 2, 3)).backward()
    assert is_attached(ddp)
    if dist.get_rank():
        assert_grads(model, single)
