"""The global gradient norm over any mix of meshes, and clipping by it."""

import collections
import hashlib
import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._ddp.registry import OWNER
from .._plan import marks
from .._torch import c10d, capture
from .._torch.modules import parameters_of
from .._torch.tensors import foreach_mul_, foreach_norm, local_of, root_mesh, stored_values
from .ownership import Holding, Ownership, ReplicatedOver, ranks_in

_SAMPLES = 64


class _Weights:
    """What each local gradient counts for: one over the number of ranks with the same piece."""

    def __init__(self, models: Sequence[nn.Module], stated: ReplicatedOver | None) -> None:
        ownership = Ownership(models, stated)
        self.holdings, self.uploads = (
            ownership.holdings,
            capture.Uploads("clipping other gradients"),
        )
        sizes = {span: ranks_in(span) for span in {holding.span for holding in self.holdings}}
        self.values = [holding.shards / sizes[holding.span] for holding in self.holdings]
        world, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        self.whole_job = ranks_in(ownership.lines) == world
        # If every rank has every gradient whole, each can find the norm by itself.
        copies = all(value == 1 / world for value in self.values) and not ownership.may_differ
        self.alone = world == 1 or (self.whole_job and copies)
        # What a rank that holds a copy of this one's part would have too.
        roots = {root_mesh(mesh) for mesh in ownership.meshes}
        stage = [root.get_local_rank("pp") for root in roots if "pp" in (root.mesh_dim_names or ())]
        place = [line.ranks.index(rank) for line in ownership.lines]
        shapes = [holding.parameter.shape for holding in self.holdings]
        digest = hashlib.sha256(repr((sorted(stage), place, shapes)).encode()).digest()
        self.identity = int.from_bytes(digest[:6], "big")


class _Gradients(NamedTuple):
    """Local gradients of one device and dtype."""

    indices: list[int]  # of their holdings
    measured: list[torch.Tensor]
    scaled: list[torch.Tensor]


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
) -> torch.Tensor:
    """Clip by the norm that a single process would find, and return that norm.

    Every rank of the job must call it, with its model or its list of pipeline stages. It makes at
    most one small all-reduce.

    Args:
        model: Any mix of plain, FSDP, HSDP, tensor-parallel and expert-parallel parameters.
        max_norm: Gradients are scaled down so that their norm is at most this.
        norm_type: The order of the norm: positive, or `inf`.
        error_if_nonfinite: Raise, on every rank, if the norm is inf or NaN. Synchronises the host.
        replicated_over: For modules or parameters, the mesh whose ranks hold copies of them, or
            `None` if each rank's is its own. The rest is worked out from what reduces them.

    Raises:
        ValueError: If a gradient has not been reduced to its parameter's placement.
    """
    models = [model] if isinstance(model, nn.Module) else model
    if not (
        isinstance(models, list | tuple)
        and models
        and all(isinstance(m, nn.Module) for m in models)
    ):
        raise TypeError("model must be an nn.Module or a list of them, not its parameters")
    max_norm, order = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, but is {max_norm}")
    if not order > 0:
        raise ValueError(f"norm_type must be positive or inf, not {norm_type}")
    if error_if_nonfinite:
        capture.refuse("error_if_nonfinite=True", "Check the returned norm after the replay.")

    weights = _weights_for(models, replicated_over)
    batches, device = _local_gradients(weights.holdings), _device(weights.holdings)
    norms = [
        torch.stack(
            foreach_norm(
                measured, order, dtype=torch.promote_types(measured[0].dtype, torch.float32)
            )
        ).double()
        for _, measured, _ in batches
    ]
    if order == math.inf:
        norm = _largest(weights, norms, device)
    else:
        norm = _sum(weights, batches, [each.pow(order) for each in norms], device) ** (1 / order)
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


def _largest(
    weights: _Weights, norms: Sequence[torch.Tensor], device: torch.device
) -> torch.Tensor:
    total = torch.zeros(2, dtype=torch.float64, device=device)
    for each in norms:  # a backend's MAX may drop a NaN, so it travels as a flag
        found = torch.stack([each.nan_to_num(0, math.inf).max(), each.isnan().max().double()])
        total = torch.maximum(total, found.to(device))
    if not weights.alone:
        dist.all_reduce(total, dist.ReduceOp.MAX)
    return total[0].masked_fill(total[1] > 0, math.nan)


def _sum(
    weights: _Weights,
    batches: Sequence[_Gradients],
    powers: Sequence[torch.Tensor],
    device: torch.device,
) -> torch.Tensor:
    """The sum of `powers` over the job, with each piece of a gradient counted once.

    Ranks that nothing joins are pipeline stages, or copies that are kept equal by other means. Only
    their values can tell which, so those are compared, on the device and at every call.
    """

    def weighted(stated: Sequence[bool]) -> torch.Tensor:
        total = torch.zeros((), dtype=torch.float64, device=device)
        for (indices, _, _), each in zip(batches, powers):
            values = [weights.values[i] * (weights.holdings[i].stated in stated) for i in indices]
            total += each.dot(weights.uploads.get(tuple(values), each.dtype, each.device)).to(
                device
            )
        return total

    if weights.alone:
        return sum(
            (each.sum().to(device) for each in powers),
            torch.zeros((), dtype=torch.float64, device=device),
        )
    if weights.whole_job:
        dist.all_reduce(total := weighted([False, True]))
        return total
    table = torch.zeros(dist.get_world_size(), 4, dtype=torch.float64, device=device)
    own = [weighted([True]), weighted([False]), _sample(weights.holdings, device)]
    table[dist.get_rank(), :3], table[dist.get_rank(), 3] = torch.stack(own), weights.identity
    dist.all_reduce(table)
    for column in (3, 2, 1):
        table = table[table[:, column].argsort(stable=True)]
    repeats = (table[1:, 1:] == table[:-1, 1:]).all(dim=1)
    return table[:, 0].sum() + table[0, 1] + table[1:, 1].masked_fill(repeats, 0).sum()


def _sample(holdings: Sequence[Holding], device: torch.device) -> torch.Tensor:
    """A number from some values of the first, middle and last parameter and gradient."""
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


def _weights_for(models: Sequence[nn.Module], stated: ReplicatedOver | None) -> _Weights:
    """Worked out again only if something that they follow from has changed."""
    modules = [module for model in models for module in model.modules()]
    key: list[object] = [id(p) for module in modules for p in parameters_of(module).values()]
    key += [id(vars(module).get(OWNER)) for module in modules]
    key += [
        marks.version,
        stated is None,
        *((id(part), mesh) for part, mesh in (stated or {}).items()),
    ]
    known = _known.get(models[0])
    if known is None or known[0] != key:
        weights = _Weights(models, stated)
        weights.uploads = known[1].uploads if known else weights.uploads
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


def _device(holdings: Sequence[Holding]) -> torch.device:
    """Where the all-reduce runs: not always where gradients are, which may be offloaded."""
    first = holdings[0].parameter if holdings else torch.empty(0)
    kind = first.device_mesh.device_type if isinstance(first, DTensor) else first.device.type
    if dist.is_initialized() and dist.group.WORLD is not None:
        kinds = c10d.device_types(dist.group.WORLD)
        kind = kind if kind in kinds or not kinds else kinds[0]
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, torch.get_device_module(kind).current_device())
