"""shardsync's all-reduce as a communication hook for stock DistributedDataParallel."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardsync_kernels import Slot
from shardsync_kernels.torch_ops import holds_nonfinite

from .._comm.algorithms import Resources
from .._comm.sparse import sparse_sum
from .._comm.streams import CommStream
from .._comm.transport import BufferPool
from .._plan.agreement import agree, check_neighbours
from .._plan.axis import Axis
from .._plan.bucket import BucketSpec
from .._plan.policy import ReducePolicy, require_local_accumulation
from .._plan.spec import GradSpec
from .._reduce.bucket import Bucket
from .._reduce.reduction import Reduction
from .._torch import c10d
from .._torch.autograd import in_backward
from .._torch.ddp import ddp_with_hook_state, divides_by_active_ranks
from .._torch.tensors import stored_values
from .._torch.version import check_version
from .channels import claim_channel


@dataclass
class Sent:
    """One of DDP's buckets in the last backward. A sparse one has no `bucket`."""

    of: dist.GradBucket
    bucket: Bucket | None = None
    watch: torch.Tensor | None = None

    def parameters(self) -> list[nn.Parameter]:
        return self.of.parameters()  # type: ignore[return-value]


class HookState:
    """The state for `ddp_hook`. Use one for each DDP model.

    Args:
        process_group: DDP's group, `ddp.process_group`; `None` is the default group.
        policy: How to reduce.

    Raises:
        ValueError: If the policy has `watch=True` or `accumulate="host"`.
    """

    _ddp: "weakref.ref[Any] | None" = None  # if known without a search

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
        self._sender: _Sender | None = None

    def __getstate__(self) -> dict[str, object]:
        # DDP pickles its hook's state, and like DDP a loaded one uses the default group.
        return {"process_group": None, "policy": self.policy, "_sender": None}

    def _get_sender(self, device: torch.device) -> "_Sender":
        """Made at first use, and again if its process group has been destroyed. Collective then."""
        if self._sender is None or c10d.is_destroyed(self._sender.axis.parent):
            self._sender = _Sender(self, device)
        return self._sender


class _Sender:
    """Reduces DDP's buckets. DDP itself knows which gradients exist, and writes `.grad`."""

    def __init__(self, state: HookState, device: torch.device) -> None:
        parent = state.process_group or c10d.default_group()
        self._policy, self._numbers = state.policy, itertools.count()
        purpose = claim_channel(self, [Axis("dp", parent, device)])
        self.axis, self.stream = Axis("dp", parent, device, purpose), CommStream(device)
        agree([self.axis], [str(state.policy)])
        check_neighbours(state.policy, [self.axis])
        self._start_over()
        self._ddp = state._ddp or ((ddp := ddp_with_hook_state(state)) and weakref.ref(ddp))
        self.sent: list[Sent] = []

    def counts_active_ranks(self) -> bool:
        ddp = self._ddp() if self._ddp else None
        return ddp is not None and divides_by_active_ranks(ddp)

    def mean(
        self, index: int, sizes: tuple[int, ...], buffer: torch.Tensor, last: bool, sent: Sent
    ) -> None:
        """Overwrite the dense `buffer` of DDP's bucket number `index` with its mean."""
        if self._keys.setdefault(index, key := (buffer.dtype, *sizes)) != key:
            # DDP's first step has one bucket of everything. Do not keep buffers of that size.
            self._start_over()
            self._keys[index] = key
        if key not in self._buckets:
            grads = [GradSpec(Slot((size,), None, "a DDP bucket"), buffer.dtype) for size in sizes]
            spec = BucketSpec(self._policy, grads, buffer.dtype, "all-reduce", self.axis)
            bucket = Bucket(spec, self._resources)
            bucket.connect([bucket.inputs])
            self._buckets[key] = bucket
        pieces = buffer.split(sizes)
        reduction = Reduction(self._buckets[key], pieces)
        reduction.run([], pieces)
        sent.bucket, sent.watch = reduction.bucket, reduction.watch
        if last:
            self._resources.end_step()

    def _start_over(self) -> None:
        label = f"ddp_hook/{next(self._numbers)}"
        self._resources = Resources(self._policy, BufferPool(self.axis.device), label)
        self._keys: dict[int, tuple[object, ...]] = {}
        self._buckets: dict[tuple[object, ...], Bucket] = {}


def serve(state: HookState, ddp: nn.Module, policy: ReducePolicy) -> None:
    """Let `state`, which is `ddp`'s, use `policy` from the next backward on."""
    if policy != state.policy:
        state.policy, state._sender = policy, None
    state._ddp = weakref.ref(ddp)


def last_sent(state: HookState) -> list[Sent]:
    return [] if state._sender is None else state._sender.sent


def _over_active_ranks(mean: torch.Tensor, axis: Axis, active: bool) -> torch.Tensor:
    """Turn a mean over all ranks into one over those that have not joined."""
    count = torch.full((), float(active), device=axis.device)
    dist.all_reduce(count, group=axis.group)
    return mean.mul_(axis.size / count)


def ddp_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook that gives stock DDP the mean of `bucket`, as `state` says.

    Use it as `ddp.register_comm_hook(shardsync.HookState(ddp.process_group), shardsync.ddp_hook)`.

    Raises:
        TypeError: If `state` is no `HookState`.
    """
    if not isinstance(state, HookState):
        raise TypeError(
            f"the state for ddp_hook must be shardsync.HookState(ddp.process_group), not {state!r}"
        )
    buffer = bucket.buffer()
    sender = state._get_sender(buffer.device)
    sizes = (buffer.numel(),)
    if (state.policy.wire.startswith("int") or state.policy.watch) and not buffer.is_sparse:
        # Neither a block with one scale, nor what one flag watches, may span two parameters.
        sizes = tuple(gradient.numel() for gradient in bucket.gradients())  # type: ignore[assignment]
    devices: Any = None if buffer.is_cpu else [buffer.device]
    future: torch.futures.Future[Any] = torch.futures.Future(devices=devices)

    counts, active = sender.counts_active_ranks(), in_backward()  # a joined rank runs none
    index, last = bucket.index(), bucket.is_last()
    sent = Sent(bucket)
    sender.sent[index:] = [sent]

    def reduce() -> None:
        try:
            mean = buffer
            if buffer.is_sparse:
                sent.watch = holds_nonfinite(stored_values(buffer))[None]
                mean = sparse_sum(buffer, sender.axis, sender.axis.size)
            else:
                sender.mean(index, sizes, buffer, last, sent)
            future.set_result(_over_active_ranks(mean, sender.axis, active) if counts else mean)
        except Exception as error:
            future.set_exception(error)

    sender.stream.submit(reduce)
    # DDP reads the future in C++, which sees a Python exception only if a callback raises it.
    return future.then(lambda done: done.wait())
