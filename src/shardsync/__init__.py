"""Gradient reduction for PyTorch: `fully_shard(block, mesh=mesh["dp"], reduce=shardsync)`."""

from ._cli import environment as _environment  # noqa: F401  (before anything imports torch)

# isort: split
from . import _legacy  # noqa: F401
from ._all_reduce.api import all_reduce
from ._ddp.api import register_comm_hook, replicate
from ._ddp.ddp_hook import HookState, ddp_hook
from ._fsdp.api import fully_shard
from ._plan.marks import mark_partial
from ._plan.policy import ReducePolicy
from ._reduce.warning import GradientWarning
from ._stats.api import stats
from ._stats.result import Outlier, Stats
from ._tools.accumulation import Accumulation
from ._tools.attachment import attach, detach
from ._tools.clipping import clip_grad_norm_
from ._tools.comparing import compare
from ._tools.comparison import Comparison, Trial
from ._tools.diagnosis import check_replicas, find_nonfinite
from ._tools.explanation import BucketReport, ParameterReport, Report, Transfer, explain
from ._tools.reducers import no_sync, reset
from ._tools.stepping import step_in_backward
from ._tools.switch import disable, enable

__all__ = [
    "Accumulation",
    "BucketReport",
    "Comparison",
    "GradientWarning",
    "HookState",
    "Outlier",
    "ParameterReport",
    "ReducePolicy",
    "Report",
    "Stats",
    "Transfer",
    "Trial",
    "all_reduce",
    "attach",
    "check_replicas",
    "clip_grad_norm_",
    "compare",
    "ddp_hook",
    "detach",
    "disable",
    "enable",
    "explain",
    "find_nonfinite",
    "fully_shard",
    "mark_partial",
    "no_sync",
    "register_comm_hook",
    "replicate",
    "reset",
    "stats",
    "step_in_backward",
]
