"""The features whose code differs on a GPU, on two ranks, against a single process."""

import contextlib
import copy
import functools
import gc
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

import shardsync
from shardsync import ReducePolicy
from shardsync._demo import ranks
from shardsync._run.comparing import Compare
from shardsync._run.turns import MOST_STEPS
from shardsync._tools import switch

from .results import checking

WIDTH, ROWS, BUCKET_MB = 96, 8, 0.04
STEPS = 3  # DDP and `replicate` settle on their buckets in the second, and overlap from then on
# The relative error that any one gradient may have, by the narrowest format on its way.
FP32, FP16, BF16 = 1e-4, 2e-3, 5e-2
FRONT_ENDS = ("fully_shard", "replicate", "attached DDP")


class Net(nn.Module):
    """Four layers, the last of a size that two ranks do not divide. `name` begins their names."""

    def __init__(self, name: str = "layer") -> None:
        super().__init__()
        torch.manual_seed(0)
        sizes = enumerate((WIDTH, WIDTH, WIDTH, 5))
        self.layers = nn.ModuleDict({f"{name}{i}": nn.Linear(WIDTH, size) for i, size in sizes})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers.values():
            x = layer(x).tanh()
        return x.square().mean()


class Towers(nn.Module):
    """Two nets that run on a stream each, one of which lags behind the host in backward."""

    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleList([Net(), Net()])
        self.streams: list[Any] = []  # with none, both run on the current stream

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inputs = (x, 2 * x.flip(-1))  # or the towers' gradients would be equal
        if not self.streams:
            return sum(tower(each) for tower, each in zip(self.towers, inputs))
        module = torch.get_device_module(x.device)
        main, losses = module.current_stream(), []
        for tower, stream, each in zip(self.towers, self.streams, inputs):
            stream.wait_stream(main)
            with module.stream(stream):
                losses.append(tower(each))
        for stream in self.streams:
            main.wait_stream(stream)
        losses[1].register_hook(_hold_up)
        return sum(losses)


def _hold_up(gradient: torch.Tensor) -> None:
    """Give the current stream some milliseconds of work, so that a missing wait shows."""
    size = 4096 if gradient.is_cuda else 4
    matrix = torch.ones(size, size, device=gradient.device)
    for _ in range(4):
        torch.mm(matrix, matrix)


class OwnReduceScatter:
    """What a user gives `set_custom_reduce_scatter`. It counts the calls that use its memory."""

    def __init__(self) -> None:
        self.calls = 0
        self._given: list[torch.Tensor] = []  # kept, so that no other tensor gets their addresses

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Return a buffer of NaNs, so that whatever is left unwritten shows."""
        self._given.append(torch.full(tuple(size), torch.nan, dtype=dtype, device=device))
        return self._given[-1]

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        self.calls += any(input_tensor.data_ptr() == each.data_ptr() for each in self._given)
        # torch 2.13 renamed this function.
        reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return reduce(output_tensor, input_tensor, op=op, group=group, async_op=async_op)


def worst_error(got: Iterable[torch.Tensor], want: Iterable[torch.Tensor]) -> float:
    """The largest relative error of any tensor on any rank. Every rank must call it.

    Shards are compared where they lie, so a tensor that was offloaded is read with no wait for the
    GPU, as an optimiser on the CPU would read it.
    """
    errors = []
    for ours, theirs in zip(got, want, strict=True):
        if isinstance(ours, DTensor):
            ours, theirs = ours.to_local(), theirs.chunk(dist.get_world_size())[dist.get_rank()]
        errors.append(float((ours.detach().cpu() - theirs).norm() / theirs.norm()))
    worst = torch.tensor(errors, dtype=torch.float64).nan_to_num(torch.inf, torch.inf).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return float(worst)


class Twins:
    """A model under one front end, and its fp64 copy on the CPU, which sees every rank's batch.

    `options` go to `fully_shard`, or to DDP. With `reduce=None` those two are left to stock.
    """

    def __init__(
        self, model: nn.Module, how: str, mesh: DeviceMesh, reduce: Any = shardsync, **options: Any
    ) -> None:
        self.single, self._device, self._batches = (
            copy.deepcopy(model).double(),
            mesh.device_type,
            0,
        )
        self.model = model = model.to(self._device)
        if how == "replicate":
            shardsync.replicate(model, reduce=reduce, bucket_mb=BUCKET_MB)
        elif how == "attached DDP":
            ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=BUCKET_MB, **options)
            self.model = ddp if reduce is None else shardsync.attach(ddp, reduce=reduce)
        else:
            layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
            for module in (*layers, model):
                fsdp.fully_shard(module, mesh=mesh, **options)
            if reduce is not None:
                shardsync.attach(model, reduce=reduce)

    def draw(self) -> torch.Tensor:
        """A new batch for each rank, on the CPU."""
        self._batches += 1
        generator = torch.Generator().manual_seed(self._batches)
        return torch.randn(dist.get_world_size(), ROWS, WIDTH, generator=generator)

    def backward(self) -> None:
        """Run forward and backward on a new batch. The parallel model comes last."""
        batch = self.draw()
        self.single(batch.double()).backward()
        self.model(batch[dist.get_rank()].to(self._device)).backward()

    def check(self, limit: float = FP32, microbatches: int = 1) -> float:
        """Take some steps, of which the last adds to the one before, and check each.

        Returns:
            The largest relative error of a gradient.
        """
        errors = []
        for step in range(STEPS + 1):
            if step < STEPS:
                self.model.zero_grad()
                self.single.zero_grad()
            for _ in range(microbatches - 1):
                with shardsync.no_sync(self.model):
                    self.backward()
            self.backward()
            got, want = ([p.grad for p in each.parameters()] for each in (self.model, self.single))
            errors.append(worst_error(got, want))
        return within(max(errors), limit)


def within(error: float, limit: float) -> float:
    """Return `error`, having asserted that it is below `limit`."""
    assert error < limit, f"off by {error:.1e}, where {limit:.0e} is allowed"
    return error


def attached_ddp(algorithm: str, views: bool, mesh: DeviceMesh) -> float:
    """With `views`, each `.grad` is a part of the bucket that is being reduced."""
    policy = ReducePolicy(algorithm)
    twins = Twins(Net(), "attached DDP", mesh, policy, gradient_as_bucket_view=views)
    error = twins.check(microbatches=2 if views else 1)
    if mesh.device_type == "cuda":
        buckets = shardsync.explain(twins.model).buckets
        taken = {transfer.algorithm for bucket in buckets for transfer in bucket.transfers}
        assert taken == {"native" if algorithm == "auto" else algorithm}, f"it took {taken}"
    return error


def two_streams(how: str, algorithm: str, mesh: DeviceMesh) -> float:
    """Buckets are packed on one stream, and their memory is next used on another."""
    twins = Twins(towers := Towers(), how, mesh, ReducePolicy(algorithm))
    towers.streams = [torch.get_device_module(mesh.device_type).Stream() for _ in towers.towers]
    return twins.check()


def pinned_offload(mesh: DeviceMesh) -> float:
    """A copy into pinned memory does not block, so backward must wait for it before it returns."""
    offload = fsdp.CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    return Twins(Net(), "fully_shard", mesh, offload_policy=offload).check()


def stepping_in_backward(how: str, mesh: DeviceMesh) -> float:
    """The weights end where an ordinary optimiser's do. The rate is high, so they move far."""
    twins, settings = Twins(Net(), how, mesh), {"lr": 2.0, "momentum": 0.5}
    shardsync.step_in_backward(twins.model, torch.optim.SGD, **settings)
    optimizer = torch.optim.SGD(twins.single.parameters(), **settings)
    for _ in range(STEPS):
        twins.backward()
        optimizer.step()
        optimizer.zero_grad()
    wanted = [parameter.detach() for parameter in twins.single.parameters()]
    return within(worst_error(twins.model.parameters(), wanted), FP32)


def communication_hook(hook: Callable[..., Any], limit: float, mesh: DeviceMesh) -> float:
    """On a GPU a hook's future is complete at once, and its result is ordered by a stream."""
    twins = Twins(Net(), "replicate", mesh)
    shardsync.register_comm_hook(twins.model, dist.group.WORLD, hook)
    return twins.check(limit)


def comparing(how: str, mesh: DeviceMesh) -> float:
    """`compare` fills its table, and leaves a model that still trains."""
    twins = Twins(Net(), how, mesh)
    batch = twins.draw()[dist.get_rank()].to(mesh.device_type)
    found = shardsync.compare(twins.model, lambda: twins.model(batch).backward(), repeats=2)
    if dist.get_rank() == 0:
        print(found, flush=True)  # into the part's log
    assert len(found.rows) > 1, "only stock was tried"
    for row in found.rows:
        assert row.seconds > 0 and (row.peak_bytes is None or row.peak_bytes > 0), row
        within(row.error, BF16 if row.narrow else FP32)
    return twins.check()


def taking_turns(how: str, mesh: DeviceMesh) -> float:
    """`shardsync run --compare` changes the reduction between steps, and the weights stay right."""
    shardsync.enable()
    with (
        mock.patch.object(switch._switch, "followers", [Compare(ReducePolicy())]),
        contextlib.redirect_stderr(io.StringIO()) as output,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(shardsync.disable)
        twins = Twins(Net(), how, mesh, shardsync if how == "replicate" else None)
        models = (twins.model, twins.single)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in models]
        for _ in range(MOST_STEPS):
            twins.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    print(output.getvalue(), end="", flush=True)  # into the part's log
    wanted = [parameter.detach() for parameter in twins.single.parameters()]
    error = worst_error(twins.model.parameters(), wanted)
    assert dist.get_rank() or "--compare has finished" in output.getvalue(), "it did not finish"
    return within(error, FP32)


def host_sums_with_long_names(mesh: DeviceMesh) -> float:
    """A parameter's name goes into a device-side assertion, whose text CUDA limits."""
    precision = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    policy = ReducePolicy(accumulate="host")
    twins = Twins(Net("long_" * 60), "fully_shard", mesh, policy, mp_policy=precision)
    return twins.check(BF16, microbatches=3)


def sharded_modules(model: nn.Module) -> list[fsdp.FSDPModule]:
    """FSDP2's setters reach only the module on which they are called."""
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def memory_from_the_process_group(mesh: DeviceMesh) -> float:
    """The buffers come from NCCL's allocator, on GPUs that support that."""
    # That allocator needs the group's communicator, which the first collective makes.
    dist.all_reduce(torch.zeros(1, device=mesh.device_type), group=mesh.get_group())
    twins = Twins(Net(), "fully_shard", mesh)
    for module in sharded_modules(twins.model):
        module.set_allocate_memory_from_process_group_for_comm(True)
    return twins.check()


def custom_reduce_scatter(mesh: DeviceMesh) -> float:
    """The user's object allocates and reduces every bucket."""
    twins, own = Twins(Net(), "fully_shard", mesh), OwnReduceScatter()
    for module in sharded_modules(twins.model):
        module.set_custom_reduce_scatter(own)
    error, buckets = twins.check(), len(twins.model.layers) * (STEPS + 1)
    assert own.calls >= buckets, f"it reduced {own.calls} of {buckets} buckets in its own memory"
    return error


def checks() -> dict[str, Callable[[DeviceMesh], float]]:
    """Every check by name. Each takes the mesh, and returns the largest error that it saw."""
    bind, found = functools.partial, {}
    # On NCCL `auto` is `native`. On the CPU it is not, and so the rehearsal needs both.
    for algorithm in ("auto", "native", "exchange"):
        for views in (False, True):
            name = f"attached DDP, {algorithm}" + ", accumulating in bucket views" * views
            found[name] = bind(attached_ddp, algorithm, views)
    for how in FRONT_ENDS:
        for algorithm in ("native", "exchange"):
            found[f"two streams, {how}, {algorithm}"] = bind(two_streams, how, algorithm)
    found["pinned offload"] = pinned_offload
    for how in FRONT_ENDS[:2]:
        found[f"step_in_backward, {how}"] = bind(stepping_in_backward, how)
    found["all-reduce hook"] = bind(communication_hook, default_hooks.allreduce_hook, FP32)
    found["fp16 hook"] = bind(communication_hook, default_hooks.fp16_compress_hook, FP16)
    found["host sums in bf16, long names"] = host_sums_with_long_names
    found["a custom reduce-scatter"] = custom_reduce_scatter
    found["memory from the process group"] = memory_from_the_process_group
    for how in FRONT_ENDS:  # last, since they take the most steps
        found[f"compare, {how}"] = bind(comparing, how)
    for how in FRONT_ENDS:
        found[f"run --compare, {how.removeprefix('attached ')}"] = bind(taking_turns, how)
    return found


def run(device: str) -> None:
    """Run and record every check, on this rank."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for name, check in checks().items():
        with checking(name, dist.get_rank() == 0) as data:
            data["error"] = check(mesh)
        gc.collect()  # so that the next model takes over this one's communicators


if __name__ == "__main__":
    ranks.launch(run, sys.argv[1], ranks=2, device=sys.argv[1])
