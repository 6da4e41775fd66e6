"""Fine-tunes a pretrained language model beside stock FSDP2 and DDP: step time and peak memory.

A step is forward, backward, clipping and AdamW, and each rank reads its own part of a real text.
Every step's loss is checked against stock's before anything is reported. It starts two local ranks,
or runs on those of torchrun. GPUs compute in bf16 and the CPU in fp32; both reduce in fp32.
"""

import argparse
import functools
import gc
import importlib.util
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

import shardsync
from shardsync._demo import ranks, text

from . import harness, memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE, MAX_NORM = 2e-5, 1.0
# For each device: the tokens in a rank's short and long batch, and the timed steps of each.
TOKENS = {"cpu": (128, 384), "cuda": (128, 8192)}
REPEATS = {"cpu": (7, 5), "cuda": (21, 21)}
# How far a loss may be from stock's, relative to it. In bf16, a weight's last fp32 bit can change
# how it is rounded, and some of a GPU's kernels add in no fixed order.
TOLERANCE = {"cpu": 1e-4, "cuda": 2e-2}


class Contender(NamedTuple):
    """One way to train: the stock wrapper that it is compared with, and its own name."""

    family: str  # "FSDP2" or "DDP"
    name: str  # "stock", or the function of shardsync that it calls

    def __str__(self) -> str:
        return f"{self.family}, {self.name}"


# What `--only` chooses from. The contenders of one family take turns with one stock model.
CASES = {
    "fsdp2": Contender("FSDP2", "attach"),
    "ddp": Contender("DDP", "attach"),
    "replicate": Contender("DDP", "replicate"),
}


class Job(NamedTuple):
    """What every rank needs to know."""

    model: str  # a name on the Hugging Face Hub, or a folder
    text: torch.Tensor  # the whole text's tokens
    length: int  # tokens in a sequence
    batches: dict[int, int]  # from the tokens in a rank's batch to the timed steps, short first
    device: str
    started: float  # the `time.time()` from which progress is counted

    def say(self, line: str) -> None:
        """Show progress, on the first rank."""
        if dist.get_rank() == 0:
            print(f"{time.time() - self.started:5.0f} s  {line}", file=sys.stderr, flush=True)


class Trainer:
    """One contender's model and optimiser. All of a rank's trainers draw the same batches."""

    def __init__(self, contender: Contender, model: nn.Module, job: Job, mesh: DeviceMesh) -> None:
        self._job, self._stock = job, contender.name == "stock"
        # FSDP2 casts the parameters itself.
        self._autocast = job.device == "cuda" and contender.family == "DDP"
        self._model = parallelise(contender, model.train(), mesh)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), LEARNING_RATE, fused=True)
        self._text = job.text.tensor_split(dist.get_world_size())[dist.get_rank()]
        # For each step so far. They stay on the device, so that a step never waits to read them.
        self.losses: list[torch.Tensor] = []
        self.norms: list[torch.Tensor] = []

    def prepare(self, tokens: int) -> Callable[[], None]:
        """Draw the next batch, of `tokens` tokens, and return the step that trains on it."""
        job = self._job
        # The global seed also gives every contender the same dropout.
        torch.manual_seed(len(self.losses) * dist.get_world_size() + dist.get_rank())
        sequences = self._text.unfold(0, job.length, 1)
        batch = sequences[torch.randint(len(sequences), (tokens // job.length,))]
        return functools.partial(self.step, batch.to(job.device))

    def step(self, batch: torch.Tensor) -> None:
        """Train on `batch`, which holds one sequence of tokens in each row."""
        with torch.autocast(self._job.device, torch.bfloat16, enabled=self._autocast):
            loss = self._model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self._model.parameters(), MAX_NORM)
        # shardsync checks a step through hooks on all optimisers. Stock must not pay for them.
        with (
            mock.patch.dict(_global_optimizer_pre_hooks, clear=self._stock),
            mock.patch.dict(_global_optimizer_post_hooks, clear=self._stock),
        ):
            self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(loss.detach())
        self.norms.append(norm)


def parallelise(contender: Contender, model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """Shard, wrap or replicate `model` as `contender` says, and return the module to call."""
    if contender.name == "replicate":
        return shardsync.replicate(model.to(mesh.device_type))
    if contender.family == "DDP":
        model = nn.parallel.DistributedDataParallel(model.to(mesh.device_type))
    else:
        compute = torch.bfloat16 if mesh.device_type == "cuda" else None
        policy = MixedPrecisionPolicy(compute, torch.float32)
        for module in (*blocks_of(model), model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    return model if contender.name == "stock" else shardsync.attach(model)


def blocks_of(model: nn.Module) -> Sequence[nn.Module]:
    """The model's transformer blocks, taken to be the list of modules with the most weights."""
    lists = [list(module) for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(
        lists,
        key=lambda blocks: sum(p.numel() for block in blocks for p in block.parameters()),
        default=[],
    )


def load(name: str, dtype: torch.dtype | str = torch.float32, download: bool = False) -> nn.Module:
    """Load the model on the CPU. Without `download`, it must be in a folder or in the cache."""
    import transformers

    if not download:
        transformers.utils.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, local_files_only=not download
    )


def small_model(job: Job) -> nn.Module:
    """A Llama of almost no size that reads the same tokens, for loading code before measuring."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=int(job.text.max()) + 1, hidden_size=4, intermediate_size=4,
        num_hidden_layers=1, num_attention_heads=1, tie_word_embeddings=True,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def check(contender: Contender, ours: Trainer, stock: Trainer, tolerance: float) -> float:
    """Compare every loss so far with stock's. Every rank must call it.

    Clipping and AdamW both hide a gradient that is wrong by a constant factor. So the first step's
    gradient norm is compared too.

    Returns:
        The largest relative difference of a loss, on any rank.

    Raises:
        RuntimeError: On every rank, if a difference on any of them is above `tolerance`.
    """

    def values(trainer: Trainer) -> torch.Tensor:
        norm = trainer.norms[0]
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        return torch.tensor([float(each) for each in (norm, *trainer.losses)], dtype=torch.float64)

    got, want = values(ours), values(stock)
    errors = ((got - want).abs() / want.abs().clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)
    dist.all_reduce(errors, dist.ReduceOp.MAX)
    for step, error in enumerate(errors.tolist()):
        if error > tolerance:
            what = f"the loss of step {step}" if step else "the first gradient's norm"
            raise RuntimeError(
                f"{contender}: {what} differs from stock's by a relative {error:.1e}, where "
                f"{tolerance:.0e} is allowed. Nothing is reported."
            )
    return float(errors[1:].max())


def race_family(
    job: Job, contenders: Sequence[Contender], mesh: DeviceMesh
) -> dict[int, dict[str, harness.Row]]:
    """Train the contenders in turns, and check them against the first, which is stock.

    The same models go on from the short batch to the long one, so each is loaded once.

    Returns:
        Each contender's times, by the tokens in a batch and then by its name.
    """
    trainers = {each: Trainer(each, load(job.model), job, mesh) for each in contenders}
    stock, results = trainers[contenders[0]], {}

    def prepare(trainer: Trainer, tokens: int, last: int) -> Callable[[], None]:
        if trainer is stock:
            loss = f", after a loss of {stock.losses[-1]:.3f}" if stock.losses else ""
            step = f"step {len(stock.losses) + 1} of {last}"
            job.say(f"{contenders[0].family}, {tokens} tokens: {step}{loss}")
        return trainer.prepare(tokens)

    for tokens, repeats in job.batches.items():
        # A new shape costs a GPU new kernels and new memory. On the CPU it costs next to nothing.
        warm_up = memory.WARM_UP if job.device == "cuda" or not results else 0
        last = len(stock.losses) + warm_up + repeats
        turns = {
            each.name: functools.partial(prepare, trainer, tokens, last)
            for each, trainer in trainers.items()
        }
        results[tokens] = rows = harness.race(turns, repeats, job.device, warm_up)
        for each in contenders[1:]:
            rows[each.name]["loss error"] = check(
                each, trainers[each], stock, TOLERANCE[job.device]
            )
    return results


def times(
    job: Job, families: dict[str, list[Contender]]
) -> dict[str, dict[int, dict[str, harness.Row]]]:
    """Race one family after another, so that only one family's models are in memory."""
    mesh, results = init_device_mesh(job.device, (dist.get_world_size(),)), {}
    if job.device == "cuda" and ranks.sharing_gpus():
        job.say("Ranks share a GPU, so the times say nothing about speed.")
    for family, contenders in families.items():
        results[family] = race_family(job, contenders, mesh)
        gc.collect()
    return results


def peaks(job: Job, contender: Contender) -> dict[int, float]:
    """The fullest rank's peak memory in a steady step, in MB, by the tokens in a batch."""
    job.say(f"{contender}: peak memory")
    mesh = init_device_mesh(job.device, (dist.get_world_size(),))
    meter = memory.Meter(
        lambda: Trainer(contender, small_model(job), job, mesh).prepare(job.length)(), job.device
    )
    trainer = Trainer(contender, load(job.model), job, mesh)
    # What the warm-up leaves behind does not depend on the batch, and a measured process is slow.
    # So two tokens will do.
    for _ in range(memory.WARM_UP):
        trainer.step(job.text[None, :2].to(job.device))
    found = torch.tensor([meter.peak(trainer.prepare(tokens)) for tokens in job.batches])
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return dict(zip(job.batches, found.tolist()))


def make_parser() -> argparse.ArgumentParser:
    """The command line, with the options that all benchmarks have."""
    parser = harness.parser(__doc__)
    parser.prog = "python -m benchmarks.pretrained"
    parser.set_defaults(repeats=None)  # REPEATS has one for each batch
    add = parser.add_argument
    add("--model", default=MODEL, help="a causal language model's name or folder (%(default)s)")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (Python's reference manual)")
    add("--only", nargs="+", choices=list(CASES), default=list(CASES), help="the cases to run")
    add(
        "--tokens", nargs="+", type=int, metavar="N",
        help=f"tokens in a rank's batch ({TOKENS['cpu']} on the CPU, {TOKENS['cuda']} on GPUs)",
    )  # fmt: skip
    add("--length", type=int, default=128, help="tokens in a sequence (%(default)s)")
    add("--no-memory", action="store_true", help="leave out peak memory, which takes new processes")
    return parser


def read_batches(arguments: argparse.Namespace) -> dict[int, int]:
    """The timed steps for each size of batch, short first.

    Raises:
        ValueError: If `--length`, `--tokens` or `--repeats` is out of range.
    """
    length, repeats = arguments.length, arguments.repeats
    sizes = sorted(set(arguments.tokens or TOKENS[arguments.device]))
    if length < 2:
        raise ValueError(f"--length must be at least 2, not {length}.")
    if repeats is not None and repeats < 2:
        raise ValueError(f"--repeats must be at least 2, to give an interval, not {repeats}.")
    if wrong := [tokens for tokens in sizes if tokens < length or tokens % length]:
        raise ValueError(
            f"--tokens must be positive multiples of --length, which is {length}, and {wrong[0]} "
            f"is not. Pass, for example, --tokens {length} {4 * length}."
        )
    short, long = REPEATS[arguments.device]
    return {tokens: repeats or (short if tokens == sizes[0] else long) for tokens in sizes}


def read_text(path: Path | None) -> str:
    """The text of `path`, or Python's reference manual.

    Raises:
        ValueError: If the file cannot be read as UTF-8.
    """
    try:
        return text.load().decode() if path is None else path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--text must name a file of UTF-8 text: {error}") from error


def make_job(arguments: argparse.Namespace, world: int) -> Job:
    """Check the arguments, download the model if need be, and turn the text into tokens.

    Raises:
        ValueError: With a message for the user, if an argument will not do.
    """
    name, length, started = arguments.model, arguments.length, time.time()
    batches, words = read_batches(arguments), read_text(arguments.text)
    if arguments.device == "cuda" and ranks.best_device() == "cpu":
        raise ValueError("--device cuda: torch finds no GPU here. Use --device cpu.")
    if not importlib.util.find_spec("transformers"):
        raise ValueError("this benchmark needs transformers. Run: pip install transformers")
    import transformers

    try:
        config = load(name, dtype="auto", download=True).config
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(
            "--model must be the name of a causal language model on the Hugging Face Hub, or a "
            f"folder with one and its tokenizer. Loading {name!r} failed: "
            + str(error).partition("\n")[0]
        ) from error
    if length > (most := getattr(config, "max_position_embeddings", None) or length):
        raise ValueError(f"--length must be at most {most} for {name}, not {length}.")
    tokens = tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < world * length:
        raise ValueError(
            f"--text has {len(tokens)} tokens, and {world} ranks need {length} each. "
            "Pass a longer text, or a smaller --length."
        )
    return Job(name, torch.tensor(tokens), length, batches, arguments.device, started)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark with the command line `argv`, and print and save its table."""
    parser, (world,) = make_parser(), harness.worlds(2)
    arguments = parser.parse_args(argv)
    try:
        job = make_job(arguments, world)
    except ValueError as error:
        parser.error(str(error))

    families: dict[str, list[Contender]] = {}
    for case in (CASES[name] for name in CASES if name in arguments.only):
        families.setdefault(case.family, [Contender(case.family, "stock")]).append(case)
    launch = functools.partial(ranks.launch, ranks=world, device=job.device)
    with_memory, rows = memory.measurable(job.device) and not arguments.no_memory, []
    for family, results in launch(times, job, families).items():
        for contender in families[family] if with_memory else ():
            for tokens, megabytes in launch(peaks, job, contender).items():
                results[tokens][contender.name]["peak MB"] = megabytes
        for tokens, contenders in results.items():
            rows += harness.beside(f"{family}, {tokens} tokens, {world} ranks", contenders)
    model = Path(job.model).name
    harness.report("pretrained", [{"model": model, **row} for row in rows], arguments)


if __name__ == "__main__":
    main()
