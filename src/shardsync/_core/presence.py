"""Presence flags: which parameters have a gradient on any rank."""

from collections.abc import Sequence

import torch

from . import capture

_UNSEEN = "a step that uses other parameters than its warm-up did"


class Presence:
    """The flags of one list of parameters. They are summed over ranks with the gradients."""

    _MOST = 64

    def __init__(self) -> None:
        self._uploads = capture.Uploads(_UNSEEN)
        self._answers: dict[tuple[bool, ...], list[bool]] = {}

    def flags(
        self, present: Sequence[bool], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """inf or 0: the values that every scale, sum, cast and narrow wire keeps apart."""
        values = tuple([torch.inf if here else 0 for here in present])
        return self._uploads.get(values, dtype, device)

    def anywhere(self, present: Sequence[bool], summed: torch.Tensor) -> Sequence[bool]:
        """Whether any rank had each gradient. If this rank lacks one, the host waits for `summed`.

        A graph cannot wait. It gets the warm-up's answer, and checks that on the device at every
        replay.
        """
        if all(present):
            return present
        key = tuple(present)
        if not capture.capturing():
            self._answers.pop(key, None)
            if len(self._answers) >= self._MOST:
                del self._answers[next(iter(self._answers))]
            self._answers[key] = [flag != 0 for flag in summed.tolist()]
            return self._answers[key]
        if key not in self._answers:
            capture.refuse(_UNSEEN, capture.WARM_UP)
        answer, found = self._answers[key], summed != 0
        for start, end in _runs(answer):
            found[start:end].logical_not_()
        torch._assert_async(
            found.all(),
            "shardsync: the other ranks use other parameters than they did in this CUDA graph's "
            "warm-up. Warm up and capture again.",
        )
        return answer


def _runs(values: Sequence[bool]) -> list[tuple[int, int]]:
    """The start and end of each run of False."""
    edges = [i for i, (a, b) in enumerate(zip([True, *values], [*values, True])) if a != b]
    return list(zip(edges[::2], edges[1::2]))
