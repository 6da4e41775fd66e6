"""`check_replicas` and `find_nonfinite`."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._reduce.ledger import Ledger, totals
from .._torch import capture
from .._torch.tensors import local_of
from .ownership import Line, Ownership, ReplicatedOver
from .reducers import ledgers_of, names_of

_T = TypeVar("_T")
_MAX_LISTED = 8
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # what a checksum adds, by size in bytes
_CHUNK = 2**20

_Axes = tuple[tuple[str, int], ...]  # each as its name and its lowest rank


class _Copy(NamedTuple):
    """A checksum of one rank's part of a parameter or gradient. `Holding` explains the rest."""

    shard: int
    checksum: tuple[int, ...] | None
    span: _Axes
    reduced_over: _Axes


def check_replicas(model: nn.Module, *, replicated_over: ReplicatedOver | None = None) -> None:
    """Raise on every rank if parameters or gradients that should be equal across ranks are not.

    Every rank of the job must call it, between steps or after a backward that syncs. It reads every
    parameter and gradient once, and synchronises the host.

    Args:
        model: This rank's model, or its pipeline stage.
        replicated_over: As for `clip_grad_norm_`.

    Raises:
        TypeError: If `model` is not a module.
        RuntimeError: Naming what differs, over which mesh axis, and the likely cure.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    capture.refuse("check_replicas", "Call it after the replay.")
    copies: dict[tuple[str, str], dict[int, _Copy]] = collections.defaultdict(dict)
    for rank, report in enumerate(from_everyone(_report(model, replicated_over))):
        for key, copy in report.items():
            copies[key][rank] = copy
    lines = [line for key, by_rank in copies.items() if (line := _difference(*key, by_rank))]
    if lines:
        more = [f"and {len(lines) - _MAX_LISTED} more"] if len(lines) > _MAX_LISTED else []
        raise RuntimeError("\n- ".join(["replicas differ:", *lines[:_MAX_LISTED], *more]))


def find_nonfinite(model: nn.Module) -> dict[str, list[int]]:
    """The global ranks that sent an inf or NaN for `model`'s gradients, by parameter name.

    It covers every microbatch since the last `zero_grad`, and can be asked until the next backward.
    Every rank of the job must call it; all get one answer.

    Args:
        model: This rank's model, or its pipeline stage.

    Returns:
        The ranks for each parameter that was affected. It is empty if all gradients were finite.

    Raises:
        ValueError: Unless the whole model is reduced with `ReducePolicy(watch=True)`.
    """
    ledgers = Ledger.current(ledgers_of(model, "find_nonfinite"))
    capture.refuse("find_nonfinite", "Call it after the replay.")
    names = names_of(model)
    sent = totals(entry for ledger in ledgers for entry in ledger.sent)
    noted = {key for key, squares in sent.items() if math.isnan(squares)}
    found: dict[str, list[int]] = {}
    for rank, theirs in enumerate(from_everyone([n for i, n in names.items() if i in noted])):
        for name in theirs:
            found.setdefault(name, []).append(rank)
    return found


def from_everyone(value: _T) -> list[_T]:
    """Every rank's `value`, in the order of their ranks. All ranks of the job must call it."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def _report(model: nn.Module, stated: ReplicatedOver | None) -> dict[tuple[str, str], _Copy]:
    """This rank's checksums, keyed by "parameter" or "gradient" and the parameter's name."""

    def brief(lines: Sequence[Line]) -> _Axes:
        return tuple((name, min(ranks)) for name, ranks in lines)

    report = {}
    for holding in Ownership([model], stated).holdings:
        name, parameter, shard = holding.name, holding.parameter, holding.shard
        gradient, axes = parameter.grad, (brief(holding.span), brief(holding.reduced_over))
        report["parameter", name] = _Copy(shard, _checksum(parameter), *axes)
        # A gradient that is still Partial is meant to differ.
        if not isinstance(gradient, DTensor) or gradient.placements == parameter.placements:  # type: ignore[attr-defined]
            report["gradient", name] = _Copy(shard, _checksum(gradient), *axes)
    return report


def _checksum(tensor: torch.Tensor | None) -> tuple[int, ...] | None:
    """A weighted sum of the bits of this rank's part of `tensor`.

    The weights are odd and differ by position, so any one flipped bit changes the sum. It adds
    words of at most 32 bits, because in wider ones an even number of flipped top bits would cancel.
    """
    if tensor is None:
        return None
    if (tensor := local_of(tensor).detach()).is_sparse:
        parts = tensor.coalesce().indices(), tensor.coalesce().values()
        return tuple(value for part in parts for value in _checksum(part) or ())
    flat = tensor.resolve_conj().contiguous().view(-1)
    flat = flat.view(WORDS[min(flat.itemsize, 4)]) if flat.numel() else flat
    total = flat.new_zeros((), dtype=torch.int64)
    for start in range(0, len(flat), _CHUNK):
        words = flat[start : start + _CHUNK].long()
        weights = (
            torch.arange(start + 1, start + len(words) + 1, device=flat.device) * 0x2545F4914F6CDD1D
        )
        total += (words * (weights ^ weights >> 29 | 1)).sum()
    return int(total), tensor.numel()


def _difference(kind: str, name: str, copies: Mapping[int, _Copy]) -> str | None:
    """A message about the first axis on which copies of one shard differ, or None if none do."""
    by_line: dict[tuple[tuple[str, int], int], dict[object, list[int]]] = collections.defaultdict(
        dict
    )
    for rank, copy in copies.items():
        for line in copy.span:
            by_line[line, copy.shard].setdefault(copy.checksum, []).append(rank)
    for (line, _), sides in by_line.items():
        if len(sides) > 1:
            reduced_over = copies[next(iter(sides.values()))[0]].reduced_over
            between, cure = " vs ".join(map(str, sides.values())), _cure(kind, line, reduced_over)
            return f"{kind} {name} differs across mesh axis {line[0]!r}, ranks {between}. {cure}"
    return None


def _cure(kind: str, line: tuple[str, int], reduced_over: _Axes) -> str:
    if not reduced_over:
        return (
            "Nothing reduces its gradient: call shardsync.replicate(model) to take it in, or if "
            "each rank has its own, say so with replicated_over=."
        )
    if line not in reduced_over:
        return (
            f"Nothing reduces it over {line[0]!r}. If each rank there sees only a slice, call "
            f"shardsync.mark_partial(module, mesh[{line[0]!r}]); else give those ranks the same "
            "initial values, inputs and dropout seed."
        )
    if kind == "gradient":
        return "Check after a backward that syncs, and look for code that edits .grad on one rank."
    return (
        "Look for initial values or an update that differ by rank, or a memory fault, "
        "and reload a checkpoint."
    )
