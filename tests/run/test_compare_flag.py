"""`shardsync run --compare`. Every job's weights are held to a single process's."""

import contextlib
import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed._composable import replicate
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel as DDP

import shardsync
from shardsync import ReducePolicy
from shardsync._run import comparing
from shardsync._run.models import policy_of
from shardsync._run.turns import MOST_STEPS, ROUNDS, Turns, argument_for, command_for
from shardsync._torch import capture
from tests.support.attachment import stock
from tests.support.following import assert_said, following
from tests.support.launch import python, side_by_side
from tests.support.oracle import (
    WIDTH,
    Experts,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    dp_ranks,
    everyones,
    shard,
    twins,
)
from tests.support.pool import mesh
from tests.support.scripts import RUN
from tests.support.steps import strict

AUTO, NATIVE = ReducePolicy(), ReducePolicy("native")
BUILDERS = {
    "FSDP2": lambda model: stock("FSDP2", model),
    "HSDP": lambda model: shard(model, mesh(replicate=2, shard=2), fsdp.fully_shard),
    "DDP": DDP,
    "DDP with views": lambda model: DDP(
        model, gradient_as_bucket_view=True, find_unused_parameters=True
    ),
    "static DDP": lambda model: DDP(model, static_graph=True),
    "composable DDP": replicate,
    "replicate": shardsync.replicate,
    "attached": lambda model: shardsync.attach(stock("FSDP2", model)),
}
two = pytest.mark.ranks(2)


@contextlib.contextmanager
def compared(*flags, most=MOST_STEPS, patience=60, **fields):
    """`--compare`, with `most` for its limit, and with `GradientWarning` as an error."""
    with (
        mock.patch.multiple(comparing, MOST_STEPS=most, PATIENCE=patience),
        following("compare", *flags, **fields) as output,
        strict(),
    ):
        yield output


class Job:
    """A model and the single process, each with an optimiser."""

    def __init__(self, kind, model=None):
        model, self.single = twins(model or Net(layers=1))
        self.model, self.steps = BUILDERS[kind](model), 0
        self.optimizers = [
            torch.optim.SGD(each.parameters(), lr=0.02, momentum=0.5)
            for each in (self.model, self.single)
        ]
        self.policies = []  # the one that each step ran under, with None for stock

    def train(self, steps, microbatches=1, set_to_none=True, **options):
        for _ in range(steps):
            for left in reversed(range(microbatches)):
                with shardsync.no_sync(self.model) if left else contextlib.nullcontext():
                    backward(self.model, self.single, 9 * self.steps + left, **options)
            self.policies.append(policy_of(self.model))
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
            self.steps += 1
        return self

    def check(self):
        """Assert that the weights are right, and that all ranks have changed policy together."""
        assert_weights(self.model, self.single)
        assert all(each == self.policies for each in everyones(self.policies))


def assert_weights(model, single):
    for (name, got), want in zip(model.named_parameters(), single.parameters(), strict=True):
        assert_near(got, want, what=name)


def rows(output):
    return re.findall(r"^  (stock|ReducePolicy\(.*\)) +[\d,.]+ ms", output.getvalue(), re.MULTILINE)


def fewest_steps(kind):
    """The lowest limit within which all the turns can end."""
    return 51 if "DDP" in kind else 25 if kind == "attached" else 36


def check_whole_comparison(kind, **options):
    with compared(most=(steps := fewest_steps(kind))) as output:
        (job := Job(kind)).train(steps, **options).check()
    scripted = kind in ("replicate", "attached")
    assert set(job.policies) == {AUTO, NATIVE, *[None] * (not scripted)}
    assert policy_of(job.model) == job.policies[-1] == AUTO
    assert_said(output, "--compare has finished.", "Training goes on under ReducePolicy().")
    assert_said(output, *["gives stock no turn, because the script"] * scripted)
    labels = ["stock", "ReducePolicy()", "ReducePolicy(algorithm='native')"][scripted:]
    assert rows(output) == (labels if dist.get_rank() == 0 else [])


@two
@pytest.mark.parametrize("kind", ["FSDP2", "DDP", "replicate"])
def test_all_take_turns_and_training_stays_right(kind):
    check_whole_comparison(kind)


@two
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["FSDP2", "DDP with views", "replicate", "attached"])
def test_with_accumulation_into_gradients_that_stay(kind):
    check_whole_comparison(kind, microbatches=2, set_to_none=False)


@two
@pytest.mark.slow
def test_a_static_graph():
    check_whole_comparison("static DDP")


@two
def test_torchs_composable_replicate_keeps_no_reducer_of_an_earlier_turn():
    with compared(most=51):
        (job := Job("composable DDP")).train(7).check()
    ddp = replicate.state(job.model)._ddp
    assert policy_of(ddp) == AUTO  # in the turn after stock's
    assert not ddp._forward_pre_hooks  # each would hold a reducer, and its buckets


@pytest.mark.ranks
@pytest.mark.slow
def test_hsdp():
    check_whole_comparison("HSDP", microbatches=2)


@two
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["FSDP2", "DDP"])
def test_the_turns_are_exact_and_watched_and_the_flags_policy_follows_them(kind):
    fields = {"watch": True, "wire": "int8", "seed": 3}
    with compared("explain", "watch", most=fewest_steps(kind), **fields) as output:
        job = Job(kind).train(fewest_steps(kind))
        job.model(data() * (torch.nan if dist.get_rank() else 1)).backward()
        found = shardsync.find_nonfinite(job.model)
    watched = {ReducePolicy(each, watch=True) for each in ("auto", "native")}
    assert set(job.policies[2:35]) == {None, *watched}
    assert job.policies[0] == job.policies[-1] == ReducePolicy(**fields)
    assert found and all(list(ranks) == [1] for ranks in found.values())
    assert_said(output, "has finished", "the plan for")


@pytest.mark.ranks
@pytest.mark.slow
def test_a_pipelines_stages_take_their_turns_together():
    """Each rank has two stages, with an optimiser for each."""
    on, loss, count = mesh(pp=2, dp=2), nn.functional.mse_loss, 4
    model, single = twins(nn.Sequential(*Net(layers=count).layers))
    mine, (rank, world) = range(on["pp"].get_local_rank(), count, 2), dp_ranks(on["dp"])
    example, policies = torch.zeros(2, WIDTH, requires_grad=True), []
    with compared(most=36) as output:
        stages = [
            pipelining.PipelineStage(
                fsdp.fully_shard(model[index], mesh=on["dp"]), index, count, torch.device("cpu"),
                input_args=example if index else example.detach(), output_args=example,
                group=on.get_group("pp"),
            )
            for index in mine
        ]  # fmt: skip
        runner = pipelining.ScheduleInterleaved1F1B(stages, 2, loss_fn=loss)
        parts = [*(model[index] for index in mine), single]
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in parts]
        for step in range(36):
            runner.step(*[data(rank, step)][: 0 in mine], target=data(rank, 99))
            for r in range(world):
                (loss(single(data(r, step).double()), data(r, 99).double()) / world).backward()
            policies.append(policy_of(model[mine[0]]))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    for index in mine:
        assert_weights(model[index], single[index])
    assert everyones(policies) == [policies] * 4 and set(policies) == {None, AUTO, NATIVE}
    assert_said(output, "has finished")


@two
@pytest.mark.parametrize(
    ("steps", "phrase"), [(1, "no result yet"), (10, "too few turns"), (23, "less sure than 95%")]
)
def test_a_job_that_is_too_short_gets_what_there_is(steps, phrase):
    with compared(most=36) as output:
        Job("FSDP2", Net(layers=0)).train(steps).check()
    assert_said(output, f"was cut short, as the job ended at step {steps}.", phrase)


@two
def test_it_says_at_exit_that_no_optimiser_stepped():
    with compared() as output:
        DDP(Net())(data()).backward()
    assert_said(output, "has no result, because no optimiser stepped")


@two
@pytest.mark.parametrize("kind", ["DDP", "replicate"])
@pytest.mark.parametrize("before", [1, 3])
def test_a_cuda_graph_ends_it_under_the_reduction_that_was_captured(kind, before):
    with compared() as output:
        job = Job(kind).train(before)
        with mock.patch.object(capture, "capturing", lambda: True), torch.no_grad():
            job.model(data())
        job.train(8).check()
    assert len(set(job.policies[before:])) == 1
    assert_said(output, "has stopped, because the job captures a CUDA graph")
    assert_said(output, *["restart without --compare"] * (job.policies[-1] is None))


@two
def test_stock_gets_no_turn_if_it_would_reduce_wrongly():
    """Stock FSDP2 adds up different experts' gradients if the ranks use different ones."""
    with compared(most=25) as output:
        job = Job("FSDP2", Experts()).train(26, loss=lambda model, x, rank: model(x, rank))
    job.check()
    assert set(job.policies) == {AUTO, NATIVE}
    assert_said(output, "gives stock no turn, because FSDP2's ranks use different", "has finished")


@two
@pytest.mark.parametrize("kind", ["DDP", "replicate"])
def test_ranks_that_join_get_no_turns(kind):
    with compared() as output:
        job = Job(kind)
        with Join([job.model]):
            job.train(4)
    job.check()
    assert set(job.policies) == {AUTO}
    assert_said(output, "has stopped, because the job uses Join")


@two
@pytest.mark.slow
@pytest.mark.parametrize("skipped", [[3], range(3, 99)], ids=["once", "always"])
def test_a_rank_that_skips_steps_of_its_optimiser_hangs_nobody(skipped):
    """The rate is zero, so that the skipping rank's weights stay right."""
    with compared(most=40, patience=0.2) as output:
        job = Job("FSDP2")
        for optimizer in job.optimizers:
            optimizer.param_groups[0]["lr"] = 0.0
        for step in range(46):
            skips = dist.get_rank() == 1 and step in skipped
            with mock.patch.object(job.optimizers[0], "step") if skips else strict():
                job.train(1)
        backward(job.model, job.single)
    job.check()
    assert_grads(job.model, job.single)
    assert_said(output, "Training goes on under")


@two
def test_a_model_with_a_policy_of_its_own_is_left_as_it_is():
    with compared(most=35) as output:
        own, job = Job("replicate"), Job("FSDP2")
        for each in [own, job] * 4:
            each.train(1)
    own.check()
    job.check()
    assert set(own.policies) == {AUTO} and None in job.policies
    assert_said(output, "leaves out Net, because the script gives it a reduction of its own")


@two
def test_a_script_that_changes_the_policy_in_a_turn_keeps_its_choice():
    chosen = ReducePolicy("exchange")
    with compared(most=35) as output:
        job = Job("FSDP2").train(3)
        shardsync.attach(job.model, reduce=chosen)
        job.train(8).check()
    assert set(job.policies[3:]) == {chosen}
    assert_said(output, "has stopped, because the script has changed how FSDPNet is reduced")


@pytest.mark.parametrize("contenders", [2, 3, 4, 5])
@pytest.mark.parametrize("warm_up", [1, 2])
@pytest.mark.parametrize("opening", [2, comparing.GPU_OPENING_STEPS])
def test_the_turns_end_within_the_limit(contenders, warm_up, opening):
    policies = [ReducePolicy(seed=seed) for seed in range(contenders)]
    turns, steps = Turns(policies, warm_up, MOST_STEPS - 1 - opening), 0
    while turns.rounds < ROUNDS:
        steps += turns.length
        turns.finish_turn(1.0, None)
    assert steps == turns.steps < MOST_STEPS - opening


def test_the_advice_gives_the_flags_or_the_scripts_argument():
    def advice(first, spell):
        quick = ReducePolicy("native", watch=True)
        turns = Turns([first, quick], 1, 50)
        while turns.rounds < ROUNDS:
            turns.finish_turn(*((0.5, 3 * 10**8) if turns.contender == quick else (1.0, 2 * 10**8)))
        return turns.report(spell)[-2:]

    assert advice(None, command_for) == [
        "For 2.00 times stock's speed, with 100 MB more peak memory (+50.0%), use:",
        "    shardsync run --algorithm native --watch SCRIPT",
    ]
    sentence, argument = advice(AUTO, argument_for)
    assert sentence.startswith("For 2.00 times the present speed")
    assert argument.strip() == "reduce=shardsync.ReducePolicy(algorithm='native', watch=True)"


SCRIPT = """
import os, sys, torch, torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 3))
optimizer, losses = torch.optim.AdamW(model.parameters()), []
torch.manual_seed(1 + dist.get_rank())
for step in range(int(sys.argv[1])):
    losses.append(model(torch.randn(4, 5)).square().mean())
    losses[-1].backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print([loss.item() for loss in losses])
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_through_torchrun_the_losses_are_a_plain_runs(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    flags = ["--compare", "--explain", "--watch"]
    plain, ours = side_by_side(
        partial(python, script, MOST_STEPS, ranks=2),
        partial(python, *RUN, *flags, script, MOST_STEPS, ranks=2),
    )
    assert ours.stdout == plain.stdout
    for phrase in ("the plan for Linear", "--compare has finished", "95% interval"):
        assert ours.stderr.count(phrase) == 1
