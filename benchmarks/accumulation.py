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
LLAMA = Config(width=256, hidden=768, layers=8, tied=False)  # 7M parameters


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


def times(device: str, repeats: int) -> dict[str, harness.Row]:
    contenders, gradients = {}, dict[str, torch.Tensor]()
    for name, choice in CHOICES.items():
        model, step = trainer(choice, LLAMA, device)
        step()
        contenders[name], gradients[name] = lambda step=step: step, flat_gradients(model)
        harness.require_close(gradients[name], gradients["stock"], 1e-5, "a gradient")
    return harness.race(contenders, repeats, device, warm_up=0)


def peak_memory(name: str, device: str) -> float:
    return memory.peak(lambda config: trainer(CHOICES[name], config, device)[1], LLAMA, device)


def main() -> None:
    parser = harness.parser(__doc__, repeats=3)
    parser.add_argument("--megabits", type=int, default=200, help="the link's speed")
    arguments = parser.parse_args()
    network.enter("benchmarks.accumulation", arguments.megabits)
    (world,), device = harness.worlds(4), arguments.device
    launch = functools.partial(ranks.launch, ranks=world, device=device)
    results = launch(times, device, arguments.repeats, place=network.move_to_host)
    for name in results if memory.measurable(device) else ():
        results[name]["peak MB"] = launch(peak_memory, name, device, place=network.name_host)
    harness.report("accumulation", harness.beside(f"{world} ranks", results), arguments)


if __name__ == "__main__":
    main()
