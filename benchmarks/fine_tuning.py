"""One run of `convergence`: a pretrained model, its text, and the ways to send its gradients."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import shardsync
from shardsync._plan.policy import CHOICES

from . import pretrained

LENGTH, BATCH = 64, 2  # the tokens in a sequence, and the sequences in a rank's batch
HELD_OUT = 64  # sequences, at most
LEARNING_RATE, WARM_UP, MAX_NORM = 1e-4, 20, 1.0
POWER_SGD_RANK, POWER_SGD_START = 4, 2  # it starts as early as it can


class Task(NamedTuple):
    """What every run shares. The sequences hold positions in `vocabulary`, one more than LENGTH."""

    model: str  # a name on the Hugging Face Hub, or a folder
    vocabulary: torch.Tensor  # the tokens that occur in the text
    training: torch.Tensor
    held_out: torch.Tensor
    steps: int
    device: str


def make_task(model: str, path: Path | None, steps: int, device: str) -> Task:
    """Divide the text. No paragraph is kept twice, so none is both trained on and held out.

    Raises:
        ValueError: If the model or the text will not do.
    """
    paragraphs = dict.fromkeys(pretrained.read_text(path).split("\n\n"))
    vocabulary, tokens = tokenize(model, "\n\n".join(paragraphs)).unique(return_inverse=True)
    if len(tokens) < (least := 20 * (LENGTH + 1)):
        raise ValueError(f"--text has {len(tokens)} tokens, and needs at least {least}.")
    sequences = tokens.unfold(0, LENGTH + 1, LENGTH + 1)
    stride = max(10, -(-len(sequences) // HELD_OUT))
    held = torch.arange(len(sequences)) % stride == 0
    return Task(model, vocabulary, sequences[~held], sequences[held], steps, device)


def tokenize(model: str, words: str) -> torch.Tensor:
    """The tokens of `words`. It downloads the model, unless that is in a folder or in the cache.

    Raises:
        ValueError: If the model cannot be had.
    """
    import transformers

    for download in (False, True):  # the hosts of the slow link cannot reach the Hub
        try:
            pretrained.load(model, "auto", download)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                model, local_files_only=not download
            )
        except (OSError, ValueError) as error:
            problem = str(error).partition("\n")[0]
            continue
        if tokens := tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]:
            return torch.tensor(tokens)
        problem = "its tokenizer gives no tokens for the text"
    raise ValueError(
        "--model must be the name of a causal language model on the Hugging Face Hub, or a folder "
        f"with one and its tokenizer. Loading {model!r} failed: {problem}"
    )


def load(task: Task) -> nn.Module:
    """The model, cut down to the text's vocabulary. A small model's head is most of its work."""
    model = pretrained.load(task.model)
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    tied = inputs.weight is outputs.weight
    inputs.weight, inputs.padding_idx = nn.Parameter(inputs.weight[task.vocabulary]), None
    outputs.weight = inputs.weight if tied else nn.Parameter(outputs.weight[task.vocabulary])
    if outputs.bias is not None:
        outputs.bias = nn.Parameter(outputs.bias[task.vocabulary])
    return model.to(task.device)


def with_wire(wire: str, model: nn.Module, seed: int) -> nn.Module:
    return shardsync.attach(DDP(model), reduce=shardsync.ReducePolicy(wire=wire, seed=seed))


def with_fp16_hook(model: nn.Module, seed: int) -> nn.Module:
    ddp = DDP(model)
    ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return ddp


def with_power_sgd(model: nn.Module, seed: int) -> nn.Module:
    # One bucket. On gloo the hook's callbacks for two would interleave differently on each rank.
    ddp = DDP(model, bucket_cap_mb=2**16)
    state = powerSGD_hook.PowerSGDState(None, POWER_SGD_RANK, POWER_SGD_START, random_seed=seed)
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp


# Each takes the model and the seed, and gives the module to call.
CONTENDERS: dict[str, Callable[[nn.Module, int], nn.Module]] = {
    **{wire: functools.partial(with_wire, wire) for wire in CHOICES["wire"]},
    "stock": lambda model, seed: DDP(model),
    "fp16-hook": with_fp16_hook,
    "PowerSGD": with_power_sgd,
}


class Run:
    """One contender's training. The seed sets the batches, the dropout and the rounding noise."""

    def __init__(self, task: Task, contender: str, seed: int) -> None:
        self._task, self.model = task, load(task)
        self._wrapped = CONTENDERS[contender](self.model, seed)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, fused=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer,
            lambda step: min(1, (step + 1) / WARM_UP) * max(0, 1 - step / task.steps),
        )
        self._batches = torch.Generator().manual_seed(seed)
        torch.manual_seed(seed * dist.get_world_size() + dist.get_rank())

    def step(self) -> None:
        """Forward, backward, clipping and AdamW, on this rank's part of the next batch."""
        sequences, shape = self._task.training, (dist.get_world_size(), BATCH)
        chosen = torch.randint(len(sequences), shape, generator=self._batches)[dist.get_rank()]
        self.model.train()
        self._losses(self._wrapped, sequences[chosen]).mean().backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.step()

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """In nats for each token. The ranks share the work, so all must call it."""
        self.model.eval()
        held_out, total = self._task.held_out, torch.zeros((), dtype=torch.float64)
        for batch in held_out.split(4)[dist.get_rank() :: dist.get_world_size()]:
            total += self._losses(self.model, batch).sum().cpu()
        dist.all_reduce(total)
        return float(total) / (len(held_out) * LENGTH)

    def _losses(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(self._task.device)
        logits = model(input_ids=batch[:, :-1], use_cache=False).logits.flatten(0, 1)
        return nn.functional.cross_entropy(logits, batch[:, 1:].flatten(), reduction="none")
