"""`attach`, `detach` and the tools on DDP and on replicated models, and what `attach` warns of."""

import copy
import pickle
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
from shardsync._torch import fsdp_ignored
from tests.support.attachment import is_attached, steps
from tests.support.oracle import (
    WIDTH,
    Experts,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    shard,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks


class Framework(nn.Module):
    def __init__(self, wrapped):
        super().__init__()
        self._forward_module = wrapped

    def forward(self, *args):
        return self._forward_module(*args)


@pytest.mark.parametrize("given", ["wrapper", "framework", "module"])
def test_the_tools_take_a_ddp_model(given):
    model, single = twins(Net())
    ddp = DDP(model)
    target = {"wrapper": ddp, "framework": Framework(ddp), "module": model}[given]
    assert shardsync.attach(target, reduce=ReducePolicy(watch=True)) is target
    steps(ddp, single)
    with shardsync.no_sync(target):
        backward(ddp, single, 2)
    with pytest.raises(RuntimeError, match="replicas differ"):
        shardsync.check_replicas(ddp)
    backward(ddp, single, 3)
    assert_grads(model, single)
    shardsync.check_replicas(target)
    assert_near(
        shardsync.clip_grad_norm_(target, 1e9), nn.utils.clip_grad_norm_(single.parameters(), 1e9)
    )

    report = shardsync.explain(target)
    names = {row.name for bucket in report.buckets for row in bucket.parameters}
    assert names == {name for name, _ in target.named_parameters()} and report.bytes > 0
    assert shardsync.find_nonfinite(target) == {}
    model.out.bias.register_hook(lambda g: g * torch.inf if dist.get_rank() == 2 else g)
    ddp(data()).backward()
    assert shardsync.find_nonfinite(target) == {next(n for n in names if "out.bias" in n): [2]}


OPTIONS = [
    {},
    {"gradient_as_bucket_view": True},
    {"static_graph": True},
    {"find_unused_parameters": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_attach_and_detach_in_the_middle_of_training(options):
    model, single = twins(Net())
    ddp = DDP(model, **options)
    steps(ddp, single)
    shardsync.attach(ddp, reduce=ReducePolicy(wire="int8"))
    steps(ddp, single, tolerance=3e-2)
    assert "int8" in str(shardsync.explain(ddp))
    steps(shardsync.attach(ddp), single)
    assert shardsync.detach(ddp) is ddp and not is_attached(ddp)
    backward(ddp, single, 5)  # on top of the gradients that are there
    assert_grads(model, single)
    steps(ddp, single)
    ddp.register_comm_hook(None, allreduce_hook)  # DDP is as it was built
    steps(ddp, single)


def test_detaching_between_forward_and_backward_loses_nothing():
    model, single = twins(Net())
    ddp = shardsync.attach(DDP(model))

    def loss(each, x, rank):
        result = each(x)
        if each is ddp:
            shardsync.detach(ddp)
        return result

    backward(ddp, single, loss=loss)
    assert_grads(model, single)
    steps(ddp, single)


def test_detaching_a_ddp_that_tracks_use_is_refused_in_mid_accumulation():
    model, single = twins(Experts())
    ddp = shardsync.attach(DDP(model, find_unused_parameters=True))
    with ddp.no_sync():
        backward(ddp, single, 0, lambda model, x, rank: model(x, 0))
    with pytest.raises(RuntimeError, match="mid-accumulation"):
        shardsync.detach(ddp)
    backward(ddp, single, 1, lambda model, x, rank: model(x, 1))
    assert_grads(model, single)


def test_a_copy_of_an_attached_ddp_is_stock_and_can_be_attached():
    model, single = twins(Net())
    steps(ddp := shardsync.attach(DDP(model)), single)
    for other in (copy.deepcopy(ddp), pickle.loads(pickle.dumps(shardsync.detach(ddp)))):
        assert not is_attached(other)
        steps(shardsync.attach(other), single)
        assert shardsync.explain(other).buckets


@pytest.mark.slow
def test_what_attach_refuses():
    hooked = DDP(Net())
    hooked.register_comm_hook(None, allreduce_hook)
    cases = [
        (hooked, shardsync, "hook of its own, allreduce_hook"),
        (DDP(Net()), ReducePolicy(accumulate="host"), "accumulate='local'"),
        (Net(), shardsync, "fully_shard first, or DistributedDataParallel"),
    ]
    for model, policy, message in cases:
        with pytest.raises(ValueError, match=message) as raised:
            shardsync.attach(model, reduce=policy)
        assert "replicate" not in str(raised.value) and not is_attached(model)
    with pytest.raises(ValueError, match="wrapped in DDP"):
        shardsync.step_in_backward(shardsync.attach(DDP(Net())), torch.optim.SGD, lr=1)


@pytest.mark.slow
def test_detach_undoes_replicate():
    model, single = twins(Net())
    steps(shardsync.replicate(model), single)
    steps(shardsync.attach(model, reduce=ReducePolicy("native")), single)
    assert shardsync.explain(model).buckets[0].transfers[0].algorithm == "native"
    shardsync.detach(model).zero_grad()
    assert vars(model).keys() == vars(Net()).keys() and not is_attached(model)
    single.zero_grad()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(data()).backward()
        single(data().double()).backward()
        assert_grads(model, single)
        steps(DDP(model), single)


@pytest.mark.slow
def test_detach_leaves_the_replicated_rest_of_a_sharded_model():
    model, single = twins(Net())
    shard(model, ignored_params={model.out.weight})
    steps(shardsync.detach(shardsync.replicate(model)), single)


def test_attach_says_nothing_of_an_ignore_list():
    model = Net()
    shard(model, reduce=None, ignored_params={model.out.weight})
    with mock.patch.object(fsdp_ignored, "complete", True), warnings.catch_warnings():
        warnings.simplefilter("error")
        shardsync.attach(model)
    assert len(shardsync.explain(model).buckets) > 0


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_attach_warns_of_parameters_that_nothing_reduces(wrap):
    model = Net()
    model.out.bias.requires_grad_(False)
    wrapped = shard(model, reduce=None) if wrap == "fsdp" else DDP(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        shardsync.attach(wrapped)
    model.layers[0].lora = nn.Linear(WIDTH, 1, bias=False)
    model.out.bias.requires_grad_(True)  # FSDP2 follows that, and DDP does not
    prefix, thawed = ("", "") if wrap == "fsdp" else ("module.", ", module.out.bias")
    with pytest.warns(UserWarning, match=f"gradients of {prefix}layers.0.lora.weight{thawed}, so"):
        shardsync.attach(wrapped)


def test_fully_shard_can_replace_torchs():
    model, single = twins(Net())
    stock = fsdp.fully_shard
    with mock.patch.object(fsdp, "fully_shard", shardsync.fully_shard):
        fsdp.fully_shard(model.layers[0], mesh=mesh(dp=4), reduce=None)
        fsdp.fully_shard(model, mesh=mesh(dp=4))
        assert fsdp.fully_shard.state(model) is stock.state(model) is not None
        steps(model, single)
    assert len(shardsync.explain(model).buckets) == 1


@pytest.mark.parametrize("change", ["detach", "compare"])
def test_a_parameter_that_is_frozen_meanwhile_is_reduced_once_thawed(change):
    model, single = twins(Net())
    model.out.bias.requires_grad_(False), single.out.bias.requires_grad_(False)
    ddp = shardsync.attach(DDP(model, find_unused_parameters=True))
    model.layers[0].requires_grad_(False)
    if change == "detach":
        shardsync.detach(ddp)
    else:
        shardsync.compare(ddp, lambda: ddp(data()).backward(), policies=[], repeats=1)
    assert not model.layers[0][0].weight.requires_grad
    model.layers[0].requires_grad_(True)
    steps(ddp, single)
