"""The peak memory of a model's steady steps."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable

import torch

from shardsync._demo.model import Config
from shardsync._tools import measuring

# Steps that come before a measured one. Optimisers make their state in the first, and DDP and
# `replicate` settle on their buckets in the second.
WARM_UP = 2


def measurable(device: str) -> bool:
    """Whether memory can be measured here.

    On the CPU, resident memory depends on what a process did before. So each case needs new
    processes, which the ranks of torchrun are not.
    """
    return device == "cuda" or (sys.platform == "linux" and "RANK" not in os.environ)


class Meter:
    """Measures how much more a process holds during a step than when the meter was made.

    Args:
        small_step: Builds a small model and takes a step with it. That loads the code and the
            kernels, which then do not count. Make the real model only after the meter.
        device: "cpu" or "cuda".
    """

    def __init__(self, small_step: Callable[[], object], device: str) -> None:
        self._device = torch.device(device)
        if device == "cpu":
            # With a low M_MMAP_THRESHOLD, glibc gives a freed tensor's memory back to the system.
            ctypes.CDLL(None).mallopt(-3, 4096)
        small_step()
        gc.collect()
        self._before = self._bytes_during(lambda: None)

    def peak(self, step: Callable[[], object]) -> float:
        """Run `step`, and return the most that was held meanwhile, in MB."""
        return (self._bytes_during(step) - self._before) / 1e6

    def _bytes_during(self, run: Callable[[], object]) -> int:
        measuring.reset_peak(self._device)
        run()
        return measuring.peak_bytes(self._device) or 0


def peak(build: Callable[[Config], Callable[[], object]], config: Config, device: str) -> float:
    """Measure a steady step of the demo's model.

    Args:
        build: Makes a model of the given size, and returns a function that takes one step.
        config: The size to measure.
        device: "cpu" or "cuda".

    Returns:
        The most that the model and its step hold, in MB.
    """
    meter = Meter(lambda: build(Config(layers=1))(), device)
    step = build(config)
    for _ in range(WARM_UP):
        step()
    return meter.peak(step)
