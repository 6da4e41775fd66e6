"""What a bucket keeps from one backward to the next: its plans, and the means to carry them out."""

from collections.abc import Hashable, Sequence

import torch

from shardsync_kernels import Slot

from .._comm.algorithms import Collective, Resources
from .._plan.axis import Axis
from .._plan.bucket import BucketPlan, BucketSpec, Inputs, plan_bucket
from .._plan.collective import CollectivePlan
from .._plan.spec import Placements, agree_on_placements, model_axes_of
from .flags import Flags


class Bucket:
    """Gradients that travel together. Its first vector of flags says which of them are present."""

    def __init__(
        self, spec: BucketSpec, resources: Resources, inputs: Inputs | None = None
    ) -> None:
        self.spec, self.resources = spec, resources
        self.flags = [Flags() for _ in spec.flags]
        self.agreed = all(grad.agreed for grad in spec.grads)
        self.fresh = inputs or Inputs(spec.reduce_dtype)  # as expected of a single backward
        # Of the last reduction, for `explain`:
        self.inputs = self.fresh
        self.placements: dict[int, Placements] = {}
        self.tp_scatters: list[CollectivePlan] = []
        self._plans: dict[Inputs, BucketPlan] = {}
        self._collectives: dict[Hashable, Collective] = {}

    def plan(self, inputs: Inputs) -> BucketPlan:
        if inputs not in self._plans:
            self._plans[inputs] = plan_bucket(self.spec, inputs)
        return self._plans[inputs]

    def collective(self, plan: CollectivePlan) -> Collective:
        if plan not in self._collectives:
            self._collectives[plan] = Collective(plan, self.resources)
        return self._collectives[plan]

    def tp_scatter(
        self, plan: BucketPlan, axis: Axis, slots: Sequence[Slot], wide: bool
    ) -> Collective:
        key = (plan, axis, wide, *slots)
        if key not in self._collectives:
            self._collectives[key] = self.collective(plan.tp_scatter(axis, slots, wide))
        self.tp_scatters.append(self._collectives[key].plan)
        return self._collectives[key]

    def expect(self, expected: Sequence[Inputs], nbytes: int = 0) -> None:
        """Let peer memory be sized for these inputs, and the DP stage's for at least `nbytes`.

        Collective. Call it on all of a model's buckets before any of them is connected.
        """
        for plan in map(self.plan, expected):
            for stage in plan.data:
                self.collective(stage.collective).expect(nbytes)
            for stage in plan.later:
                self.collective(stage.collective).expect()

    def connect(self, expected: Sequence[Inputs]) -> None:
        """Make the communicators for these inputs, and peer memory for the first. Collective."""
        axes = [*self.spec.data_axes, *model_axes_of(self.spec.grads), *self.spec.flag_axes]
        for plan in map(self.plan, expected):
            for stage in (*plan.data, *plan.later):
                if plan.inputs == expected[0]:
                    self.collective(stage.collective).reserve([*dict.fromkeys(axes)])
                self.collective(stage.collective).connect()

    def agree(self, gradients: Sequence[torch.Tensor | None], axes: Sequence[Axis]) -> None:
        """Fix the TP sums from the first gradients on the data-parallel `axes`. Blocks the host."""
        self.spec = self.spec._replace(grads=agree_on_placements(self.spec.grads, gradients, axes))
        self.agreed, self._plans, self._collectives = True, {}, {}
