"""pack, reduce and unpack on one device, beside stock's own sequence and a copy of the same bytes.

On a GPU these are the Triton kernels at full size. On the CPU they are Numba's, with the
models' widths divided by 8. `--sweep` tries block sizes, warps and register caps on a GPU.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from shardsync._plan.policy import select_kernels
from shardsync_kernels import Kernels, Slot, Wire, plan

from . import harness
from .handover import Shapes, llama_block, ragged

WIRE = Wire(torch.bfloat16)
Runs = dict[str, Callable[[], Any]]
# From 8 to 32 elements in a thread. A cap of None leaves the number of registers to ptxas.
SETTINGS = [
    {"block": block, "warps": warps, "registers": registers}
    for registers, block, warps in itertools.product(
        (168, None, 64), (2048, 4096, 1024, 8192), (4, 8, 2)
    )
    if 8 <= block // (32 * warps) <= 32
]


class Prepared(NamedTuple):
    runs: dict[str, Runs]  # by kernel
    check: Callable[[], None]  # raises unless shardsync's results are stock's


def buckets(shrink: int) -> dict[str, Shapes]:
    def block(*widths: int) -> Shapes:
        return llama_block(*(width // shrink for width in widths))

    width, expert = 2048 // shrink, 768 // shrink
    experts = [(64, expert, width), (64, width, expert), (64, expert, width), (64, width)]
    return {
        "Llama-3 8B block": block(4096, 14336, 1024),
        "Llama-3 70B block": block(8192, 28672, 1024),
        "MoE block": [*block(2048, 0, 512)[:6], *experts],
        "500 ragged": ragged(500),
    }


def copy_of(nbytes: int, device: str) -> Callable[[], Any]:
    """Reads and writes `nbytes` in all."""
    source, target = torch.ones(2, nbytes // 2, dtype=torch.uint8, device=device)
    return lambda: target.copy_(source)


def prepare(shapes: Shapes, world: int, device: str, kernels: Kernels) -> Prepared:
    """For bf16 gradients, fp32 reduction and an existing fp32 `.grad`."""
    grads = [torch.randn(shape, device=device, dtype=WIRE.dtype) for shape in shapes]
    layout = plan([Slot(shape, 0) for shape in shapes], world, WIRE)
    rows = torch.empty(world, layout.size, dtype=WIRE.dtype, device=device)
    wide = torch.empty(world, sum(layout.counts), device=device)
    shards = [torch.zeros(shape, device=device) for shape in layout.shard_shapes(0)]
    narrow = torch.empty_like(wide[0], dtype=WIRE.dtype)
    add, total = [True] * len(shapes), sum(layout.counts)

    def stock_add(flat: torch.Tensor) -> None:
        for shard, piece in zip(shards, flat.split(layout.counts)):
            shard += piece.view_as(shard)

    runs: dict[str, Runs] = {
        "pack": {
            "stock": lambda: torch._chunk_cat(grads, 0, world, out=wide),
            "shardsync": lambda: kernels.pack(layout, grads, rows, WIRE),
            "copy": copy_of(sum(g.nbytes for g in grads) + rows.nbytes, device),
        },
        # Stock's sum happens inside its collective. `sum` stands in for it here.
        "reduce": {
            "stock": lambda: stock_add(wide.sum(0).div_(world)),
            "shardsync": lambda: kernels.reduce(layout, [rows], WIRE, shards, add, divisor=world),
            "copy": copy_of(rows.nbytes + 8 * total, device),
        },
        "unpack": {
            "stock": lambda: stock_add(narrow.float().div_(world)),
            "shardsync": lambda: kernels.reduce(
                layout, [rows[:1]], WIRE, shards, add, divisor=world
            ),
            "copy": copy_of(rows[0].nbytes + 8 * total, device),
        },
    }

    def check() -> None:
        rows.fill_(torch.nan)
        for name in ("stock", "shardsync"):
            runs["pack"][name]()
        narrow.copy_(wide[0])
        for kernel in ("reduce", "unpack"):  # these read what pack wrote, and so check it too
            results = []
            for name in ("stock", "shardsync"):
                torch._foreach_zero_(shards)
                runs[kernel][name]()
                results.append(torch.cat([shard.flatten() for shard in shards]))
            harness.require_close(results[1], results[0], 1e-5, kernel)

    return Prepared(runs, check)


def measure(
    prepared: Prepared, peers: Iterable[str], repeats: int, device: str
) -> Iterator[harness.Row]:
    """Check the results, and give each kernel's time and its speed beside `peers`."""
    prepared.check()
    for kernel, runs in prepared.runs.items():
        contenders = {name: lambda run=runs[name]: run for name in ("shardsync", *peers)}
        results = harness.race(contenders, repeats, device)
        ours = results.pop("shardsync")
        ratios = {f"x {peer}": harness.speedup(ours, row) for peer, row in results.items()}
        yield {"kernel": kernel, **ours, **ratios}


def compare(
    cases: dict[str, Shapes], worlds: Iterable[int], device: str, kernels: Kernels, repeats: int
) -> Iterator[harness.Row]:
    for (name, shapes), world in itertools.product(cases.items(), worlds):
        prepared = prepare(shapes, world, device, kernels)
        for row in measure(prepared, ("stock", "copy"), repeats, device):
            yield {"bucket": name, "ranks": world, **row}


def sweep(
    shapes: Shapes, settings: Iterable[harness.Row], device: str, repeats: int
) -> Iterator[harness.Row]:
    """The Triton kernels on 8 ranks' rows, under each of `settings`."""
    from shardsync_kernels.triton_ops.launch import tuning

    prepared = prepare(shapes, 8, device, select_kernels("triton", device))
    for setting in settings:
        with mock.patch.multiple(tuning, **setting):
            yield from ({**setting, **row} for row in measure(prepared, ["copy"], repeats, device))


def main() -> None:
    parser = harness.parser(__doc__, repeats=9)
    parser.add_argument("--sweep", action="store_true")
    arguments = parser.parse_args()
    device, repeats = arguments.device, arguments.repeats
    torch.set_num_threads(1)  # as torchrun gives each rank
    cases = buckets(1 if device == "cuda" else 8)
    if not arguments.sweep:
        rows = compare(cases, (2, 8, 64, 512), device, select_kernels("auto", device), repeats)
        harness.report("kernels", list(rows), arguments)
    elif device == "cuda":
        rows = sweep(cases["Llama-3 8B block"], SETTINGS, device, repeats)
        harness.report("sweep", sorted(rows, key=lambda r: (r["kernel"], r["ms"])), arguments)
    else:
        parser.error("--sweep tunes the Triton kernels, and needs a GPU")


if __name__ == "__main__":
    main()
