"""Recognising the parameters of FSDP1, which shardsync does not take over."""

import torch


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether this is one of FSDP1's flat parameters, or an original parameter inside one."""
    return getattr(parameter, "_fsdp_flattened", False)
