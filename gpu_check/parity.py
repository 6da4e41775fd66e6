"""Every front end with every algorithm, on four ranks, against a single process."""

import contextlib
import dataclasses
import gc
import logging
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardsync
from shardsync import ReducePolicy
from shardsync._demo import job, parity, ranks, text
from shardsync._demo.model import Config, Transformer, shard, tensor_parallel

from .results import checking

CONFIG = Config(width=32, hidden=44, layers=1, vocabulary=128)
LAYOUTS = ("FSDP", "FSDP in bf16", "HSDP", "FSDP x TP", "replicate", "ddp_hook")
HOST_SUMS = "FSDP in bf16, accumulating"  # only with the policies that can stop inside a host
POLICIES = {
    **{algorithm: ReducePolicy(algorithm) for algorithm in job.ALGORITHMS},
    **{wire: ReducePolicy(wire=wire) for wire in ("int8", "hadamard8")},
    "peer": ReducePolicy(transport="peer"),
}
STEPS = 3  # `replicate` overlaps its buckets with backward only from the second step
NARROW_LIMIT = 5e-2


def parallelise(
    layout: str, model: Transformer, policy: ReducePolicy, flat: DeviceMesh, grid: DeviceMesh
) -> tuple[nn.Module, DeviceMesh]:
    """Apply `layout`. Returns the module to call, and the mesh over which the batch is divided."""
    if layout == "FSDP x TP":
        tensor_parallel(model, grid["inner"])
        return shard(model, grid["outer"], reduce=policy), grid["outer"]
    if layout == "replicate":
        return shardsync.replicate(model, reduce=policy, bucket_mb=0.02), flat
    if layout == "ddp_hook":
        ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.02)
        ddp.register_comm_hook(shardsync.HookState(None, policy), shardsync.ddp_hook)
        return ddp, flat
    precision = job.PRECISIONS["bf16" if "bf16" in layout else "fp32"][0]
    return shard(
        model, grid if layout == "HSDP" else flat, reduce=policy, mp_policy=precision
    ), flat


def worst_error(layout: str, policy: ReducePolicy, meshes: Any, device: str) -> float:
    """The largest relative error of a gradient, in a first step and in one that accumulates."""
    single, model = Transformer(CONFIG).to(device, torch.float64), Transformer(CONFIG).to(device)
    if layout == HOST_SUMS:
        policy = dataclasses.replace(policy, accumulate="host")
    wrapped, mesh = parallelise(layout, model, policy, *meshes)
    errors = []
    for step, batch in zip(range(STEPS), text.batches(text.load(), 8, length=16)):
        if step == 1:  # the third backward then adds to the second's gradients
            model.zero_grad()
            single.zero_grad()
        if layout == HOST_SUMS:
            model.set_requires_gradient_sync(step != 1)
        batch = batch.to(device) % CONFIG.vocabulary
        wrapped(batch.chunk(mesh.size())[mesh.get_local_rank()]).backward()
        single(batch).backward()
        if step != 1:
            errors.append(parity.error(model, single))
    return max(errors)


def run(device: str, peer: bool) -> None:
    """Run and record every layout, with peer memory or else with every other policy."""
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    flat = init_device_mesh(device, (4,))
    grid = init_device_mesh(device, (2, 2), mesh_dim_names=("outer", "inner"))
    # Peer memory is a part of its own, so that a hang there costs no other evidence.
    chosen = {name: p for name, p in POLICIES.items() if (name == "peer") == peer}
    with ranks.two_levels() if not peer else contextlib.nullcontext():
        for name, policy in chosen.items():
            for layout in [*LAYOUTS, *[HOST_SUMS] * (name in ("two_level", "peer"))]:
                limit = job.PRECISIONS["bf16" if "bf16" in layout else "fp32"][1]
                limit = limit if policy.wire == "exact" else NARROW_LIMIT
                with checking(f"{layout}, {name}", dist.get_rank() == 0) as data:
                    data["error"] = error = worst_error(layout, policy, (flat, grid), device)
                    assert error < limit, f"off by {error:.1e}, where {limit:.0e} is allowed"
                gc.collect()  # so that the next model takes over this one's communicators


if __name__ == "__main__":
    ranks.launch(run, sys.argv[1], "peer" in sys.argv, ranks=4, device=sys.argv[1])
