"""Lists for `all_reduce` that differ by rank, and their sums as one process makes them."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import shardsync
from shardsync._reduce import tensor_reducer

from .oracle import assert_near, data


def small_buckets(nbytes=8192):
    return mock.patch.object(tensor_reducer, "BUCKET_BYTES", nbytes)


def floats(*shapes, step=0, dtype=torch.float32):
    """Gives a function from a rank to its list."""
    return lambda rank: [data(rank, step + n, dtype, shape) for n, shape in enumerate(shapes)]


def expected(make, op=ReduceOp.SUM, ranks=None):
    """In fp64 or complex128. `ranks` are those of the group."""
    ranks = range(dist.get_world_size()) if ranks is None else ranks
    sums = [
        sum(term.detach().to(torch.promote_types(term.dtype, torch.float64)) for term in terms)
        for terms in zip(*map(make, ranks))
    ]
    return [total / len(ranks) if op == ReduceOp.AVG else total for total in sums]


def assert_sums(tensors, make, op=ReduceOp.SUM, ranks=None, tolerance=1e-6):
    for number, (got, want) in enumerate(zip(tensors, expected(make, op, ranks), strict=True)):
        assert_near(got, want, tolerance, f"tensors[{number}]")


def check(make, op=ReduceOp.SUM, group=None, tolerance=1e-6, **options):
    """Reduce this rank's list, and hold it to the one process. Gives the list."""
    tensors = make(dist.get_rank())
    assert shardsync.all_reduce(tensors, op, group, **options) is None
    assert_sums(tensors, make, op, group and dist.get_process_group_ranks(group), tolerance)
    return tensors
