"""How far a parallel model's gradients are from a single process's."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

# A true gradient can be zero, as a query's is on constant text, and then all that was computed is
# rounding. So an error is relative to at least this share of a typical gradient of that size.
FLOOR = 0.01


def error(model: nn.Module, single: nn.Module) -> float:
    """The largest relative error of any gradient on any rank. Every rank must call it.

    It is inf if a gradient is not finite, is misplaced, or exists in only one of the two models.
    """
    wanted = [p.grad for p in single.parameters() if p.grad is not None]
    count = sum(gradient.numel() for gradient in wanted)
    typical = (sum(float(gradient.square().sum()) for gradient in wanted) / count) ** 0.5
    errors = []
    pairs: Any = zip(model.parameters(), single.parameters())
    for got, want in pairs:
        misplaced = isinstance(got.grad, DTensor) and got.grad.placements != got.placements
        if got.grad is None or want.grad is None or misplaced:
            errors.append(0.0 if got.grad is want.grad else torch.inf)
            continue
        whole = got.grad.full_tensor() if isinstance(got.grad, DTensor) else got.grad
        scale = want.grad.norm().clamp(min=FLOOR * typical * want.numel() ** 0.5)
        errors.append(float((whole - want.grad).norm() / scale))
    worst = torch.tensor(errors, dtype=torch.float64).nan_to_num(torch.inf, torch.inf).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()
