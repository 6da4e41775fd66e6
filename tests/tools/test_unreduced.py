"""The check before an optimiser's step names each mistake, and the cures that it gives work."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import Replicate
from torch.nn.parallel import DistributedDataParallel as DDP

import shardsync
from shardsync import GradientWarning, ReducePolicy
from shardsync._reduce.causes import Cause
from tests.support.handover import placed
from tests.support.oracle import (
    BF16,
    WIDTH,
    WITH_DDP,
    Net,
    assert_grads,
    backward,
    data,
    parallelise,
    shard,
    twins,
)
from tests.support.pool import mesh
from tests.support.steps import quiet_step, refused_step, strict

pytestmark = pytest.mark.ranks(2)
EACH_FRONT_END = pytest.mark.parametrize("how", WITH_DDP)


@pytest.mark.parametrize("mistake", ["bypass", "bypass afterwards", "late sync", "cast"])
@pytest.mark.parametrize("how", ["attach", "hook"])
def test_a_backward_that_ddp_did_not_reduce(how, mistake):
    ddp = DDP(model := Net())
    if how == "attach":
        shardsync.attach(ddp)
    else:
        ddp.register_comm_hook(shardsync.HookState(None), shardsync.ddp_hook)
    ddp(data()).backward()
    quiet_step(ddp)
    ddp.zero_grad(set_to_none=False)
    if mistake == "bypass afterwards":
        ddp(data()).backward()
    if mistake == "cast":
        ddp.double()(data().double()).backward()
    elif mistake == "late sync":
        with ddp.no_sync():
            loss = ddp(data())
        loss.backward()
    else:
        model(data()).backward()
    refused_step(ddp, "layers.0.0.weight", "and 6 more", "not ddp.module")
    if mistake != "cast":
        ddp(data()).backward()
        quiet_step(ddp)


def test_enable_names_a_ddp_whose_wrapper_is_never_called():
    shardsync.enable()
    try:
        bypassed, hooked, late = DDP(Net()), DDP(Net()), DDP(Net())
        bypassed.module(data()).backward()
        refused_step(bypassed, "not ddp.module")
        hooked.register_comm_hook(None, allreduce_hook)
        with pytest.warns(UserWarning, match="has not taken over"):
            hooked(data()).backward()
        quiet_step(hooked)
    finally:
        shardsync.disable()
    late(data()).backward()
    quiet_step(late)


@pytest.mark.parametrize("change", ["thawed", "replaced", "added"])
def test_a_parameter_that_came_after_ddp(change):
    model = Net()
    model.out.bias.requires_grad_(change != "thawed")
    ddp = parallelise("ddp", model, unused=True)
    ddp(data()).backward()
    quiet_step(ddp)
    if change == "added":
        model.out = nn.Sequential(model.out, nn.PReLU())
    elif change == "replaced":
        model.out.bias = nn.Parameter(torch.zeros(2))
    model.requires_grad_(True)
    ddp(data()).backward()
    refused_step(
        ddp, "to out.1.weight." if change == "added" else "to out.bias.", "before wrapping"
    )


@pytest.mark.parametrize("when", ["before attach", "after a step"])
@pytest.mark.parametrize("kind", ["plain", "DTensor"])
def test_a_parameter_that_came_after_fully_shard_and_its_cure(kind, when):
    model, single = twins(Net())
    shard(model, fully_shard=fully_shard)
    if when == "after a step":
        backward(shardsync.attach(model), single)
        quiet_step(model)
    model.scale, single.scale = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1).double())
    if kind == "DTensor":
        model.scale = nn.Parameter(placed(torch.ones(1), mesh(dp=2), Replicate()))
    if when == "before attach":
        with pytest.warns(UserWarning, match=r"nothing reduces .* scale.*to_local"):
            shardsync.attach(model)

    def loss(module, x, rank):
        return module(x) * getattr(module.scale, "to_local", lambda: module.scale)().sum()

    backward(model, single, 1, loss)
    refused_step(model, "to scale.", "shardsync.replicate(model)", "nn.Parameter(p.to_local())")
    if kind == "DTensor":
        model.scale = nn.Parameter(model.scale.to_local())
    shardsync.replicate(model)
    model.zero_grad(), single.zero_grad()
    backward(model, single, 2, loss)
    assert_grads(model, single)
    quiet_step(model)


def test_a_sharded_parameter_that_was_replaced():
    model = shard(Net())
    model(data()).backward()
    model.out.weight = nn.Parameter(model.out.weight.detach().clone())
    parameters = list(model.parameters())
    model(data()).backward()
    refused_step(model, "out.weight", "put the old one back", parameters=parameters)


@pytest.mark.parametrize(
    "mode",
    [
        *WITH_DDP,
        "bf16",
        "host",
        pytest.param("all-reduce", marks=pytest.mark.ranks(4)),
    ],
)
@pytest.mark.parametrize("synced_before", [False, True])
def test_a_last_microbatch_that_did_not_sync(mode, synced_before):
    options = {
        "bf16": {"mp_policy": BF16},
        "host": {"reduce": ReducePolicy(accumulate="host")},
        "all-reduce": {"on": mesh(r=dist.get_world_size() // 2, s=2)},
    }
    model = parallelise(mode, Net()) if mode in WITH_DDP else shard(Net(), **options[mode])
    if synced_before:
        model(data()).backward()
    if mode == "all-reduce":
        model.set_requires_all_reduce(False)
        model(data()).backward()
        model.set_requires_all_reduce(True)
    else:
        with shardsync.no_sync(model):
            model(data()).backward()
    refused_step(model, "layers.0.0.weight", "outside no_sync")
    model(data()).backward()
    quiet_step(model)


class ByHand(nn.Module):
    """A head that is tied to the stem, and used by a method other than forward."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(6, 6)

    def forward(self, x):
        return self.stem(x)

    def loss(self, x):
        weight = getattr(self.stem.weight, "full_tensor", lambda: self.stem.weight)()
        return (x @ weight).square().mean()


def test_a_sharded_weight_that_is_gathered_by_hand_and_its_cure():
    model, single = twins(ByHand())
    shard(model, reshard_after_forward=True)
    model.loss(model(data())).backward()
    refused_step(model, "sharded stem.weight outside", "register_fsdp_forward_method")
    model.zero_grad()
    register_fsdp_forward_method(model, "loss")
    backward(model, single, loss=lambda module, x, _: module.loss(module(x)))
    assert_grads(model, single)
    quiet_step(model)


@pytest.mark.parametrize("root_has_a_group", [False, True])
def test_a_weight_that_is_gathered_by_hand_from_a_group_whose_forward_never_runs(root_has_a_group):
    model = ByHand()
    model.head = nn.Linear(6, 2)
    for part in [model.head, model] if root_has_a_group else [model.stem, model.head, model]:
        shardsync.fully_shard(part, mesh=mesh(dp=2))
    (model(data()) @ model.head.weight.full_tensor().T).sum().backward()
    refused_step(model, "sharded head.weight outside")
    model.zero_grad()
    model(data()).sum().backward()
    quiet_step(model)


@pytest.mark.parametrize("early", [False, True])
def test_a_tensor_hook_on_a_sharded_parameter_and_its_cure(early):
    model = shard(Net())
    if not early:
        model(data()).backward()
    handle = model.out.weight.register_hook(torch.zeros_like)
    model(data()).backward()
    refused_step(model, "register_hook on out.weight never ran")
    handle.remove()
    model.out.weight.register_post_accumulate_grad_hook(lambda p: (p.grad.zero_(), None)[1])
    model(data()).backward()
    quiet_step(model)
    assert not model.out.weight.grad.to_local().any()


@pytest.mark.parametrize("cause", ["evaluation", "no reshard", "unshard"])
def test_parameters_that_are_still_gathered_and_the_cure(cause):
    model = shard(Net())
    parameters = list(model.parameters())
    model.set_reshard_after_backward(cause != "no reshard", recurse=False)
    model(data()).backward()
    if cause == "evaluation":
        torch.no_grad()(model)(data())
    elif cause == "unshard":
        model.unshard()
    refused_step(model, "shards of out.weight, out.bias while", "reshard()", parameters=parameters)
    model.reshard()
    quiet_step(model)


def test_a_gradient_written_by_hand_after_its_bucket_has_left_is_reduced_too():
    model, single = twins(Net(layers=3))
    shardsync.replicate(model, reduce=ReducePolicy(transport="group"), bucket_mb=1e-6)

    def write(_):
        gone.append(model.out.bias.grad is None)
        term = torch.full((2,), 1.0 + dist.get_rank())
        model.out.bias.grad = term if gone[-1] else model.out.bias.grad + term

    gone = []
    model.layers[0][0].weight.register_hook(write)
    for step in range(3):
        model.zero_grad(), single.zero_grad()
        backward(model, single, step)
        single.out.bias.grad += 1.5
        assert_grads(model, single)
        quiet_step(model)
    assert gone[1:] == [True, True]


def test_no_sync_around_the_forward_alone():
    model, single = twins(Net())
    shardsync.replicate(model)

    def loss(module, x, rank):
        with shardsync.no_sync(model):
            return module(x)

    with strict(), pytest.raises(GradientWarning, match="Put the backward inside no_sync too"):
        loss(model, data(), None).backward()
    model.zero_grad()
    with strict():  # the last backward through a retained graph is meant to sync
        with shardsync.no_sync(model):
            (value := model(data()) / 2).backward(retain_graph=True)
        value.backward()
    sum(single(data(rank).double()) / 2 for rank in range(2)).backward()
    assert_grads(model, single)


@pytest.mark.ranks(4)
def test_a_mark_under_ddp():
    on = mesh(dp=2, tp=2)
    ddp = parallelise("ddp", Net(), mesh=on["dp"])
    shardsync.mark_partial(ddp.module.out, on["tp"])
    ddp(data()).backward()
    refused_step(ddp, "no effect under DDP", "of out.weight, out.bias are")


def test_every_cause_is_on_the_troubleshooting_page():
    page = (Path(__file__).parents[2] / "docs" / "troubleshooting.md").read_text()
    quoted = re.findall(r'^\| "([^"]+)"', page, re.MULTILINE)
    assert all(any(words in cause.message(["x"]) for words in quoted) for cause in Cause)


@pytest.mark.parametrize("ignored", [False, True])
def test_a_parameter_in_a_root_that_has_no_parameter_group(ignored):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Identity())
    extra = nn.PReLU()
    shardsync.fully_shard(model[0], mesh=mesh(dp=2))
    if ignored:
        model[1] = extra
    shardsync.fully_shard(model, mesh=mesh(dp=2), ignored_params={extra.weight})
    model[1] = extra
    model(data()).sum().backward()
    if ignored:
        quiet_step(model)
    else:
        refused_step(model, "to 1.weight.", "added after fully_shard")


def test_a_parameter_that_the_optimiser_had_before_the_model_did():
    ddp, extra = parallelise("ddp", model := Net()), nn.PReLU()
    optimizer = torch.optim.SGD([*model.parameters(), *extra.parameters()], lr=0.1)
    ddp(data()).backward()
    with strict():
        optimizer.step()
    model.out = nn.Sequential(model.out, extra)
    ddp(data()).backward()
    with strict(), pytest.raises(GradientWarning, match=r"to out\.1\.weight.*added after"):
        optimizer.step()


def test_compare_warns_of_a_sharded_weight_that_the_loss_uses_directly():
    model = shard(Net())
    weight = model.layers[0][0].weight

    def step():
        (model(data()) + (data() @ weight.full_tensor().T).sum()).backward()

    with pytest.warns(GradientWarning, match=r"layers\.0\.0\.weight outside its module") as seen:
        shardsync.compare(model, step, repeats=1)
    assert sum(each.category is GradientWarning for each in seen) == 1


def test_an_optimiser_that_cannot_be_hashed_is_checked_too():
    class Comparable(torch.optim.SGD):
        def __eq__(self, other):
            return self is other

    model = shardsync.replicate(Net())
    optimizer = Comparable(model.parameters(), lr=0.1)
    model(data()).backward()
    with strict():
        optimizer.step()
    with shardsync.no_sync(model):
        model(data()).backward()
    with strict(), pytest.raises(GradientWarning, match="did not sync"):
        optimizer.step()
