"""Compiles the kernels through the real launch code, with a stand-in for the GPU's driver.

Run as `python -m tests.kernels.compiler TARGET...`, without TRITON_INTERPRET. Prints JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.compiler.compiler import LazyDict

from benchmarks.driver import TARGETS, Driver
from shardsync_kernels import Slot, Wire, plan, triton_ops
from shardsync_kernels.triton_ops import launch
from shardsync_kernels.wire import NARROW_WIRES

KERNELS = (
    triton_ops.packing.pack_kernel,
    triton_ops.reducing.reduce_kernel,
    triton_ops.reducing.relay_kernel,
)
WIRES = {
    "fp32": Wire(torch.float32),
    "bf16": Wire(torch.bfloat16),
    "fp16": Wire(torch.float16),
    "stochastic": Wire.named("bf16"),
    **{name: wire for name, wire in NARROW_WIRES.items() if wire.coded},
}


def compiled(target, digest):
    for function in KERNELS:
        for kernel in function.device_caches[target][0].values():
            if kernel.metadata.hash == digest:
                return kernel
    raise KeyError(digest)


def inspect(kernel):
    """Counts of each kind of global access, and what the kernel spills."""
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        found = {
            "wide_loads": r"(?:global|buffer)_load_dwordx4",
            "wide_stores": r"(?:global|buffer)_store_dwordx4",
            "short_accesses": r"(?:global|buffer)_(?:load|store)_u?short",
        }
        usage = {
            "spilled": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", text)[1])
            + int(re.search(r"\.vgpr_spill_count:\s+(\d+)", text)[1]),
            "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", text)[1]),
        }
    else:
        text = kernel.asm["ptx"]
        found = {
            "wide_loads": r"ld\.global\.(?:v4\.b32|v2\.b64|v8\.b32)",
            "wide_stores": r"st\.global\.(?:v4\.b32|v2\.b64|v8\.b32)",
            "short_accesses": r"(?:ld|st)\.global\.b16",
            # LLVM may add two bf16 values without widening them, which rounds to the same bits.
            "native_bf16": r"(?:cvt|add|fma)\.rn\.bf16",
            "inexact": r"div\.(?:full|approx)|fma\.rn\.f32",
        }
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            report = subprocess.check_output([tool, "-res-usage", file.name], text=True)
        used = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
        usage = {"spilled": used["STACK"] + used["LOCAL"], "registers": used["REG"]}
    counts = {name: len(re.findall(pattern, text)) for name, pattern in found.items()}
    return {**counts, **usage, "shared": kernel.metadata.shared}


def calls(wire, tensors, world, step):
    """Each kernel on one bucket. `step` changes all that can change between steps."""
    slots = [Slot((64 + i, 32), 0) for i in range(tensors)]
    layout = plan(slots, world, wire)
    dtype = (torch.bfloat16, torch.float32)[step % 2]
    grads = [torch.zeros(64 + i, 33, dtype=dtype).view(-1)[step:] for i in range(tensors)]
    grads = [grad[: shape.numel()].view(shape) for grad, shape in zip(grads, layout.shapes)]
    grads[step] = None
    rows = torch.zeros(world, wire.units(layout.size), dtype=wire.dtype)
    targets = [torch.zeros(shape, dtype=dtype) for shape in layout.shard_shapes(step)]
    add = [bool(step)] * tensors
    watch = torch.zeros(tensors, dtype=torch.float64)
    key, factor = torch.tensor(16**step) if wire.narrow else None, 1.0 + step
    kernels, order = triton_ops.TritonKernels(), (1, 0, *range(2, world))

    whole = plan(slots, 1, wire, parts=world)
    row = torch.zeros(1, wire.units(whole.size), dtype=wire.dtype)
    shards = [torch.zeros(shape, dtype=dtype) for shape in whole.shapes]

    def reduce(sources):
        return lambda: kernels.reduce(
            layout, sources, wire, targets, add, rank=step, divisor=factor
        )

    return {
        "pack": lambda: kernels.pack(layout, grads, rows, wire, key=key, scale=factor),
        "pack+watch": lambda: kernels.pack(
            layout, grads, rows, wire, key=key, watch=watch, order=order
        ),
        "pack+add": lambda: kernels.pack(
            layout, grads, rows, wire, key=key, accumulate=not wire.narrow
        ),
        "reduce": reduce([rows]),
        "scattered": reduce(rows.split(1)),
        "unpack": lambda: kernels.unpack(whole, [row], wire, shards, add),
        "unpack parts": lambda: kernels.unpack(whole, row.chunk(world, 1), wire, shards, add),
        "relay scattered": lambda: kernels.relay(
            rows.split(1), wire, rows[0], wire, key=key, accumulate=not wire.narrow
        ),
        "relay": lambda: kernels.relay([rows], wire, rows[0], wire, key=key),
    }


def comparable(argument):
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if type(argument) is tuple:
        return [*map(comparable, argument)]
    return argument.get() if isinstance(argument, LazyDict) else argument


def report(target, wires, tensors=9, world=4, names=None):
    """`names` lists, for some of the wires, the only calls to compile."""
    launched, dispatched, results = [], [], {}

    def on_launch(digest, arguments):
        launched.append((digest, [*map(comparable, arguments)]))

    def run(steps, name, shortcut):
        launched.clear()
        dispatched.clear()
        with mock.patch.object(launch.tuning, "shortcut", shortcut):
            for step in steps:
                step[name]()
        return list(launched)

    triton.runtime.driver.set_active(Driver(target, on_launch))
    launch.tuning = launch.default_tuning(amd=TARGETS[target].backend == "hip")
    for kernel in KERNELS:
        kernel.add_pre_run_hook(lambda *args, **kwargs: dispatched.append(None))
    for wire in wires:
        steps = [calls(WIRES[wire], tensors, world, step) for step in range(3)]
        for name in (names or {}).get(wire, steps[0]):
            plain = run(steps, name, shortcut=False)
            results[f"{name}/{wire}"] = {
                **inspect(compiled(target, plain[0][0])),
                "launches": len(plain) / len(steps),
                "variants": len({digest for digest, _ in plain}),
                "same_by_shortcut": run(steps, name, launch.tuning.shortcut) == plain,
                "dispatched": len(dispatched),
            }
    return results


if __name__ == "__main__":
    print(json.dumps(report(**json.loads(sys.argv[1]))))
