"""One bucket of a replicated model on its way through its `Reduction`."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import torch

from .._comm.sparse import as_sparse, sparse_sum
from .._comm.streams import CommStream
from .._plan.axis import Axis
from .._reduce import flags
from .._reduce.reduction import Reduction
from .._torch import capture
from .._torch.tensors import local_of, owns_memory
from .buckets import ParamBucket
from .comm_hook import views_of
from .header import Header

# Takes a bucket's buffer, and gives a function that waits for the hook's result.
CallHook = Callable[[torch.Tensor], Callable[[], torch.Tensor]]


class Work:
    """One bucket's reduction, which is issued when this object is made.

    Wait for `stream` before calling `results` or `header`.

    Args:
        of: The bucket and its parameters.
        gradients: One for each parameter. None is sent as zeros.
        present: The presence flags that this bucket carries.
        header: This rank's header.
        stream: Where the reduction runs.
        data_axis: The ranks to average over. With a hook, the bucket's own plan lacks them.
        hook: A user's communication hook, which takes the place of the DP stage.
        keep_inputs: Whether `gradients` must not be overwritten by the results.
        may_block: Whether the reduction may run on the calling thread.
    """

    def __init__(
        self,
        of: ParamBucket,
        gradients: Sequence[torch.Tensor | None],
        present: Sequence[bool],
        header: Header,
        *,
        stream: CommStream,
        data_axis: Axis,
        hook: CallHook | None = None,
        keep_inputs: bool = False,
        may_block: bool = False,
    ) -> None:
        self.params, bucket = of
        self._stream, self._hooked = stream, None
        self._read: list[Callable[[], torch.Tensor | None]] = []
        # Each parameter's result, and any older memory that it must be copied into.
        self._results: list[torch.Tensor]
        self._lasting: Sequence[torch.Tensor | None] = ()
        in_place = hook is None and not keep_inputs and _all_in_place(of, gradients)
        if in_place:
            targets = self._results = cast(list[torch.Tensor], list(gradients))
        else:
            pairs = list(zip(self.params, [None] * len(gradients) if keep_inputs else gradients))
            if hook is None:
                self._results = [param.destination(gradient) for param, gradient in pairs]
            else:
                size, spec = sum(param.shape.numel() for param in self.params), bucket.spec
                flat = torch.empty(size, dtype=spec.reduce_dtype, device=spec.axis.device)
                self._results = views_of(flat, self.params)
            self._lasting = [
                None if gradient is result else param.lasting_memory(gradient)
                for (param, gradient), result in zip(pairs, self._results)
            ]
            targets = [p.spec.ordered(result) for p, result in zip(self.params, self._results)]
        if not bucket.agreed:
            stream.wait()  # the stream's jobs use the process groups that `agree` needs
            bucket.agree(gradients, [data_axis])
        self.reduction = Reduction(bucket, gradients, ready=in_place)
        stream.record_stream(t for t, r in zip(self.reduction.tensors, self._results) if t is not r)
        job = functools.partial(self.reduction.run, [present, header], targets)
        self._future = stream.submit(job, may_block or hook is not None)
        if hook is not None:
            with stream.following():
                self._hooked = hook(flat)

    def results(self, in_place: bool = True) -> list[torch.Tensor]:
        """This rank's part of each parameter's reduced gradient.

        With `in_place`, a result is copied into the memory of a `.grad` that existed before this
        backward. See `ReplicatedParam.lasting_memory`.
        """
        self._future.result()
        if self._hooked is not None:
            reduced = views_of(self._hooked(), self.params)
            self._results = [p.destination(None).copy_(r) for p, r in zip(self.params, reduced)]
        if not (in_place and self._lasting):
            return self._results
        pairs = zip(self._lasting, self._results)
        return [new if old is None else old.copy_(new) for old, new in pairs]

    def header(self) -> Header:
        """This bucket's header, combined over all ranks. Synchronises the host.

        A CUDA graph cannot synchronise. It asserts at each replay that `failed` and `changed` are
        false.
        """
        self._future.result()
        if capture.capturing():
            return Header(*flags.expect(self.reduction.summed_flags(1)[:2], [False, False]))
        return Header(*flags.decode(self.reduction.summed_flags(1)))

    def poll(self) -> tuple[list[bool], Header] | None:
        """The presence flags and the header if they have arrived, without blocking."""
        if self._hooked is not None or not self._future.done() or capture.capturing():
            return None
        self._future.result()
        self._read = self._read or [
            self._stream.read(self.reduction.summed_flags(i)) for i in (0, 1)
        ]
        present, header = (read() for read in self._read)
        if present is None or header is None:
            return None
        return flags.decode(present), Header(*flags.decode(header))


def _all_in_place(of: ParamBucket, gradients: Sequence[torch.Tensor | None]) -> bool:
    """Whether every gradient can be packed as it is, and then be overwritten with its mean.

    That is the usual case. Asking once for the bucket spares many calls for each parameter.
    """
    return (
        not any([spec.placed or spec.order for spec in of.bucket.spec.grads])
        and all(map(owns_memory, gradients))
        and all(map(torch.Tensor.is_contiguous, gradients))  # type: ignore[arg-type]
    )


def reduce_sparse(
    of: ParamBucket, gradient: torch.Tensor | None, hook: CallHook | None
) -> torch.Tensor:
    """Reduce a sparse gradient through the stages of its plan. Blocks the host."""
    (param,), bucket = of
    plan, gradient = bucket.plan(bucket.inputs), as_sparse(gradient, local_of(param.parameter))
    for stage in (*plan.data, *plan.later):
        gradient = sparse_sum(gradient, stage.collective.request.axis, plan.divisor(stage, None))
    return gradient if hook is None else hook(gradient)()
