"""What each cap on an exchange's NCCL channels costs in memory, and what it buys in speed."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import harness
from shardsync._demo import meters
from shardsync._plan import topology
from shardsync._plan.axis import Axis

CAPS = (8, 16, 32)  # the values of `topology.MAX_CHANNELS` to try
# The values in a bucket: on GPUs, about those of a Llama-3 8B block.
VALUES = {"cuda": 218_000_000, "cpu": 1024}


def free_bytes(device: str) -> int:
    """The GPU's free memory once all ranks are idle, or 0 on the CPU."""
    meters.synchronize()
    return torch.cuda.mem_get_info()[0] if device == "cuda" else 0


def measure(device: str, repeats: int) -> dict[str, Any]:
    """Make the exchange's communicator for the present cap, and time a bucket's all-to-all on it.

    No exchange may have run under this cap before, or the communicator's memory would be missed.
    The all-to-all is in bf16, and takes turns with stock's reduce-scatter of the bucket in fp32.

    Returns:
        The fields of the result, with the `detail` for the table.
    """
    world = dist.get_world_size()
    shard = torch.zeros(math.ceil(VALUES[device] / world / 128) * 128, device=device)
    wide = shard.repeat(world)
    rows, received = wide.bfloat16(), wide.bfloat16()
    # torch 2.13 renamed this function.
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    native = functools.partial(reduce_scatter, shard, wide)
    native()  # so that the default group's own buffers are not counted

    before = free_bytes(device)
    # With its members named, an exchange has a group of its own on gloo too.
    group = Axis("dp", dist.group.WORLD, torch.device(device)).for_exchange(range(world)).group
    exchange = functools.partial(dist.all_to_all_single, received, rows, group=group)
    exchange()
    held, expected = before - free_bytes(device), topology.exchange_memory(world)
    assert held > 0 or device == "cpu", "no new communicator was made for this cap"

    times = harness.race({"native": lambda: native, "exchange": lambda: exchange}, repeats, device)
    rate = rows.nbytes * (world - 1) / world / times["exchange"]["ms"] / 1e6
    speed = harness.speedup(times["exchange"], times["native"])
    detail = (
        f"{rate:.0f} GB/s, {speed:.2f}x native's speed; holds {held / 2**20:.0f} MiB, "
        f"estimated at {expected / 2**20:.0f}"
    )
    return {**times, "detail": detail, "bytes": held}
