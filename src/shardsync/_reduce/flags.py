"""Flags that ride with a bucket's gradients, and so tell each rank what any rank has set."""

from collections.abc import Sequence

import torch

from .._torch import capture
from .._torch.tensors import assert_async

_UNSEEN = "a step that uses other parameters than its warm-up did"


class Flags:
    """One vector of a bucket's flags."""

    _MOST = 64

    def __init__(self) -> None:
        self._uploads = capture.Uploads(_UNSEEN)
        self._answers: dict[tuple[bool, ...], list[list[bool]]] = {}  # the last two for each

    def encode(
        self, flags: Sequence[bool], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """inf or 0: the values that every scale, sum, cast and narrow wire keeps apart."""
        return self._uploads.get(tuple([torch.inf if f else 0 for f in flags]), dtype, device)

    def anywhere(self, own: Sequence[bool], summed: torch.Tensor) -> Sequence[bool]:
        """Whether any rank set each flag. Unless this rank set all, the host waits for `summed`.

        A graph cannot wait. It gets the warm-up's answer, and checks that at every replay.
        """
        if all(own):
            return own
        key = tuple(own)
        if capture.capturing():
            if key not in self._answers:
                capture.refuse(_UNSEEN, capture.WARM_UP)
            if self._answers[key][0] != self._answers[key][-1]:
                capture.refuse(
                    "a step in which other ranks' use of parameters varies",
                    "Warm up twice with the same use, and let only its last backward sync.",
                )
            return expect(summed, self._answers[key][-1])
        if len(self._answers) >= self._MOST:
            del self._answers[next(iter(self._answers))]
        self._answers[key] = [*self._answers.pop(key, [])[-1:], decode(summed)]
        return self._answers[key][-1]


def decode(summed: torch.Tensor) -> list[bool]:
    return [flag != 0 for flag in summed.tolist()]


def expect(summed: torch.Tensor, answer: list[bool]) -> list[bool]:
    """`answer`, after asserting on the device that it is what `summed` says."""
    found = summed != 0
    edges = [i for i, (a, b) in enumerate(zip([True, *answer], [*answer, True])) if a != b]
    for start, end in zip(edges[::2], edges[1::2]):  # each run of False
        found[start:end].logical_not_()
    assert_async(
        found.all(),
        "shardsync: the other ranks use other parameters than they did in this CUDA graph's "
        "warm-up, or have failed. Warm up and capture again.",
    )
    return answer
