import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardsync
from shardsync import step_in_backward
from tests.support.oracle import FRONT_ENDS, Experts, Net, data, parallelise, shard, whole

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
def test_each_part_of_a_step_sees_only_its_own_groups(how):
    seen = []

    class Counting(torch.optim.SGD):
        def step(self):
            seen.append(len(self.param_groups))
            super().step()

    model = parallelise(how, Net(layers=6))
    groups = [{"params": [parameter]} for parameter in model.parameters()]
    optimizer = step_in_backward(model, Counting, params=groups, lr=0.1)
    for _ in range(3):
        model(data()).backward()
    assert sum(seen) == 3 * len(groups) == 3 * len(optimizer.param_groups)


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
