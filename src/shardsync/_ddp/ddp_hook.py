"""shardsync's all-reduce as a communication hook for stock DistributedDataParallel."""

from typing import Any

import torch
import torch.distributed as dist

from shardsync_kernels import Slot

from .._core.agreement import agree
from .._core.axis import Axis
from .._core.collectives import Collective, Request, plan_collective
from .._core.context import Context, Scratch
from .._core.policy import ReducePolicy
from .._core.ranges import stage
from .._core.version import check_version
from .channels import claim_channel
from .lane import Lane
from .sparse import sparse_mean


class HookState:
    """The state for `ddp_hook`. Use one for each DDP model.

    Args:
        process_group: DDP's group, `ddp.process_group`; `None` is the default group.
        policy: How to reduce.
    """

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
        if policy.watch:
            raise ValueError(
                "policy has watch=True, but find_nonfinite cannot see into stock DDP. "
                "Use shardsync.replicate, or watch=False."
            )
        self.process_group, self.policy = process_group, policy
        self._sender: _Sender | None = None

    def __getstate__(self) -> dict[str, Any]:
        # DDP pickles its hook's state, and like DDP a loaded one uses the default group.
        return {"process_group": None, "policy": self.policy, "_sender": None}


class _Sender:
    def __init__(self, state: HookState, device: torch.device) -> None:
        parent = state.process_group or dist.distributed_c10d._get_default_group()
        self._context = Context(state.policy, Scratch(device), "ddp_hook")
        purpose = claim_channel(self, [Axis("dp", parent, device)])
        self._axis, self.lane = Axis("dp", parent, device, purpose), Lane(device)
        agree([self._axis], [str(state.policy)])
        self._planned: dict[Any, Collective] = {}

    def mean(self, buffer: torch.Tensor, sizes: tuple[int, ...]) -> torch.Tensor:
        if buffer.is_sparse:
            return sparse_mean(buffer, self._axis)
        key = (sizes, buffer.dtype)
        if key not in self._planned:
            slots = [Slot((size,)) for size in sizes]
            request = Request(self._axis, slots, True, buffer.dtype, buffer.dtype)
            self._planned[key] = plan_collective(self._context, request)
        with stage("bucket"):
            self._planned[key].average(buffer.split(list(sizes)))
        return buffer


def ddp_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """`ddp.register_comm_hook(shardsync.HookState(ddp.process_group), shardsync.ddp_hook)`."""
    if not isinstance(state, HookState):
        raise TypeError(
            f"the state for ddp_hook must be shardsync.HookState(ddp.process_group), not {state!r}"
        )
    buffer = bucket.buffer()
    sender = state._sender = state._sender or _Sender(state, buffer.device)
    sizes = (buffer.numel(),)
    if state.policy.wire.startswith("int") and not buffer.is_sparse:
        # A block with one scale must not span two parameters.
        sizes = tuple(gradient.numel() for gradient in bucket.gradients())  # type: ignore[assignment]
    devices: Any = None if buffer.is_cpu else [buffer.device]
    future: torch.futures.Future[Any] = torch.futures.Future(devices=devices)

    def reduce() -> None:
        try:
            future.set_result(sender.mean(buffer, sizes))
        except Exception as error:
            future.set_exception(error)

    sender.lane.submit(reduce)
    # DDP reads the future in C++, which sees a Python exception only if a callback raises it.
    return future.then(lambda done: done.wait())
