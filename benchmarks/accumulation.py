"""A step of 8 microbatches on two hosts of two ranks, joined by a slow link: time and memory."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from shardsync import ReducePolicy
from shardsync._demo import ranks
from shardsync._demo.model import Config, Transformer, shard

from . import harness, memory, network
from .slow_link import BF16, batch_of
from .training import flat_gradients

MICROBATCHES = 8


class Choice(NamedTuple):
    policy: ReducePolicy | None
    always_syncs: bool = False


CHOICES = {
    "stock": Choice(None),
    "stock, syncing each": Choice(None, always_syncs=True),
    "local": Choice(ReducePolicy()),
    "host": Choice(ReducePolicy(accumulate="host")),
}


def trainer(choice: Choice, config: Config, device: str) -> tuple[nn.Module, Callable[[], None]]:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = shard(Transformer(config).to(device), mesh, reduce=choice.policy, mp_policy=BF16)
    batches = [batch_of(device, seed) for seed in range(MICROBATCHES)]

    def step() -> None:
        model.zero_grad()
        for batch in batches:
            model.set_requires_gradient_sync(choice.always_syncs or batch is batches[-1])
            model(batch).backward()

    return model, step


def times(config: Config, device: str, repeats: int) -> dict[str, harness.Row]:
    contenders, gradients = {}, dict[str, torch.Tensor]()
    for name, choice in CHOICES.items():
        model, step = trainer(choice, config, device)
        step()
        contenders[name], gradients[name] = lambda step=step: step, flat_gradients(model)
        harness.require_close(gradients[name], gradients["stock"], 1e-5, "a gradient")
    return harness.race(contenders, repeats, device, warm_up=0)


def peak_memory(name: str, config: Config, device: str) -> float:
    return memory.peak(lambda sized: trainer(CHOICES[name], sized, device)[1], config, device)


def main() -> None:
    parser = harness.parser(__doc__, repeats=3)
    parser.add_argument("--megabits", type=int, default=200, help="the link's speed")
    parser.add_argument("--layers", type=int, default=8, help="of 0.85M parameters each")
    parser.add_argument("--memory-only", action="store_true", help="much quicker")
    arguments = parser.parse_args()
    config = Config(width=256, hidden=768, layers=arguments.layers, tied=False)
    network.enter("benchmarks.accumulation", arguments.megabits)
    (world,), device = harness.worlds(4), arguments.device
    launch = functools.partial(ranks.launch, ranks=world, device=device)
    rows: list[harness.Row] = [{"contender": name} for name in CHOICES]
    if not arguments.memory_only:
        results = launch(times, config, device, arguments.repeats, place=network.move_to_host)
        rows = harness.beside(f"{world} ranks", results)
    for row in rows if memory.measurable(device) else ():
        name = row["contender"]
        row["peak MB"] = launch(peak_memory, name, config, device, place=network.name_host)
    harness.report("accumulation", rows, arguments)


if __name__ == "__main__":
    main()
