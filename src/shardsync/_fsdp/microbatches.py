"""How ranks agree whether 16-bit gradients have been accumulated into wider sums.

A single microbatch travels in 16 bits, and a sum of several in the reduce dtype. Ranks may run
different numbers of microbatches, and messages of different sizes would corrupt memory or hang. So
before the first such message of a backward, the ranks sum a few flags, whose size is fixed. On the
CPU they read the result, and all take the wider wire if any needs it. On a GPU that would make the
host wait, so each rank goes by its own count, and an assertion on the device stops the job if the
counts differ. The backend's own reduction always takes the reduce dtype, and needs none of this.
"""

from collections.abc import Callable, Sequence

import torch

from shardsync_kernels import Slot

from .._comm import streams
from .._comm.algorithms import Collective, Resources
from .._plan.axis import Axis
from .._plan.collective import Request, plan_collective
from .._reduce.flags import Flags, decode
from .._torch.fsdp_group import ParamGroup
from .._torch.tensors import assert_async


class MicrobatchPoll:
    """Asks the ranks of `axis` which of `groups` hold accumulated gradients.

    It asks about all the groups at once, so that a backward needs only one such message.
    """

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        is_accumulating: Callable[[ParamGroup], bool],
        axis: Axis,
        resources: Resources,
        stream: streams.CommStream,
    ) -> None:
        self._groups, self._is_accumulating, self._stream = groups, is_accumulating, stream
        slots, dtype = [Slot((2, len(groups)), None, "the microbatch flags")], torch.float32
        request = Request(axis, slots, "all-reduce", dtype, dtype, exact=True, lane="poll")
        self._collective = Collective(plan_collective(resources.policy, request), resources)
        self._flags, self._device = Flags(), axis.device
        self._reads = not streams.has_streams(axis.device)
        self._pass = -1  # the number of the backward pass in which the ranks were last asked
        self._answers: dict[int, bool] = {}  # by a group's key, until that group is reduced

    def anywhere(self, group: ParamGroup, backward_pass: int) -> bool:
        """Whether any rank has accumulated `group`'s gradients. Call it once for each reduction."""
        if backward_pass != self._pass or group.key not in self._answers:
            answers = zip(self._groups, self._ask())
            self._pass, self._answers = backward_pass, {g.key: answer for g, answer in answers}
        return self._answers.pop(group.key)

    def _ask(self) -> Sequence[bool]:
        own = [self._is_accumulating(group) for group in self._groups]
        # One row says which groups have accumulated, and the other which have not.
        with self._stream.following():
            flags = self._flags.encode([*own, *[not f for f in own]], torch.float32, self._device)
            summed = flags.new_empty(2, len(own))
            self._collective.finish(self._collective.pack([flags.view(2, -1)]), [summed], [False])
            if self._reads:
                return decode(summed[0])
            assert_async(
                summed.count_nonzero() == len(own),
                "shardsync: some ranks ran one microbatch and others several, so their messages "
                "would differ in size. Run a padded microbatch, or use algorithm='native'.",
            )
        return own
