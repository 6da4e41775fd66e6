"""`all_reduce` on two ranks, against sums that each rank makes by itself on the CPU."""

import functools
import sys
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import shardsync
from shardsync import ReducePolicy
from shardsync._demo import ranks

from .results import SKIPPED, checking, record

POLICIES = {
    "auto": ReducePolicy(),
    "native": ReducePolicy("native"),
    "exchange": ReducePolicy("exchange"),
    "int8": ReducePolicy(wire="int8"),
}
LIMITS = {torch.bfloat16: 1e-2, torch.float16: 2e-3}  # relative; any other dtype is allowed 1e-6
NARROW_LIMIT = 3e-2
LARGE = 9_000_000  # fp32 values, which take two buckets


def values(rank: int, step: int, device: str, integers: bool) -> list[torch.Tensor]:
    """A list with every kind of tensor. It is laid out on `device`, where `to` could densify it."""
    generator = torch.Generator().manual_seed(100 * step + rank)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype).to(device)

    twice = normal(300)
    found = [
        normal(37, 5), normal().abs(), normal(0, 3), normal(60, 70)[:, ::2], normal(1001)[1:],
        twice, twice, normal(LARGE if step == 0 else 400_000),
        normal(500).bfloat16(), normal(500).half(), normal(50, dtype=torch.float64),
        normal(50, dtype=torch.complex64),
    ]  # fmt: skip
    if integers:
        found += [(100 * normal(40)).to(dtype) for dtype in (torch.int16, torch.int32, torch.int64)]
        found.append(normal(40) > 0)
    return found


def worst_error(got: Sequence[torch.Tensor], step: int, op: ReduceOp, narrow: bool) -> float:
    """Raise unless each of `got` is the sum or mean of the ranks' values for `step`."""
    world, errors = dist.get_world_size(), []
    lists = [values(rank, step, "cpu", op == ReduceOp.SUM) for rank in range(world)]
    for number, (tensor, *terms) in enumerate(zip(got, *lists, strict=True)):
        if not (tensor.is_floating_point() or tensor.is_complex()):
            exact = sum(term.long() for term in terms).to(tensor.dtype)
            assert torch.equal(tensor.cpu(), exact), f"the sum of {tensor.dtype} is not exact"
            continue
        want = sum(term.to(torch.promote_types(term.dtype, torch.float64)) for term in terms)
        want = want / world if op == ReduceOp.AVG else want
        errors.append(float((tensor.cpu() - want).norm() / want.norm().clamp(min=1e-30)))
        limit = NARROW_LIMIT if narrow else LIMITS.get(tensor.dtype, 1e-6)
        assert errors[-1] < limit, f"tensors[{number}] is off by {errors[-1]:.1e}"
    return max(errors)


def every_tensor(policy: ReducePolicy, device: str) -> float:
    """The third call repeats the second's list, and so is compared on the device."""
    errors = []
    for step, op in enumerate([ReduceOp.AVG, ReduceOp.SUM, ReduceOp.SUM]):
        tensors = values(dist.get_rank(), step, device, op == ReduceOp.SUM)
        shardsync.all_reduce(tensors, op, reduce=policy)
        errors.append(worst_error(tensors, step, op, policy.wire != "exact"))
    return max(errors)


def beside_other_work(policy: ReducePolicy, device: str) -> float:
    """The tensors are written late, so a missing wait before or after the call shows."""
    errors, size = [], 4096 if device == "cuda" else 4
    for step in (1, 2, 3):
        late, matrix = (
            values(dist.get_rank(), step, device, True),
            torch.ones(size, size).to(device),
        )
        tensors = [torch.zeros_like(each) for each in late]
        for _ in range(4):
            torch.mm(matrix, matrix)
        for tensor, each in zip(tensors, late):
            tensor.copy_(each)
        handle = shardsync.all_reduce(tensors, async_op=True, reduce=policy)
        dist.all_reduce(matrix)
        reduced = handle.get_future().wait() if step == 3 else handle.wait() and tensors
        copies = [tensor.clone() for tensor in reduced]
        errors.append(worst_error(copies, step, ReduceOp.SUM, policy.wire != "exact"))
    return max(errors)


def in_a_graph(policy: ReducePolicy, device: str) -> float:
    tensors, graph = values(dist.get_rank(), 1, device, True), torch.cuda.CUDAGraph()
    shardsync.all_reduce(tensors, reduce=policy)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        shardsync.all_reduce(tensors, reduce=policy)
    errors = []
    for step in (2, 3):
        for tensor, each in zip(tensors, values(dist.get_rank(), step, device, True)):
            tensor.copy_(each)
        graph.replay()
        errors.append(worst_error(tensors, step, ReduceOp.SUM, policy.wire != "exact"))
    return max(errors)


def lists_that_differ(device: str) -> float:
    try:
        shardsync.all_reduce(torch.ones(7 + dist.get_rank(), device=device))
    except RuntimeError as error:
        assert "rank 1 has tensors[0]" in str(error), error
        return every_tensor(ReducePolicy(), device)
    raise AssertionError("it did not raise")


def run(device: str) -> None:
    """Run and record every check, on this rank."""
    checks: dict[str, Callable[[str], float]] = {"lists that differ": lists_that_differ}
    for check in (every_tensor, beside_other_work, in_a_graph):
        for name, policy in POLICIES.items():
            checks[f"{check.__name__.replace('_', ' ')}, {name}"] = functools.partial(check, policy)
    for name, check in checks.items():
        if device != "cuda" and "graph" in name:
            if dist.get_rank() == 0:
                record(name, SKIPPED, "needs a GPU")
            continue
        with checking(name, dist.get_rank() == 0) as data:
            data["error"] = check(device)


if __name__ == "__main__":
    ranks.launch(run, sys.argv[1], ranks=2, device=sys.argv[1])
