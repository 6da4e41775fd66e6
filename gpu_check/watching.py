"""`stats` and `--watch` on two ranks. On a GPU they rely on events and on copies to the host."""

import contextlib
import functools
import gc
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardsync
from shardsync._demo import ranks
from shardsync._run.watching import Watch
from shardsync._torch.tensors import local_of

from .features import FP32, FRONT_ENDS, ROWS, STEPS, WIDTH, Net, Towers, Twins
from .graphs import WARM_UP, graphed
from .results import checking

WATCH = shardsync.ReducePolicy(watch=True)


def error_of(stats: shardsync.Stats, single: torch.nn.Module, batch: torch.Tensor) -> float:
    """The largest relative error of a norm. `batch` has each rank's part."""

    def norm(part: torch.Tensor) -> float:
        single.zero_grad()
        single(part.double()).backward()
        return math.hypot(*(float(each.grad.norm()) for each in single.parameters()))

    want = torch.tensor([norm(part) for part in (batch, *batch)])
    error = float((torch.tensor([stats.norm, *stats.rank_norms]) / want - 1).abs().max())
    assert error < FP32, f"a norm is off by {error:.1e}"
    assert not stats.outliers, f"a healthy step has {stats.outliers}"
    return error


def figures(how: str, mesh: DeviceMesh, towers: bool = False, **options: Any) -> float:
    """The norms of each step are a single process's, and every rank has worked and waited."""
    model, device = Towers() if towers else Net(), mesh.device_type
    twins, errors = Twins(model, how, mesh, WATCH, **options), []
    if towers and device != "cpu":
        model.streams = [torch.get_device_module(device).Stream() for _ in model.towers]
    for _ in range(STEPS):
        batch = twins.draw()
        twins.model.zero_grad()
        twins.model(batch[dist.get_rank()].to(device)).backward()
        stats = shardsync.stats(twins.model)
        errors.append(error_of(stats, twins.single, batch))
        times = stats.compute_seconds, stats.wait_seconds
        assert min(times[0]) > 0 and min(times[1]) >= 0, f"the times are {times}"
    return max(errors)


def after_a_replay(how: str, mesh: DeviceMesh) -> float:
    """A graph's kernels refresh the sums of squares."""
    device = mesh.device_type
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
        twins, x = Twins(Net(), how, mesh, WATCH), torch.ones(ROWS, WIDTH, device=device)
        replay = graphed(twins.model, lambda: twins.model(x).backward(), WARM_UP[how], device)
        errors = []
        for _ in range(2):
            x.copy_((batch := twins.draw())[dist.get_rank()])
            replay()
            errors.append(error_of(shardsync.stats(twins.model), twins.single, batch))
    return max(errors)


def alarms(how: str, mesh: DeviceMesh) -> float:
    """Rank 1 sends a spike in step 2 and a NaN in step 3, and its copy has changed by step 5."""
    twins, rank, found = Twins(Net(), how, mesh, WATCH), dist.get_rank(), []
    optimizer = torch.optim.SGD(twins.model.parameters(), lr=0.0)
    watch = Watch(None, found.append)
    watch(twins.model)
    try:
        for step, factor in enumerate((1, 1e6, math.nan, 1, 1), 1):
            if (step, rank) == (5, 1):
                local_of(next(twins.model.parameters())).detach().add_(1e-3)
            loss = twins.model(twins.draw()[rank].to(mesh.device_type))
            (loss * (factor if rank == 1 else 1)).backward()
            if step != 3:
                optimizer.step()
            optimizer.zero_grad()
    finally:
        watch.close()
    got = [(alarm.kind, alarm.rank) for alarm in found if alarm.kind != "slow"]
    want = [("spike", 1), ("nonfinite", 1), *[("drift", 1)] * (how != "fully_shard")]
    assert rank != 0 or got == want, f"the alarms are {got}, and not {want}"
    return 0.0


def checks(device: str) -> dict[str, Callable[[DeviceMesh], float]]:
    """Every check by name. Each takes the mesh, and returns the largest error that it saw."""
    bind, found = functools.partial, {}
    for how in FRONT_ENDS:
        found[f"stats, {how}"] = bind(figures, how)
        found[f"stats on two streams, {how}"] = bind(figures, how, towers=True)
        found[f"--watch, {how}"] = bind(alarms, how)
    offload = fsdp.CPUOffloadPolicy(pin_memory=device != "cpu")
    found["stats with offload"] = bind(figures, "fully_shard", offload_policy=offload)
    for how in FRONT_ENDS:  # last, since a failed capture can spoil all that follows
        found[f"stats after a replay, {how}"] = bind(after_a_replay, how)
    return found


def run(device: str) -> None:
    """Run and record every check, on this rank."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for name, check in checks(device).items():
        with checking(name, dist.get_rank() == 0) as data:
            data["error"] = check(mesh)
        gc.collect()  # so that the next model takes over this one's communicators


if __name__ == "__main__":
    ranks.launch(run, sys.argv[1], ranks=2, device=sys.argv[1])
