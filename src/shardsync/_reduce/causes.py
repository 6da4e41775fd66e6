"""Why an optimiser may be about to apply something other than the mean, and the cure for each."""

import enum
from collections.abc import Sequence

_MAX_LISTED = 4


class Cause(enum.Enum):
    """One likely mistake. `_TEXTS` has its message."""

    DDP_NOT_SYNCED = enum.auto()
    DDP_LATE_PARAMETER = enum.auto()
    DDP_MARK = enum.auto()
    NOT_SYNCED = enum.auto()
    FORWARD_ONLY_NO_SYNC = enum.auto()
    FSDP_LATE_PARAMETER = enum.auto()
    FSDP_REPLACED = enum.auto()
    FSDP_DIRECT_USE = enum.auto()
    FSDP_TENSOR_HOOK = enum.auto()
    FSDP_GATHERED = enum.auto()

    def message(self, names: Sequence[str]) -> str:
        """What is wrong with the parameters called `names`, why, and what to do."""
        more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
        return "shardsync: " + _TEXTS[self].format(", ".join(names[:_MAX_LISTED]) + more)


_LOCAL = "the optimiser is about to apply this rank's own gradients, and not the mean, to {}. "
_TEXTS = {
    Cause.DDP_NOT_SYNCED: _LOCAL
    + "DDP did not reduce their last backward. Compute the loss by calling the DDP wrapper, and "
    "not ddp.module. Run the last microbatch of a step outside no_sync, its forward too. If the "
    "model was cast or moved after it was wrapped, do that first.",
    Cause.DDP_LATE_PARAMETER: _LOCAL
    + "They were thawed, replaced or added after the model was wrapped, and DDP reduces only what "
    "was trainable then. Change the model before wrapping it, or use shardsync.replicate, which "
    "follows such changes, in place of DDP.",
    Cause.DDP_MARK: "mark_partial has no effect under DDP, so the gradients of {} are not summed "
    "over the marked mesh. Use shardsync.replicate(model, mesh=mesh['dp']) in place of DDP.",
    Cause.NOT_SYNCED: "the optimiser is about to step {}, but their last backward did not sync, so "
    "its gradients have not been reduced. Run the last microbatch of every step outside no_sync, "
    "and under FSDP2 with set_requires_gradient_sync(True) and set_requires_all_reduce(True). "
    "That goes for the short last window of an epoch too.",
    Cause.FORWARD_ONLY_NO_SYNC: "the forward of {} ran under no_sync and its backward did not. DDP "
    "would have accumulated, but replicate has reduced the gradients, so ranks with different "
    "numbers of microbatches would lose step. Put the backward inside no_sync too, or take the "
    "forward out of it.",
    Cause.FSDP_LATE_PARAMETER: _LOCAL
    + "They were added after fully_shard, or lie outside every sharded module. Add them before "
    "fully_shard, or pass them as ignored_params if each rank has its own. Or call "
    "shardsync.replicate(model) to take them in, after turning any DTensor that is replicated over "
    "the data-parallel ranks into a plain parameter: nn.Parameter(p.to_local()).",
    Cause.FSDP_REPLACED: "the optimiser is about to step {}, which replaced a parameter after "
    "fully_shard. FSDP2 has put the old one back, so the new one gets no gradient. Replace it "
    "before fully_shard, or load the new values with load_state_dict.",
    Cause.FSDP_DIRECT_USE: "the loss used the sharded {} outside its module's forward, as with "
    "full_tensor(), so that part of the gradient was not averaged over the ranks. Use the weight "
    "inside the forward of the sharded module, or in a method that is registered with "
    "register_fsdp_forward_method. Only a penalty on the weights alone is right as it is.",
    Cause.FSDP_TENSOR_HOOK: "a hook from register_hook on {} never ran, because FSDP2 gives the "
    "gradient to an unsharded copy of the parameter. Use register_post_accumulate_grad_hook, and "
    "change parameter.grad there.",
    Cause.FSDP_GATHERED: "the optimiser is about to step the shards of {} while the parameters are "
    "still gathered, so the next forward would use the old weights. Call reshard() on each "
    "sharded module before the step, or set_reshard_after_backward(True) before the last backward.",
}
