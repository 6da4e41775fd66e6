"""The global gradient norm over any mix of meshes, and clipping by it.

Every rank makes the same all-reduce, whatever its own model looks like. A rank cannot tell from its
model that it needs none, because another rank may hold parameters that it has never heard of.
"""

import collections
import hashlib
import math
import warnings
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._torch import capture
from .._torch.tensors import foreach_mul_, foreach_norm, local_of, stored_values
from .arguments import as_models, check_group, collective_device
from .ownership import (
    Holding,
    Line,
    Ownership,
    ReplicatedOver,
    fingerprint,
    pipeline_axes,
    ranks_in,
)

_SAMPLES = 64  # values that `_sample` reads from one tensor
_JOINS_ALL = -1  # the identity of a rank whose model's meshes join all the ranks that take part


class _Weights:
    """How much each local gradient counts in the norm, and what is known about the other ranks.

    `values` has a weight for each parameter: one over the number of ranks that hold the same piece.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        stated: ReplicatedOver | None,
        group: dist.ProcessGroup | None,
    ) -> None:
        ownership = Ownership(models, stated)
        self.holdings = ownership.holdings
        self.uploads = capture.Uploads("clipping other gradients")
        self.warned = False  # whether the user has been told that `guesses` is true
        self.size = dist.get_world_size(group) if dist.is_initialized() else 1
        # This rank's row in the table of `_sum`.
        self.row = dist.get_rank(group) if dist.is_initialized() else 0
        members = None if group is None else set(dist.get_process_group_ranks(group))
        if members is not None:
            _check_shards_within(members, self.holdings)

        def count(lines: Sequence[Line]) -> int:
            """How many of the ranks that take part are joined by `lines`."""
            if members is None:
                return ranks_in(lines)
            return ranks_in(Line(n, tuple(r for r in ranks if r in members)) for n, ranks in lines)

        sizes = {span: count(span) for span in {holding.span for holding in self.holdings}}
        self.values = [holding.shards / sizes[holding.span] for holding in self.holdings]
        # Whether the model's meshes connect all the ranks that take part.
        self.joins_all = count(ownership.lines) == self.size
        stages = pipeline_axes(ownership.meshes)
        # Whether some ranks are taken for other pipeline stages, although nothing says they are.
        self.guesses = (
            group is None
            and count([*ownership.lines, *stages]) < self.size
            and not all(holding.stated for holding in self.holdings)
        )
        # `identity` is a hash that is equal on ranks that hold the same part of the same model.
        rank = dist.get_rank() if dist.is_initialized() else 0
        place = [[line.ranks.index(rank) for line in lines] for lines in (stages, ownership.lines)]
        shapes = [holding.parameter.shape for holding in self.holdings]
        digest = hashlib.sha256(repr((place, shapes)).encode()).digest()
        self.identity = _JOINS_ALL if self.joins_all else int.from_bytes(digest[:6], "big")


class _Gradients(NamedTuple):
    """Local gradients of one device and dtype."""

    indices: list[int]  # into `_Weights.holdings`
    measured: list[torch.Tensor]  # what the norm is taken of
    scaled: list[torch.Tensor]  # what is scaled in place; it differs only for a sparse gradient


# For each model, its `_Weights`, and a key that changes when they must be worked out again.
_known: "weakref.WeakKeyDictionary[nn.Module, tuple[list[object], _Weights]]" = (
    weakref.WeakKeyDictionary()
)


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module | Sequence[nn.Module],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    replicated_over: ReplicatedOver | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Clip by the norm that a single process would find, and return that norm.

    Every rank of `group` must call it, with its model or its list of pipeline stages. It makes one
    small all-reduce. Ranks that the model's meshes do not join are taken for other pipeline stages.
    It warns of that once, unless a mesh axis named `pp` joins them or you pass `group`.

    Args:
        model: Any mix of plain, FSDP, HSDP, tensor-parallel and expert-parallel parameters.
        max_norm: Gradients are scaled down so that their norm is at most this.
        norm_type: The order of the norm: positive, or `inf`.
        error_if_nonfinite: Raise, on every rank, if the norm is inf or NaN. Synchronises the host.
        replicated_over: For modules or parameters, the mesh whose ranks hold copies of them, or
            `None` if each rank's is its own. The rest is worked out from what reduces them.
        group: The ranks that hold this model, in all its stages. No others take part. By default
            they are all the ranks of the job.

    Returns:
        The norm before clipping, as a plain tensor that is equal on all those ranks.

    Raises:
        TypeError: If `model` or `group` is not as above.
        ValueError: If a gradient has not been reduced to its parameter's placement, or `group`
            lacks this rank or a shard of the model.
        RuntimeError: If `error_if_nonfinite` is set and the norm is not finite.
    """
    models = as_models(model)
    max_norm, order = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, but is {max_norm}")
    if not order > 0:
        raise ValueError(f"norm_type must be positive or inf, not {norm_type}")
    if error_if_nonfinite:
        capture.refuse("error_if_nonfinite=True", "Check the returned norm after the replay.")
    check_group(group)

    weights = _weights_for(models, replicated_over, group)
    if weights.guesses and not weights.warned:
        weights.warned = True
        warnings.warn(
            "shardsync.clip_grad_norm_ takes the ranks that this model's meshes do not join for "
            "other pipeline stages, so it waits for them and combines their norms. If they train "
            "models of their own, pass group= with the ranks that hold this one. If they are "
            "stages, name that mesh axis 'pp', or pass group=torch.distributed.group.WORLD.",
            stacklevel=3,  # past the wrapper of `no_grad`
        )
    batches = _local_gradients(weights.holdings)
    device = collective_device(next((held.parameter for held in weights.holdings), None), group)
    norms = [
        torch.stack(
            foreach_norm(
                measured, order, dtype=torch.promote_types(measured[0].dtype, torch.float32)
            )
        ).double()
        for _, measured, _ in batches
    ]
    if order == math.inf:
        norm = _largest(weights, norms, device, group)
    else:
        powers = [each.pow(order) for each in norms]
        norm = _sum(weights, batches, powers, device, group) ** (1 / order)
    if not weights.holdings or weights.holdings[0].parameter.dtype != torch.float64:
        norm = norm.float()

    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the total norm of order {order} of the gradients is non-finite ({norm.item()}), so "
            "it cannot be clipped. shardsync.find_nonfinite can name the parameter and the rank."
        )
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for _, _, scaled in batches:
        foreach_mul_(scaled, factor.to(scaled[0].device))
    return norm


def _check_shards_within(members: set[int], holdings: Sequence[Holding]) -> None:
    """Raise if a part of some gradient is on a rank that would not take part."""
    parameters = [(h.name, h.parameter) for h in holdings if isinstance(h.parameter, DTensor)]
    for (mesh, placements), name in {
        (p.device_mesh, p.placements): n for n, p in parameters
    }.items():
        for dim in [dim for dim, each in enumerate(placements) if not each.is_replicate()]:
            if outside := set(dist.get_process_group_ranks(mesh.get_group(dim))) - members:
                raise ValueError(
                    f"group lacks rank {min(outside)}, which holds a shard of {name}. Pass a group "
                    "with all the ranks that hold this model."
                )


def _largest(
    weights: _Weights,
    norms: Sequence[torch.Tensor],
    device: torch.device,
    group: dist.ProcessGroup | None,
) -> torch.Tensor:
    """The largest of `norms` on any rank, or NaN if any is."""
    total = torch.zeros(2, dtype=torch.float64, device=device)
    for each in norms:  # a backend's MAX may drop a NaN, so it travels as a flag
        found = torch.stack([each.nan_to_num(0, math.inf).max(), each.isnan().max().double()])
        total = torch.maximum(total, found.to(device))
    if weights.size > 1:
        dist.all_reduce(total, dist.ReduceOp.MAX, group)
    return total[0].masked_fill(total[1] > 0, math.nan)


def _sum(
    weights: _Weights,
    batches: Sequence[_Gradients],
    powers: Sequence[torch.Tensor],
    device: torch.device,
    group: dist.ProcessGroup | None,
) -> torch.Tensor:
    """The sum of `powers` over the ranks, with each piece of a gradient counted once.

    Ranks that nothing joins are pipeline stages, or copies that are kept equal by other means. Only
    their values can tell which, so those are compared, on the device and at every call.

    Each rank fills one row of a table. Its columns are the part of the rank's sum that certainly
    counts, the part that another rank may repeat, a sample of its values, and its identity. Rows
    that are equal in the last three columns are copies, and their second column counts once.
    """

    def weighted(stated: Sequence[bool]) -> torch.Tensor:
        total = torch.zeros((), dtype=torch.float64, device=device)
        for (indices, _, _), each in zip(batches, powers):
            values = [weights.values[i] * (weights.holdings[i].stated in stated) for i in indices]
            total += each.dot(weights.uploads.get(tuple(values), each.dtype, each.device)).to(
                device
            )
        return total

    if weights.size == 1:
        return weighted([False, True])
    table = torch.zeros(weights.size, 4, dtype=torch.float64, device=device)
    if weights.joins_all:
        table[weights.row, 0].copy_(weighted([False, True]))
    else:
        own = [weighted([True]), weighted([False]), _sample(weights.holdings, device)]
        table[weights.row, :3].copy_(torch.stack(own))
    table[weights.row, 3].fill_(weights.identity)  # assigning a number would be a blocking upload
    dist.all_reduce(table, group=group)
    without_copies = table[:, :2].sum()
    if weights.joins_all:
        return without_copies
    for column in (3, 2, 1):
        table = table[table[:, column].argsort(stable=True)]
    repeats = (table[1:, 1:] == table[:-1, 1:]).all(dim=1)
    with_copies = table[:, 0].sum() + table[0, 1] + table[1:, 1].masked_fill(repeats, 0).sum()
    # A rank whose meshes join all the ranks has counted every row, so this rank must do the same.
    return torch.where((table[:, 3] == _JOINS_ALL).any(), without_copies, with_copies)


def _sample(holdings: Sequence[Holding], device: torch.device) -> torch.Tensor:
    """A fingerprint of some values of the first, middle and last parameter and gradient."""
    held = [h.parameter for h in holdings if not h.stated and h.parameter.grad is not None]
    chosen = held[:: max(1, (len(held) - 1) // 2)][:3]
    parts = [torch.zeros(1, dtype=torch.float64, device=device)]
    for tensor in [
        each for p in chosen for each in (p, p.grad) if each is not None and not each.is_sparse
    ]:
        flat = local_of(tensor).flatten()
        parts.append(flat[:: max(1, len(flat) // _SAMPLES)].real.to(device, torch.float64))
    values = torch.cat(parts)
    return (values * torch.arange(1, len(values) + 1, device=device).double().sqrt()).sum()


def _weights_for(
    models: Sequence[nn.Module], stated: ReplicatedOver | None, group: dist.ProcessGroup | None
) -> _Weights:
    """The weights of `models`. They are worked out again only if what they follow from changes."""
    key = [
        *fingerprint(models),
        None if group is None else dist.get_process_group_ranks(group),
        *((id(part), mesh) for part, mesh in (stated or {}).items()),
    ]
    known = _known.get(models[0])
    if known is None or known[0] != key:
        weights = _Weights(models, stated, group)
        if known is not None:
            weights.uploads, weights.warned = known[1].uploads, known[1].warned
        known = _known[models[0]] = key, weights
    return known[1]


def _local_gradients(holdings: Sequence[Holding]) -> list[_Gradients]:
    batches: dict[object, _Gradients] = collections.defaultdict(lambda: _Gradients([], [], []))
    for index, holding in enumerate(holdings):
        if (gradient := holding.parameter.grad) is None:
            continue
        if isinstance(gradient, DTensor):
            if gradient.placements != getattr(holding.parameter, "placements", None):
                raise ValueError(
                    f"the gradient of {holding.name} is placed {gradient.placements}, unlike its "
                    "parameter, so it has not been reduced. Clip after a backward that syncs, "
                    "under shardsync.fully_shard or shardsync.replicate."
                )
            gradient = local_of(gradient)
        measured = gradient
        if gradient.is_sparse:
            measured, gradient = gradient.coalesce().values(), stored_values(gradient)
        if measured.numel():
            batch = batches[measured.get_device(), measured.dtype]
            batch.indices.append(index)
            batch.measured.append(measured)
            batch.scaled.append(gradient)
    return list(batches.values())
