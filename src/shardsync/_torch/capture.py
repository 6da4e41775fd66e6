"""CUDA graph capture.

A replay repeats the kernels and their arguments, and runs no Python. So a captured step must read
no device value, upload nothing, and use only tables that outlive the graph.
"""

import functools
import itertools
from typing import Any

import torch

WARM_UP = (
    "Run the same step eagerly first, with the same parameters in use and the same sync settings."
)

_kept: dict[int, Any] = {}


@functools.cache
def _accelerator() -> Any:
    """The device module that this build of torch could capture graphs on, such as `torch.xpu`."""
    device = torch.accelerator.current_accelerator()
    module = None if device is None else torch.get_device_module(device)
    return module if hasattr(module, "is_current_stream_capturing") else None


def capturing() -> bool:
    """Whether the current stream is being captured."""
    module = _accelerator()
    return module is not None and module.is_initialized() and module.is_current_stream_capturing()


def refuse(what: str, cure: str) -> None:
    """Raise if a graph is being captured."""
    if capturing():
        raise RuntimeError(f"shardsync: {what} cannot be captured in a CUDA graph. {cure}")


def keep(owner: Any) -> None:
    """Keep `owner` alive for good, because a CUDA graph reads its device tensors.

    torch does not say when a graph is destroyed, so there is no safe time to free them.
    """
    _kept[id(owner)] = owner


class Uploads:
    """Small constant tensors on a device, each uploaded once and without blocking the host.

    The first use orders the upload on its stream, so one owner must use them on one stream a step.
    """

    _MOST = 64
    # A tensor with at most this many runs of equal values is filled in and not uploaded, because a
    # graph can capture a fill.
    _RUNS = 8

    def __init__(self, what: str) -> None:
        self._what = what
        self._tensors: dict[Any, torch.Tensor] = {}

    def get(
        self, values: tuple[Any, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """A tensor of `values` on `device`, from the cache if it is there."""
        key = (values, dtype, device)
        if (tensor := self._tensors.get(key)) is not None:
            if capturing():
                keep(tensor)
            return tensor
        runs = [(value, len(list(run))) for value, run in itertools.groupby(values)]
        if len(runs) <= self._RUNS:
            tensor = torch.empty(len(values), dtype=dtype, device=device)
            for (value, _), part in zip(runs, tensor.split([count for _, count in runs])):
                part.fill_(value)
        else:
            refuse(self._what, WARM_UP)
            tensor = torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
        if not capturing():  # a captured fill runs only at a replay, so do not cache it
            if len(self._tensors) >= self._MOST:
                del self._tensors[next(iter(self._tensors))]
            self._tensors[key] = tensor
        return tensor
