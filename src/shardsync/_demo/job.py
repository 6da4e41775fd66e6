"""What each rank of the demo does: check the kernels, train, and compare with stock FSDP2."""

import contextlib
import logging
import statistics
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from .._plan.policy import ReducePolicy, select_kernels
from .._tools.attachment import attach
from .._tools.clipping import clip_grad_norm_
from .._tools.comparing import compare
from .._tools.explanation import explain
from .._torch.c10d import backend_name
from . import faults, meters, parity, ranks, text
from .model import Config, Transformer, shard, tensor_parallel

ALGORITHMS = ("exchange", "native", "two_level")
SEQUENCES = 8  # for each data-parallel rank
# The precision policy, and the relative error allowed of any one gradient against fp64.
PRECISIONS = {
    "fp32": (MixedPrecisionPolicy(), 1e-4),
    "bf16": (MixedPrecisionPolicy(torch.bfloat16, torch.float32), 5e-2),
}


class Row(NamedTuple):
    """One line of the demo's table: what one backward's reduction cost, and its error."""

    error: float
    bytes: int
    collectives: int
    milliseconds: float


def limit(precision: str, stock_error: float) -> float:
    """The largest relative error that passes, given stock's error on the same batch.

    On repetitive text, bf16's own rounding in backward can exceed the usual limit. No reduction can
    undo that, so there the limit is a little above stock's error.
    """
    return max(PRECISIONS[precision][1], 1.5 * stock_error if precision == "bf16" else 0)


def say(line: Any = "") -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


class Demo:
    """The demo's checks on one rank. Gradients are compared with those of the fp64 `single`."""

    def __init__(self, data: bytes, device: str) -> None:
        world = dist.get_world_size()
        tp = 2 if world % 2 == 0 else 1
        self.mesh = init_device_mesh(device, (world // tp, tp), mesh_dim_names=("dp", "tp"))
        self.flat = init_device_mesh(device, (world,), mesh_dim_names=("dp",))
        self.data, self.device = data, device
        self.backend = backend_name(self.mesh.get_group("dp"), torch.device(device))
        self.batch_size = SEQUENCES // tp * world
        self.batch = next(text.batches(data, self.batch_size)).to(device)
        self.single = Transformer(Config()).to(device, torch.float64)
        self.single(self.batch).backward()
        self.hosts_fit = ranks.hosts_are_even()

    def build(self, reduce: ReducePolicy | None, precision: str, tp: bool = True) -> Transformer:
        """The model under FSDP x TP, or without `tp` sharded over all ranks."""
        model = Transformer(Config()).to(self.device)
        if tp:
            tensor_parallel(model, self.mesh["tp"])
        mesh = self.mesh["dp"] if tp else self.flat
        return shard(model, mesh, reduce=reduce, mp_policy=PRECISIONS[precision][0])

    def mine(self, batch: torch.Tensor, tp: bool = True) -> torch.Tensor:
        """This data-parallel rank's share of `batch`."""
        mesh = self.mesh["dp"] if tp else self.flat
        return batch.chunk(mesh.size())[mesh.get_local_rank()].to(self.device)

    def backward(self, model: nn.Module, tp: bool = True) -> None:
        model.zero_grad()
        model(self.mine(self.batch, tp)).backward()

    def error(self, model: nn.Module) -> float:
        return parity.error(model, self.single)

    @property
    def algorithms(self) -> list[Any]:
        return [name for name in ALGORITHMS if name != "two_level" or self.hosts_fit]

    def check_kernels(self, triton: bool) -> bool:
        """Run one step through the Triton kernels, or torch's, and return whether it was right."""
        model = self.build(ReducePolicy(kernels="triton" if triton else "torch"), "fp32")
        self.backward(model)
        error = self.error(model)
        how = "compiled" if self.device == "cuda" else "in Triton's interpreter"
        kernels = (
            f"the Triton kernels ({how})" if triton else "torch operations (Triton is missing)"
        )
        say(f"One step through {kernels}: error {error:.1e} against a single process.")
        return error < PRECISIONS["fp32"][1]

    def check_algorithms(self) -> bool:
        """Run one step with each algorithm, and return whether all were right.

        Each also runs without TP, because `two_level` needs more than two data-parallel ranks.
        """
        say("\nEach algorithm's error against a single process:")
        say(f"  {'':12}{'FSDP x TP, fp32':>17}{'FSDP, bf16':>13}")
        self.backward(stock := self.build(None, "bf16", tp=False), tp=False)
        passed, stock_error = True, self.error(stock)
        for algorithm in self.algorithms:
            errors, nested = [], algorithm == "two_level"
            with ranks.two_levels() if nested else contextlib.nullcontext() as pretend:
                for precision, tp in (("fp32", True), ("bf16", False)):
                    self.backward(model := self.build(ReducePolicy(algorithm), precision, tp), tp)
                    errors.append(self.error(model))
                    passed &= errors[-1] < limit(precision, stock_error)
            note = "  (each half of the ranks taken as a host)" if pretend else ""
            say(f"  {algorithm:12}{errors[0]:17.1e}{errors[1]:13.1e}{note}")
        if not self.hosts_fit:
            say("  two_level is left out: it needs the same number of ranks on every host.")
        return passed

    def train(self, steps: int) -> bool:
        """Train with each algorithm in turn, and return whether the loss stayed finite."""
        kernels = select_kernels("auto", self.device).name
        say(f"\nTraining in bf16 with fp32 reduction, on {kernels} kernels:")
        model = self.build(ReducePolicy(), "bf16")
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, foreach=False)
        turns: list[Any] = [*self.algorithms, "auto"]
        finite, start = True, time.perf_counter()
        for step, batch in zip(range(1, steps + 1), text.batches(self.data, self.batch_size)):
            algorithm = turns[-1 - (steps - step) * len(turns) // steps]
            loss = attach(model, reduce=ReducePolicy(algorithm))(self.mine(batch))
            loss.backward()
            clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step in (1, steps) or step % max(1, steps // 10) == 0:
                mean = loss.detach().cpu() / dist.get_world_size()
                dist.all_reduce(mean)
                elapsed = time.perf_counter() - start
                say(f"  step {step:4}/{steps}  loss {mean:.3f}  {elapsed:5.1f} s  {algorithm}")
                finite &= bool(mean.isfinite())
        say(f"\nThe plan, from shardsync.explain(model):\n{explain(model)}")
        return finite

    def measure(self, precision: str) -> dict[str, Row]:
        """Measure one backward's reduction under stock FSDP2 and under shardsync."""
        models = {"stock FSDP2": self.build(None, precision)}
        models["shardsync"] = self.build(ReducePolicy(), precision)
        meter = {name: meters.ReductionMeter(model) for name, model in models.items()}
        seconds: dict[str, list[float]] = {name: [] for name in models}
        for repeat in range(7):  # warm up, count, then time
            for name, model in models.items():
                with meter[name].measuring(count=repeat == 1):
                    self.backward(model)
                seconds[name].append(meter[name].seconds)
        sent = [meter[name].bytes for name in models]
        if not self.counts_bytes:
            plan = explain(models["shardsync"])
            sent = [plan.stock_bytes, plan.bytes]
        return {
            name: Row(
                self.error(model),
                count,
                len(meter[name].collectives.calls),
                1e3 * statistics.median(seconds[name][2:]),
            )
            for (name, model), count in zip(models.items(), sent)
        }

    @property
    def counts_bytes(self) -> bool:
        return self.backend == "gloo" and meters.bytes_written() is not None

    def compare(self) -> bool:
        """Print the table of `measure`, and return whether shardsync's errors were small enough."""
        how = "as sent or read" if self.counts_bytes else "calculated"
        say(f"\nOne backward's reduction on rank 0 (bytes {how}; error against a single process):")
        say(f"  {'':18}{'error':>9}{'bytes sent':>13}{'collectives':>13}{'time':>11}")
        passed = True
        for precision in PRECISIONS:
            rows = self.measure(precision)
            for name, row in rows.items():
                numbers = f"{row.error:9.1e}{row.bytes:13,}{row.collectives:13}"
                say(f"  {precision}  {name:12}{numbers}{row.milliseconds:8.1f} ms")
            passed &= rows["shardsync"].error < limit(precision, rows["stock FSDP2"].error)
        return passed

    def compare_steps(self) -> None:
        model = self.build(None, "fp32")
        found = compare(model, lambda: model(self.mine(self.batch)).backward(), repeats=3)
        say(
            f"\nA whole forward and backward in fp32, from shardsync.compare(model, step):\n{found}"
        )

    def find_faults(self, record: str | None) -> bool:
        """Inject a spike and a slow rank, and return whether both were named."""
        if dist.get_world_size() == 1:
            return True
        say(f"\nWatching a job under FSDP, as shardsync run --watch does. {faults.plan()}")
        model = self.build(ReducePolicy(watch=True), "fp32", tp=False)
        size = SEQUENCES * dist.get_world_size()
        batches = (self.mine(each, tp=False) for each in text.batches(self.data, size))
        named = faults.inject(model, batches, record)
        say("Both ranks were named." if named else "FAILED: the two ranks were not both named.")
        return named


def run(data: bytes, steps: int, device: str, triton: bool, record: str | None = None) -> bool:
    """Run the demo on this rank, and return whether all its checks passed."""
    # Gathering a whole gradient to compare it draws advice on speed, which does not apply.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    demo = Demo(data, device)
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    if device == "cuda" and ranks.sharing_gpus():
        say("Ranks share a GPU, so the times below say nothing about speed.")
    dp, tp = demo.mesh.shape
    count = sum(parameter.numel() for parameter in demo.single.parameters())
    say(
        f"FSDP2 x TP on a {dp}x{tp} mesh with sequence parallelism, on {where} with {demo.backend}."
    )
    say(f"A Llama-style model of {count:,} parameters learns {len(data):,} bytes of text.\n")
    passed = demo.check_kernels(triton)
    passed &= demo.check_algorithms()
    passed &= demo.train(steps)
    passed &= demo.compare()
    demo.compare_steps()
    say("\nParity: passed." if passed else "\nParity: FAILED. Gradients differ from one process's.")
    return demo.find_faults(record) and passed
