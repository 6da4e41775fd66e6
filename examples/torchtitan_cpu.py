"""Stand-ins that let torchtitan 0.4 run without a GPU. GPUs need none of this.

Import it before torchtitan's trainer, which reads the device as it is imported.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.tools import utils


def _nothing(*args: Any) -> None:
    pass


utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module = SimpleNamespace(
    current_device=lambda: 0,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda device: {},
    set_device=_nothing,
    synchronize=_nothing,
    empty_cache=_nothing,
    reset_peak_memory_stats=_nothing,
)

from torchtitan.models.common.attention import attention  # noqa: E402


def _masked_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    block_mask: BlockMask,
    scale: float | None,
    enable_gqa: bool,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Flex attention has no backward on the CPU."""
    mask = create_mask(block_mask.mask_mod, 1, 1, q.size(2), k.size(2), device="cpu")
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), None


attention.FlexInnerAttention._compiled_flex_attn = _masked_attention
attention._compiled_create_block_mask = create_block_mask


def _all_to_all(outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any) -> None:
    """gloo exchanges pieces of unequal size only as one tensor."""
    received, sent = ([piece.numel() for piece in pieces] for pieces in (outputs, inputs))
    flat = inputs[0].new_empty(sum(received))
    dist.all_to_all_single(flat, torch.cat([x.flatten() for x in inputs]), received, sent, group)
    for output, piece in zip(outputs, flat.split(received), strict=True):
        output.copy_(piece.view_as(output))


dist.all_to_all = _all_to_all

_set_factor = FSDPModule.set_gradient_divide_factor


def _set_factor_and_sum(module: FSDPModule, factor: float) -> None:
    """Given a factor, stock FSDP2 asks for a pre-multiplied sum, which gloo lacks."""
    _set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


FSDPModule.set_gradient_divide_factor = _set_factor_and_sum


# torchtitan's Linear multiplies bf16 matrices into an fp32 gradient, with `out_dtype`. torch has
# those two products only on GPUs.
@torch.library.impl("aten::mm.dtype", "CPU")
def _mm(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
    return a.to(out_dtype) @ b.to(out_dtype)


@torch.library.impl("aten::addmm.dtype_out", "CPU")
def _addmm(
    total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, **options: Any
) -> torch.Tensor:
    return torch.addmm(total, a.to(out_dtype), b.to(out_dtype), **options)
