"""DeepSpeed's shared-memory all-reduce, an optional peer for `replicate` on the CPU."""

import functools
import importlib.util
import math
import os
import secrets
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from shardsync._plan.agreement import host_name

from . import harness
from .handover import Shapes


@functools.cache
def available() -> bool:
    """Builds and starts it. Its ranks spin while they wait, so each needs a core."""
    world, hosts = dist.get_world_size(), [""] * dist.get_world_size()
    dist.all_gather_object(hosts, host_name())
    if not importlib.util.find_spec("deepspeed") or len(set(hosts)) > 1 or world > os.cpu_count():
        return False
    dist.broadcast_object_list(name := [f"bench{secrets.token_hex(8)}"])
    with mock.patch.dict(
        os.environ, DS_ACCELERATOR="cpu", LOCAL_SIZE=str(world), MASTER_PORT=name[0]
    ):
        from deepspeed.accelerator import get_accelerator

        builder = get_accelerator().create_op_builder("ShareMemCommBuilder")
        builder.load(verbose=False).initialize(world, dist.get_rank())
    dist.all_reduce(torch.zeros(1))
    for segment in Path("/dev/shm").glob(f"*_{name[0]}_{dist.get_rank()}"):
        segment.unlink()  # every rank has mapped it, and DeepSpeed would leave it behind
    return True


def all_reduce(shapes: Shapes) -> harness.Contender:
    """One bare call on a flat buffer of as many elements: no autograd, packing or division."""
    flat = torch.ones(sum(map(math.prod, shapes)))
    run = functools.partial(torch.ops.deepspeed.inference_all_reduce_, flat)
    harness.require_close(run(), torch.full_like(flat, dist.get_world_size()), 0, "DeepSpeed's sum")

    def prepare() -> functools.partial[torch.Tensor]:
        flat.fill_(1)
        return run

    return prepare
