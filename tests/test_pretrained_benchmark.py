"""`python -m benchmarks.pretrained`, on a tiny random Llama. Nothing is downloaded."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from benchmarks import pretrained
from benchmarks.pretrained import Contender
from tests.support.launch import python
from tests.support.oracle import everyones
from tests.support.pool import mesh

ROOT = Path(__file__).parents[1]
SMALL = ["--device=cpu", "--length=16", "--repeats=2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A saved model with dropout, and a tokenizer that gives each byte a token."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    path = tmp_path_factory.mktemp("llama")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=2, max_position_embeddings=64, attention_dropout=0.5,
        tie_word_embeddings=True,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return str(path)


def run(folder, out, *arguments, ranks=0):
    """Gives the rows by case and contender, and what was shown as progress."""
    done = python(
        "-m", "benchmarks.pretrained", f"--model={folder}", f"--out={out}", *SMALL, *arguments,
        ranks=ranks, cwd=ROOT, HF_HUB_OFFLINE="1",
    )  # fmt: skip
    rows = json.loads((out / "pretrained.json").read_text())["rows"]
    assert done.stdout.count("x stock") == 1
    return {(row["case"], row["contender"]): row for row in rows}, done.stderr


@pytest.mark.slow
def test_every_case_under_torchrun(folder, tmp_path):
    rows, progress = run(folder, tmp_path, "--tokens", 32, 16, ranks=2)
    families = {"FSDP2": ["stock", "attach"], "DDP": ["stock", "attach", "replicate"]}
    assert list(rows) == [
        (f"{family}, {tokens} tokens, 2 ranks", name)
        for family, names in families.items()
        for tokens in (16, 32)
        for name in names
    ]
    for (_, name), row in rows.items():
        assert len(row["turns"]) == 2 and row["from"] <= row["x stock"] <= row["to"]
        assert name == "stock" or row["loss error"] < 1e-6
    assert progress.count("DDP, 32 tokens: step 6 of 6") == 1


@pytest.mark.slow
@pytest.mark.skipif(not pretrained.memory.measurable("cpu"), reason="needs Linux")
def test_one_case_with_a_text_and_its_memory(folder, tmp_path):
    arguments = ["--only=replicate", f"--text={ROOT / 'README.md'}", "--tokens", 16, 2048]
    rows, _ = run(folder, tmp_path, *arguments)
    assert len(rows) == 4
    for name in ("stock", "replicate"):
        short, long = (rows[f"DDP, {n} tokens, 2 ranks", name]["peak MB"] for n in (16, 2048))
        assert short > 1  # 99,000 weights, each with a gradient and AdamW's two moments
        assert long > short + 10  # the activations


def job_of(folder):
    return pretrained.Job(folder, torch.arange(256), 16, {16: 2}, "cpu", 0.0)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_ranks_read_different_text_and_contenders_the_same(folder):
    with mock.patch.object(pretrained.Trainer, "step", lambda self, batch: batch):
        stock, ours = (
            pretrained.Trainer(each, pretrained.load(folder), job_of(folder), mesh(dp=2))
            for each in (Contender("DDP", "stock"), Contender("DDP", "attach"))
        )
        batch = stock.prepare(64)()
        assert batch.shape == (4, 16) and torch.equal(batch, ours.prepare(64)())
    first, second = everyones(set(batch.flatten().tolist()))
    assert not first & second


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["unreduced", "doubled", "late"])
def test_a_wrong_gradient_is_not_reported(folder, fault):
    def attach(ddp):
        def doubled(state, bucket):  # the sum of two ranks, in place of their mean
            summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
            return summed.then(lambda done: done.value()[0])

        def late(module, inputs, output):  # on one rank, and only in the last step
            if next(steps) == 4 and dist.get_rank() == 1:
                output.loss = output.loss * 1.001

        steps = iter(range(1, 5))
        if fault == "late":
            ddp.register_forward_hook(late)
        else:
            ddp.register_comm_hook(None, doubled if fault == "doubled" else noop_hook)
        return ddp

    contenders = [Contender("DDP", "stock"), Contender("DDP", "attach")]
    what = "the loss of step 4" if fault == "late" else "the first gradient's norm"
    with mock.patch("shardsync.attach", attach), pytest.raises(RuntimeError, match=what):
        pretrained.race_family(job_of(folder), contenders, mesh(dp=2))


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        pretrained.main([*SMALL, *arguments])
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--repeats=1", "--repeats must be at least 2"),
        ("--length=0", "--length must be at least 2"),
        ("--tokens=24", "--tokens must be positive multiples of --length"),
        ("--tokens=0", "--tokens must be positive multiples of --length"),
        ("--only=zero", "invalid choice"),
        (f"--text={ROOT / 'absent.txt'}", "--text must name a file"),
        (f"--text={ROOT / 'tests/data/policy-0.1.0.pt'}", "--text must name a file of UTF-8"),
    ],
    ids=["repeats", "length", "tokens", "no-tokens", "only", "no-file", "binary"],
)
def test_bad_arguments(argument, message, capsys):
    assert message in refusal(capsys, argument)


@pytest.mark.slow
def test_a_model_or_a_text_that_will_not_do(folder, tmp_path, capsys):
    assert "--model must be" in refusal(capsys, f"--model={tmp_path}")
    assert "at most 64" in refusal(capsys, f"--model={folder}", "--length=128")
    (short := tmp_path / "short.txt").write_text("Too short.")
    assert "2 ranks need 16 each" in refusal(capsys, f"--model={folder}", f"--text={short}")
