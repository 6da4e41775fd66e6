"""Stock DDP with `ddp_hook` as its communication hook: putting it on, and taking it off."""

import weakref
from collections.abc import Mapping

from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from .._plan.policy import ReducePolicy, require_local_accumulation, select_kernels
from .._reduce.bucket import Bucket
from .._reduce.reducer import Reducer
from .._torch import c10d
from .._torch import ddp as stock
from .ddp_hook import HookState, ddp_hook, last_sent, serve

# The wrappers that have been attached, so that one can be found from the module inside it.
known: "weakref.WeakSet[DDP]" = weakref.WeakSet()
left_to_stock: "weakref.WeakSet[DDP]" = weakref.WeakSet()  # by the user's own choice


def wrappers_of(model: nn.Module, search: bool = False) -> list[DDP]:
    """The wrappers in `model`, or else the one around it. To `search` for that one is slow."""
    if found := [module for module in model.modules() if isinstance(module, DDP)]:
        return found
    inside = set(model.modules())
    found = [ddp for ddp in known if ddp.module in inside]
    return found or list(filter(None, [stock.ddp_around(model)] if search else []))


def state_of(ddp: DDP) -> HookState | None:
    _, state = stock.comm_hook_of(ddp)
    return state if isinstance(state, HookState) else None


def check_attachable(ddp: DDP, policy: ReducePolicy) -> None:
    require_local_accumulation(policy, "DDP")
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


def attach(ddp: DDP, policy: ReducePolicy) -> None:
    if (state := state_of(ddp)) is None:
        ddp.register_comm_hook(state := HookState(ddp.process_group), ddp_hook)
    serve(state, ddp, policy)
    known.add(ddp)


def check_detachable(ddp: DDP) -> None:
    if stock.may_be_accumulating(ddp):
        raise RuntimeError(
            "this DDP may be in mid-accumulation, and would forget which parameters it has used. "
            "Wait for the backward that syncs, or call zero_grad() first."
        )


def detach(ddp: DDP) -> None:
    if state_of(ddp) is not None:
        stock.renew_reducer(ddp, finish_backward=True)


class HookReducer(Reducer):
    """The tools' view of a DDP that has `ddp_hook`. DDP itself keeps the state of a step."""

    def __init__(self, ddp: DDP, state: HookState) -> None:
        super().__init__(state.policy)
        self.retire()
        self.ddp, self.sent = ddp, last_sent(state)
        self.watched = [(s.parameters(), s.watch) for s in self.sent if s.watch is not None]

    def parameters(self) -> list[nn.Parameter]:
        return list(self.ddp.parameters())

    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        return [(each.bucket, each.parameters()) for each in self.sent if each.bucket is not None]

    def before_step(self, stepped: Mapping[int, nn.Parameter]) -> None:
        """DDP notices an unfinished backward by itself, at its next forward."""

    def reset(self) -> None:
        stock.abandon_backward(self.ddp)
