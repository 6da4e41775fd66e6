"""One round of a replicated model: gradients arrive, and buckets fill and leave in order."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from .._comm.streams import CommStream
from .._reduce.writer import GradWriter
from .._torch.autograd import accumulation_hooks
from .._torch.tensors import local_of
from .buckets import Buckets, ParamBucket
from .comm_hook import CommHook, GradBucket
from .header import Header
from .hooks import ParamHooks
from .intake import Intake
from .param import ReplicatedParam
from .work import CallHook, Work, reduce_sparse

Results = list[tuple[ReplicatedParam, torch.Tensor]]


class RoundContext(NamedTuple):
    """The long-lived objects that a round uses. They belong to the model's reducer."""

    buckets: Buckets
    hooks: ParamHooks
    stream: CommStream
    writer: GradWriter
    comm_hook: CommHook | None
    intake: Intake | None


class BackwardState:
    """The state of one round on this rank.

    It sends every bucket once, with zeros for missing gradients, so that all ranks make the same
    collectives. Nothing waits for another rank before `send_rest`.

    Args:
        context: The buckets to send, and the means to send them.
        expected: How often a parameter's gradient arrives, by index, if more than once. A bucket
            leaves during backward when all its arrivals are in. With None, no bucket leaves before
            `send_rest`.
        withholds: Whether to send zeros, and leave every gradient in `.grad`.
        create_graph: Whether to keep the local gradients in `taken`, to differentiate through them.
    """

    def __init__(
        self,
        context: RoundContext,
        expected: Mapping[int, int] | None = None,
        withholds: bool = False,
        create_graph: bool = False,
    ) -> None:
        self.buckets, self._hooks, self._stream, self._writer = context[:4]
        self._comm_hook, self._intake = context.comm_hook, context.intake
        self.withholds, self.create_graph, self._expected = withholds, create_graph, expected or {}
        # How often each parameter's gradient has arrived. The keys are in order of first arrival.
        self.arrivals: dict[int, int] = collections.defaultdict(int)
        # A key for each gradient that has been sent. Its value is None without `create_graph`.
        self.taken: dict[int, torch.Tensor | None] = {}
        # One for each bucket that has left. It becomes None if it is stepped during backward.
        self._works: list[Work | None] = []
        self._hooked_by_user: set[int] = set()
        self.first_pass: BackwardState | None = None  # if this sends only what that left behind
        # The arrivals that each bucket still waits for. The last one waits for the end.
        self._missing = [
            sum([expected.get(p.index, 1) for p in params if p.parameter.requires_grad])
            for params, _ in self.buckets.dense[:-1]
        ] if expected is not None else []  # fmt: skip

    def arrive(self, index: int, parameter: nn.Parameter) -> None:
        """Count a gradient that autograd has just written, and send the buckets that are full.

        The user's own hooks on `parameter` run after this, and must find its gradient. So if it has
        any, its bucket waits for the next arrival.
        """
        self.arrivals[index] += 1
        if hooked := len(accumulation_hooks(parameter)) > 1 and parameter.grad is not None:
            self._hooked_by_user.add(index)
        if not self._missing:
            return
        self._stream.note_producer()
        position = self.buckets.position.get(index, len(self._missing))
        if position < len(self._missing) and self.arrivals[index] <= self._expected.get(index, 1):
            self._missing[position] -= 1
        while (next_ := len(self._works)) < len(self._missing) and self._missing[next_] <= 0:
            if (hooked and next_ == position) or self._hook_would_block(next_):
                break
            self._send(self.buckets.dense[next_], Header(), may_block=False)
            if self._writer.stepper is not None:
                self._step_finished()

    def withhold(self) -> None:
        """Send zeros in the buckets that have not left yet."""
        self.withholds = True

    def left_behind(self) -> set[int]:
        """The indices of the local gradients that this round cannot send.

        Such a gradient arrived after its bucket had left, or its parameter is in no bucket.
        """
        # A bucket's gradients are taken out of `.grad` when it leaves. One that is there again has
        # arrived late, or has been written by hand, of which no hook would tell.
        self._hooks.unreduced.update(
            param.index
            for work in filter(None, self._works)
            for param in work.params
            if param.parameter.grad is not None
        )
        unreduced, position, sent = self._hooks.unreduced, self.buckets.position, len(self._works)
        late = {index for index in unreduced if position.get(index, sent) < sent} if sent else set()
        return late | (unreduced - self.buckets.indices)

    def send_rest(self, header: Header, may_block: bool) -> None:
        """Issue the buckets that have not left, with `header`."""
        self._sparse = self._take([param for (param,), _ in self.buckets.sparse])
        for each in self.buckets.dense[len(self._works) :]:
            self._send(each, header, may_block)

    def wait(self) -> Header:
        """Wait for every bucket, and return the header that all ranks share."""
        self._stream.wait()
        self.buckets.dense[-1].bucket.resources.pool.end_step()
        assert self._works[-1] is not None
        return self._works[-1].header()

    def results(self) -> Results:
        """The result for each parameter that has a gradient on any rank. Call `wait` first."""
        works, found = [work for work in self._works if work is not None], []
        in_place = self._writer.stepper is None
        for work in works:
            self._enter(work)
        if works[-1].params:  # each bucket has carried its own flags
            for work in works:
                anywhere = work.reduction.present_anywhere()
                triples = zip(work.params, work.results(in_place), anywhere)
                found += [(param, result) for param, result, present in triples if present]
            return found
        # The last bucket holds only flags, for all parameters. See `Buckets`.
        found = [pair for work in works for pair in zip(work.params, work.results(in_place))]
        for number, (each, gradient) in enumerate(zip(self.buckets.sparse, self._sparse)):
            hook = self._call_hook(len(self._works) - 1 + number, each)
            self._enter_sparse(each.params[0], gradient)
            found.append((each.params[0], reduce_sparse(each, gradient, hook)))
        used = dict(zip(self.buckets.params, works[-1].reduction.present_anywhere()))
        return [(param, result) for param, result in found if used[param]]

    def results_before_failure(self) -> Results:
        """The results of the buckets that left before any rank failed. Call `wait` first.

        Under `step_in_backward` some ranks may have applied these already, so the others must too.
        It is also the way to finish a round whose results are not wanted.
        """
        found: Results = []
        for work in filter(None, self._works):
            results = work.results(in_place=False)  # a hook's future must be waited for in any case
            if self._comm_hook is None and not work.header().failed:
                triples = zip(work.params, results, work.reduction.present_anywhere())
                found += [(param, result) for param, result, present in triples if present]
        return found

    def _take(self, params: Sequence[ReplicatedParam]) -> list[torch.Tensor | None]:
        """Take gradients out of `.grad` to send them. None means that zeros are sent."""
        if self.withholds:
            return [None] * len(params)
        gradients = self._hooks.take([param.index for param in params])
        for param, gradient in zip(params, gradients):
            if gradient is not None:
                self.taken[param.index] = gradient if self.create_graph else None
            elif param.index in self._hooked_by_user:
                raise RuntimeError(
                    f"a post-accumulate-grad hook removed the gradient of {param.name} before it "
                    "was reduced. To step during backward, use shardsync.step_in_backward."
                )
        return gradients

    def _send(self, each: ParamBucket, header: Header, may_block: bool) -> None:
        gradients = self._take(each.params)
        present = [param.index in self.taken for param in each.params or self.buckets.params]
        hook = self._call_hook(len(self._works), each) if each.params else None
        work = Work(
            each, gradients, present, header, stream=self._stream, data_axis=self.buckets.axis,
            hook=hook, keep_inputs=self.create_graph, may_block=may_block,
        )  # fmt: skip
        self._works.append(work)

    def _call_hook(self, number: int, each: ParamBucket) -> CallHook | None:
        if (hook := self._comm_hook) is None:
            return None
        last = number == len(self.buckets.dense) - 2 + len(self.buckets.sparse)
        return lambda buffer: hook.call(GradBucket(number, buffer, each.params, last))

    def _hook_would_block(self, position: int) -> bool:
        """Whether calling the communication hook on this bucket now could stall backward.

        On the CPU the hook runs in backward's own thread, and first waits for the bucket's TP
        stages.
        """
        if self._comm_hook is None or not self._stream.threaded:
            return False
        params = self.buckets.dense[position].params
        return self._comm_hook.would_block or any(param.spec.model_axes for param in params)

    def _enter(self, work: Work) -> None:
        """Put what `watch=True` has measured in a finished bucket into the ledger."""
        if (intake := self._intake) is None or (watched := work.reduction.watched) is None:
            return
        if parameters := [param.parameter for param in work.params]:
            watched.enter(intake.ledger, parameters, intake.carried(parameters))
            self._count(intake, work.params)
            if self._comm_hook is not None:  # its result need not be the mean
                intake.ledger.dependent.update(map(id, parameters))

    def _enter_sparse(self, param: ReplicatedParam, gradient: torch.Tensor | None) -> None:
        if (intake := self._intake) is not None:
            parameters, ledger = [param.parameter], intake.ledger
            if gradient is not None:
                ledger.add(parameters, ledger.measure([gradient]), intake.carried(parameters))
            self._count(intake, [param])

    def _count(self, intake: Intake, params: Sequence[ReplicatedParam]) -> None:
        """Count a reduction of `params`. Both passes of a round are one reduction."""
        if (first := self.first_pass) is not None:
            # The sums of squares of a gradient's two parts do not add up to that of the whole.
            split = first.taken.keys() & self.taken.keys()
            intake.ledger.dependent.update(id(p.parameter) for p in params if p.index in split)
            params = [param for param in params if param.index not in first.buckets.indices]
        intake.count([param.parameter for param in params])

    def _step_finished(self) -> None:
        """Under `step_in_backward`, apply and free each bucket whose reduction has finished."""
        for position, work in enumerate(self._works):
            if work is not None and (flags := work.poll()) is not None and not flags[1].failed:
                self._works[position] = None
                self._enter(work)
                triples = zip(work.params, work.results(in_place=False), flags[0])
                results = [(param, result) for param, result, present in triples if present]
                self._stream.record_stream(local_of(result) for _, result in results)
                with self._stream.following():
                    self._writer.write(results)
