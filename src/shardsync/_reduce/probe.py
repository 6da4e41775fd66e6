"""Noticing a change to gradients that their versions do not show.

A `GradScaler`'s unscaling leaves no trace in a tensor's version. Nor does a write through `.data`,
or on the CPU a foreach operation on DTensors, as in clipping. All of these change whole gradients,
so a few values are enough to tell.
"""

from collections.abc import Mapping

import torch
from torch import nn

from .._torch.tensors import local_of, plain

_GRADIENTS, _VALUES = 4, 16  # about so many gradients are sampled, and so many values of each


class Probe:
    """Some values of the present gradients of `parameters`, which are given by `id`."""

    def __init__(self, parameters: Mapping[int, nn.Parameter]) -> None:
        held = [(key, each) for key, each in parameters.items() if each.grad is not None]
        self._samples = [
            (key, parameter, values)
            for key, parameter in held[:: -(len(held) // _GRADIENTS + 1)]
            if (values := _sample(parameter)) is not None
        ]

    def changed(self, may_wait: bool) -> set[int]:
        """The `id`s of those whose values differ now. Only `may_wait` lets it read a GPU's."""
        return {
            key
            for key, parameter, old in self._samples
            if (may_wait or old.is_cpu) and not _equal(old, _sample(parameter))
        }


def _sample(parameter: nn.Parameter) -> torch.Tensor | None:
    """The bytes of some evenly spaced values of this rank's part of the gradient."""
    if parameter.grad is None:
        return None
    part = local_of(parameter.grad).detach()
    if part.is_sparse or not part.numel() or not part.is_contiguous():
        return None
    values = plain(part).view(-1)[:: part.numel() // _VALUES + 1]
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _equal(old: torch.Tensor, new: torch.Tensor | None) -> bool:
    return new is not None and new.device == old.device and torch.equal(old, new)
