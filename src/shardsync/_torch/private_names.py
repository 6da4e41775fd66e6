"""The private names of torch's classes and modules that `check_version` looks for at start-up.

If torch renamed one, shardsync would otherwise fail in the middle of a step, or silently read a
default. Names that are imported need no entry, since the import itself fails. The attributes of
single objects, such as an FSDP parameter group or a DDP, are checked when shardsync takes one on.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import join
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import stateless

# Each entry is one of torch's objects, and the names that it must have.
NEEDED: list[tuple[object, str]] = [
    (torch, "_assert_async"),
    (torch._C, "_current_graph_task_id _get_dispatch_mode _TorchDispatchModeKey"),
    (torch._C, "_storage_Use_Count _storage_address"),
    (torch._C._dynamo.eval_frame, "set_code_exec_strategy"),
    (torch.autograd.profiler, "_is_profiler_enabled"),
    (torch.autograd.Variable, "_execution_engine"),
    (torch.Tensor, "_backward_hooks _post_accumulate_grad_hooks _is_zerotensor _version"),
    (nn.Module(), "_parameters _buffers _modules"),
    (stateless, "_functional_call"),
    (join, "_JoinConfig"),
    (FSDPModule, "_get_fsdp_state"),
    (
        DDP,
        """_active_ddp_module _build_debug_param_to_name_mapping _build_params_for_reducer
        _ddp_init_helper _get_ddp_logging_data _post_forward _pre_forward _remove_autograd_hooks
        _set_params_and_buffers_to_ignore_for_model""",
    ),
    (
        dist.Reducer,
        """_get_local_used_map _get_zeros_like_grad_buckets _remove_autograd_hooks _reset_state
        _set_static_graph""",
    ),
    (dist.Logger, "_set_static_graph"),
]
