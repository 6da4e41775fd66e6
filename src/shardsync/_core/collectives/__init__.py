"""Reduce-scatter and all-reduce of many tensors along one axis.

Each is planned once and runs in two halves, so that the first can stay on the compute stream:
`pack` reads the tensors, and `finish` communicates and writes the targets.
"""

from .base import Collective, Request
from .planning import plan_collective, plan_mixed

__all__ = ["Collective", "Request", "plan_collective", "plan_mixed"]
