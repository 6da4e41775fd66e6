"""Sending the buckets of one stock DDP, which itself knows the gradients and writes `.grad`."""

import dataclasses
import functools
import secrets
import weakref
from collections.abc import Sequence, Set
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from .._comm.algorithms import Resources
from .._comm.registry import claim_channel, shared_pool
from .._comm.sparse import sparse_sum
from .._comm.streams import CommStream
from .._plan.agreement import agree, check_neighbours, union
from .._plan.axis import Axis
from .._plan.policy import ReducePolicy, allows_native, narrow_wire
from .._reduce.clock import Activity
from .._reduce.tensor_reducer import Piece, TensorReducer
from .._torch import autograd, c10d
from .._torch import ddp as stock
from .intake import Intake, intake_of


@dataclasses.dataclass
class Sent:
    """One of DDP's buckets in the last backward. A sparse one has no `pieces`."""

    bucket: dist.GradBucket
    future: "torch.futures.Future[Any]"
    tensors: Sequence[torch.Tensor]  # the bucket's buffer, whole or cut by parameter
    active: bool  # False on a rank that has joined, and so runs no backward
    pieces: Sequence[Piece] = ()
    intake: Intake | None = None  # under `watch=True`
    carried: Set[int] = frozenset()  # see `Intake.carried`


class Sender:
    """Reduces the buckets of `ddp` over `parent`, which is that DDP's process group.

    Backward may hold collectives of the model's own, such as an MoE's, and ranks reach their first
    bucket at different points among those. So nothing here may block inside backward. Buckets that
    would, because the ranks have yet to connect, are held back until backward ends.
    """

    def __init__(
        self, policy: ReducePolicy, parent: dist.ProcessGroup, device: torch.device, ddp: DDP | None
    ) -> None:
        self.parent, self.stream, self._policy = parent, CommStream(device), policy
        self._device, self._ddp = device, weakref.ref(ddp) if ddp is not None else lambda: None
        self._reducer: TensorReducer | None = None  # once the ranks have connected
        self._name = ""  # a name that all ranks have agreed on, for keys in the store
        self.sent: list[Sent] = []  # the last backward's buckets, in order
        self._held: list[Sent] = []  # those of them that wait for the end of backward
        self._sizes: dict[int, int] = {}  # of each dense bucket, by its index
        self._next = 0  # the index of the bucket that is due, which is 0 between steps
        self._steps = 0  # how many times every bucket has been handed over
        self._last_reset = 0  # the value of `_steps` after the last `reset`
        # Neither a block with one scale, nor one sum of squares, may span two parameters.
        self._cuts = policy.watch or ((wire := narrow_wire(policy)) is not None and wire.coded)

    def send(self, bucket: dist.GradBucket) -> "torch.futures.Future[torch.Tensor]":
        """Start to reduce `bucket`. The future gives its mean."""
        buffer, index, last = bucket.buffer(), bucket.index(), bucket.is_last()
        tensors = buffer.split(lengths(bucket)) if self._cuts and not buffer.is_sparse else [buffer]
        devices: Any = None if buffer.is_cpu else [buffer.device]
        sent = Sent(bucket, torch.futures.Future(devices=devices), tensors, autograd.in_backward())
        self.sent[index:] = [sent]
        self._next, self._steps = (0, self._steps + 1) if last else (index + 1, self._steps)
        if self._policy.watch:
            self._watch(sent)
        self._held.append(sent)
        if len(self._held) > 1 or self._would_block(sent):
            self.stream.note_producer()
        else:
            self._send_held()
        if last and self._held and autograd.current_node() is None:
            self._send_held()
        elif last and autograd.current_node() is not None:
            if self._held or sent.intake or self._shows_wait():
                autograd.at_end_of_pass(self._end_backward)  # DDP queues its own callback after it
        elif last and sent.intake and sent.active:  # a static graph's first step ends this way
            sent.intake.ledger.clock.switch(Activity.WAIT)
        if last and sent.intake and not sent.active:
            sent.intake.end_reduction()
        # DDP reads the future in C++, which sees a Python exception only if a callback raises it.
        return sent.future.then(_value)

    def reset(self) -> None:
        """End the step that is under way, so that no message of it can meet one of the next step.

        [Note: reset under DDP] Every rank calls this, but only some may have failed, and the others
        may be waiting for them in backward. So a call counts as one whole step, and sends NaN in
        every bucket that is still due. A rank that has already received such a step sends nothing.
        It learns of that from the store, since NaN may also be an honest gradient.
        """
        if (ddp := self._ddp()) is None:
            return
        if self._next == 0:
            self._send_held()
            self.stream.synchronize()
            if self._steps > self._last_reset and self._store_has(self._steps - 1):
                self._last_reset = self._steps
                return
        # DDP's own all-reduce of its unused parameters comes before any bucket that is held back.
        if unconnected := self._reducer is None:
            stock.match_unused_parameters(ddp)
        self._connect()
        if self._name:
            c10d.default_store().set(f"{self._name}/{self._steps}", "failed")
        for bucket in stock.empty_buckets(ddp)[self._next :]:
            bucket.buffer().fill_(torch.nan)
            self.send(bucket)
        self._send_held()
        if not unconnected:
            stock.match_unused_parameters(ddp)
        self.stream.synchronize()  # DDP's buckets must not be written to once the next step runs
        self.sent, self._next, self._last_reset = [], 0, self._steps

    def _watch(self, sent: Sent) -> None:
        """Count a bucket in the ledger. `_enter` adds its sums once it has been packed."""
        if (ddp := self._ddp()) is None or (intake := intake_of(ddp)) is None:
            return
        if sent.bucket.index() == 0:
            if sent.active:
                intake.begin_backward()  # this rank may have no gradient of its own yet
            else:
                intake.ledger.stand_by()
            if not sent.active or stock.finalized_manually(ddp):
                intake.begin_reduction()
        parameters: list = sent.bucket.parameters()
        sent.intake, sent.carried = intake, intake.carried(parameters)
        intake.count(parameters)

    def _store_has(self, step: int) -> bool:
        return bool(self._name) and c10d.default_store().check([f"{self._name}/{step}"])

    def _would_block(self, sent: Sent) -> bool:
        """Whether to hold `sent` back. That needs a backward whose end DDP is going to wait for."""
        reducer = self._reducer
        if reducer is not None and (self.stream.threaded or not reducer.could_block(sent.tensors)):
            return False
        ddp = self._ddp()
        if autograd.current_node() is None or (ddp is not None and stock.is_joining(ddp)):
            return False
        return reducer is None or ddp is None or not stock.finalized_manually(ddp)

    def _shows_wait(self) -> bool:
        """DDP waits in C++, and the default profiler would show nothing of the thread's work."""
        ddp = self._ddp()
        manual = ddp is not None and stock.finalized_manually(ddp)
        return autograd.profiler_is_on() and self.stream.threaded and not manual

    @autograd.never_compiled
    def _end_backward(self) -> None:
        if self.sent and (intake := self.sent[-1].intake) is not None:
            intake.ledger.clock.switch(Activity.WAIT)
        self._send_held()
        if self._shows_wait():
            self.stream.wait()

    def _send_held(self) -> None:
        held, self._held = self._held, []
        for sent in held:
            self.stream.submit(functools.partial(self._reduce, self._connect(), sent))

    def _connect(self) -> TensorReducer:
        """Agree on the policy, and get a process group. The first call is collective."""
        if self._reducer is None:
            policy, axis = self._policy, Axis("dp", self.parent, self._device)
            with autograd.profiled("connect"):
                agree([axis], [str(policy)])
                check_neighbours(policy, [axis])
                if axis.size > 1 and axis.backend != "fake":
                    self._name = f"shardsync/{min(union([axis], {secrets.token_hex(16)}))}"
                # The backend's own all-reduce is issued just where DDP's would be, so it can share
                # DDP's group. On gloo a thread sends, whose order among other calls is not fixed.
                if self.stream.threaded or policy.watch or not allows_native(policy):
                    hosts, channel = axis.hosts, claim_channel(self, [axis])
                    axis = Axis("dp", self.parent, self._device, channel)
                    axis.hosts = hosts
                resources = Resources(policy, shared_pool([axis]), "ddp_hook")
            self._reducer = TensorReducer(axis, resources)
        return self._reducer

    def _reduce(self, reducer: TensorReducer, sent: Sent) -> None:
        axis, mean = reducer.axis, sent.bucket.buffer()
        try:
            if mean.is_sparse:
                _enter(sent)
                mean = sparse_sum(mean, axis, axis.size)
            else:
                if self._sizes.setdefault(sent.bucket.index(), len(mean)) != len(mean):
                    # DDP's first step has one bucket of everything, whose buffers are too large.
                    self._sizes = {sent.bucket.index(): len(mean)}
                    reducer.start_over()
                sent.pieces = reducer.mean(sent.tensors)
                _enter(sent)
            if sent.bucket.is_last():
                reducer.end_step()
            if (ddp := self._ddp()) is not None and stock.divides_by_active_ranks(ddp):
                count = torch.full((), float(sent.active), device=axis.device)
                dist.all_reduce(count, group=axis.group)
                mean.mul_(axis.size / count)
        except Exception as error:
            sent.future.set_exception(error)
        else:
            sent.future.set_result(mean)


def _enter(sent: Sent) -> None:
    """Put this rank's sums of squares for a bucket into the ledger, if there is one."""
    if sent.intake is None or not sent.active:
        return
    ledger, buffer = sent.intake.ledger, sent.bucket.buffer()
    parameters: list = sent.bucket.parameters()
    if buffer.is_sparse:
        ledger.add(parameters, ledger.measure([buffer]), sent.carried)
    for piece in sent.pieces:
        assert piece.watch is not None
        ledger.add([parameters[span.number] for span in piece.spans], piece.watch, sent.carried)


def lengths(bucket: dist.GradBucket) -> list[int]:
    """The elements of each parameter in a dense bucket, which holds complex values as pairs."""
    pairs = not bucket.buffer().is_complex()
    return [p.numel() * (2 if pairs and p.is_complex() else 1) for p in bucket.parameters()]


def _value(done: "torch.futures.Future[torch.Tensor]") -> torch.Tensor:
    return done.wait()
