"""shardsync's all-reduce as a communication hook for stock DistributedDataParallel."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from .._plan.policy import ReducePolicy, require_local_accumulation
from .._torch import c10d
from .._torch.autograd import never_compiled
from .._torch.ddp import ddp_with_hook_state
from .._torch.version import check_version
from . import ddp_watcher
from .sender import Sender


class HookState:
    """The state for `ddp_hook`. Use one for each DDP model.

    Args:
        process_group: DDP's group, `ddp.process_group`; `None` is the default group.
        policy: How to reduce.

    Raises:
        TypeError: If an argument is not as above.
        ValueError: If the policy has `watch=True` or `accumulate="host"`.
    """

    _ddp: "weakref.ref[Any] | None" = None  # the DDP that it serves, once that is known

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        policy: ReducePolicy = ReducePolicy(),  # noqa: B008 (frozen)
    ) -> None:
        check_version()
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                f"process_group must be ddp.process_group or None, not {process_group!r}"
            )
        if not isinstance(policy, ReducePolicy):
            raise TypeError(f"policy must be a shardsync.ReducePolicy, not {policy!r}")
        require_local_accumulation(policy, "DDP")
        if policy.watch:
            raise ValueError(
                "policy has watch=True, which a HookState does not take. "
                "Use shardsync.attach(ddp, reduce=policy), or watch=False."
            )
        self.process_group, self.policy = process_group, policy
        self._sender: Sender | None = None

    def __getstate__(self) -> dict[str, object]:
        # DDP pickles its hook's state, and like DDP a loaded one uses the default group.
        return {"process_group": None, "policy": self.policy, "_sender": None}


def serve(state: HookState, ddp: torch.nn.Module, policy: ReducePolicy) -> None:
    """Let `state`, which is `ddp`'s, use `policy` from the next backward on."""
    if policy != state.policy:
        state.policy, state._sender = policy, None
    state._ddp = weakref.ref(ddp)


def last_sender(state: HookState) -> Sender | None:
    """The sender of the last backward, unless the policy has changed since."""
    return state._sender


def sender_of(state: HookState, device: torch.device) -> Sender:
    """It is made at first use, and again if its process group has been destroyed."""
    if state._sender is None or c10d.is_destroyed(state._sender.parent):
        # A hook is not told its DDP. If the user has registered it, that takes one search.
        ddp = state._ddp() if state._ddp else ddp_with_hook_state(state)
        if ddp is not None and state._ddp is None:
            state._ddp = weakref.ref(ddp)
            ddp_watcher.watch_after_backward(ddp)
        parent = state.process_group or c10d.default_group()
        state._sender = Sender(state.policy, parent, device, ddp)
    return state._sender


@never_compiled
def ddp_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook that gives stock DDP the mean of `bucket`, as `state` says.

    Use it as `ddp.register_comm_hook(shardsync.HookState(ddp.process_group), shardsync.ddp_hook)`.

    Args:
        state: The process group and the policy.
        bucket: The gradients, as DDP passes them.

    Returns:
        A future for the bucket's mean over the ranks.

    Raises:
        TypeError: If `state` is no `HookState`.
    """
    if not isinstance(state, HookState):
        raise TypeError(
            f"the state for ddp_hook must be shardsync.HookState(ddp.process_group), not {state!r}"
        )
    future = sender_of(state, bucket.buffer().device).send(bucket)
    if bucket.is_last() and state._ddp is not None:
        ddp_watcher.note_reduced(state._ddp())
    return future
