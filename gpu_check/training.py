"""With a GPU for each rank: step time and memory beside stock, and what an exchange costs NCCL."""

import gc
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks import harness, training
from shardsync import ReducePolicy
from shardsync._comm.transport import BufferPool, GroupTransport
from shardsync._demo import meters, ranks
from shardsync._demo.model import Config
from shardsync._plan import topology
from shardsync._plan.axis import Axis

from .results import checking

LARGE, TINY = Config(width=2048, hidden=5632, layers=8, heads=16), Config(layers=1)


def communicator_bytes(device: str) -> int:
    """What connecting an exchange takes of the GPU's free memory."""

    def free() -> int:
        meters.synchronize()
        return torch.cuda.mem_get_info()[0] if device == "cuda" else 0

    before = free()
    axis = Axis("dp", dist.group.WORLD, torch.device(device)).for_exchange()
    GroupTransport(axis, BufferPool(axis.device)).connect()
    return before - free()


def run(device: str) -> None:
    world, first = dist.get_world_size(), dist.get_rank() == 0
    mesh = init_device_mesh(device, (world,))
    with checking("an exchange's communicator", first) as data:
        held, expected = communicator_bytes(device), topology.exchange_memory(world)
        detail = f"{held / 2**20:.0f} MiB, where auto reckons with {expected / 2**20:.0f}"
        data.update(detail=detail, line="an exchange's communicator", bytes=held)

    config, repeats = (LARGE, 15) if device == "cuda" else (TINY, 2)
    cases = [
        training.Case(f"FSDP in bf16, {name}", config, torch.bfloat16, ReducePolicy(name))
        for name in ("auto", "exchange", "native")
    ]
    cases.append(training.Case("replicate, auto", config, None))
    peer = ReducePolicy(transport="peer")
    for case in (*cases, training.Case("FSDP in bf16, peer", config, torch.bfloat16, peer)):
        with checking(case.name, first) as data:
            times = training.times(case, mesh, device, repeats)
            gc.collect()
            theirs, ours = (training.peak_memory(case, stock, device) for stock in (True, False))
            speed = harness.speedup(times["shardsync"], times["stock"])
            detail = f"{speed:.2f}x stock's speed; {ours:,.0f} MB against {theirs:,.0f}"
            data.update(times, detail=detail, line=case.name, mb=ours, stock_mb=theirs)


if __name__ == "__main__":
    count = torch.cuda.device_count() if sys.argv[1] == "cuda" else 2
    ranks.launch(run, sys.argv[1], ranks=count, device=sys.argv[1])
