"""Stock DDP with `ddp_hook` as its communication hook: putting it on, and taking it off."""

import itertools
import weakref

from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from .._plan.policy import ReducePolicy, require_local_accumulation, select_kernels
from .._reduce.bucket import Bucket
from .._reduce.ledger import Ledger
from .._reduce.reducer import Reducer
from .._reduce.writer import GradWriter
from .._torch import c10d
from .._torch import ddp as stock
from . import ddp_watcher
from .ddp_hook import HookState, ddp_hook, last_sender, sender_of, serve
from .intake import intake_of, watch_ddp
from .sender import lengths

# The wrappers that have been attached, so that one can be found from any module around its own.
known: "weakref.WeakSet[DDP]" = weakref.WeakSet()
# The wrappers that the user has detached, which `enable` must not take again.
left_to_stock: "weakref.WeakSet[DDP]" = weakref.WeakSet()


def wrappers_of(model: nn.Module, search: bool = False) -> list[DDP]:
    """The wrappers in `model`, or else the one around it.

    With `search`, that one is found even if it has never been attached.
    """
    if found := [module for module in model.modules() if isinstance(module, DDP)]:
        return found
    inside = set(model.modules())
    found = [ddp for ddp in known if ddp.module in inside]
    return found or list(filter(None, [stock.ddp_around(model)] if search else []))


def state_of(ddp: DDP) -> HookState | None:
    """The state of `ddp`'s communication hook, or None unless that hook is shardsync's."""
    _, state = stock.comm_hook_of(ddp)
    return state if isinstance(state, HookState) else None


def check_attachable(ddp: DDP, policy: ReducePolicy) -> None:
    """Raise if `attach` could not serve `ddp` with `policy`. Changes nothing."""
    require_local_accumulation(policy, "DDP")
    stock.check_names(ddp)
    hook, _ = stock.comm_hook_of(ddp)
    reason = stock.why_no_hook(ddp)
    if hook and state_of(ddp) is None:
        reason = f"has a communication hook of its own, {hook}"
    if not reason and c10d.backend_name(ddp.process_group, ddp.device) == "mpi":
        reason = "runs on MPI"
    if reason:
        raise ValueError(
            f"the DDP around {type(ddp.module).__name__} {reason}, so shardsync cannot reduce its "
            "gradients. Build it without that, or leave it to DDP."
        )
    select_kernels(policy.kernels, ddp.device.type)
    stock.reduced_by(ddp)  # which raises if DDP cannot say


def attach(ddp: DDP, policy: ReducePolicy) -> None:
    """Register `ddp_hook` on `ddp` unless it has it, and set its policy."""
    if (state := state_of(ddp)) is None:
        ddp.register_comm_hook(state := HookState(ddp.process_group), ddp_hook)
    serve(state, ddp, policy)
    known.add(ddp)
    ddp_watcher.watch(ddp)
    watch_ddp(ddp, policy)


def check_detachable(ddp: DDP) -> None:
    """Raise if `detach` would lose DDP's record of the parameters that it has used."""
    if stock.may_be_accumulating(ddp):
        raise RuntimeError(
            "this DDP may be in mid-accumulation, and would forget which parameters it has used. "
            "Wait for the backward that syncs, or call zero_grad() first."
        )


def detach(ddp: DDP) -> None:
    """Give `ddp` its own all-reduce back."""
    if state_of(ddp) is not None:
        stock.renew_reducer(ddp, finish_backward=True)
    ddp_watcher.unwatch(ddp)
    watch_ddp(ddp, None)


class HookReducer(Reducer):
    """The tools' view of a DDP that has `ddp_hook`. DDP itself keeps the state of a step."""

    def __init__(self, ddp: DDP, state: HookState) -> None:
        self.ddp, self._state, self.policy, self.writer = ddp, state, state.policy, GradWriter()
        self._sent = sender.sent if (sender := last_sender(state)) else []

    def parameters(self) -> list[nn.Parameter]:
        return list(self.ddp.parameters())

    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        found = []
        for sent in self._sent:
            parameters: list = sent.bucket.parameters()
            ends = list(itertools.accumulate(lengths(sent.bucket)))
            # DDP's bucket is sent in pieces, and a parameter may lie in two of them.
            start = 0
            for piece in sent.pieces:
                stop = start + sum(span.stop - span.start for span in piece.spans)
                places = zip(parameters, [0, *ends], ends)
                found.append((piece.bucket, [p for p, a, b in places if a < stop and b > start]))
                start = stop
        return found

    def sparse_parameters(self) -> list[nn.Parameter]:
        sparse: list = [sent.bucket for sent in self._sent if sent.bucket.buffer().is_sparse]
        return [bucket.parameters()[0] for bucket in sparse]

    @property
    def ledger(self) -> Ledger | None:
        return None if (intake := intake_of(self.ddp)) is None else intake.ledger

    def reset(self) -> None:
        """See [Note: reset under DDP]."""
        serve(self._state, self.ddp, self.policy)
        sender_of(self._state, self.ddp.device).reset()
        stock.abandon_backward(self.ddp)
        ddp_watcher.note_reduced(self.ddp)
        if (intake := intake_of(self.ddp)) is not None:
            intake.reset()
