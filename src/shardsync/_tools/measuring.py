"""A process's peak memory, and the speed of one contender beside another."""

import ctypes
import os
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

_PROC = Path("/proc/self")


def speed(seconds: Sequence[float], peer: Sequence[float]) -> tuple[float, float, float]:
    """How many times faster `seconds` is than `peer`: the median, and its 95% interval.

    The times are divided turn by turn, so a slow drift in the machine's speed cancels. With few
    turns the interval is the whole range of those ratios.
    """
    ratios = sorted(theirs / ours for ours, theirs in zip(seconds, peer))
    outside = max(0, int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5))
    return statistics.median(ratios), ratios[outside], ratios[-1 - outside]


def reset_peak(device: torch.device) -> None:
    """Start a new measurement. Memory that earlier work has freed is given back first."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.empty_cache()
        module.reset_peak_memory_stats()
    elif os.access(_PROC / "clear_refs", os.W_OK):
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it
        (_PROC / "clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int | None:
    """The most that was in use since `reset_peak`, or None on a CPU that does not run Linux.

    On a GPU that is all that torch's allocator has reserved, and all that is outside it, such as
    NCCL's buffers. Reserved memory counts because a block that was freed on a side stream can serve
    only that stream. On the CPU it is resident memory, with this rank's share of what ranks share.
    Mapped files are left out, since the kernel pages torch's own code in and out as it likes.
    """
    if device.type != "cpu":
        module = torch.get_device_module(device)
        free, total = module.mem_get_info()
        return module.max_memory_reserved() + total - free - module.memory_reserved()
    if not os.access(_PROC / "clear_refs", os.W_OK):
        return None
    private = _read("status", "VmHWM") - _read("status", "(?:RssShmem|RssFile)")
    return private + _read("smaps_rollup", "Pss_Shmem")


def _read(file: str, field: str) -> int:
    return sum(
        1024 * int(size) for size in re.findall(rf"{field}:\s*(\d+)", (_PROC / file).read_text())
    )
