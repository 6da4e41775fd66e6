"""Each wire's error and bytes on two ranks: on random values, and on a real model's gradients.

The error is the relative norm of the difference from the exact mean. A reduce-scatter, as under
FSDP2, codes each value once. An all-reduce codes the sum too, on its way back.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributions import StudentT

import shardsync
from shardsync._demo import ranks
from shardsync._plan.policy import CHOICES

from . import fine_tuning, harness, network, pretrained
from .handover import Handover, backward_of

SHAPE = (2048, 1024)  # of the random values
DEGREES = 3  # of freedom of the heavy-tailed ones, which follow Student's t
SEQUENCES, LENGTH = 2, 128  # in a rank's batch


def real_gradients(
    name: str, tokens: torch.Tensor, device: str
) -> Iterator[Sequence[torch.Tensor]]:
    """The gradients of each transformer block, on this rank's own part of the text."""
    model = pretrained.load(name).to(device)
    sequences = tokens.tensor_split(dist.get_world_size())[dist.get_rank()].unfold(0, LENGTH, 1)
    batch = sequences[torch.randint(len(sequences), (SEQUENCES,))].to(device)
    model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
    for block in pretrained.blocks_of(model):
        yield [each.grad for each in block.parameters() if each.grad is not None]


def measure(lists: Iterator[Sequence[torch.Tensor]], device: str) -> dict[str, harness.Row]:
    """By wire: the errors over all of `lists`, and the bytes beside fp32's."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    @functools.cache
    def sharded(wire: str, *shapes: torch.Size) -> Handover:
        model, policy = Handover(shapes, device, torch.float32), shardsync.ReducePolicy(wire=wire)
        return shardsync.fully_shard(model, mesh=mesh, reduce=policy)

    def squares(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
        return sum(float(torch.dist(a, b)) ** 2 for a, b in zip(got, want, strict=True))

    sums: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for values in lists:
        means = [value / mesh.size() for value in values]
        for mean in means:
            dist.all_reduce(mean)
        for wire in CHOICES["wire"]:
            model = sharded(wire, *(value.shape for value in values))
            model.values, copies = list(values), [value.clone() for value in values]
            backward_of(model)()
            scattered = [parameter.grad.full_tensor() for parameter in model.parameters()]
            shardsync.all_reduce(
                copies, dist.ReduceOp.AVG, reduce=shardsync.ReducePolicy(wire=wire)
            )
            sums[wire].update(
                once=squares(scattered, means),
                twice=squares(copies, means),
                whole=sum(float(mean.norm()) ** 2 for mean in means),
                bytes=shardsync.explain(model).bytes,
            )
    return {
        wire: {
            "x fewer bytes": sums["exact"]["bytes"] / found["bytes"],
            "reduce-scatter error %": 100 * math.sqrt(found["once"] / found["whole"]),
            "all-reduce error %": 100 * math.sqrt(found["twice"] / found["whole"]),
        }
        for wire, found in sums.items()
    }


def job(name: str, tokens: torch.Tensor, blocks: int | None, device: str) -> list[harness.Row]:
    torch.manual_seed(dist.get_rank())
    cases = {
        "normal": iter([[torch.randn(SHAPE).to(device)]]),
        f"Student's t, {DEGREES} degrees": iter([[StudentT(DEGREES).sample(SHAPE).to(device)]]),
        f"{Path(name).name}, {blocks or 'all'} blocks": itertools.islice(
            real_gradients(name, tokens, device), blocks
        ),
    }
    return [
        {"values": case, "wire": wire, **row}
        for case, lists in cases.items()
        for wire, row in measure(lists, device).items()
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.prog, add = "python -m benchmarks.wires", parser.add_argument
    add("--model", default=pretrained.MODEL, help="a causal language model (%(default)s)")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (Python's reference manual)")
    add("--blocks", type=int, metavar="N", help="take only the model's first N blocks")
    arguments, (world,) = parser.parse_args(), harness.worlds(2)
    if arguments.blocks is not None and arguments.blocks < 1:
        parser.error(f"--blocks must be at least 1, not {arguments.blocks}.")
    try:
        tokens = fine_tuning.tokenize(arguments.model, pretrained.read_text(arguments.text))
    except ValueError as error:
        parser.error(str(error))
    if len(tokens) < world * LENGTH:
        parser.error(f"--text has {len(tokens)} tokens, and {world} ranks need {LENGTH} each.")
    rows = ranks.launch(
        job, arguments.model, tokens, arguments.blocks, arguments.device,
        ranks=world, device=arguments.device, place=network.name_host,
    )  # fmt: skip
    harness.report("wires", rows, arguments)


if __name__ == "__main__":
    main()
