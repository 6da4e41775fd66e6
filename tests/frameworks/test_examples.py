"""Real frameworks, run plainly and through `shardsync run`. See `make test-frameworks`."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import forking, gradients
from tests.support.launch import python, side_by_side
from tests.support.oracle import assert_near

pytestmark = pytest.mark.frameworks

EXAMPLES = Path(__file__).parents[2] / "examples"
RUN = ["-m", "shardsync", "run", "--strict"]
STEPS = 3
QUIET = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
}
ATTACH_TO_FABRIC = """
import faulthandler, warnings
import lightning, fabric_ddp, shardsync

faulthandler.dump_traceback_later(280, exit=True)
warnings.simplefilter("error", shardsync.GradientWarning)
fabric = lightning.Fabric(strategy="ddp", devices=2)
fabric.launch()
model, optimizer = fabric_ddp.set_up(fabric)
shardsync.attach(model, reduce=shardsync.ReducePolicy(wire="int8"))
fabric_ddp.train(fabric, model, optimizer)
shardsync.check_replicas(model)
(bucket,) = shardsync.explain(model).buckets
fabric.print(f"reduces {len(bucket.parameters)} parameters as {bucket.transfers[0].wire}")
"""


def run(folder, example, *arguments, ranks, prefix=(), launcher="fork"):
    """Run `example` in a new `folder`, where it leaves its gradients. Gives the finished process.

    The ranks are started by `launcher`: "fork", which is quickest, "torchrun", or "the example".
    """
    folder.mkdir()
    path = EXAMPLES / example
    fork = [forking.__file__, ranks, path] if launcher == "fork" else []
    return python(
        *prefix, *fork, gradients.__file__, *arguments, cwd=folder,
        ranks=ranks if launcher == "torchrun" else 0, EXAMPLE=str(path), **QUIET,
    )  # fmt: skip


def train(folder, *arguments, ranks, **options):
    """Gives what shardsync took over, and the gradients by rank, step and parameter."""
    done = run(folder, *arguments, ranks=ranks, **options)
    output = done.stdout + done.stderr
    assert "has not taken over" not in output
    assert "took over nothing" not in output
    assert len(list(folder.glob("gradients-*"))) == ranks * STEPS
    taken = re.findall(r"shardsync has taken over (\w+ from \w+)", output)
    return taken, load(folder, ranks, STEPS)


def assert_same(ours, stock, steps=STEPS):
    for rank, (got, want) in enumerate(zip(ours, stock, strict=True)):
        for index, history in enumerate(zip(*want[:steps], strict=True)):
            # Not in every step: LoRA's first matrix has no gradient until its second has moved.
            assert any(grad.any() for grad in history), f"gradient {index} is zero on rank {rank}"
        for step in range(steps):
            for index, pair in enumerate(zip(got[step], want[step], strict=True)):
                assert_near(*pair, 1e-6, f"gradient {index} of step {step} on rank {rank}")


def check(folder, *arguments, takes, ranks, steps=STEPS, launcher="fork", policy=()):
    """Assert that both runs give the same gradients in their first `steps`.

    `policy` holds flags for `shardsync run`. Returns the gradients of the plain run.
    """
    launch = {"ranks": ranks, "launcher": launcher}
    (taken_unasked, stock), (taken, ours) = side_by_side(
        partial(train, folder / "plain", *arguments, **launch),
        partial(train, folder / "ours", *arguments, prefix=[*RUN, *policy], **launch),
    )
    assert taken_unasked == []
    assert len(list(folder.glob("plain/stock-fsdp-*"))) == (ranks if "FSDP2" in takes else 0)
    assert taken == [takes]
    assert not list(folder.glob("ours/stock-fsdp-*"))
    assert_same(ours, stock, steps)
    return stock


def check_watched(folder, *arguments, ranks, **options):
    """Like `check`, under `--watch --record`."""
    flags = ["--watch", "--record", "record.jsonl"]
    check(folder, *arguments, ranks=ranks, policy=flags, **options)
    lines = list(map(json.loads, (folder / "ours" / "record.jsonl").read_text().splitlines()))
    assert [(line["step"], line["alarms"]) for line in lines] == [(1, []), (2, []), (3, [])]
    for line in lines:
        by_rank = line["rank_norms"] + line["compute_seconds"]
        assert len(by_rank) == 2 * ranks and min(by_rank) > 0
        assert line["norm"] > 0 and line["noise"] > 0


@pytest.mark.parametrize("axis", ["--tp", "--pp"])
def test_torchtitans_llama(axis, tmp_path):
    takes = "FSDPLlama3Model from FSDP2"
    check_watched(tmp_path, "torchtitan_trainer.py", "llama3", axis, 2, ranks=4, takes=takes)


@pytest.mark.parametrize(
    ("flags", "launcher"),
    [([], "torchrun"), (["--defer"], "fork")],
    ids=["syncing-each", "deferred"],
)
def test_torchtitans_llama_accumulating_in_bf16(flags, launcher, tmp_path):
    """torchtitan's Linear adds each product into the fp32 `.grad` that it finds, unrounded.

    If that `.grad` were hidden from it, each product would be rounded to bf16 first. The result
    would then differ from stock's by about a thousand times what is allowed.
    """
    arguments = ["llama3", "--bf16", "--accumulate", 3, *flags]
    takes = "FSDPLlama3Model from FSDP2"
    check(tmp_path, "torchtitan_trainer.py", *arguments, ranks=2, takes=takes, launcher=launcher)


def test_torchtitans_deepseek_with_expert_parallelism(tmp_path):
    """Only the first step: routing and the experts' bf16 magnify a weight's last bit."""
    takes = "FSDPDeepSeekV3Model from FSDP2"
    arguments = ["deepseek_v3", "--ep", 2]
    check_watched(tmp_path, "torchtitan_trainer.py", *arguments, ranks=4, takes=takes, steps=1)


def test_the_transformers_trainer_with_ddp(tmp_path):
    takes = "LlamaForCausalLM from DDP"
    check_watched(tmp_path, "transformers_trainer.py", ranks=2, takes=takes, launcher="torchrun")


def test_the_transformers_trainer_with_fsdp(tmp_path):
    takes = "FSDPLlamaForCausalLM from FSDP2"
    check_watched(tmp_path, "transformers_trainer.py", "--fsdp", ranks=2, takes=takes)


def test_the_transformers_trainer_with_ddp_accumulating_in_bf16(tmp_path):
    check(tmp_path, "transformers_trainer.py", "--bf16", ranks=2, takes="LlamaForCausalLM from DDP")


def test_the_transformers_trainer_with_fsdp_accumulating_in_bf16(tmp_path):
    """The Trainer asks FSDP2 to reduce in bf16, which `native`, the default on NCCL, does too.

    An exchange, the default on gloo, sums in fp32, and so lacks stock's rounding.
    """
    options = {"takes": "FSDPLlamaForCausalLM from FSDP2", "policy": ["--algorithm=native"]}
    check(tmp_path, "transformers_trainer.py", "--fsdp", "--bf16", ranks=2, **options)


def check_compare(folder, example, *arguments, ranks, steps):
    """Assert that `--compare` keeps a plain run's gradients. Returns what it printed."""
    command = [example, *arguments, "--steps", steps]
    _, done = side_by_side(
        partial(run, folder / "plain", *command, ranks=ranks),
        partial(
            run, folder / "ours", *command, ranks=ranks, prefix=[*RUN, "--compare", "--explain"]
        ),
    )
    assert_same(load(folder / "ours", ranks, steps), load(folder / "plain", ranks, steps), steps)
    shutil.rmtree(folder)  # so many steps' gradients take gigabytes
    assert done.stderr.count("--explain: the plan for") == 1
    for label in ("stock", "ReducePolicy()", "ReducePolicy(algorithm='native')"):
        assert len(re.findall(rf"^  {re.escape(label)} .* ms ", done.stderr, re.MULTILINE)) == 1
    return done.stderr


def load(folder, ranks, steps):
    return [
        [torch.load(folder / f"gradients-{rank}-{step}.pt") for step in range(steps)]
        for rank in range(ranks)
    ]


@pytest.mark.parametrize("flags", [[], ["--fsdp"]], ids=["DDP", "FSDP2"])
def test_compare_in_the_transformers_trainer(flags, tmp_path):
    said = check_compare(tmp_path, "transformers_trainer.py", *flags, ranks=2, steps=100)
    assert said.count("--compare has finished") == 1
    assert "Training goes on under ReducePolicy()." in said


def test_compare_in_torchtitan_with_deferred_accumulation(tmp_path):
    arguments = ["llama3", "--accumulate", 2, "--defer"]
    said = check_compare(tmp_path, "torchtitan_trainer.py", *arguments, ranks=2, steps=100)
    assert said.count("--compare has finished") == 1


def test_compare_in_torchtitans_pipeline_which_ends_early(tmp_path):
    said = check_compare(tmp_path, "torchtitan_trainer.py", "llama3", "--pp", 2, ranks=4, steps=24)
    assert said.count("--compare was cut short, as the job ended at step 24") == 1


def test_trl_with_lora_and_ddp(tmp_path):
    check(tmp_path, "trl_lora.py", ranks=2, takes="PeftModelForCausalLM from DDP")


def test_trl_with_lora_and_fsdp(tmp_path):
    takes = "FSDPPeftModelForCausalLM from FSDP2"
    check(tmp_path, "trl_lora.py", "--fsdp", ranks=2, takes=takes)


def test_the_lightning_trainer(tmp_path):
    launch = {"ranks": 2, "launcher": "the example"}
    stock = check(tmp_path, "lightning_trainer.py", takes="Regression from DDP", **launch)

    # A narrow wire's rounding shows that the policy reaches the rank that Lightning starts.
    prefix = [*RUN, "--wire=int8"]
    _, narrow = train(tmp_path / "int8", "lightning_trainer.py", prefix=prefix, **launch)
    got, want = (torch.cat([grad.flatten() for grad in run[1][0]]) for run in (narrow, stock))
    assert 1e-4 < (got - want).norm() / want.norm() < 2e-2


def test_fabric(tmp_path):
    check(tmp_path, "fabric_ddp.py", ranks=2, launcher="the example", takes="Sequential from DDP")


def test_attach_and_explain_take_fabrics_wrapper(tmp_path):
    (tmp_path / "train.py").write_text(ATTACH_TO_FABRIC)
    done = python("train.py", cwd=tmp_path, PYTHONPATH=str(EXAMPLES), **QUIET)
    assert "reduces 4 parameters as int8" in done.stdout
