"""All that `all_reduce` keeps for one process group and one device."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._comm.algorithms import Resources
from .._comm.registry import claim_channel, shared_pool
from .._comm.streams import CommStream
from .._plan.agreement import agree, check_neighbours
from .._plan.axis import Axis
from .._reduce import tensor_reducer
from .._reduce.spans import Span, divide
from .._reduce.tensor_reducer import TensorReducer
from .._torch import c10d, capture
from .._torch.autograd import profiled
from . import memory
from .handle import Handle
from .integers import CARRIERS, sum_integers
from .signature import Signature, SignatureCheck

# With this many plans, all are dropped, together with the peer memory that has grown to fit them.
KNOWN_CALLS = 256


class _Step(NamedTuple):
    """One bucket of a call: its spans, and what reduces a contiguous tensor for each of them."""

    spans: Sequence[Span]
    reduce: Callable[[Sequence[torch.Tensor]], object]


class _Plan(NamedTuple):
    """What follows from a signature."""

    digest: int
    steps: Sequence[_Step]


class Communicator:
    """Runs a group's calls of `all_reduce` in order. Making it is collective, and blocks the host.

    It talks on a process group of its own, so its messages cannot meet those of the training that
    goes on meanwhile. It keeps no reference to the user's group, and so can end with that.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._axis: Axis | None = None  # a rank that is alone has nothing to send
        self._stream = CommStream(device)
        self._plans: dict[Signature, _Plan] = {}  # the same on all ranks, since they agree on each
        self._labels = itertools.count()  # so that no two plans draw the same rounding noise
        self._calling_back: int | None = None  # the thread that is running a handle's callbacks
        if (theirs := Axis("all_reduce", group, device)).size == 1:
            return
        with profiled("connect"), torch.inference_mode(False):
            channel = claim_channel(self, [theirs])
            own = Axis(theirs.name, group, device, channel).group
            self._axis = axis = Axis(theirs.name, own, device, channel)
            agree([axis], [])
            self._pool = shared_pool([axis])
            self._check = SignatureCheck(axis, self._pool)

    def run(self, signature: Signature, tensors: Sequence[torch.Tensor]) -> None:
        """Reduce `tensors` after the earlier calls. The caller's later work follows that."""
        self._refuse_in_callback()
        self._stream.submit(functools.partial(self._reduce, signature, tensors), may_block=True)
        self._stream.wait()

    def start(self, signature: Signature, tensors: Sequence[torch.Tensor], handle: Handle) -> None:
        """As `run`, but beside the caller's later work. `handle` is told how the call has ended."""

        def job() -> None:
            error = None
            try:
                self._reduce(signature, tensors)
            except Exception as raised:
                error = raised
            self._calling_back = threading.get_ident()
            handle.end(error, self._stream.stream)
            self._calling_back = None

        self._refuse_in_callback()
        self._stream.record_stream(tensors)
        self._stream.submit(job)

    def _refuse_in_callback(self) -> None:
        if self._calling_back == threading.get_ident():
            raise RuntimeError(
                "shardsync: all_reduce cannot be called from a callback of an earlier call's "
                "future, since ranks would order the calls differently. Call it after wait()."
            )

    def _reduce(self, signature: Signature, tensors: Sequence[torch.Tensor]) -> None:
        if (axis := self._axis) is None:
            return
        with profiled("all_reduce"), c10d.below_autograd():
            if (plan := self._plans.get(signature)) is None:
                plan = self._agree_and_plan(axis, signature)
            else:
                self._check.require_equal(signature, plan.digest, new=False)
            with memory.separated(tensors) as apart:
                for spans, reduce in plan.steps:
                    with memory.dense_views(apart, spans, self._pool) as views:
                        reduce(views)
            self._pool.end_step()

    def _agree_and_plan(self, axis: Axis, signature: Signature) -> _Plan:
        capture.refuse("the first all_reduce of a list", "Make the same call eagerly first.")
        digest = signature.digest()
        with torch.inference_mode(False):
            self._check.require_equal(signature, digest, new=True)
            check_neighbours(signature.policy, [axis])
            if len(self._plans) >= KNOWN_CALLS:
                self._plans.clear()
                self._pool.shrink()
            by_dtype: dict[torch.dtype, list[int]] = {}
            for number, (dtype, shape) in enumerate(zip(signature.dtypes, signature.shapes)):
                if shape.numel():
                    by_dtype.setdefault(dtype, []).append(number)
            steps = [
                _Step([span._replace(number=numbers[span.number]) for span in spans], reduce)
                for numbers in by_dtype.values()
                for spans, reduce in self._plan_dtype(axis, signature, numbers)
            ]
        plan = self._plans[signature] = _Plan(digest, steps)
        return plan

    def _plan_dtype(self, axis: Axis, signature: Signature, numbers: Sequence[int]) -> list[_Step]:
        """For the tensors with these `numbers`, which have one dtype. The spans count only them."""
        dtype, shapes = signature.dtypes[numbers[0]], [signature.shapes[n] for n in numbers]
        if dtype in CARRIERS:
            limit = tensor_reducer.BUCKET_BYTES // CARRIERS[dtype].itemsize
            reduce = functools.partial(sum_integers, axis, self._pool)
            return [_Step(spans, reduce) for spans in divide([s.numel() for s in shapes], limit)]
        policy = signature.policy
        if dtype.is_complex:
            policy = dataclasses.replace(policy, wire="exact")
        label = f"all_reduce/{axis.ranks}/{next(self._labels)}"
        reducer = TensorReducer(axis, Resources(policy, self._pool, label))
        return [
            _Step(piece.spans, functools.partial(reducer.reduce, piece))
            for piece in reducer.plan(dtype, shapes, signature.average)
        ]
