"""pack, reduce and unpack on one device, beside stock's own sequence and a copy of the same bytes.

On a GPU these are the Triton kernels at full size. On the CPU they are the torch twins, with the
models' widths divided by 8. `--sweep` tries block sizes and warps on a GPU.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from shardsync._core.policy import select_kernels
from shardsync_kernels import Slot, Wire, plan

from . import harness
from .handover import Shapes, llama_block, ragged

WIRE = Wire(torch.bfloat16)
Runs = dict[str, Callable[[], Any]]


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


def prepare(shapes: Shapes, world: int, device: str) -> dict[str, Runs]:
    """For bf16 gradients, fp32 reduction and an existing fp32 `.grad`. Checks each result."""
    kernels = select_kernels("auto", device)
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
            "shardsync": lambda: kernels.reduce(layout, rows, WIRE, shards, add, divisor=world),
            "copy": copy_of(rows.nbytes + 8 * total, device),
        },
        "unpack": {
            "stock": lambda: stock_add(narrow.float().div_(world)),
            "shardsync": lambda: kernels.unpack(
                layout, rows[0], WIRE, shards, add, scale=1 / world
            ),
            "copy": copy_of(rows[0].nbytes + 8 * total, device),
        },
    }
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
    return runs


def measure(runs: Runs, repeats: int, device: str) -> dict[str, harness.Row]:
    return harness.race({name: lambda run=run: run for name, run in runs.items()}, repeats, device)


def compare(device: str, repeats: int) -> list[harness.Row]:
    rows = []
    for name, shapes in buckets(1 if device == "cuda" else 8).items():
        for world in (2, 8, 64, 512):
            for kernel, runs in prepare(shapes, world, device).items():
                results = measure(runs, repeats, device)
                ours = results["shardsync"]
                ratios = {
                    f"x {peer}": harness.speedup(ours, results[peer]) for peer in ("stock", "copy")
                }
                rows.append({"bucket": name, "ranks": world, "kernel": kernel, **ours, **ratios})
    return rows


def sweep(repeats: int) -> list[harness.Row]:
    from shardsync_kernels.fused.launch import tuning

    runs, rows = prepare(buckets(1)["Llama-3 8B block"], 8, "cuda"), []
    for tuning.block, tuning.warps in itertools.product((1024, 2048, 4096, 8192), (2, 4, 8)):
        for kernel in runs:
            results = measure(runs[kernel], repeats, "cuda")
            ours = results["shardsync"]
            setting = {"kernel": kernel, "block": tuning.block, "warps": tuning.warps}
            rows.append({**setting, **ours, "x copy": harness.speedup(ours, results["copy"])})
    for kernel in runs:
        min((row for row in rows if row["kernel"] == kernel), key=lambda row: row["ms"])["best"] = (
            "*"
        )
    return sorted(rows, key=lambda row: (row["kernel"], row["ms"]))


def main() -> None:
    parser = harness.parser(__doc__, repeats=9)
    parser.add_argument("--sweep", action="store_true")
    arguments = parser.parse_args()
    if not arguments.sweep:
        harness.report("kernels", compare(arguments.device, arguments.repeats), arguments)
    elif arguments.device == "cuda":
        harness.report("sweep", sweep(arguments.repeats), arguments)
    else:
        parser.error("--sweep tunes the Triton kernels, and needs a GPU")


if __name__ == "__main__":
    main()
