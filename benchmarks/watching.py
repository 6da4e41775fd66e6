"""What `watch=True` adds to a reduction, and what a call of `stats` adds to that.

The backward passes here compute nothing, so these are shares of the reduction alone.
"""

import functools
from collections.abc import Callable

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardsync
from shardsync._demo import ranks

from . import harness
from .handover import backward_of
from .reduction import CASES, Case, build

NAMES = ("FSDP block, fp32", "FSDP block, bf16", "FSDP 500 ragged", "DDP 8 large", "DDP 500 ragged")


def with_stats(model: nn.Module) -> Callable[[], object]:
    backward = backward_of(model)
    return lambda: (backward(), shardsync.stats(model))


def measure(case: Case, device: str, repeats: int) -> list[harness.Row]:
    mesh = init_device_mesh(device, (dist.get_world_size(), 1), mesh_dim_names=("dp", "tp"))
    plain, watched = (
        build(case, device, mesh, shardsync.ReducePolicy(watch=w)) for w in (False, True)
    )
    for model in (plain, watched):
        backward_of(model)()
        model.check(1e-6)
    contenders = {
        "unwatched": functools.partial(backward_of, plain),
        "watch=True": functools.partial(backward_of, watched),
        "and stats": functools.partial(with_stats, watched),
    }
    results = harness.race(contenders, repeats, device)
    return harness.beside(f"{case.name}, {dist.get_world_size()} ranks", results, "unwatched")


def job(device: str, repeats: int) -> list[harness.Row]:
    return [row for case in CASES if case.name in NAMES for row in measure(case, device, repeats)]


def main() -> None:
    arguments, rows = harness.parser(__doc__, repeats=61).parse_args(), []
    for world in harness.worlds(2):
        options = arguments.device, arguments.repeats
        rows += ranks.launch(job, *options, ranks=world, device=arguments.device)
    harness.report("watching", rows, arguments)


if __name__ == "__main__":
    main()
