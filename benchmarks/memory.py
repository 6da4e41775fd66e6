"""The peak memory of a model's steady steps."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable

import torch

from shardsync._demo.model import Config
from shardsync._tools import measuring


def measurable(device: str) -> bool:
    """Resident memory depends on what a process did before, so each case needs new ones."""
    return device == "cuda" or (sys.platform == "linux" and "RANK" not in os.environ)


def peak(build: Callable[[Config], Callable[[], object]], config: Config, device: str) -> float:
    """The most that the model and the step of `build(config)` hold, in MB."""
    if device == "cpu":
        ctypes.CDLL(None).mallopt(-3, 4096)  # M_MMAP_THRESHOLD: freed tensors leave the process
    build(Config(layers=1))()  # loads the code
    gc.collect()
    before = _during(lambda: None, torch.device(device))
    step = build(config)
    for _ in range(2):
        step()
    return (_during(step, torch.device(device)) - before) / 1e6


def _during(run: Callable[[], object], device: torch.device) -> int:
    measuring.reset_peak(device)
    run()
    return measuring.peak_bytes(device) or 0
