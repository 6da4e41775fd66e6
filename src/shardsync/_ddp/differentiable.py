"""Giving a round's results a graph, for `backward(create_graph=True)`.

The job's loss is the mean of the ranks' losses. Under that convention, the backward of averaging
over the ranks is to average over the ranks again. One autograd node covers all of a model's
gradients, so every rank makes those collectives in the same order.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._comm.algorithms import Resources
from .._comm.buffers import BufferPool
from .._plan.axis import Axis
from .._plan.bucket import BucketSpec
from .._plan.policy import ReducePolicy
from .._reduce.bucket import Bucket
from .._reduce.reduction import Reduction
from .param import ReplicatedParam

Tensors = Sequence[torch.Tensor | None]


class Adjoint:
    """The backward of a round: it averages the higher-order gradients of `params`.

    It has process groups of its own, since it runs while ordinary buckets may be in flight.
    """

    def __init__(
        self, params: Sequence[ReplicatedParam], policy: ReducePolicy, axis: Axis, label: str
    ) -> None:
        self._params, self._axis, self._label = params, _apart(axis), label
        self._policy = dataclasses.replace(policy, transport="group")  # it runs only once

    def attach(self, results: Tensors, gradients: Tensors) -> Tensors:
        """Return `results` with a graph that leads back to the local `gradients`."""
        # A rank whose gradients are all constant must still record the node that its peers record.
        anchor = torch.empty(0, requires_grad=True)
        dense = [
            each.to_dense() if each is not None and each.is_sparse else each for each in gradients
        ]
        return _Reduced.apply(self, list(results), anchor, *dense)

    def reduce(self, gradients: Tensors) -> Tensors:
        """Average `gradients` over the ranks, in a way that can be differentiated again.

        `mark_partial` does not apply here. Its sum gave every TP rank the same value, so the
        gradients with respect to that value are equal already.
        """
        results: dict[int, torch.Tensor] = {}
        resources = Resources(self._policy, BufferPool(self._axis.device), self._label)
        with torch.no_grad():
            for dtype in dict.fromkeys(param.spec.dtype for param in self._params):
                chosen = {i: p for i, p in enumerate(self._params) if p.spec.dtype == dtype}
                results |= self._reduce(chosen, [gradients[index] for index in chosen], resources)
        return self.attach([results.get(index) for index in range(len(gradients))], gradients)

    def _reduce(
        self, params: Mapping[int, ReplicatedParam], gradients: Tensors, resources: Resources
    ) -> dict[int, torch.Tensor]:
        specs = [param.spec for param in params.values()]
        apart = {axis: _apart(axis) for spec in specs for axis in spec.axes.values()}
        specs = [
            dataclasses.replace(
                s, axes={d: apart[a] for d, a in s.axes.items()}, marked=(), agreed=False
            )
            for s in specs
        ]
        spec = BucketSpec(
            self._policy, specs, specs[0].dtype, "all-reduce", self._axis, flags=[len(specs)]
        )
        (bucket := Bucket(spec, resources)).agree(gradients, [self._axis])
        results = [param.destination(None) for param in params.values()]
        reduction = Reduction(bucket, gradients)
        reduction.run(
            [[g is not None for g in gradients]], [s.ordered(r) for s, r in zip(specs, results)]
        )
        triples = zip(params.items(), results, reduction.present_anywhere())
        return {index: param.wrap(result) for (index, param), result, present in triples if present}


def _apart(axis: Axis) -> Axis:
    """An axis with the same ranks as `axis`, but a process group of its own."""
    other = Axis(axis.name, axis.parent, axis.device, f"{axis.purpose}-second", axis.ranks)
    other.hosts = axis.hosts
    return other


class _Reduced(torch.autograd.Function):
    """The autograd node of a reduction. Its forward only returns results that exist already."""

    @staticmethod
    def forward(
        ctx: Any,
        adjoint: Adjoint,
        results: list[torch.Tensor | None],
        anchor: torch.Tensor,
        *gradients: torch.Tensor | None,
    ) -> tuple[torch.Tensor | None, ...]:
        ctx.adjoint = adjoint
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        reduced = zip(ctx.adjoint.reduce(gradients), ctx.needs_input_grad[3:])
        return None, None, None, *(each if needed else None for each, needed in reduced)
