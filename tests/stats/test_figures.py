"""The norms and the noise scale of `stats` are a single process's, however the model is spread."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardsync
from shardsync import ReducePolicy
from shardsync._demo.meters import Collectives
from tests.stats.oracle import assert_stats, gradients_of, named, noise_scale, squares
from tests.support.handover import Handover
from tests.support.oracle import (
    BF16,
    FRONT_ENDS,
    WIDTH,
    WITH_DDP,
    Experts,
    Net,
    data,
    hosts,
    parallelise,
    shard,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
WATCH = ReducePolicy(watch=True)


@pytest.mark.parametrize("how", WITH_DDP)
def test_every_step_has_its_own_figures(how):
    model, single = twins(Net())
    model = parallelise(how, model, reduce=WATCH)
    for step in range(3):
        model.zero_grad(set_to_none=step != 1)
        model(data(step=step)).backward()
        stats, samples = shardsync.stats(model), gradients_of(single, 4, [step])
        assert_stats(stats, samples, 4)
        assert stats.noise_scale == pytest.approx(noise_scale(samples), 1e-3)
        assert stats.outliers == [] and min(stats.compute_seconds + stats.wait_seconds) > 0
    assert [name.removeprefix("module.") for name in stats.norms] == list(samples[0])


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize(
    ("options", "rel"),
    [
        ({"algorithm": "native"}, 1e-4),
        ({"algorithm": "two_level"}, 1e-4),
        ({"algorithm": "exchange", "kernels": "torch"}, 1e-4),
        ({"wire": "int8"}, 3e-2),
        ({"wire": "hadamard8"}, 3e-2),
    ],
    ids=str,
)
def test_with_any_algorithm_and_wire(how, options, rel):
    model, single = twins(Net())
    with hosts(*"aabb"):
        parallelise(how, model, reduce=ReducePolicy(watch=True, **options))(data()).backward()
    stats, samples = shardsync.stats(model), gradients_of(single, 4)
    assert_stats(stats, samples, 4, rel, rank_norms=False)
    assert stats.rank_norms == pytest.approx([squares(each) ** 0.5 for each in samples], 1e-4)


def test_hsdp_in_bf16():
    model, single = twins(Net())
    shard(model, mesh(r=2, s=2), reduce=WATCH, mp_policy=BF16)(data()).backward()
    assert_stats(shardsync.stats(model), gradients_of(single, 4), 4, 3e-2)


@pytest.mark.parametrize("how", WITH_DDP)
@pytest.mark.parametrize("syncs", [True, False])
def test_the_figures_cover_all_microbatches(how, syncs):
    model, single = twins(Net())
    model = parallelise(how, model, reduce=WATCH)
    for first in (0, 3):
        model.zero_grad()
        for step in range(first, first + 3):
            with (
                shardsync.no_sync(model) if step < first + 2 and not syncs else torch.enable_grad()
            ):
                model(data(step=step)).backward()
        samples = gradients_of(single, 4, range(first, first + 3))
        if not syncs:  # a rank sends the sum of its microbatches
            samples = [{n: sum(s[n] for s in samples[r::4]) for n in samples[0]} for r in range(4)]
        stats = shardsync.stats(model)
        assert_stats(stats, samples, 4)
        assert stats.noise_scale == pytest.approx(noise_scale(samples), 1e-3)


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_under_tensor_parallelism(how):
    on, (model, single) = mesh(dp=2, tp=2), twins(Net(hidden=12))
    parallelize_module(model.layers[0], on["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if how == "fully_shard":
        shard(model, on["dp"], reduce=WATCH)
    else:
        shardsync.replicate(model, mesh=on["dp"], reduce=WATCH)
    model(data(on["dp"].get_local_rank())).backward()
    stats, samples = shardsync.stats(model), gradients_of(single, 2)
    assert_stats(stats, samples, 2, rank_norms=False)
    assert stats.noise_scale == pytest.approx(noise_scale(samples), 1e-3)


def test_a_divide_factor_changes_the_norm_but_not_the_noise_scale():
    model, single = twins(Net())
    shard(model, reduce=WATCH)
    for module in (model, *model.layers):
        module.set_gradient_divide_factor(1.0)
    model(data()).backward()
    stats, samples = shardsync.stats(model), gradients_of(single, 4)
    assert_stats(stats, samples, 4, scale=4)
    assert stats.noise_scale == pytest.approx(noise_scale(samples), 1e-3)


def test_a_parameter_that_fsdp_ignores_counts_in_the_norm():
    model, single = twins(Net())
    shard(model, reduce=WATCH, ignored_params={model.out.bias})(data()).backward()
    dist.all_reduce(model.out.bias.grad.div_(4))
    assert_stats(shardsync.stats(model), gradients_of(single, 4), 4, rank_norms=False)


@pytest.mark.parametrize("how", WITH_DDP)
def test_parameters_that_some_ranks_or_all_leave_unused(how):
    model, single = twins(Experts())
    model = parallelise(how, model, reduce=WATCH, **({"unused": True} if how == "ddp" else {}))
    model(data(), int(dist.get_rank() == 3)).backward()
    stats = shardsync.stats(model)
    samples = gradients_of(single, 4, loss=lambda model, x, rank: model(x, int(rank == 3)))
    assert_stats(stats, samples, 4)
    assert stats.outliers == []


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_an_expert_is_compared_only_with_its_own_copies(how):
    wrap, on, rank = getattr(shardsync, how), mesh(edp=2, ep=2), dist.get_rank()
    dense, expert = model = nn.ModuleList(Handover(torch.zeros(4)) for _ in range(2))
    wrap(expert, mesh=on["edp"], reduce=WATCH)
    wrap(dense, mesh=mesh(dp=4), reduce=WATCH)
    for values, found in (([1, 100, 1, 100], []), ([1, 100, 50, 100], [(2, "1.p0")])):
        model.zero_grad()
        (expert(torch.full((4,), float(values[rank]))) + dense(torch.ones(4))).backward()
        stats = shardsync.stats(model)
        assert named(stats) == found
        assert stats.norm == pytest.approx(shardsync.clip_grad_norm_(model, math.inf).item())


@pytest.mark.parametrize("how", WITH_DDP)
def test_in_a_pipeline(how):
    on, (model, single) = mesh(pp=2, dp=2), twins(Net())
    stage, replica = on["pp"].get_local_rank(), on["dp"].get_local_rank()
    part = nn.Sequential()
    part.add_module("layers", nn.Sequential())
    part.layers.add_module(str(stage), model.layers[stage])
    if stage:
        part.add_module("out", model.out)
    if how == "fully_shard":
        shardsync.fully_shard(part, mesh=on["dp"], reduce=WATCH)
    else:
        part = parallelise(how, part, mesh=on["dp"], reduce=WATCH)
    shapes = {
        "input_args": torch.empty(2, WIDTH, requires_grad=bool(stage)),
        "output_args": torch.empty(2, 2 if stage else WIDTH, requires_grad=True),
    }
    piped = PipelineStage(part, stage, 2, torch.device("cpu"), group=on.get_group("pp"), **shapes)
    schedule = ScheduleGPipe(piped, 2, lambda output, _: output.square().mean())
    for step in range(2):
        part.zero_grad()
        schedule.step(*([] if stage else [data(replica, step)]), target=torch.zeros(4))
        stats, samples = shardsync.stats([part]), gradients_of(single, 2, [step])
        assert_stats(stats, samples, 2, rank_norms=False)
        if how != "replicate":  # a pipeline lets that reduce every microbatch
            assert stats.noise_scale == pytest.approx(noise_scale(samples), 1e-3)


@pytest.mark.parametrize("how", WITH_DDP)
def test_a_call_after_clipping_warns_once_and_is_then_served(how):
    model, single = twins(Net())
    model = parallelise(how, model, reduce=WATCH)
    for step, clip in enumerate([False, True, True]):
        model.zero_grad()
        model(data(step=step)).backward()
        if clip:
            shardsync.clip_grad_norm_(model, 1e-3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            stats = shardsync.stats(model)
        assert len(caught) == (step == 1)
        if caught:
            assert "before clipping" in str(caught[0].message) and caught[0].filename == __file__
            assert math.isnan(stats.norm) and stats.noise_scale is None
        else:
            assert_stats(stats, gradients_of(single, 4, [step]), 4)


@pytest.mark.parametrize("how", WITH_DDP)
@pytest.mark.parametrize("change", ["unscale", "clip"])
def test_a_change_that_no_version_shows_gives_no_wrong_norm(how, change):
    model, single = twins(Net())
    model = parallelise(how, model, reduce=WATCH)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=16.0, enabled=change == "unscale")
    for step in range(2):
        model.zero_grad()
        scaler.scale(model(data(step=step))).backward()
        if change == "unscale":
            scaler.unscale_(optimizer)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3, foreach=True)
        stats, samples = shardsync.stats(model), gradients_of(single, 4, [step])
        assert_stats(stats, samples, 4, scale=scaler.get_scale(), rank_norms=False)
        assert stats.noise_scale == pytest.approx(noise_scale(samples), 1e-3)
        scaler.update()


@pytest.mark.parametrize("how", WITH_DDP)
def test_zeroing_that_no_version_shows_ends_the_figures(how):
    model, single = twins(Net())
    model = parallelise(how, model, reduce=WATCH)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, foreach=True)
    for step in range(4):
        model(data(step=step)).backward()
        assert_stats(shardsync.stats(model), gradients_of(single, 4, [step]), 4)
        if step == 0:
            optimizer.zero_grad(set_to_none=False)
        for parameter in model.parameters():
            if step == 1:
                parameter.grad.data.zero_()
            elif step == 2:
                parameter.grad = torch.zeros_like(parameter.grad)


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_a_part_that_sits_out_a_step_has_no_figures_in_it(how):
    wrap = getattr(shardsync, how)
    always, once = model = nn.ModuleList(
        wrap(Handover(torch.zeros(4)), reduce=WATCH) for _ in range(2)
    )
    (always(torch.ones(4)) + once(torch.full((4,), math.nan))).backward()
    model.zero_grad()
    assert list(shardsync.find_nonfinite(model)) == ["1.p0"]
    always(torch.ones(4)).backward()
    stats = shardsync.stats(model)
    assert stats.norms == {"0.p0": 2} and stats.outliers == []
    assert shardsync.find_nonfinite(model) == {}


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_the_step_in_which_a_layer_is_unfrozen(how):
    model, single = twins(Net())
    parallelise(how, model, reduce=WATCH)
    for step in range(2):
        for each in (model, single):
            each.zero_grad()
            each.layers[0].requires_grad_(step == 1)
        model(data(step=step)).backward()
        stats, samples = shardsync.stats(model), gradients_of(single, 4, [step])
        assert_stats(stats, samples, 4)
        assert stats.noise_scale == pytest.approx(noise_scale(samples), 1e-3)


def test_two_models_with_the_same_names_are_not_taken_for_peers():
    small, large = (
        getattr(shardsync, how)(Handover(torch.zeros(4)), reduce=WATCH) for how in FRONT_ENDS
    )
    (small(torch.ones(4)) + large(torch.full((4,), 100.0))).backward()
    assert shardsync.stats([small, large]).outliers == []


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_with_an_optimiser_that_steps_in_backward(how):
    model, single = twins(Net())
    shardsync.step_in_backward(parallelise(how, model, reduce=WATCH), torch.optim.SGD, lr=0.0)
    for step in range(3):
        model(data(step=step)).backward()
        assert_stats(shardsync.stats(model), gradients_of(single, 4, [step]), 4)


@pytest.mark.parametrize("how", WITH_DDP)
def test_one_small_collective(how):
    model = parallelise(how, Net(), reduce=WATCH)
    for _ in range(2):
        model(data()).backward()
        with Collectives() as seen:
            shardsync.stats(model)
    assert seen.calls == ["allreduce_"]


def test_one_stage_gains_a_layer():
    on = mesh(pp=2, dp=2)
    stage = nn.Sequential()
    for count, norm in ((1, 8**0.5), (1 + on["pp"].get_local_rank(), 12**0.5)):
        while len(stage) < count:
            stage.append(shardsync.replicate(Handover(torch.zeros(4)), mesh=on["dp"], reduce=WATCH))
        stage.zero_grad()
        sum(layer(torch.ones(4)) for layer in stage).backward()
        assert shardsync.stats(stage).norm == pytest.approx(norm)


def test_only_the_ranks_of_a_group_take_part():
    on = mesh(island=2, dp=2)
    model = shardsync.replicate(Handover(torch.zeros(4)), mesh=on["dp"], reduce=WATCH)
    model(torch.ones(4)).backward()
    if on["island"].get_local_rank():
        stats = shardsync.stats(model, group=on.get_group("dp"))
        assert stats.norm == 2
        assert stats.rank_norms == pytest.approx([math.nan, math.nan, 2, 2], nan_ok=True)
    with pytest.raises(
        ValueError, match=r"group lacks rank \d, which holds a shard or a copy of p0"
    ):
        shardsync.stats(model, group=on.get_group("island"))


def test_one_sample_has_no_noise_scale():
    model = shardsync.replicate(Net(), mesh=mesh(pp=4, dp=1)["dp"], reduce=WATCH)
    model(data()).backward()
    stats = shardsync.stats(model)
    assert stats.noise_scale is None and stats.outliers == []
    assert "noise_scale" not in stats.as_dict()


def test_as_dict_is_flat():
    model = shardsync.replicate(Handover(torch.zeros(4)), reduce=WATCH)
    model(torch.full((4,), 21.0 if dist.get_rank() == 1 else 1.0)).backward()
    flat = shardsync.stats(model).as_dict()
    assert {type(value) for value in flat.values()} == {float}
    expected = {"norm": 12, "norms/p0": 12, "rank_norms/1": 42, "outliers": 1, "outliers/1": 21}
    assert expected.items() <= flat.items() and "wait_seconds/3" in flat


@pytest.mark.parametrize("how", WITH_DDP)
def test_what_cannot_be_answered_is_refused(how):
    with pytest.raises(ValueError, match=r"stats needs reduce=shardsync.ReducePolicy\(watch=True"):
        shardsync.stats(parallelise(how, Net()))
    model = parallelise(how, Net(), reduce=WATCH)
    with pytest.raises(TypeError, match="not its parameters"):
        shardsync.stats(model.parameters())
    with pytest.raises(RuntimeError, match="after a backward that syncs"):
        shardsync.stats(model)
    model(data()).backward()
    model.zero_grad()
    with shardsync.no_sync(model):
        model(data()).backward()
    with pytest.raises(RuntimeError, match="not after one under no_sync"):
        shardsync.stats(model)
