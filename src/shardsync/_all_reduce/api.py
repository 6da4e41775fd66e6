"""`all_reduce`, and the checks of its arguments."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from .._comm.registry import attached_to
from .._plan.policy import DEFAULT, Reduce, ReducePolicy, as_policy, require_local_accumulation
from .._torch import c10d
from .._torch.version import check_version
from . import arguments
from .communicator import Communicator
from .handle import Handle
from .signature import Signature


@torch.compiler.disable
def all_reduce(
    tensors: torch.Tensor | Iterable[torch.Tensor],
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    reduce: Reduce = DEFAULT,
) -> dist.Work | None:
    """Overwrite each tensor with its sum or mean over the ranks, as `dist.all_reduce` does.

    Every rank of `group` must pass the same shapes and dtypes in the same order, and the same `op`
    and policy. Autograd does not see the change. A group's first call waits for all its ranks, even
    with `async_op`.

    Args:
        tensors: One tensor, or any number on one device. They may have any dtypes and strides, and
            may overlap. Of a DTensor, the local shard is reduced.
        op: `ReduceOp.SUM` or `ReduceOp.AVG`. The sum of bools is their logical or.
        group: The process group; `None` is the default group.
        async_op: Whether to return at once. Leave the tensors alone until `wait()` has returned.
        reduce: The `shardsync` module, or a `ReducePolicy`. A narrow wire rounds only real
            floating-point tensors.

    Returns:
        A `torch.distributed.Work` with `async_op`, and otherwise `None`. A rank that is not in
        `group` gets a warning and `None`.

    Raises:
        TypeError: If an argument is not as above, a tensor is sparse or has a dtype that cannot be
            summed, or `op` is `AVG` for integers or bools.
        ValueError: If `op` is another operation, the tensors are on several devices or have no
            memory, the group is destroyed, or the policy has `watch=True` or `accumulate="host"`.
        RuntimeError: On every rank, if their calls differ. With `async_op`, `wait()` may raise it.
    """
    check_version()
    policy, average = _policy(reduce), _is_average(op)
    if not isinstance(async_op, bool):
        raise TypeError(f"async_op must be True or False, not {async_op!r}")
    given = arguments.as_list(tensors)
    local = arguments.local_tensors(given)
    signature = Signature.of(local, policy, average)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn("all_reduce does nothing here: this rank is not in `group`.", stacklevel=3)
        return None
    group = _group(group)
    device = arguments.device_of(local) or c10d.main_device(group)
    communicator = attached_to(group, device, Communicator)
    if not async_op:
        communicator.run(signature, local)
        return None
    handle = Handle(given, device)
    communicator.start(signature, local, handle)
    return handle


def _policy(reduce: object) -> ReducePolicy:
    policy = as_policy(reduce, "For torch's own reduction, call torch.distributed.all_reduce.")
    require_local_accumulation(policy, "all_reduce")
    if policy.watch:
        raise ValueError(
            "reduce has watch=True, which is for a model's gradients. Pass all_reduce a policy "
            "with watch=False."
        )
    return policy


def _is_average(op: object) -> bool:
    if not isinstance(op, dist.ReduceOp):
        raise TypeError(f"op must be torch.distributed.ReduceOp.SUM or ReduceOp.AVG, not {op!r}")
    if op == dist.ReduceOp.SUM:
        return False
    if op == dist.ReduceOp.AVG:
        return True
    raise ValueError(
        f"op must be ReduceOp.SUM or ReduceOp.AVG, not {getattr(op, 'op', op)}. "
        "For the other operations, call torch.distributed.all_reduce."
    )


def _group(group: object) -> dist.ProcessGroup:
    if group is None:
        return c10d.default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group, such as mesh.get_group('dp'), or None, not {group!r}"
        )
    if c10d.is_destroyed(group):
        raise ValueError(
            "group has been destroyed, or was not made by torch.distributed. Pass one from "
            "new_group or from a DeviceMesh."
        )
    return group
