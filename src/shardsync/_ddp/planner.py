"""Which of a replicated model's parameters are in its buckets, and in what order.

Ranks may differ in what they freeze and use. So the buckets change only at points that all ranks
reach together: in `replicate`, and after a round whose header asks for it. The methods that change
the buckets are collective, and block the host.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from .._comm.algorithms import Resources
from .._comm.registry import claim_channel, shared_pool
from .._plan.agreement import agree, check_neighbours, gather, union
from .._plan.axis import Axis, ModelAxes
from .._plan.policy import ReducePolicy
from .._plan.spec import model_axes_of
from .buckets import Buckets
from .param import ReplicatedParam
from .registry import ParamRegistry


class Options(NamedTuple):
    """`replicate`'s arguments."""

    policy: ReducePolicy
    bucket_bytes: float
    broadcast_buffers: bool | str


class Planner:
    """Makes a replicated model's `buckets`, and makes them again when the model changes."""

    buckets: Buckets
    registry: ParamRegistry

    def __init__(self, axis: Axis, options: Options) -> None:
        self.axis, self.options, self.hooked = axis, options, False
        self.pool = shared_pool([axis])
        self.ordered = False  # whether the buckets follow the order in which gradients arrive
        # Buckets that take over at the next round. Until then `explain` shows those that were used.
        self.next: Buckets | None = None
        self._model_axes = ModelAxes(axis.device, lambda each: claim_channel(self, [each]))
        self._numbers = itertools.count()

    @property
    def axes(self) -> list[Axis]:
        """The axes over which ranks must have the same buckets: the DP axis, and any TP axes."""
        return [self.axis, *self.buckets.model_axes]

    def fits(self) -> bool:
        """Whether the buckets can take this rank's gradients as the parameters are now."""
        return self.registry.properties() == self._properties

    def has_frozen(self) -> bool:
        """Whether this rank has frozen a parameter that `update` might drop from the buckets."""
        return not all([parameter.requires_grad for parameter in self._droppable])

    def begin_round(self) -> None:
        """Move on to the buckets that were made for the next round, if there are any."""
        self.buckets, self.next = self.next or self.buckets, None

    def adopt(self, registry: ParamRegistry, options: Options, remarks: Sequence[str]) -> None:
        """Plan for the trainable parameters of `registry`. If that raises, the old plan stands.

        `remarks` are further lines that must be equal on all ranks.
        """
        for info in registry.infos:
            info.check_materialised(self.axis.device)
        before = dict(vars(self))
        try:
            self.options = options
            description = self._describe(registry, remarks)
            # Compare the models first, since the next lines refer to parameters by index.
            agree([self.axis], description)
            self.registry, self._needed, self._dropped = registry, set[int](), set[int]()
            self._plan(union([self.axis], self._trainable()), {}, description)
        except BaseException:
            vars(self).update(before)
            raise

    def update(self, unreduced: Collection[int]) -> bool:
        """Add to the buckets what any rank trains, and drop what all ranks have frozen.

        A parameter that is thawed again, or that only some ranks freeze, then stays for good.
        Otherwise a model that alternates between adapters would be planned anew at every step.

        Args:
            unreduced: The indices of the gradients that this rank has yet to send.

        Returns:
            Whether any rank has such a gradient.
        """
        trainable, planned = self._trainable(), self.buckets.indices
        # One gather carries four kinds of fact. The last two concern no parameter, so their index
        # is 0.
        own = {("wanted", index) for index in (*trainable, *unreduced)}
        own |= {("frozen", index) for index in planned - trainable}
        own |= {("unreduced", 0)} if unreduced else set()
        own |= set() if self.fits() else {("changed", 0)}
        everywhere = union(self.axes, own)
        wanted, frozen = ({i for kind, i in everywhere if kind == k} for k in ("wanted", "frozen"))
        self._needed |= wanted & (frozen | self._dropped)
        self._dropped |= planned - wanted
        wanted |= self._needed
        if ("changed", 0) in everywhere or wanted != planned:
            for info in self.registry.infos:
                info.check_materialised(self.axis.device)
            self.buckets.keep_agreed_specs()
            kept = {} if ("changed", 0) in everywhere else {p.index: p for p in self.buckets.params}
            self._plan(wanted, kept, self._describe(self.registry, ()))
        self._note_droppable()
        return ("unreduced", 0) in everywhere

    def use_hook(self) -> None:
        """Plan for a communication hook, whose buffer has each gradient in its logical order."""
        self.hooked = True
        params = [self._param(index) for index in sorted(self.buckets.indices, reverse=True)]
        self.buckets, self.next = self._arrange(params), None

    def adopt_order(self, arrivals: Iterable[int]) -> None:
        """From the next round on, order the buckets as the first rank's gradients arrived."""
        self.ordered, order = True, list(arrivals)
        if len(self.buckets.position) > 1 and len(self.buckets.dense) > 1:
            for axis in self.axes:
                order = gather(axis, [] if axis.rank else order)[0]
            # Axes of unrelated meshes may not lead all ranks to the same first rank, so check.
            if len(self.axes) > 2:
                agree(self.axes, [f"parameter {index} next in its buckets" for index in order])
            position = {index: at for at, index in enumerate(order)}
            params = sorted(
                self.buckets.params, key=lambda p: (position.get(p.index, len(order)), p.index)
            )
            self.buckets.keep_agreed_specs()
            self.next = self._arrange(params)

    def _plan(
        self, wanted: set[int], kept: dict[int, ReplicatedParam], description: list[str]
    ) -> None:
        """Make buckets for the indices in `wanted`, reusing the parameters in `kept`.

        They are in reverse order, as a guess at the order of backward.
        """
        params = {index: kept.get(index) or self._param(index) for index in sorted(wanted)}
        model_axes = model_axes_of([param.spec for param in params.values()])
        agree([self.axis, *model_axes], description)
        check_neighbours(self.options.policy, [self.axis, *self._model_axes.known])
        params |= {i: self._param(i) for i in sorted(union(model_axes, wanted) - wanted)}
        self.buckets = self._arrange([params[index] for index in sorted(params, reverse=True)])
        self._properties, self.ordered, self.next = self.registry.properties(), False, None
        self._note_droppable()

    def _param(self, index: int) -> ReplicatedParam:
        param = ReplicatedParam(
            index, self.registry.infos[index], self._model_axes, not self.hooked
        )
        for axis in param.spec.axes.values():
            if axis.overlaps(self.axis):
                raise ValueError(
                    f"{param.name} is a DTensor on mesh axis {axis.name!r}, which overlaps the "
                    "ranks to replicate over. Pass the data-parallel mesh alone: mesh=mesh['dp']."
                )
        return param

    def _arrange(self, params: Sequence[ReplicatedParam]) -> Buckets:
        policy, limit, _ = self.options
        resources = Resources(policy, self.pool, f"replicate/{next(self._numbers)}")
        return Buckets(params, self.axis, resources, limit, self.hooked)

    def _trainable(self) -> set[int]:
        return {
            i for i, parameter in enumerate(self.registry.parameters) if parameter.requires_grad
        }

    def _note_droppable(self) -> None:
        self._droppable = [p.parameter for p in self.buckets.params if p.index not in self._needed]

    def _describe(self, registry: ParamRegistry, remarks: Sequence[str]) -> list[str]:
        policy, limit, buffers = self.options
        options = f"{policy}, {limit / 2**20:g} MB buckets and broadcast_buffers={buffers!r}"
        return [options, *(info.describe() for info in registry.infos), *remarks]
