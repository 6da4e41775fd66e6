"""Whether `stats` stays quiet in healthy training, and the smallest fault that it finds.

It fine-tunes a pretrained model under FSDP2, and trains a small mixture of experts from scratch.
Each expert has parameters of its own and few tokens, which makes healthy ranks differ the most.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardsync
from shardsync._demo import ranks
from shardsync._stats import outliers

from . import fine_tuning, harness, pretrained

LENGTH, WIDTH, EXPERTS, CHOSEN = 128, 64, 16, 2
FACTORS = (2, 3, 5, 7, 10, 15, 20, 30, 50, 100, 300, 1e3, 1e4, 1e5, 1e6)
WATCH = shardsync.ReducePolicy(watch=True)


class Block(nn.Module):
    """Attention, and then experts of which each token takes two. Nothing balances their load."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.attention = nn.MultiheadAttention(WIDTH, 4, bias=False, batch_first=True)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleDict({
            str(number): nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
            for number in range(EXPERTS)
        })  # fmt: skip

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(len(x[0]), x.device)
        normed = self.norms[0](x)
        x = x + self.attention(normed, normed, normed, attn_mask=mask, need_weights=False)[0]
        tokens = self.norms[1](x).flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(CHOSEN)
        total = torch.zeros_like(tokens)
        for number in chosen.unique().tolist():
            rows, places = (chosen == number).nonzero(as_tuple=True)
            output = self.experts[str(number)](tokens[rows]) * weights[rows, places, None]
            total = total.index_add(0, rows, output)
        return x + total.view_as(x)


class MixtureOfExperts(nn.Module):
    """It reads bytes, and returns its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.layers = nn.ModuleList(Block() for _ in range(2))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        x = functools.reduce(lambda x, layer: layer(x), self.layers, self.embedding(batch[:, :-1]))
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), batch[:, 1:].flatten())


class Trial:
    """One model's training. Each rank reads its own part of the text, one sequence at a time."""

    def __init__(self, name: str | None, text: torch.Tensor, device: str) -> None:
        torch.manual_seed(0)
        self.model = pretrained.load(name).train() if name else MixtureOfExperts()
        self._pretrained, mesh = bool(name), init_device_mesh(device, (dist.get_world_size(),))
        blocks = pretrained.blocks_of(self.model)
        self._block = blocks[len(blocks) // 2]
        for module in (*blocks, self.model):
            shardsync.fully_shard(module, mesh=mesh, reduce=WATCH, reshard_after_forward=False)
        rate = pretrained.LEARNING_RATE if name else 3e-3
        self._optimizer = torch.optim.AdamW(self.model.parameters(), rate, fused=True)
        own = text.tensor_split(dist.get_world_size())[dist.get_rank()]
        self._sequences = own.unfold(0, LENGTH, 1).to(device)
        torch.manual_seed(dist.get_rank())

    def draw(self) -> torch.Tensor:
        return self._sequences[torch.randint(len(self._sequences), (1,))]

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        self.model.zero_grad()
        if self._pretrained:
            return self.model(input_ids=batch, labels=batch, use_cache=False).loss
        return self.model(batch)

    def train(self, steps: int) -> harness.Row:
        """How many healthy steps had an outlier, and the highest ratio above the floor."""
        alarms, highest = 0, 0.0
        for _ in range(steps):
            self.loss(self.draw()).backward()
            alarms += bool(shardsync.stats(self.model).outliers)
            with mock.patch.multiple(outliers, RATIO=1.0, SCATTER_POWER=0):
                highest = max([highest, *(o.ratio for o in shardsync.stats(self.model).outliers)])
            shardsync.clip_grad_norm_(self.model, pretrained.MAX_NORM)
            self._optimizer.step()
        return {"steps": steps, "with an alarm": alarms, "highest ratio": highest}

    def smallest(self, fault: str) -> float | None:
        """The least of `FACTORS` with which `fault`, on the last rank, gets that rank named."""
        batch, last = self.draw(), dist.get_world_size() - 1
        for factor in FACTORS:
            with self._spoiling(fault, factor if dist.get_rank() == last else 1) as scale:
                scale(self.loss(batch)).backward()
            if [each.rank for each in shardsync.stats(self.model).outliers] == [last]:
                return factor
        return None

    @contextlib.contextmanager
    def _spoiling(self, fault: str, factor: float) -> Iterator[Callable[..., torch.Tensor]]:
        """Gives a function of the loss. A fault in a gradient is in the middle block's."""

        def spoil(gradient: torch.Tensor) -> torch.Tensor:
            gradient = gradient.clone()
            flat = gradient.view(-1)
            flat[flat.abs().median(0).indices if fault == "one value" else slice(None)] *= factor
            return gradient

        with contextlib.ExitStack() as stack:

            def after_forward(loss: torch.Tensor) -> torch.Tensor:
                if fault == "loss":
                    return loss * factor
                dimensions = 1 if fault == "one norm" else 2
                parameter = next(p for p in self._block.parameters() if p.dim() == dimensions)
                stack.callback(parameter.register_hook(spoil).remove)
                return loss

            yield after_forward


def job(name: str | None, text: torch.Tensor, steps: int, device: str) -> harness.Row:
    trial = Trial(name, text, device)
    row = {"model": name or "mixture of experts", "ranks": dist.get_world_size()}
    faults = ("loss", "one matrix", "one norm", "one value")
    return row | trial.train(steps) | {f"found: {f}": trial.smallest(f) for f in faults}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=pretrained.MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE")
    parser.add_argument("--steps", type=int, nargs=2, default=(40, 200), help="for each model")
    parser.add_argument("--only", choices=["pretrained", "experts"])
    arguments, cases = parser.parse_args(), []
    try:
        words = pretrained.read_text(arguments.text)
        if arguments.only != "experts":
            tokens = fine_tuning.tokenize(arguments.model, words)
            cases.append((arguments.model, tokens, arguments.steps[0]))
    except ValueError as error:
        parser.error(str(error))
    if arguments.only != "pretrained":
        cases.append((None, torch.tensor(list(words.encode())), arguments.steps[1]))
    rows = [
        ranks.launch(job, *case, arguments.device, ranks=world, device=arguments.device)
        for case, world in itertools.product(cases, harness.worlds(2, 4))
    ]
    harness.report("alarms", rows, arguments)


if __name__ == "__main__":
    main()
