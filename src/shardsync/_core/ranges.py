"""Profiler ranges that cost almost nothing while no profiler runs."""

import contextlib
from typing import Any

import torch

NOTHING = contextlib.nullcontext()


def stage(name: str, label: str = "") -> Any:
    if not torch.autograd.profiler._is_profiler_enabled:
        return NOTHING
    return torch.profiler.record_function(f"shardsync::{name}" + (f" ({label})" if label else ""))
