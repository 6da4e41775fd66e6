"""A bucket's whole backward path, beside stock FSDP2 or DDP and the bare transfer of its bytes."""

import functools
import logging
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardsync
from shardsync._demo import meters, ranks

from . import deepspeed_peer, harness, plots
from .handover import Handover, Shapes, backward_of, llama_block, ragged

BLOCK = llama_block(1024, 3072)


class Case(NamedTuple):
    name: str
    shapes: Shapes
    dtype: torch.dtype = torch.float32
    tp: int = 1
    ddp: bool = False


CASES = [
    Case("FSDP block, fp32", BLOCK),
    Case("FSDP block, bf16", BLOCK, torch.bfloat16),
    Case("FSDP block / 10, fp32", [(shape[0] // 10, *shape[1:]) for shape in BLOCK]),
    Case("FSDP 64 Partial norms", [(1024,)] * 64, tp=2),
    Case("FSDP 500 ragged", ragged(500)),
    Case("FSDP 50 ragged", ragged(50)),
    Case("FSDP 1 tiny", [(8,)]),
    Case("DDP 8 large", [(2048, 1024)] * 8, ddp=True),
    Case("DDP 500 ragged", ragged(500), ddp=True),
    Case("DDP 1 tiny", [(8,)], ddp=True),
]


def build(case: Case, device: str, mesh: Any, reduce: Any) -> nn.Module:
    model = Handover(case.shapes, device, case.dtype, mesh["tp"] if case.tp > 1 else None)
    if not case.ddp:
        policy = MixedPrecisionPolicy(case.dtype, torch.float32)
        options = {"mp_policy": policy, "reshard_after_forward": False}
        return shardsync.fully_shard(model, mesh=mesh["dp"], reduce=reduce, **options)
    if reduce is None:
        return nn.parallel.DistributedDataParallel(model)
    return shardsync.replicate(model, reduce=reduce)


def bare_transfer(nbytes: int, device: str, group: dist.ProcessGroup) -> harness.Contender:
    """One all-to-all of `nbytes` from each rank, between buffers that are reused."""
    peers, most = group.size() - 1, torch.tensor(nbytes)
    dist.all_reduce(most, dist.ReduceOp.MAX)  # uneven shards give ranks different counts
    nbytes = int(most)
    send, receive = torch.ones(2, peers, nbytes // peers, dtype=torch.uint8, device=device)
    splits = [int(rank != group.rank()) for rank in range(group.size())]
    return lambda: lambda: dist.all_to_all_single(receive, send, splits, splits, group=group)


def traffic(run: Callable[[], Any], group: dist.ProcessGroup) -> harness.Row:
    """On gloo the bytes sent, and on NCCL the time that the host took to issue the work."""
    meters.synchronize()
    if "nccl" not in dist.get_backend(group):
        return {} if meters.bytes_written() is None else {"bytes": meters.bytes_sent(run)}
    start = time.perf_counter()
    run()
    return {"host ms": 1e3 * (time.perf_counter() - start)}


def collectives(run: Callable[[], Any]) -> int:
    """Collectives, point-to-point sends and messages in peer memory, on any thread."""
    read: list[int] = []
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    activities = [torch.profiler.ProfilerActivity.CPU]
    profile = torch.profiler.profile(activities=activities, experimental_config=config)
    with profile, meters.peer_messages(read.append):
        run()
    names = [event.name for event in profile.events()]
    return len(read) + sum(name.startswith("c10d::") and "recv" not in name for name in names)


def measure(case: Case, device: str, mesh: Any, repeats: int) -> list[harness.Row]:
    policies = {"stock": None, "shardsync": shardsync}
    if device == "cpu":
        policies["sockets"] = shardsync.ReducePolicy(transport="group")
    models = {name: build(case, device, mesh, reduce) for name, reduce in policies.items()}
    if case.ddp:
        models["attached"] = shardsync.attach(build(case, device, mesh, None))
    if case.ddp and device == "cpu":
        ddp = build(case, device, mesh, None)
        models["attached, sockets"] = shardsync.attach(ddp, reduce=policies["sockets"])
    for model in models.values():
        backward_of(model)()
        getattr(model, "module", model).check(1e-6)
    group = mesh.get_group("dp")
    contenders = {name: functools.partial(backward_of, model) for name, model in models.items()}
    contenders["bare"] = bare_transfer(shardsync.explain(models["shardsync"]).bytes, device, group)
    if case.ddp and device == "cpu" and deepspeed_peer.available():
        contenders["DeepSpeed"] = deepspeed_peer.all_reduce(case.shapes)
    results = harness.race(contenders, repeats, device)
    for name, prepare in contenders.items():
        if name != "DeepSpeed":  # whose traffic cannot be seen
            results[name] |= {**traffic(prepare(), group), "messages": collectives(prepare())}
    return harness.beside(f"{case.name}, {dist.get_world_size()} ranks", results)


def job(device: str, repeats: int, only: str) -> list[harness.Row]:
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    world, rows = dist.get_world_size(), []
    meshes = {
        tp: init_device_mesh(device, (world // tp, tp), mesh_dim_names=("dp", "tp"))
        for tp in (1, 2)
        if world % tp == 0 and world > tp
    }
    for case in CASES:
        if case.tp in meshes and only in case.name:
            rows += measure(case, device, meshes[case.tp], repeats)
    return rows


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler only counts messages here
    parser = harness.parser(__doc__)
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    arguments, rows = parser.parse_args(), []
    for world in harness.worlds(2, 4):
        options = arguments.device, arguments.repeats, arguments.only
        rows += ranks.launch(job, *options, ranks=world, device=arguments.device)
    if harness.report("reduction", rows, arguments):
        plots.speedups(rows, arguments.out / "reduction.png", harness.environment(arguments.device))


if __name__ == "__main__":
    main()
