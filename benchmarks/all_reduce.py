"""`shardsync.all_reduce` with the exact wire, beside torch's coalesced all-reduce.

On one host the ranks read each other's memory. Over sockets, each rank counts as a host of its own,
and the messages go over loopback. Under torchrun the ranks are wherever they were started.
"""

import functools
import os
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

import shardsync
from shardsync._demo import ranks

from . import harness
from .handover import ragged

BLOCK = [(1024, 1024)] * 4 + [(2816, 1024)] * 3 + [(1024,)] * 2
CASES: dict[str, tuple[Sequence[tuple[int, ...]], torch.dtype]] = {
    "8 scalars": ([()] * 8, torch.float32),
    "one tensor, 256 KB": ([(256, 256)], torch.float32),
    "one tensor, 4 MB": ([(1024, 1024)], torch.float32),
    "one tensor, 64 MB": ([(4096, 4096)], torch.float32),
    "300 small tensors": (ragged(300), torch.float32),
    "a block, 51 MB": (BLOCK, torch.float32),
    "a block in bf16": (BLOCK, torch.bfloat16),
}
TOLERANCE = {torch.float32: 1e-6, torch.bfloat16: 1e-2}


def coalesced(tensors: list[torch.Tensor]) -> None:
    """torch's quickest call: a single tensor needs none of the copies that coalescing makes."""
    if len(tensors) == 1:
        dist.all_reduce(tensors[0])
    else:
        dist.all_reduce_coalesced(tensors)


def job(cases: list[str], where: str, device: str, repeats: int) -> list[harness.Row]:
    warnings.filterwarnings("ignore", ".*all_reduce_coalesced.* deprecated")
    torch.manual_seed(dist.get_rank())
    rows = []
    for case in cases:
        shapes, dtype = CASES[case]
        values = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
        tensors = [each.clone() for each in values]

        def prepare(call: Callable, tensors: list = tensors, values: list = values) -> Callable:
            for tensor, each in zip(tensors, values):  # or the sums would grow until they overflow
                tensor.copy_(each)
            return functools.partial(call, tensors)

        contenders, sums = {}, {}
        for name, call in {"stock": coalesced, "shardsync": shardsync.all_reduce}.items():
            contenders[name] = functools.partial(prepare, call)
            contenders[name]()()
            sums[name] = torch.cat([tensor.flatten() for tensor in tensors])
        harness.require_close(sums["shardsync"], sums["stock"], TOLERANCE[dtype], "a sum")
        results = harness.race(contenders, repeats, device)
        rows += harness.beside(f"{case}, {dist.get_world_size()} ranks, {where}", results)
    return rows


def name_own_host(rank: int, ranks: int) -> None:
    os.environ["SHARDSYNC_HOST"] = f"host{rank}"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4], help="local ranks to try")
    arguments, rows = parser.parse_args(), []
    cases = [case for case in CASES if arguments.only in case]
    places = {"one host": None, "sockets": name_own_host}
    for world in harness.worlds(*arguments.ranks):
        for where, place in ({"torchrun": None} if "RANK" in os.environ else places).items():
            rows += ranks.launch(
                job, cases, where, arguments.device, arguments.repeats,
                ranks=world, device=arguments.device, place=place,
            )  # fmt: skip
    harness.report("all_reduce", rows, arguments)


if __name__ == "__main__":
    main()
