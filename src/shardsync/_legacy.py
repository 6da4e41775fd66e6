"""The module names under which earlier releases pickled objects, so that those files still open."""

import sys
import types

from ._ddp import model_hooks
from ._plan import policy
from ._tools import explanation

# New pickles keep the name too, since `torch.load` matches its safe globals by name.
policy.ReducePolicy.__module__ = "shardsync._core.policy"
sys.modules["shardsync._core"] = types.ModuleType("shardsync._core")
sys.modules["shardsync._core.policy"] = policy
sys.modules["shardsync._ddp.replica"] = model_hooks
vars(explanation).update(
    Plan=explanation.Report,
    BucketPlan=explanation.BucketReport,
    ParameterPlan=explanation.ParameterReport,
)
