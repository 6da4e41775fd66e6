"""The peak memory of a model's steady steps."""

import ctypes
import gc
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from shardsync._demo.model import Config


def measurable(device: str) -> bool:
    """Resident memory depends on what a process did before, so each case needs new ones."""
    return device == "cuda" or (sys.platform == "linux" and "RANK" not in os.environ)


def peak(build: Callable[[Config], Callable[[], object]], config: Config, device: str) -> float:
    """The most that the model and the step of `build(config)` hold, in MB.

    On the CPU that is resident memory, with this rank's share of the segments that ranks share.
    """
    if device == "cpu":
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 4096)  # M_MMAP_THRESHOLD: freed tensors go straight back to the system
    build(Config(layers=1))()  # loads the code
    gc.collect()
    before = torch.cuda.memory_allocated() if device == "cuda" else _resident("VmRSS")
    step = build(config)
    for _ in range(3):
        step()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    step()
    most = torch.cuda.max_memory_allocated() if device == "cuda" else _resident("VmHWM")
    return (most - before) / 1e6


def _resident(field: str) -> int:
    return _read("status", field) - _read("status", "RssShmem") + _read("smaps_rollup", "Pss_Shmem")


def _read(file: str, field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self", file).read_text())[1])
