"""Capture forward, backward and clipping in a CUDA graph, and replay it on new data."""

import contextlib
import copy
import gc
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardsync
from shardsync import ReducePolicy
from shardsync._demo import parity, ranks
from shardsync._torch import capture
from shardsync._torch.tensors import local_of

from .results import checking

WIDTH, MAX_NORM, BUCKET_MB = 96, 1e-3, 0.04
# Eager steps before the capture, by front end. DDP times its first ten steps with CUDA events, and
# a capture cannot wait for those.
WARM_UP = {"fully_shard": 2, "replicate": 2, "attached DDP": 11}
# Each policy, and the relative error that it may give any one gradient.
POLICIES = {
    "auto": (ReducePolicy(), 1e-4),
    "native": (ReducePolicy("native"), 1e-4),
    "exchange": (ReducePolicy("exchange"), 1e-4),
    "int8": (ReducePolicy(wire="int8"), 5e-2),
    "hadamard8": (ReducePolicy(wire="hadamard8"), 2e-2),
    "peer": (ReducePolicy(transport="peer"), 1e-4),
}
OWN_FRONT_ENDS = ("fully_shard", "replicate")
CASES = [
    *((how, name) for name in ("native", "exchange", "int8") for how in OWN_FRONT_ENDS),
    *((how, "hadamard8") for how in OWN_FRONT_ENDS),
    *(("attached DDP", name) for name in ("auto", "native", "exchange")),
    *((how, "peer") for how in OWN_FRONT_ENDS),  # last, so that a hang costs no other result
]


class Model(nn.Module):
    """A few layers, and one more that forward never uses."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.out, self.unused = nn.Linear(WIDTH, 5), nn.Linear(WIDTH, 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x).tanh()
        return self.out(x).square().mean()


def graphed(
    model: nn.Module, step: Callable[[], Any], warm_up: int, device: str
) -> Callable[[], Any]:
    """Warm `step` up and capture it. On the CPU, a replay is the step run as if captured."""

    def eager() -> None:
        model.zero_grad()
        step()

    for _ in range(warm_up):
        eager()
    if device == "cpu":
        return mock.patch.object(capture, "capturing", lambda: True)(eager)
    model.zero_grad()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    # Only this thread is held to a capture's rules: NCCL's watchdog polls events meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    return graph.replay


def check(how: str, policy: ReducePolicy, limit: float, mesh: DeviceMesh, device: str) -> float:
    """Compare three replays with a single process, and return the largest relative error."""
    model: nn.Module = Model().to(device)
    # DDP's search for unused parameters makes the host wait, so it cannot be captured.
    model.unused.requires_grad_(how != "attached DDP")
    watched = model.layers[0]
    single = copy.deepcopy(model).double()
    if how == "replicate":
        shardsync.replicate(model, reduce=policy, bucket_mb=BUCKET_MB)
    elif how == "attached DDP":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=BUCKET_MB)
        shardsync.attach(model, reduce=policy)
    else:
        for module in (*model.layers, model):
            shardsync.fully_shard(module, mesh=mesh, reduce=policy)
    x = torch.ones(8, WIDTH, device=device)

    def step() -> None:
        model(x).backward()
        shardsync.clip_grad_norm_(model, MAX_NORM)

    replay, errors, results = graphed(model, step, WARM_UP[how], device), [], []
    for seed in (1, 2, 2):
        batch = torch.randn(mesh.size(), *x.shape, generator=torch.manual_seed(seed)).to(device)
        x.copy_(batch[dist.get_rank()])
        replay()
        single.zero_grad()
        single(batch.double()).backward()
        nn.utils.clip_grad_norm_(single.parameters(), MAX_NORM)
        errors.append(parity.error(model, single))
        results.append(local_of(watched.weight.grad).clone())
    assert max(errors) < limit, f"off by {max(errors):.1e}, where {limit:.0e} is allowed"
    if policy.wire != "exact":
        assert not torch.equal(*results[1:]), "two replays were rounded with the same noise"
    return max(errors)


def run(device: str) -> None:
    """Run and record every case, on this rank."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    # A graph cannot be captured on the default stream.
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
        for how, name in CASES:
            with checking(f"{how}, {name}", dist.get_rank() == 0) as data:
                data["error"] = check(how, *POLICIES[name], mesh, device)
            gc.collect()  # NCCL cannot shut down while a graph refers to it


if __name__ == "__main__":
    ranks.launch(run, sys.argv[1], ranks=2, device=sys.argv[1])
