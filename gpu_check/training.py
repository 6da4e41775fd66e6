"""With a GPU for each rank: step time and memory beside stock, and a sweep of NCCL's channels."""

import gc
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from benchmarks import harness, training
from shardsync import ReducePolicy
from shardsync._demo import ranks
from shardsync._demo.model import Config
from shardsync._plan import topology

from . import channels
from .results import checking

CONFIGS = {"cuda": Config(width=2048, hidden=5632, layers=8, heads=16), "cpu": Config(layers=1)}
REPEATS = {"cuda": 15, "cpu": 2}


def beside_stock(
    name: str, dtype: torch.dtype | None, policy: ReducePolicy, mesh: DeviceMesh
) -> None:
    """Record a step's speed and memory under FSDP2, or with no `dtype` under `replicate`."""
    device = mesh.device_type
    case = training.Case(name, CONFIGS[device], dtype, policy)
    with checking(name, dist.get_rank() == 0) as data:
        times = training.times(case, mesh, device, REPEATS[device])
        gc.collect()
        theirs, ours = (training.peak_memory(case, stock, device) for stock in (True, False))
        speed = harness.speedup(times["shardsync"], times["stock"])
        detail = f"{speed:.2f}x stock's speed; {ours:,.0f} MB against {theirs:,.0f}"
        data.update(times, detail=detail, line=name, mb=ours, stock_mb=theirs)


def run(device: str) -> None:
    """Run and record every case, on this rank."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    beside_stock("FSDP in bf16, auto", torch.bfloat16, ReducePolicy(), mesh)
    beside_stock("replicate, auto", None, ReducePolicy(), mesh)
    for cap in channels.CAPS:
        with mock.patch.object(topology, "MAX_CHANNELS", cap):
            with checking(name := f"an all-to-all on {cap} channels", dist.get_rank() == 0) as data:
                data.update(channels.measure(device, REPEATS[device]), line=name)
            name = f"FSDP in bf16, exchange on {cap} channels"
            beside_stock(name, torch.bfloat16, ReducePolicy("exchange"), mesh)
    # Peer memory comes last, so that a hang there costs no other result.
    beside_stock("FSDP in bf16, peer", torch.bfloat16, ReducePolicy(transport="peer"), mesh)


if __name__ == "__main__":
    count = torch.cuda.device_count() if sys.argv[1] == "cuda" else 2
    ranks.launch(run, sys.argv[1], ranks=count, device=sys.argv[1])
