"""`accumulate="host"`: this rank's part of its host's gradients, summed over microbatches.

If the ranks of a host fell out of step, they would add up gradients of different microbatches or
modules. To detect that, each bucket carries some check bits: whether this backward syncs, and a
fingerprint of the group. Each bit is sent as two flags, one for 1 and one for 0. Both arrive set if
the ranks differ.
"""

import zlib
from collections.abc import Sequence

import torch

from .._plan.bucket import BucketSpec, Inputs
from .._reduce.reduction import Reduction
from .._torch.fsdp_group import Settings
from .._torch.tensors import assert_async

_BITS = 17
HEADER_FLAGS = 2 * _BITS


class HostSums:
    """One bucket's running sums, from one backward that syncs to the next."""

    def __init__(self, spec: BucketSpec) -> None:
        self._name = spec.grads[0].name
        fingerprint = zlib.crc32(" ".join(grad.name for grad in spec.grads).encode())
        self._bits = [bool(fingerprint >> bit & 1) for bit in range(_BITS - 1)]
        self.forget()

    def forget(self) -> None:
        """Drop the sums."""
        self._sums: Sequence[torch.Tensor] = ()  # one for each collective of the DP stage
        self._inputs: Inputs | None = None
        self._present: Sequence[bool] = ()

    def pack(
        self, reduction: Reduction, inputs: Inputs, present: list[bool], settings: Settings
    ) -> list[bool]:
        """Pack a microbatch in the same layout as the sums, with the check bits.

        Returns which gradients this rank has had in any microbatch so far.
        """
        if self._inputs is not None:
            present = [now or before for now, before in zip(present, self._present)]
            if inputs != self._inputs:
                inputs = Inputs(reduction.bucket.spec.reduce_dtype, self._inputs.wider)
        self._inputs, self._present = self._inputs or inputs, present
        bits = [settings.reduce, *self._bits]
        header = [*bits, *(not bit for bit in bits)]
        reduction.pack(inputs, [present, header], settings.divide_factor)
        return present

    def add(self, reduction: Reduction) -> None:
        """Add the host's packed gradients to the sums, and assert that its ranks are in step.

        After this, `reduction.reduce_data` would send the sums to the other hosts.
        """
        self._sums = reduction.sum_in_host(self._sums)
        layout = reduction.plan.data[0].collective.layout
        header = self._sums[0].view(-1, layout.size).narrow(1, layout.offsets[-1], HEADER_FLAGS)
        assert_async(
            header[0].count_nonzero() == _BITS,
            "shardsync: the ranks of this host are out of step. With accumulate='host' they must "
            "run the same number of microbatches, through the same modules. Pad the data, or use "
            f"accumulate='local'. Seen at {self._name}",
        )
        header.zero_()
