"""What `watch=True` measures in one reduction of a bucket."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._plan.bucket import BucketSpec
from .._plan.policy import select_kernels
from .._torch.tensors import local_of, plain
from .ledger import Ledger


class Watched:
    """The sum of squares of each of this rank's own gradients in the bucket of `spec`.

    Pack measures most of them as it copies. It does not see this rank's own values if they are
    first mixed with those of its tensor-parallel peers, or divided, or left to another rank to
    send. Those gradients are measured apart, before that happens.
    """

    def __init__(self, spec: BucketSpec) -> None:
        self._spec = spec
        self._packed: torch.Tensor | None = None  # by a gradient's index
        # The indices of the gradients that were measured apart, and their sums.
        self._apart: tuple[list[int], torch.Tensor] | None = None
        # The indices of those that are partial sums on a model-parallel axis.
        self._partial = [index for index, grad in enumerate(spec.grads) if grad.marked]

    def before_resolving(self, gradients: Mapping[int, torch.Tensor]) -> None:
        """Look at the gradients, by index, that cannot be packed as they are."""
        apart = {}
        for index, gradient in gradients.items():
            spec = self._spec.grads[index]
            if not isinstance(gradient, DTensor) or spec.placed is None:
                continue
            route, _, contributes = spec.route(gradient.placements)
            if route.steps or route.redistribute or route.divisor != 1 or not contributes:
                apart[index] = plain(local_of(gradient))
            if any(gradient.placements[dim].is_partial() for dim in spec.axes):
                self._partial.append(index)
        if apart:
            kernels = select_kernels(self._spec.policy.kernels, self._spec.axis.device.type)
            self._apart = [*apart], kernels.measure([*apart.values()])

    def for_pack(self, slots: int) -> torch.Tensor:
        """The vector to which pack adds its sums."""
        self._packed = torch.zeros(slots, dtype=torch.float64, device=self._spec.axis.device)
        return self._packed

    def enter(
        self, ledger: Ledger, parameters: Sequence[nn.Parameter], ignored: Iterable[int] = ()
    ) -> None:
        """Add the sums to `ledger`, but for the `id`s in `ignored`. The bucket must be packed."""
        assert self._packed is not None
        ignored = set(ignored)
        if self._apart is not None:
            apart = [parameters[index] for index in self._apart[0]]
            ledger.add(apart, self._apart[1], ignored)
            ignored.update(map(id, apart))
        ledger.add(parameters, self._packed, ignored)
        ledger.dependent.update(id(parameters[index]) for index in self._partial)
