"""How the check before an optimiser's step speaks, what it costs, and when it keeps quiet."""

import contextlib
import copy
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import shardsync
from shardsync import GradientWarning
from shardsync._demo.meters import Collectives
from shardsync._torch import fsdp_ignored
from tests.support.handover import Handover
from tests.support.oracle import (
    WITH_DDP,
    Net,
    data,
    parallelise,
    shard,
)
from tests.support.pool import mesh
from tests.support.steps import local_weights, quiet_step, strict
from tests.support.streams import no_host_synchronisation

pytestmark = pytest.mark.ranks(2)
EACH_FRONT_END = pytest.mark.parametrize("how", WITH_DDP)


# How it is told


@EACH_FRONT_END
def test_it_is_told_once_with_one_optimiser_for_each_parameter_too(how):
    model = parallelise(how, Net(layers=0))
    optimizers = [torch.optim.SGD([p], lr=0.1) for p in model.parameters()]
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(2):
            with shardsync.no_sync(model):
                model(data()).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert [each.category for each in heard].count(GradientWarning) == 1


@EACH_FRONT_END
@pytest.mark.parametrize("by_name", [False, True])
def test_a_closure_is_checked_after_it_has_run(how, by_name):
    """Lightning runs a step's last backward in the closure."""
    model = parallelise(how, Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def microbatch(syncs):
        with contextlib.nullcontext() if syncs else shardsync.no_sync(model):
            model(data()).backward()
        return "loss"

    def step(closure):
        return optimizer.step(closure=closure) if by_name else optimizer.step(closure)

    with strict():
        microbatch(False)
        assert step(lambda: microbatch(True)) == "loss"
        before = local_weights(model)
        with pytest.raises(GradientWarning):
            step(lambda: microbatch(False))
    assert all(map(torch.equal, before, local_weights(model)))


@EACH_FRONT_END
def test_it_communicates_nothing_reads_nothing_and_is_linear(how):
    def calls(count):
        model = parallelise(how, Handover(*(torch.zeros(2) for _ in range(count))))
        model(*[torch.ones(2)] * count).backward()
        optimizers, found = [torch.optim.SGD([p], lr=0) for p in model.parameters()], []
        optimizers[0].step()

        def note(frame, event, _):
            found.append(event == "line" and "src/shardsync" in frame.f_code.co_filename)
            return note

        with Collectives() as seen, no_host_synchronisation():
            sys.settrace(note)
            try:
                for optimizer in optimizers:
                    optimizer.step()
            finally:
                sys.settrace(None)
        assert not seen.calls
        return sum(found)

    assert 0 < calls(16) <= 4 * calls(4)


@pytest.mark.parametrize("how", ["ddp", "replicate"])
def test_compare_refuses_a_step_that_nothing_reduces(how):
    model = parallelise(how, Net())
    inner = getattr(model, "module", model)

    def step():
        with shardsync.no_sync(model):
            model(data()).backward()
        if how == "ddp":
            inner(data()).backward()

    with pytest.raises(RuntimeError, match=r"nothing has reduced.*layers\.0\.0\.weight"):
        shardsync.compare(model, step, policies=[shardsync], repeats=1)


# No false alarms


@EACH_FRONT_END
def test_accumulation_clipping_and_a_gradient_scaler(how):
    model, scaler = parallelise(how, Net()), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    with strict():
        for step in range(3):
            with shardsync.no_sync(model):
                scaler.scale(model(data(step=step))).backward()
            scaler.scale(model(data())).backward()
            scaler.unscale_(optimizer)
            shardsync.clip_grad_norm_(model, 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=step == 1)


@EACH_FRONT_END
def test_a_gans_other_half(how):
    generator, critic = parallelise(how, nn.Linear(6, 6)), parallelise(how, Net())
    for step in range(2):
        with shardsync.no_sync(critic):
            critic(generator(data())).backward()
        quiet_step(generator)
        critic.zero_grad(set_to_none=bool(step))
        critic(data()).backward()
        quiet_step(critic)


@pytest.mark.parametrize("how", [*WITH_DDP, "sharded before the import"])
def test_ignore_lists(how):
    model = Net()
    if how == "fully_shard":
        shard(model, ignored_params={model.out.bias, *model.layers[0][0].parameters()})
    elif how in WITH_DDP:
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["out.bias"])
        model = parallelise(how, model)
    else:
        shard(model, fully_shard=fully_shard, ignored_params={model.out.bias})
        fsdp_ignored._ignored.clear()
        with mock.patch.object(fsdp_ignored, "complete", False), pytest.warns(UserWarning):
            shardsync.attach(model)
    model(data()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    quiet_step(model)


def test_zero():
    ddp = parallelise("ddp", Net())
    optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam)
    with strict():
        for step in range(2):
            ddp(data(step=step)).backward()
            optimizer.step()


@EACH_FRONT_END
@pytest.mark.ranks(1)
def test_one_rank(how):
    model = parallelise(how, Net())
    with shardsync.no_sync(model):
        model(data()).backward()
    quiet_step(model)


@EACH_FRONT_END
def test_models_that_shardsync_does_not_reduce(how):
    model, plain = parallelise(how, Net()), Net()
    others = [plain, DDP(copy.deepcopy(plain)), shard(Net(), reduce=None)]
    others.append(shardsync.detach(parallelise(how, Net())))
    for other in others:
        with shardsync.no_sync(other) if other in others[1:3] else contextlib.nullcontext():
            getattr(other, "module", other)(data()).backward()
        quiet_step(other)
    model(data()).backward()
    quiet_step(model, [*model.parameters(), *plain.parameters()])


def test_stock_blocks_inside_a_model_of_ours():
    model = Net()
    shardsync.fully_shard(model.layers[0], mesh=mesh(dp=2), reduce=None)
    shardsync.fully_shard(model, mesh=mesh(dp=2))(data()).backward()
    quiet_step(model)


def test_two_wrappers_of_one_module():
    model = Net()
    first, second = (parallelise("ddp", model) for _ in range(2))
    for ddp in (first, second):
        ddp(data()).backward()
        quiet_step(model)
