"""The host's time for each bucket, for planning one, and for the check before an optimiser's step.

It runs on torch's fake process group. Tensors are tiny and nothing is sent, so what is left is
Python and dispatch. Without a GPU, the Triton contenders run the real launch code up to a stand-in
for the driver.
"""

import contextlib
import functools
import importlib.util
import inspect
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.testing._internal.distributed import fake_pg

import shardsync
from shardsync import ReducePolicy
from shardsync._comm import algorithms, streams
from shardsync._fsdp import microbatches
from shardsync._plan.axis import Axis
from shardsync._plan.collective import Request, plan_collective
from shardsync._plan.topology import Hosts
from shardsync_kernels import Slot

from . import harness
from .handover import Handover, backward_of, llama_block, ragged
from .reduction import Case, build

CASES = [
    Case("1 tensor", [(8, 8)]),
    Case("9 tensors, fp32", llama_block(16, 48)),
    Case("9 tensors, bf16", llama_block(16, 48), torch.bfloat16),
    Case("90 tensors", [*llama_block(16, 48)] * 10),
    Case("9 Partial tensors", [(64,)] * 9, tp=2),
]


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Let models on the CPU allocate and check as they would on a GPU."""
    with (
        mock.patch.object(streams, "has_streams", lambda _: True),
        # Nothing is sent, so the flags that this would look at hold no answer.
        mock.patch.object(microbatches, "assert_async", lambda *_: None),
    ):
        yield


def triton_kernels(device: str) -> contextlib.AbstractContextManager[Any]:
    """On the CPU, models that are planned in here launch their kernels on a stand-in driver."""
    if device != "cpu":
        return contextlib.nullcontext()
    import triton

    from shardsync_kernels import triton_ops

    from .driver import Driver

    triton.runtime.driver.set_active(Driver("sm_90"))
    return mock.patch.object(algorithms, "select_kernels", lambda *_: triton_ops.TritonKernels())


def empty_collectives() -> contextlib.AbstractContextManager[Any]:
    """From torch 2.16 the fake group fills its outputs in Python, at a cost that varies."""
    fake = getattr(fake_pg, "FakeProcessGroup", None)
    if not inspect.isfunction(getattr(fake, "all_to_all_single", None)):
        return contextlib.nullcontext()
    names = ("all_to_all_single", "reduce_scatter_single", "allreduce")
    return mock.patch.multiple(fake, **dict.fromkeys(names, lambda self, *_: self._work([])))


class Blocks(nn.ModuleList):
    def forward(self) -> torch.Tensor:
        return torch.stack([block() for block in self]).sum()


def per_bucket(device: str, repeats: int, blocks: int) -> list[harness.Row]:
    dist.init_process_group("fake", rank=0, world_size=16, store=fake_pg.FakeStore())
    mesh, rows = init_device_mesh(device, (8, 2), mesh_dim_names=("dp", "tp")), []

    def contender(case: Case, reduce: Any) -> harness.Contender:
        model = Blocks(build(case, device, mesh, reduce) for _ in range(blocks))
        shardsync.fully_shard(model, mesh=mesh["dp"], reduce=reduce)
        backward_of(model)()
        return functools.partial(backward_of, model)

    for case in CASES:
        stock, ours = contender(case, None), {}
        for algorithm in ("exchange", "native"):
            ours[f"{algorithm}, torch"] = contender(case, ReducePolicy(algorithm, kernels="torch"))
            if importlib.util.find_spec("triton"):
                with triton_kernels(device):
                    ours[f"{algorithm}, Triton"] = contender(case, ReducePolicy(algorithm))
        for name in ours:  # in pairs, or shardsync's contenders would warm each other's caches
            with empty_collectives():
                results = harness.race({"stock": stock, name: ours[name]}, repeats, "cpu")
            for row in results.values():
                row.update({key: row[key] / blocks for key in ("ms", "q1", "q3")})
            rows += harness.beside(case.name, results)
    dist.destroy_process_group()
    return rows


def step_check(device: str, repeats: int) -> list[harness.Row]:
    """The check for unreduced gradients on 500 small tensors, beside a fused AdamW step alone."""
    dist.init_process_group("fake", rank=0, world_size=8, store=fake_pg.FakeStore())
    mesh, rows = init_device_mesh(device, (8,)), []
    wrappers = {
        "FSDP2": functools.partial(shardsync.fully_shard, mesh=mesh),
        "DDP": lambda model: shardsync.attach(nn.parallel.DistributedDataParallel(model)),
        "replicate": shardsync.replicate,
    }

    def step(optimizer: torch.optim.Optimizer) -> None:
        with mock.patch.dict(_global_optimizer_pre_hooks, clear=True):
            optimizer.step()

    def check(optimizer: torch.optim.Optimizer) -> None:
        for hook in _global_optimizer_pre_hooks.values():
            hook(optimizer, (optimizer,), {})

    for name, wrap in wrappers.items():
        model = wrap(Handover(ragged(500), device, torch.float32))
        model().backward()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        runs = {
            "AdamW": functools.partial(step, optimizer),
            "check": functools.partial(check, optimizer),
        }
        results = harness.race({n: lambda run=run: run for n, run in runs.items()}, repeats, "cpu")
        rows += harness.beside(f"a step of 500 tensors, {name}", results, peer="AdamW")
    dist.destroy_process_group()
    return rows


def planning(algorithm: str) -> harness.Row:
    """A Llama-3 70B block on 512 hosts of 8 ranks."""
    dist.init_process_group("fake", rank=0, world_size=4096, store=fake_pg.FakeStore())
    cpu, slots = torch.device("cpu"), [Slot(s, 0) for s in llama_block(8192, 28672, 1024)]
    samples = []
    for _ in range(9):
        start = time.perf_counter()
        axis = Axis("dp", dist.group.WORLD, cpu)
        axis.hosts = Hosts([rank // 8 for rank in range(4096)])
        request = Request(axis, slots, "reduce-scatter", torch.bfloat16, torch.float32)
        plan_collective(ReducePolicy(algorithm), request)
        samples.append(1e3 * (time.perf_counter() - start))
    dist.destroy_process_group()
    low, median, high = sorted(samples)[2:7:2]
    return {
        "case": "planning, 4,096 ranks",
        "contender": algorithm,
        "ms": median,
        "q1": low,
        "q3": high,
    }


def main() -> None:
    parser = harness.parser(__doc__, repeats=41)
    parser.add_argument("--blocks", type=int, default=16, help="buckets in each backward")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with as_on_a_gpu():
        rows = per_bucket(arguments.device, arguments.repeats, arguments.blocks)
    rows += step_check(arguments.device, arguments.repeats)
    harness.report("host", [*rows, *map(planning, ("auto", "two_level"))], arguments)


if __name__ == "__main__":
    main()
