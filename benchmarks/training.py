"""Whole training steps beside stock FSDP2 and DDP: their time, and their peak memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.optim.optimizer import _global_optimizer_pre_hooks

import shardsync
from shardsync._demo import ranks, text
from shardsync._demo.model import Config, Transformer, shard
from shardsync._torch.tensors import local_of

from . import harness, memory

DEEP = Config(width=256, hidden=768, layers=16)


class Case(NamedTuple):
    name: str
    config: Config
    dtype: torch.dtype | None  # None is DDP
    policy: shardsync.ReducePolicy = shardsync.ReducePolicy()


CASES = [
    Case("FSDP, 16 blocks, fp32", DEEP, torch.float32),
    Case("FSDP, 16 blocks, bf16", DEEP, torch.bfloat16),
    Case("DDP, 434 small tensors", Config(width=64, hidden=128, layers=48), None),
    Case("DDP, few large tensors", Config(width=1024, hidden=3072, layers=2), None),
]


def trainer(case: Case, reduce: Any, mesh: Any, device: str) -> tuple[nn.Module, Callable[[], Any]]:
    model: nn.Module = Transformer(case.config).to(device)
    if case.dtype is not None:
        policy = MixedPrecisionPolicy(case.dtype, torch.float32)
        shard(model, mesh, reduce=reduce, mp_policy=policy)
    elif reduce is None:
        model = nn.parallel.DistributedDataParallel(model)
    else:
        shardsync.replicate(model, reduce=reduce)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    # Few tokens on the CPU, whose arithmetic would otherwise hide the reduction altogether.
    shape = {"size": 8, "length": 512} if device == "cuda" else {"size": 1, "length": 16}
    batch = next(text.batches(text.load(), seed=dist.get_rank(), **shape)).to(device)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).backward()
        # shardsync's check before a step is a hook on all optimisers. Stock must not pay for it.
        with mock.patch.dict(_global_optimizer_pre_hooks, clear=reduce is None):
            optimizer.step()

    return model, step


def flat_gradients(model: nn.Module) -> torch.Tensor:
    local = (local_of(p.grad) for p in model.parameters())
    return torch.cat([gradient.flatten() for gradient in local])


def times(case: Case, mesh: Any, device: str, repeats: int) -> dict[str, harness.Row]:
    pair = {"stock": trainer(case, None, mesh, device)}
    pair["shardsync"] = trainer(case, case.policy, mesh, device)
    for _, step in pair.values():
        step()
    tolerance = 1e-2 if (device, case.dtype) == ("cuda", torch.bfloat16) else 1e-5
    stock, ours = (flat_gradients(model) for model, _ in pair.values())
    harness.require_close(ours, stock, tolerance, "a gradient")
    contenders = {name: lambda step=step: step for name, (_, step) in pair.items()}
    return harness.race(contenders, repeats, device)


def peak_memory(case: Case, stock: bool, device: str) -> float:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    reduce = None if stock else case.policy
    return memory.peak(
        lambda config: trainer(case._replace(config=config), reduce, mesh, device)[1],
        case.config,
        device,
    )


def job(cases: list[Case], device: str, repeats: int) -> list[dict[str, harness.Row]]:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    return [times(case, mesh, device, repeats) for case in cases]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    arguments, rows = parser.parse_args(), []
    cases = [case for case in CASES if arguments.only in case.name]
    (world,), device = harness.worlds(2), arguments.device
    launch = functools.partial(ranks.launch, ranks=world, device=device)
    for case, results in zip(cases, launch(job, cases, device, arguments.repeats)):
        for name in results if memory.measurable(device) else ():
            results[name]["peak MB"] = launch(peak_memory, case, name == "stock", device)
        rows += harness.beside(f"{case.name}, {world} ranks", results)
    harness.report("training", rows, arguments)


if __name__ == "__main__":
    main()
