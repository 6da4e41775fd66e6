"""The global gradient norm over any mix of meshes, and clipping by it."""

import collections
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._core import capture
from . import census


class _Weights:
    """What each local gradient counts for: one over the number of ranks with the same piece."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        capture.refuse("the first clip_grad_norm_", capture.WARM_UP)
        self.held = census.holdings(models)
        self.registered = _registered(models)
        rank = dist.get_rank() if dist.is_initialized() else 0
        stages = census.stages(census.everyones(census.axes_of(models, self.held)))
        ranks = stages.count(stages[rank])
        if len(set(stages)) > 1:
            ranks *= self._copies(stages, rank)
        # If every rank has every gradient whole, each can find the norm by itself.
        self.alone = ranks == len(stages) and all(holding.shards == 1 for holding in self.held)
        self._values = [1 if self.alone else holding.shards / ranks for holding in self.held]
        self._uploads = capture.Uploads("clipping other gradients than the warm-up did")

    def _copies(self, stages: list[int], rank: int) -> int:
        """Stages with the very same parameters and gradients are copies, and count once."""
        pairs = [(holding.parameter, holding.parameter.grad) for holding in self.held]
        mine = census.digest([(p.shape, census.checksum(p), census.checksum(g)) for p, g in pairs])
        contents = collections.defaultdict(list)
        for stage, found in zip(stages, census.everyones(mine)):
            contents[stage].append(found)
        return list(contents.values()).count(contents[stages[rank]])

    def of(self, indices: Sequence[int], device: torch.device) -> torch.Tensor:
        return self._uploads.get(tuple([self._values[i] for i in indices]), torch.float64, device)


_weights: "weakref.WeakKeyDictionary[nn.Module, _Weights]" = weakref.WeakKeyDictionary()


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module | Sequence[nn.Module],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Clip by the norm that a single process would find, and return that norm.

    Every rank of the job must call it, with its model or its list of pipeline stages. It makes one
    all-reduce of two numbers. The first call also exchanges the ranks' layouts.

    Args:
        model: Any mix of plain, FSDP, HSDP, tensor-parallel and expert-parallel parameters.
        max_norm: Gradients are scaled down so that their norm is at most this.
        norm_type: The order of the norm: positive, or `inf`.
        error_if_nonfinite: Raise, on every rank, if the norm is inf or NaN. Synchronises the host.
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

    weights = _weights_for(models)
    batches = _local_gradients(weights.held)
    device = _device(weights.held)
    total = torch.zeros(2, dtype=torch.float64, device=device)
    for (_, dtype), (indices, measured, _) in batches.items():
        wide = torch.promote_types(dtype, torch.float32)
        norms = torch.stack(torch._foreach_norm(measured, order, dtype=wide)).double()
        if order == math.inf:  # a backend's MAX may drop a NaN, so it travels as a flag
            found = torch.stack([norms.nan_to_num(0, math.inf).max(), norms.isnan().max().double()])
            total = torch.maximum(total, found.to(device))
        else:
            total[0] += norms.pow(order).dot(weights.of(indices, norms.device)).to(device)
    if not weights.alone:
        dist.all_reduce(total, dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM)
    norm = total[0].masked_fill(total[1] > 0, math.nan) ** (1 if order == math.inf else 1 / order)
    if not weights.held or weights.held[0].parameter.dtype != torch.float64:
        norm = norm.float()

    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the total norm of order {order} of the gradients is non-finite ({norm.item()}), so "
            "it cannot be clipped. shardsync.find_nonfinite can name the parameter and the rank."
        )
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for _, _, scaled in batches.values():
        torch._foreach_mul_(scaled, factor.to(scaled[0].device))
    return norm


def _weights_for(models: Sequence[nn.Module]) -> _Weights:
    known = _weights.get(models[0])
    if known is not None:
        if known.registered == _registered(models):
            return known
        before = [id(holding.parameter) for holding in known.held]
        if before == [id(holding.parameter) for holding in census.holdings(models)]:
            return known  # FSDP2 merely has its unsharded parameters in place
    known = _weights[models[0]] = _Weights(models)
    return known


def _registered(models: Sequence[nn.Module]) -> list[int]:
    """The parameters' identities, without the names that `model.parameters()` builds."""
    return [
        id(parameter)
        for model in models
        for module in model.modules()
        for parameter in module._parameters.values()
    ]


def _local_gradients(
    held: Sequence[census.Holding],
) -> dict[tuple[int, torch.dtype], tuple[list[int], list[Any], list[Any]]]:
    """By device and dtype: the holdings' indices, the values to measure, the tensors to scale."""
    batches: Any = collections.defaultdict(lambda: ([], [], []))
    for index, holding in enumerate(held):
        parameter: Any = holding.parameter
        if (gradient := parameter.grad) is None:
            continue
        if isinstance(gradient, DTensor):
            if gradient.placements != parameter.placements:
                raise ValueError(
                    f"the gradient of {holding.name} is placed {gradient.placements}, unlike its "
                    "parameter, so it has not been reduced. Clip after a backward that syncs, "
                    "under shardsync.fully_shard or shardsync.replicate."
                )
            gradient = gradient._local_tensor
        measured = gradient
        if gradient.is_sparse:
            measured, gradient = census.local_values(gradient), gradient._values()
        if measured.numel():
            indices, values, scaled = batches[measured.get_device(), measured.dtype]
            indices.append(index)
            values.append(measured)
            scaled.append(gradient)
    return batches


def _device(held: Sequence[census.Holding]) -> torch.device:
    """Where the all-reduce runs: not always where gradients are, which may be offloaded."""
    first = held[0].parameter if held else torch.empty(0)
    kind = first.device_mesh.device_type if isinstance(first, DTensor) else first.device.type
    if dist.is_initialized() and dist.group.WORLD is not None:
        kinds = [device.type for device in dist.group.WORLD._device_types]
        kind = kind if kind in kinds or not kinds else kinds[0]
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, torch.get_device_module(kind).current_device())
