"""How ranks compare their plans: before the first step, and after a change."""

import hashlib
import itertools
import os
import socket
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch.distributed as dist

from .._torch import capture
from .._torch.autograd import outside_functorch
from .._torch.tensors import refuse_fake_mode
from .axis import Axis
from .policy import ReducePolicy
from .topology import Hosts

_T = TypeVar("_T")


def host_name() -> str:
    """The name by which ranks tell whether they share a host."""
    return os.environ.get("SHARDSYNC_HOST") or socket.gethostname()


def gather(axis: Axis, value: _T) -> list[_T]:
    """Every rank's `value`. Synchronises the host."""
    capture.refuse("a first step, or the first after a change to the model,", capture.WARM_UP)
    refuse_fake_mode()
    values = [value] * axis.size
    if axis.size > 1 and axis.backend != "fake":
        with outside_functorch():  # a first forward may run inside `torch.func.jvp`
            dist.all_gather_object(values, value, group=axis.group)
    return values


def union(axes: Iterable[Axis], values: set[_T]) -> set[_T]:
    """All that any rank of the grid of `axes` has in `values`. Synchronises the host."""
    for axis in axes:
        values = set().union(*gather(axis, values))
    return values


def agree(axes: Iterable[Axis], description: Sequence[str]) -> None:
    """Raise on every rank unless all have the same `description`. Tells each axis its hosts.

    A difference found on one axis travels along the later ones, and so reaches the whole mesh. So
    does the news that some axis spans hosts.
    """
    digest = hashlib.sha256("\n".join(description).encode()).digest()
    host, axes = host_name(), list(axes)
    hosts: dict[tuple[int, ...], Hosts] = {}
    problem, spans = None, False
    for axis in axes:
        if axis.ranks not in hosts:
            names, digests, problems, news = zip(*gather(axis, (host, digest, problem, spans)))
            hosts[axis.ranks] = Hosts(names)
            spans = any(news) or len(set(names)) > 1
            problem = next(filter(None, problems), None)
            if problem is None and len(set(digests)) > 1:
                other = next(i for i, found in enumerate(digests) if found != digests[0])
                pair = gather(axis, description if axis.rank in (0, other) else ())
                problem = _difference(pair[0], pair[other], axis.ranks[0], axis.ranks[other])
        axis.hosts = hosts[axis.ranks]
    if problem:
        raise RuntimeError(
            f"shardsync: the ranks differ. {problem} Build the same model, with the same "
            "trainable parameters and the same ReducePolicy, on every rank."
        )
    # Axes of unrelated meshes need not form a grid, so an axis's ranks may have heard different
    # news since they met. The last axis has just met, and one that spans hosts has no doubt.
    answers = dict.fromkeys(hosts, spans)
    for axis in [*{axis.ranks: axis for axis in axes}.values()][:-1]:
        if len(axis.hosts.rows) == 1:
            answers[axis.ranks] = any(gather(axis, spans))
    for axis in axes:
        axis.model_spans_hosts |= answers[axis.ranks]


def check_neighbours(policy: ReducePolicy, axes: Sequence[Axis]) -> None:
    """Refuse `transport="peer"` if it would do nothing on any of a model's agreed `axes`."""
    apart = all(axis.hosts.widest == 1 for axis in axes) and any(axis.size > 1 for axis in axes)
    if policy.transport == "peer" and apart:
        raise RuntimeError(
            "transport='peer' needs ranks that share a host, and these all have host names of "
            "their own. Use transport='auto', or if they do share one, set SHARDSYNC_HOST."
        )


def check_host_accumulation(policy: ReducePolicy, shard: Axis, axes: Sequence[Axis]) -> None:
    """Refuse `accumulate="host"` on every rank of `axes`, unless it can serve `shard` on all."""
    if policy.accumulate != "host":
        return
    counts = union(axes, {len(row) for row in shard.hosts.rows})
    if len(counts) > 1:
        raise ValueError(
            f"accumulate='host' needs the same number of ranks of mesh axis {shard.name!r} on "
            f"every host, but the hosts have {sorted(counts)}. Use accumulate='local'."
        )
    if policy.algorithm == "exchange" and shard.hosts.nested:
        raise ValueError(
            "accumulate='host' sums inside each host first, which algorithm='exchange' does not "
            "do. Use algorithm='auto' or 'two_level'."
        )


def _difference(ours: Sequence[str], theirs: Sequence[str], first: int, second: int) -> str:
    pairs = itertools.zip_longest(ours, theirs, fillvalue="nothing more")
    a, b = next(pair for pair in pairs if pair[0] != pair[1])
    return f"Where rank {first} has {a}, rank {second} has {b}."
