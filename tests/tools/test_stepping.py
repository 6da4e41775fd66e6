"""`step_in_backward`."""

import contextlib
import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import shardsync
from shardsync import step_in_backward
from shardsync._tools import vetting
from tests.support.oracle import (
    FRONT_ENDS,
    TORCH,
    WIDTH,
    Boom,
    Experts,
    Net,
    assert_equal_everywhere,
    data,
    parallelise,
    shard,
    whole,
)

pytestmark = pytest.mark.ranks
OPTIMIZERS = {
    "SGD": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9}),
    "Adam": (torch.optim.Adam, {"lr": 0.01}),
}


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Conv2d(3, 5, 3), nn.Conv2d(5, 4, 2)])
        self.out = nn.Linear(4 * 3 * 3, 2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return self.out(x.flatten(1)).square().mean()


def assert_same_parameters(a, b):
    for (name, p), q in zip(a.named_parameters(), b.parameters(), strict=True):
        assert torch.equal(whole(p), whole(q)), name


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.slow
def test_stepping_in_backward_equals_stepping_after_it(how, name, channels_last):
    kind, options = OPTIMIZERS[name]
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def build():  # FSDP2 takes only contiguous parameters; their gradients follow the input
        model = Convolutional()
        return parallelise(how, model.to(memory_format=layout) if how == "replicate" else model)

    inside, after = build(), build()
    optimizers = [step_in_backward(inside, kind, **options), kind(after.parameters(), **options)]
    schedules = [torch.optim.lr_scheduler.StepLR(o, 2, 0.5) for o in optimizers]
    for step in range(8):
        x = data(step=step, shape=(2, 3, 6, 6)).contiguous(memory_format=layout)
        inside(x).backward()
        assert all(parameter.grad is None for parameter in inside.parameters())
        after(x).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        for schedule in schedules:
            schedule.step()
        if step == 3:  # as after a restart
            saved, inside = copy.deepcopy(optimizers[0].state_dict()), build()
            inside.load_state_dict(after.state_dict())
            optimizers[0] = schedules[0].optimizer = step_in_backward(inside, kind, **options)
            optimizers[0].load_state_dict(saved)
    assert_same_parameters(inside, after)
    assert not torch.equal(whole(inside.out.weight), Convolutional().out.weight)


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_accumulation_unused_parameters_and_groups(how):
    def groups(model):
        decayed = {"params": [e.weight for e in model.experts], "weight_decay": 0.5}
        return [decayed, {"params": [e.bias for e in model.experts]}]

    inside, after = parallelise(how, Experts()), parallelise(how, Experts())
    step_in_backward(inside, torch.optim.SGD, params=groups(inside), lr=0.1)
    for model in (inside, after):
        with shardsync.no_sync(model):
            model(data(), 0).backward()
        expert = dist.get_rank() % 2
        (model(data(step=1), expert) + model(data(step=2), expert)).backward()
    torch.optim.SGD(groups(after), lr=0.1).step()
    assert_same_parameters(inside, after)
    assert torch.equal(whole(inside.experts[2].weight), Experts().experts[2].weight)


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_stepping_on_part_of_a_gradient_is_an_error(how):
    model = parallelise(how, Net())
    step_in_backward(model, torch.optim.SGD, lr=0.1)

    def twice(layer, x):
        return checkpoint(layer, checkpoint(layer, x, use_reentrant=True), use_reentrant=True)

    with pytest.raises(RuntimeError, match=r"gradient of layers\.1\..* comes in parts"):
        model(data().requires_grad_(), twice).backward()
    shardsync.reset(model)
    model(data()).backward()


def test_what_it_cannot_step_is_refused():
    model = Net()
    shard(model, ignored_params={model.out.bias})
    with pytest.raises(ValueError, match=r"does not reduce out\.bias"):
        step_in_backward(model, torch.optim.SGD, lr=0.1)
    with pytest.raises(ValueError, match="LBFGS"):
        step_in_backward(model, torch.optim.LBFGS)
    step_in_backward(shardsync.replicate(model), torch.optim.SGD, lr=0.1)
    with pytest.raises(RuntimeError, match="already stepped"):
        step_in_backward(model, torch.optim.SGD, lr=0.1)
    with pytest.raises(RuntimeError, match="stepped in backward"):
        shardsync.detach(model)


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.slow
def test_each_part_of_a_step_sees_only_its_own_groups(how):
    model, seen = parallelise(how, Net(layers=6)), []
    groups = [{"params": [parameter]} for parameter in model.parameters()]
    optimizer = step_in_backward(model, torch.optim.SGD, params=groups, lr=0.1)
    with mock.patch.object(torch.optim.SGD, "step", lambda o: seen.append(len(o.param_groups))):
        for _ in range(3):
            model(data()).backward()
    assert sum(seen) == 3 * len(groups) == 3 * len(optimizer.param_groups)


@pytest.mark.slow
def test_a_compiled_model_after_an_eager_step():
    inside, after = parallelise("replicate", Net()), parallelise("replicate", Net())
    step_in_backward(inside, torch.optim.SGD, lr=0.1)
    optimizer = torch.optim.SGD(after.parameters(), lr=0.1)
    for call in (inside, *[torch.compile(inside, backend="eager", fullgraph=True)] * 2):
        call(data()).backward()
        after(data()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_parameters(inside, after)


# Which optimisers are stepped in parts, and which once


class Routed(nn.Module):
    """Only matrices, as Muon needs. Each rank uses another expert, and none uses the last."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.experts = nn.ModuleList(nn.Linear(WIDTH, 4, bias=False) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.experts[dist.get_rank() % 2](x).square().mean()


class Sign(torch.optim.Optimizer):
    """A hand-written optimiser that treats each parameter by itself."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr, "count": 0})

    def step(self):
        for group in self.param_groups:
            rate = self.rate(group)
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                p.detach().sub_(self.direction(mean.lerp_(p.grad, 0.1)), alpha=rate)

    def rate(self, group):
        return group["lr"]

    def direction(self, mean):
        return mean.sign()


class CountsInTheGroup(Sign):
    def rate(self, group):
        group["count"] += 1
        return group["lr"] / group["count"]


class CountsInAnAttribute(Sign):
    count = 0

    def rate(self, group):
        self.count += 1
        return group["lr"] * (1 + self.count // 2)


class Clips(torch.optim.SGD):
    def step(self):
        params = [p for group in self.param_groups for p in group["params"]]
        if gradients := [p.grad for p in params if p.grad is not None]:
            norm = sum(whole_square(gradient) for gradient in gradients) ** 0.5
            for gradient in gradients:
                gradient.mul_(min(1.0, 0.01 / norm))
        super().step()


def whole_square(tensor):
    return whole(tensor).square().sum().item()


class RoundsAtRandom(Sign):
    def direction(self, mean):
        return mean.sign() * torch.rand(()).item()


class AveragesOverRanks(Sign):
    def direction(self, mean):
        dist.all_reduce(size := torch.tensor(float(mean.numel())))
        return mean / size.item()


class Independent(Sign):
    steps_parameters_independently = True


class InheritsThePromise(Independent, CountsInTheGroup):
    pass


def train_both(how, make, expect, prepare=lambda optimizer: None, steps=3):
    """Hold stepping in backward to the bits of stepping after it, and `expect` in its warning."""
    inside, after = (parallelise(how, Routed()) for _ in range(2))
    theirs = make(after.parameters())
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        prepare(ours := step_in_backward(inside, make))
        prepare(theirs)
        for step in range(steps):
            torch.manual_seed(step)
            inside(data(step=step)).backward()
            assert all(parameter.grad is None for parameter in inside.parameters())
            torch.manual_seed(step)
            after(data(step=step)).backward()
            with torch.no_grad():
                theirs.step()
            theirs.zero_grad()
    said = [str(w.message) for w in heard if "step_in_backward" in str(w.message)]
    assert len(said) == bool(expect) and all(expect in line for line in said), said
    assert_same_parameters(inside, after)
    assert not torch.equal(whole(inside.experts[1].weight), Routed().experts[1].weight)
    return ours, theirs


KNOWN = [
    (how, kind)
    for how in FRONT_ENDS
    for kind in (*vetting.ELEMENTWISE, *vetting.PER_TENSOR)
    if kind is not torch.optim.SparseAdam  # it has a test of its own
    and (how, kind) != ("fully_shard", torch.optim.Adafactor)  # torch's own step raises there
]


@pytest.mark.ranks(2)
@pytest.mark.slow
@pytest.mark.parametrize(("how", "kind"), KNOWN)
def test_torchs_optimisers_give_the_same_bits(how, kind):
    communicates = how == "fully_shard" and kind in vetting.PER_TENSOR
    train_both(how, functools.partial(kind, lr=0.02), "it communicates" * communicates)


@pytest.mark.ranks(2)
def test_sparse_adam_gives_the_same_bits():
    def build():
        torch.manual_seed(0)
        tables = nn.ModuleList(nn.Embedding(5, 3, sparse=True) for _ in range(2))
        tables.forward = lambda rows: (tables[0](rows) * tables[1](rows)).sum()
        return parallelise("replicate", tables)

    inside, after = build(), build()
    step_in_backward(inside, torch.optim.SparseAdam)
    optimizer = torch.optim.SparseAdam(after.parameters())
    for step in range(3):
        for model in (inside, after):
            model(torch.tensor([step, dist.get_rank()])).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_parameters(inside, after)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize(
    "kind",
    [
        CountsInTheGroup,
        CountsInAnAttribute,
        Clips,
        RoundsAtRandom,
        AveragesOverRanks,
        InheritsThePromise,
    ],
)
def test_other_optimisers_are_stepped_once_and_give_the_same_bits(how, kind):
    train_both(how, kind, "not known to treat each parameter by itself")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", FRONT_ENDS)
def test_an_optimiser_that_says_it_is_independent_gives_the_same_bits(how):
    train_both(how, Independent, "")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kind", "early"), [(Independent, True), (Sign, False)])
def test_only_an_optimiser_that_says_so_is_stepped_before_backward_ends(kind, early):
    model, seen = shard(Routed()), []
    with contextlib.nullcontext() if early else pytest.warns(UserWarning, match="independently"):
        optimizer = step_in_backward(model, kind, params=model.named_parameters())
    (x := data().requires_grad_()).register_hook(lambda _: seen.append(len(optimizer.state)))
    model(x).backward()
    assert seen[0] >= 2 if early else seen[0] == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize("hook", ["own", "global", "assigned", "scheduler"])
def test_a_step_hook_runs_once_a_step(how, hook):
    calls, stack = [], contextlib.ExitStack()

    def prepare(optimizer):
        step = optimizer.step

        def note(stepped=optimizer, *_):
            calls.extend([optimizer] * (stepped is optimizer))

        if hook == "own":
            optimizer.register_step_pre_hook(note)
        elif hook == "global":
            stack.enter_context(register_optimizer_step_post_hook(note))
        elif hook == "assigned":
            optimizer.step = lambda: (note(), step())
        else:
            torch.optim.lr_scheduler.StepLR(optimizer, 1)

    with stack:
        ours, theirs = train_both(
            how, torch.optim.Adam, "step hook" * (hook != "scheduler"), prepare
        )
    assert calls == [ours, theirs] * 3 * (hook != "scheduler")


@pytest.mark.ranks(2)
def test_a_whole_step_waits_for_the_replicated_rest_of_a_sharded_model():
    def build():
        model = Routed()
        shard(model, ignored_params={model.layers[0].weight, model.experts[0].weight})
        return shardsync.replicate(model)

    inside, after = build(), build()
    ours, theirs = step_in_backward(inside, CountsInTheGroup), CountsInTheGroup(after.parameters())
    for step in range(3):
        for model in (inside, after):
            model(data(step=step)).backward()
        theirs.step()
        theirs.zero_grad()
    assert ours.param_groups[0]["count"] == 3
    assert_same_parameters(inside, after)


@pytest.mark.ranks(2)
def test_whole_steps_keep_replicas_equal_when_one_rank_fails():
    model = shardsync.replicate(Net(), bucket_mb=1e-6)
    optimizer = step_in_backward(model, CountsInTheGroup)
    for _ in range(2):
        model(data()).backward()

    def call(layer, x):
        return layer(Boom.apply(x) if layer is model.layers[1] and dist.get_rank() else x)

    with contextlib.suppress(ArithmeticError):
        model(data(), call).backward()
    shardsync.reset(model)
    model(data()).backward()
    assert_equal_everywhere([*model.parameters(), torch.tensor(optimizer.param_groups[0]["count"])])


@pytest.mark.ranks(2)
@pytest.mark.skipif(TORCH < (2, 15), reason="manual finalization is new in torch 2.15")
def test_a_whole_step_outside_backward_is_taken_or_refused():
    inside, after = (shard(Experts()) for _ in range(2))
    step_in_backward(inside, CountsInTheGroup)
    inside.set_manual_backward_finalization(True)
    for model in (inside, after):
        sum(model(data(), expert) for expert in {dist.get_rank(), 2}).backward()
    inside.finalize_backward()
    CountsInTheGroup(after.parameters()).step()
    assert_same_parameters(inside, after)

    inside(data(), 0).backward()  # the other experts get no gradient, so the step has no clear end
    inside.finalize_backward()
    with pytest.raises(RuntimeError, match="step_in_backward has not taken the last step"):
        inside(data(), 0)
    assert_same_parameters(inside, after)
