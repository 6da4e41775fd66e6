"""Nothing that a user does to a replicated model switches the sync off silently."""

import copy
import gc
import io
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardsync
from shardsync import replicate
from tests.support.oracle import (
    TINY,
    WIDTH,
    Net,
    assert_equal_everywhere,
    assert_grads,
    backward,
    data,
    twins,
)

pytestmark = pytest.mark.ranks
CHANGES = ["thaw", "dtype", "swap", "assign", "new layer", "channels_last", "drop the container"]


@pytest.mark.parametrize("change", CHANGES)
def test_changing_the_model_afterwards_does_not_switch_the_sync_off(change):
    model, single = twins(Net())
    model.out.requires_grad_(change != "thaw")
    replicate(nn.ModuleList([model]) if change == "drop the container" else model, bucket_mb=TINY)
    model(data()).backward()
    model.zero_grad()
    if change in ("dtype", "swap"):
        torch.__future__.set_swap_module_params_on_conversion(change == "swap")
        model.double()
        torch.__future__.set_swap_module_params_on_conversion(False)
    elif change == "assign":
        model.load_state_dict(Net().state_dict(), assign=True)
    elif change == "new layer":
        for each, seed in ((model, dist.get_rank()), (single, 0)):
            torch.manual_seed(seed)
            each.layers.append(nn.Linear(WIDTH, WIDTH).to(each.out.bias.dtype))
    elif change == "channels_last":
        model.out.weight.data = model.out.weight.data.T.contiguous().T
    model.out.requires_grad_(True)
    gc.collect()
    backward(model, single, dtype=model.out.bias.dtype)
    assert_grads(model, single)


def test_changes_that_it_cannot_follow_are_errors():
    model = replicate(Net())
    model.out = nn.Linear(WIDTH, 2)
    with pytest.raises(RuntimeError, match=r"Call shardsync\.replicate on it again"):
        model.forward(data()).backward()

    model = replicate(nn.Linear(WIDTH, 2, bias=False))
    model.weight = nn.Parameter(torch.ones(2, WIDTH))  # no hook is left that could fire
    model.forward(data()).sum().backward()
    with pytest.raises(RuntimeError, match=r"Call shardsync\.replicate on it again"):
        torch.optim.SGD(model.parameters(), lr=1).step()
    replicate(model).zero_grad()
    model.forward(data()).sum().backward()
    assert_equal_everywhere([model.weight.grad])


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_says_that_it_is_not_replicated(how):
    model, file = replicate(Net()), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    other = copy.deepcopy(model) if how == "deepcopy" else torch.load(file, weights_only=False)
    with pytest.warns(UserWarning, match="copy of a replicated model"):
        other(data())
    single = Net().double()
    backward(replicate(other), single)
    assert_grads(other, single)


def test_the_users_own_hooks():
    model, single = twins(Net())
    seen = []
    model.out.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.shape))
    replicate(model, bucket_mb=TINY)
    model.out.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.shape))
    backward(model, single)
    assert len(seen) == 2
    assert_grads(model, single)
    model.out.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with pytest.raises(RuntimeError, match=r"out\.weight .*step_in_backward"):
        model(data()).backward()
    shardsync.reset(model)


def test_a_gradient_that_shares_its_memory_is_not_overwritten_early():
    model = nn.Linear(WIDTH, WIDTH)
    model.shift = nn.Parameter(torch.zeros(4 * WIDTH))
    model, single = twins(replicate(model, bucket_mb=1e-6))
    flat = torch.zeros(WIDTH + 1)
    model.bias.grad = flat[1:]

    def loss(model, x, rank):  # autograd gives `shift` the very tensor that it passes upstream
        y = nn.functional.linear(x, model.weight, model.bias)
        y.register_hook(lambda _: time.sleep(0.05))
        return (y + model.shift.view(4, WIDTH)).sin().sum()

    backward(model, single, loss=loss)
    assert_grads(model, single)
    assert torch.equal(flat[1:], model.bias.grad)


@pytest.mark.parametrize("kind", ["teacher", "inner step"])
def test_functional_call_is_no_change_of_the_model(kind):
    def loss(each, x, rank):
        named = dict(each.named_parameters())
        if kind == "teacher":  # parameters of this rank's own, which must keep their values
            other = {name: nn.Parameter(p.detach() + rank) for name, p in named.items()}
            return each(x) * torch.func.functional_call(each, other, x).detach()
        return torch.func.functional_call(each, {name: 2 * p for name, p in named.items()}, x)

    model, single = twins(Net())
    backward(replicate(model, bucket_mb=TINY), single, loss=loss)
    assert_grads(model, single)


def test_freezing_halfway_through_an_accumulation():
    model, single = twins(Net())
    with shardsync.no_sync(replicate(model, bucket_mb=TINY)):
        backward(model, single)
    for step in (1, 2):
        for each in (model, single):
            each.out.requires_grad_(False)
        backward(model, single, step)
        assert_grads(model, single)
        model.zero_grad()
        single.zero_grad()


def test_a_parameter_that_outlives_the_model_keeps_no_other_alive():
    model, held = replicate(Net()), nn.Identity()
    model.out.bias.register_post_accumulate_grad_hook(lambda _, held=held: None)
    model(data()).backward()
    _survivor, held = model.out.weight, weakref.ref(held)
    del model
    gc.collect()
    gc.collect()
    assert held() is None
