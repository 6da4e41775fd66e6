"""A small Llama's whole forward and backward, on two hosts joined by a slow link."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardsync
from shardsync import ReducePolicy
from shardsync._demo import ranks, text
from shardsync._demo.model import Config, Transformer, shard

from . import harness, network
from .training import flat_gradients

LLAMA = Config(width=256, hidden=768, layers=4)  # 3.5M parameters
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
# How far each narrow wire's gradients may be from stock's, as a relative norm.
TOLERANCES = {"int8": 3e-2, "int4": 0.5, "hadamard8": 1.5e-2, "hadamard4": 0.2, "hadamard2": 0.9}


class Contender(NamedTuple):
    wrap: Callable[[Transformer], nn.Module]
    tolerance: float = 1e-5  # of its gradients, against stock's


def ddp(model: nn.Module, hook: Any = None) -> nn.Module:
    wrapped = nn.parallel.DistributedDataParallel(model)
    if hook is not None:
        wrapped.register_comm_hook(None, hook)
    return wrapped


def fsdp(model: Transformer, reduce: ReducePolicy | None, hosts: int = 1) -> nn.Module:
    """Shard `model` over all ranks, or with several `hosts` inside each of them, which is HSDP."""
    world = dist.get_world_size()
    shape = {"dp": world} if hosts == 1 else {"replicate": hosts, "shard": world // hosts}
    device = model.head.weight.device.type
    mesh = init_device_mesh(device, tuple(shape.values()), mesh_dim_names=tuple(shape))
    return shard(model, mesh, reduce=reduce, mp_policy=BF16)


def ours(wrap: Callable[..., nn.Module], wires: Iterable[Any]) -> dict[str, Contender]:
    """shardsync with the exact wire, and with each of `wires`."""
    found = {"shardsync": Contender(functools.partial(wrap, reduce=ReducePolicy()))}
    for wire in wires:
        narrowed = functools.partial(wrap, reduce=ReducePolicy(wire=wire))
        found[wire] = Contender(narrowed, TOLERANCES[wire])
    return found


hsdp = functools.partial(fsdp, hosts=2)
CASES = {
    "DDP": {
        "stock": Contender(ddp),
        "fp16 hook": Contender(functools.partial(ddp, hook=fp16_compress_hook), 1e-3),
        **ours(shardsync.replicate, TOLERANCES),
    },
    "HSDP, bf16": {
        "stock": Contender(functools.partial(hsdp, reduce=None)),
        **ours(hsdp, TOLERANCES),
    },
    "FSDP, bf16": {
        "stock": Contender(functools.partial(fsdp, reduce=None)),
        **ours(fsdp, ["hadamard8"]),
    },
}


def batch_of(device: str, seed: int = 0) -> torch.Tensor:
    """Few tokens: a CPU's arithmetic, above all in bf16, would hide the link."""
    seed = seed * dist.get_world_size() + dist.get_rank()
    return next(text.batches(text.load(), size=1, length=16, seed=seed)).to(device)


def job(cases: list[str], device: str, repeats: int) -> list[harness.Row]:
    batch, rows = batch_of(device), []

    def prepare(model: nn.Module) -> Callable[[], None]:
        model.zero_grad()
        return lambda: model(batch).backward()

    for case in cases:
        if case.startswith("HSDP") and dist.get_world_size() == 2:
            continue  # one rank a host has nothing to shard over
        contenders, gradients = {}, {}
        for name, (wrap, tolerance) in CASES[case].items():
            model = wrap(Transformer(LLAMA).to(device))
            contenders[name] = functools.partial(prepare, model)
            contenders[name]()()
            gradients[name] = flat_gradients(model)
            harness.require_close(gradients[name], gradients["stock"], tolerance, "a gradient")
        results = harness.race(contenders, repeats, device)
        rows += harness.beside(f"{case}, {dist.get_world_size()} ranks", results)
    return rows


def main() -> None:
    parser = harness.parser(__doc__, repeats=9)
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    parser.add_argument("--megabits", type=int, default=200, help="the link's speed")
    arguments, rows = parser.parse_args(), []
    network.enter("benchmarks.slow_link", arguments.megabits)
    options = [case for case in CASES if arguments.only in case], arguments.device
    for world in harness.worlds(2, 4):
        rows += ranks.launch(
            job, *options, arguments.repeats,
            ranks=world, device=arguments.device, place=network.move_to_host,
        )  # fmt: skip
    harness.report("slow_link", rows, arguments)


if __name__ == "__main__":
    main()
