"""`check_replicas` and `find_nonfinite`."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor

from .._core import capture
from . import census
from .engines import engines_of, names_of

_MAX_LISTED = 8


class _Report(NamedTuple):
    axes: list[tuple[str, int]]
    sums: dict[tuple[str, str], tuple[int, int | None]]  # (kind, name): (shard, checksum)
    spread: dict[str, tuple[str, ...]]  # the axes over which something keeps each parameter equal


def check_replicas(model: nn.Module) -> None:
    """Raise on every rank if parameters or gradients that should be equal across ranks are not.

    Every rank of the job must call it, between steps or after a backward that syncs. It reads every
    parameter and gradient once, and synchronises the host.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    capture.refuse("check_replicas", "Call it after the replay.")
    reports: list[_Report] = census.everyones(_report(model))
    holders = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for rank, (stage, report) in enumerate(zip(census.stages([r.axes for r in reports]), reports)):
        for (kind, name), (shard, value) in report.sums.items():
            holders[stage, kind, name, shard][rank] = value
    problems = {
        (kind, name): _describe(kind, name, values, reports)
        for (_, kind, name, _), values in holders.items()
        if len(set(values.values())) > 1
    }
    if problems:
        lines = list(problems.values())
        more = [f"and {len(lines) - _MAX_LISTED} more"] if len(lines) > _MAX_LISTED else []
        raise RuntimeError("\n- ".join(["replicas differ:", *lines[:_MAX_LISTED], *more]))


def find_nonfinite(model: nn.Module) -> dict[str, list[int]]:
    """The global ranks that sent an inf or NaN in the last backward, by parameter name.

    Needs `ReducePolicy(watch=True)`. Every rank of the job must call it; all get one answer.
    """
    engines = engines_of(model, "find_nonfinite")
    if not all(engine.policy.watch for engine in engines):
        raise ValueError(
            "find_nonfinite needs reduce=shardsync.ReducePolicy(watch=True) on the whole model, "
            "from before the backward. shardsync.attach and replicate can change the policy."
        )
    capture.refuse("find_nonfinite", "Call it after the replay.")
    names = names_of(model)
    noted = {id(parameter) for engine in engines for parameter, bad in engine.watched() if bad}
    found: dict[str, list[int]] = {}
    for rank, theirs in enumerate(census.everyones([n for i, n in names.items() if i in noted])):
        for name in theirs:
            found.setdefault(name, []).append(rank)
    return found


def _report(model: nn.Module) -> _Report:
    held = census.holdings([model])
    report = _Report(census.axes_of([model], held), {}, {})
    reduced_over = census.reducing_axes(model)
    for name, parameter, _, shard in held:
        report.sums["parameter", name] = shard, census.checksum(parameter)
        gradient = parameter.grad
        # A gradient that is still Partial is meant to differ.
        if not isinstance(gradient, DTensor) or gradient.placements == parameter.placements:  # type: ignore[attr-defined]
            report.sums["gradient", name] = shard, census.checksum(gradient)
        own = parameter.device_mesh.mesh_dim_names if isinstance(parameter, DTensor) else None
        report.spread[name] = (*(own or ()), *reduced_over.get(id(parameter), ()))
    return report


def _describe(
    kind: str, name: str, values: dict[int, int | None], reports: Sequence[_Report]
) -> str:
    by_line = collections.defaultdict(list)
    for rank in values:
        for line in reports[rank].axes:
            by_line[line].append(rank)
    differing = [item for item in by_line.items() if len({values[rank] for rank in item[1]}) > 1]
    (axis, _), ranks = differing[0] if differing else (("several axes", 0), list(values))
    sides = collections.defaultdict(list)
    for rank in ranks:
        sides[values[rank]].append(rank)
    spread = reports[ranks[0]].spread[name]
    if not spread:
        cure = "Nothing reduces its gradient: call shardsync.replicate(model) to take it in."
    elif axis not in spread:
        cure = (
            f"Nothing reduces it over {axis!r}. If each rank there sees only its own slice, call "
            f"shardsync.mark_partial(module, mesh[{axis!r}]); else give those ranks the same "
            "initial values, inputs and dropout seed."
        )
    elif kind == "gradient":
        cure = "Check after a backward that syncs, and look for code that edits .grad on one rank."
    else:
        cure = (
            "Look for initial values or an update that differ by rank, or a memory fault, "
            "and reload a checkpoint."
        )
    between = " vs ".join(map(str, sides.values()))
    return f"{kind} {name} differs across mesh axis {axis!r}, ranks {between}. {cure}"
