"""The demo's last part: it spoils two ranks, and sees whether `--watch` names them."""

import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from .._run.watching import Watch
from .._tools.clipping import clip_grad_norm_

STEPS = 40
SPIKE_STEP, SPIKE_RANK, SPIKE = 12, 1, 100.0  # the last is the factor on that rank's loss
SLOW_STEPS = range(21, 33)  # in these, the last rank's forward takes longer


def plan() -> str:
    """What `inject` is going to do."""
    return (
        f"Rank {SPIKE_RANK}'s loss is multiplied by {SPIKE:.0f} in step {SPIKE_STEP}, and rank "
        f"{dist.get_world_size() - 1} is held up in steps {SLOW_STEPS[0]} to {SLOW_STEPS[-1]}."
    )


def inject(model: nn.Module, batches: Iterator[torch.Tensor], record: str | None) -> bool:
    """Train a watched `model` with both faults. Returns, on every rank, whether both were named."""
    found: set[tuple[str, int]] = set()  # on rank 0
    watch = Watch(record, lambda alarm: found.add((alarm.kind, alarm.rank)))
    watch(model)
    try:
        _train(model, batches)
    finally:
        watch.close()
    named = torch.tensor(
        float({("spike", SPIKE_RANK), ("slow", dist.get_world_size() - 1)} <= found)
    )
    dist.broadcast(named, 0)
    return bool(named)


def _train(model: nn.Module, batches: Iterator[torch.Tensor]) -> None:
    rank, seconds = dist.get_rank(), list[float]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, foreach=False)
    for step, batch in zip(range(1, STEPS + 1), batches):
        start = time.perf_counter()
        loss = model(batch)
        if step in SLOW_STEPS and rank == dist.get_world_size() - 1:
            time.sleep(max(2 * statistics.median(seconds[: SLOW_STEPS[0] - 1]), 0.05))
        (loss * (SPIKE if (step, rank) == (SPIKE_STEP, SPIKE_RANK) else 1)).backward()
        clip_grad_norm_(model, 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
