"""From a request and a policy to the collective that serves them."""

import math
from collections.abc import Collection

from shardsync_kernels import Wire, twin
from shardsync_kernels.wire import CELL

from .. import topology
from ..context import Context
from ..policy import logger
from . import direct
from .base import Collective, Request
from .exchange import AllReduce, ReduceScatter, narrowed
from .native import Native
from .split import Split, only
from .swap import Swap


def plan_mixed(context: Context, request: Request, wider: Collection[int]) -> Collective:
    """For inputs of which those in `wider` need `request.summed`, and the rest `request.first`."""
    if not wider:
        return plan_collective(context, request)
    wide = request._replace(first=request.summed)
    whole = plan_collective(context, wide)
    rest = set(range(len(request.slots))).difference(wider)
    narrow = plan_collective(context, request._replace(slots=only(request.slots, rest)))
    if request.axis.size == 1 or narrow.wire.bits >= whole.wire.bits:
        return whole
    return Split(
        narrow, plan_collective(context, wide._replace(slots=only(wide.slots, wider))), wider
    )


def plan_collective(context: Context, request: Request) -> Collective:
    axis, policy = request.axis, context.policy
    if axis.size == 1:
        alone = topology.Choice("local", "one rank")
        return ReduceScatter(context, request, alone, None)

    narrow = None if request.exact or policy.wire == "exact" else Wire.named(policy.wire)
    if narrow and request.first.is_complex:
        raise ValueError(
            f"wire={policy.wire!r} cannot carry the complex gradient of {request.slots[0].name}. "
            "Use wire='exact'."
        )
    if not narrowed(request.summed, narrow).narrow:
        narrow = None
    load = topology.Load(
        elements=sum(math.prod(slot.shape) for slot in request.slots),
        first=request.first.itemsize,
        summed=request.summed.itemsize,
        narrow=narrow.nbytes(CELL) / CELL if narrow else None,
        gathers=request.gathers,
    )
    # A model-parallel axis seldom spans hosts, so it need not fit two levels.
    asked = "auto" if request.exact and policy.algorithm == "two_level" else policy.algorithm
    choice = topology.choose(asked, axis.backend, axis.hosts, load)
    logger.debug("%s and others, on axis %s: %s (%s)", request.slots[0].name, axis.name, *choice)

    if choice.algorithm == "native":
        return Native(context, request, choice)
    if (
        choice.algorithm == "exchange"
        and narrow is None
        and context.kernels is twin
        and axis.backend == "gloo"
        and not context.scratch.on_streams
        and axis.size <= topology.MAX_PEERS
    ):
        if direct.worthwhile(request):
            kind = direct.DirectAllReduce if request.gathers else direct.DirectReduceScatter
            return kind(context, request, choice)
        if request.gathers and axis.size == 2 and request.first == request.summed:
            return Swap(context, request, choice)
    return (AllReduce if request.gathers else ReduceScatter)(context, request, choice, narrow)
