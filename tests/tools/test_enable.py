"""`enable` and `disable`."""

import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import shardsync
from shardsync import ReducePolicy
from shardsync._tools import foreign
from tests.support.attachment import algorithms, enabled, is_attached, steps, stock
from tests.support.oracle import Net, assert_grads, data, shard, twins

pytestmark = pytest.mark.ranks
KINDS = pytest.mark.parametrize("kind", ["FSDP2", "DDP"])
NATIVE = ReducePolicy("native")


@KINDS
@pytest.mark.slow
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
    policy = ReducePolicy("exchange")  # only `native` could call the custom collective
    with enabled(policy), pytest.warns(UserWarning, match="left to stock: set_custom_reduce_sc"):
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


@pytest.mark.ranks(2)
@pytest.mark.slow
@pytest.mark.parametrize("built", ["before", "after"])
def test_a_model_that_is_left_to_stock_compiles_as_one_graph(built):
    model, single = twins(Net())
    torch._dynamo.reset()
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        ddp = DDP(model) if built == "before" else None
        with enabled():
            if built == "after":
                with pytest.warns(UserWarning, match="left to stock.*Python reducer"):
                    ddp = DDP(model)
            loss = torch.compile(ddp, backend="eager", fullgraph=True)(data())
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()
    sum(single(data(rank).double()) / 2 for rank in range(2)).backward()
    assert_grads(model, single)


@pytest.mark.ranks(1)
def test_a_torch_without_a_replaced_method_is_refused_before_anything_changes():
    method = DDP.register_comm_hook
    with (
        mock.patch.object(DDP, "_pre_forward", None),
        pytest.raises(RuntimeError, match=r"lacks DistributedDataParallel\._pre_forward.*attach"),
    ):
        shardsync.enable()
    assert DDP.register_comm_hook is method
    with enabled():
        assert DDP.register_comm_hook is not method


def fsdp1(model):
    for index, layer in enumerate(model.layers):
        model.layers[index] = fsdp.FullyShardedDataParallel(layer, device_id=torch.device("cpu"))
    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def simple_fsdp(model):
    """As torchtitan's does, give each module that has parameters a class of its own."""
    for number, module in enumerate(model.modules()):
        if list(module.parameters(recurse=False)):
            module.__class__ = type(
                f"SimpleFSDP{type(module).__name__}_{number}", (type(module),), {}
            )
    return model


def deepspeed(model):
    """DeepSpeed's engines are modules that hold the model, and derive from DeepSpeedEngine."""
    engine = type("PipelineEngine", (type("DeepSpeedEngine", (nn.Module,), {}),), {})()
    engine._modules["module"] = vars(engine)["module"] = model
    engine.forward = model.forward
    return engine


@pytest.mark.ranks(2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "wrap"), [("FSDP1", fsdp1), ("SimpleFSDP", simple_fsdp), ("DeepSpeed", deepspeed)]
)
def test_a_model_of_another_library_is_named_at_its_first_step(library, wrap):
    gc.unfreeze()  # the models of earlier tests must be gone
    gc.collect()
    model, said = wrap(Net()), []
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2)]
    with enabled():
        for optimizer in optimizers * 2:
            with warnings.catch_warnings(record=True) as heard:
                warnings.simplefilter("always")
                model(data()).backward()
                optimizer.step()
            said.append([str(w.message) for w in heard if "shardsync" in str(w.message)])
    assert list(map(len, said)) == [dist.get_rank() == 0, 0, 0, 0], said
    assert all(f"not taken over Net from {library}: " in line for line in said[0])


@pytest.mark.ranks(1)
def test_steady_steps_search_for_no_other_library():
    with enabled(), mock.patch.object(foreign, "_may_be_in_use", return_value=False) as looked:
        optimizer = torch.optim.SGD(Net().parameters())
        for _ in range(3):
            optimizer.step()
        assert looked.call_count == 1
        for _ in range(100):
            torch.optim.SGD(Net().parameters()).step()
        assert looked.call_count < 20
