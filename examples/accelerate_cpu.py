"""A stand-in that lets the transformers examples use FSDP2 without a GPU. GPUs need none of it."""

from typing import Any

from accelerate import DistributedType
from accelerate.state import AcceleratorState


def allow_fsdp() -> None:
    """On the CPU, accelerate would ignore its FSDP plugin and fall back to DDP."""
    stock = AcceleratorState.__init__

    def keep_plugin(state: AcceleratorState, *args: Any, **kwargs: Any) -> None:
        stock(state, *args, **kwargs)
        if kwargs.get("fsdp_plugin") is not None:
            state.distributed_type = DistributedType.FSDP
            state.fsdp_plugin = kwargs["fsdp_plugin"]
            if state.mixed_precision != "no":  # as accelerate does on a GPU
                state.fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = keep_plugin
