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

WIDTH, MAX_NORM, WARM_UP = 96, 1e-3, 2
POLICIES = {
    "native": (ReducePolicy("native"), 1e-4),
    "exchange": (ReducePolicy("exchange"), 1e-4),
    "int8": (ReducePolicy(wire="int8"), 5e-2),
    "peer": (ReducePolicy(transport="peer"), 1e-4),  # last, so that a hang costs nothing else
}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.out, self.unused = nn.Linear(WIDTH, 5), nn.Linear(WIDTH, 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x).tanh()
        return self.out(x).square().mean()


def graphed(model: nn.Module, step: Callable[[], Any], device: str) -> Callable[[], Any]:
    """Warm `step` up and capture it. On the CPU, a replay is the step run as if captured."""

    def eager() -> None:
        model.zero_grad()
        step()

    for _ in range(WARM_UP):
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
    model = Model().to(device)
    single = copy.deepcopy(model).double()
    if how == "replicate":
        shardsync.replicate(model, reduce=policy, bucket_mb=0.04)
    else:
        for module in (*model.layers, model):
            shardsync.fully_shard(module, mesh=mesh, reduce=policy)
    x = torch.ones(8, WIDTH, device=device)

    def step() -> None:
        model(x).backward()
        shardsync.clip_grad_norm_(model, MAX_NORM)

    replay, errors, results = graphed(model, step, device), [], []
    for seed in (1, 2, 2):
        batch = torch.randn(mesh.size(), *x.shape, generator=torch.manual_seed(seed)).to(device)
        x.copy_(batch[dist.get_rank()])
        replay()
        single.zero_grad()
        single(batch.double()).backward()
        nn.utils.clip_grad_norm_(single.parameters(), MAX_NORM)
        errors.append(parity.error(model, single))
        results.append(local_of(model.layers[0].weight.grad).clone())
    assert max(errors) < limit, f"off by {max(errors):.1e}, where {limit:.0e} is allowed"
    if policy.wire != "exact":
        assert not torch.equal(*results[1:]), "two replays were rounded with the same noise"
    return max(errors)


def run(device: str) -> None:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    # A graph cannot be captured on the default stream.
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
        for name, (policy, limit) in POLICIES.items():
            for how in ("fully_shard", "replicate"):
                with checking(f"{how}, {name}", dist.get_rank() == 0) as data:
                    data["error"] = check(how, policy, limit, mesh, device)
                gc.collect()  # NCCL cannot shut down while a graph refers to it


if __name__ == "__main__":
    ranks.launch(run, sys.argv[1], ranks=2, device=sys.argv[1])
