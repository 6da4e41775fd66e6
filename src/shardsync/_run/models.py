"""The models that take part in `--compare`, and moving them between stock and the policies.

Unlike the trials of `compare`, this happens in the middle of training. So no gradient is dropped,
and a forward whose backward is still to come stays valid.
"""

import collections
import hashlib
import weakref

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from .._ddp import attached
from .._fsdp import api as sharded
from .._fsdp.root import RootState
from .._plan import marks
from .._plan.axis import Axis
from .._plan.policy import ReducePolicy
from .._tools import switch
from .._tools.attachment import Parts, attach_parts, check_detachable
from .._tools.reducers import names_of
from .._torch import ddp as stock
from .._torch.fsdp_group import groups_of
from .explaining import name_of
from .optimizer_steps import stepped_by

# For each set of ranks that reduce together, by a name for it: how many they are, and a digest of
# something that must be the same on all of them.
Digests = dict[str, tuple[int, str]]


class Models:
    """This rank's models that take turns. All are under `policy`, or under stock if that is None.

    They are held weakly. One whose reduction the script changes by itself is let go.
    """

    def __init__(self, policy: ReducePolicy) -> None:
        self.policy: ReducePolicy | None = policy
        self.device = torch.device("cpu")
        self._models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._changed = ""  # the objection that follows from having let one go

    def add(self, model: nn.Module) -> bool:
        """Let `model` take part, and return True, unless the script has chosen its reduction."""
        if not (switch.has_taken(model) and self._is_as_left(model)):
            return False
        self._models[model] = None
        groups, wrappers, _ = _parts_of(model)
        self.device = groups[0].device if groups else wrappers[0].device  # type: ignore[assignment]
        return True

    def __len__(self) -> int:
        return len(self._models)

    @property
    def warm_up(self) -> int:
        """The steps after a change that are not yet steady. DDP reorders its buckets after one."""
        return 2 if self._parts().wrappers else 1

    def first_stepped_by(self, optimizer: Optimizer) -> int | None:
        """The `id` of the first parameter of these models that `optimizer` steps, if there is one.

        That identifies an optimiser even if the script builds it anew for each step.
        """
        own = {key for model in self._models for key in names_of(model)}
        return next((key for key in stepped_by(optimizer) if key in own), None)

    def settled(self) -> bool:
        """Whether no model is in the middle of an accumulation or a reduction."""
        parts = self._parts()
        try:
            check_detachable(parts)
            for ddp in parts.wrappers:
                attached.check_detachable(ddp)
        except RuntimeError:
            return False
        return not any(
            group.finalized_manually or any(param.holds_gradient() for param in group.params())
            for group in parts.groups
        )

    def objection(self) -> str:
        """Why these models can take no further turn, or an empty string if they can."""
        for model in [each for each in self._models if not self._is_as_left(each)]:
            del self._models[model]
            self._changed = f"the script has changed how {name_of(model)} is reduced"
        groups, wrappers, _ = self._parts()
        if any(map(stock.is_joining, wrappers)):
            return "the job uses DDP's join, so its ranks may run different numbers of steps"
        if any(marks.marked_mesh(p.places) is not None for g in groups for p in g.params()):
            return "stock would ignore mark_partial, and so train wrongly"
        return self._changed

    def can_take(self, policy: ReducePolicy) -> bool:
        """Whether `put_under(policy)` would succeed."""
        groups, wrappers, _ = self._parts()
        try:
            sharded.prepare(groups, policy)
            for ddp in wrappers:
                attached.check_attachable(ddp, policy)
        except (ValueError, RuntimeError):
            return False
        return True

    def names(self) -> Digests:
        """Which models and groups this rank reduces with each set of peers."""
        found = collections.defaultdict(list)
        for model in self._models:
            groups, wrappers, _ = _parts_of(model)
            for ddp in wrappers:
                found[Axis("dp", ddp.process_group, self.device).ranks].append(name_of(model))
            for reducer in filter(None, map(sharded.reducer_of, groups)):
                for axis in reducer.planner.data_axes:
                    found[axis.ranks].append(reducer.group.name)
        return _digests(found)

    def absent(self) -> Digests:
        """Which of FSDP2's gradients this rank has lacked. Stock needs its peers to lack the same.

        It covers the steps since the last change, and is empty under stock, which keeps no record.
        """
        found = collections.defaultdict(list)
        for reducer in filter(None, map(sharded.reducer_of, self._parts().groups)):
            for axis in reducer.planner.data_axes if reducer.absent else ():
                found[axis.ranks] += reducer.absent
        return _digests(found)

    def put_under(self, policy: ReducePolicy | None) -> None:
        """Hand all models to `policy`, or to stock. All ranks must do so at the same place."""
        if policy == self.policy:
            return
        parts = self._parts()
        # FSDP2's groups always go by way of stock, so that one turn's buffers burden no other's.
        for group in parts.groups:
            sharded.remove(group)
        for group in parts.groups:
            RootState.take(group)
        if policy is None:
            for ddp in parts.wrappers:
                attached.detach(ddp)
        else:
            attach_parts(parts, policy)
        self.policy = policy

    def _parts(self) -> Parts:
        found = [_parts_of(model) for model in self._models]
        groups = [group for parts in found for group in parts.groups]
        return Parts(groups, [ddp for parts in found for ddp in parts.wrappers], [])

    def _is_as_left(self, model: nn.Module) -> bool:
        """Whether all of `model` is under `policy`, with no other choice by the script."""
        groups, wrappers, _ = _parts_of(model)
        if self.policy is None:
            chosen = (d in attached.left_to_stock or stock.comm_hook_of(d)[0] for d in wrappers)
            return not any(chosen) and not any(map(sharded.is_decided, groups))
        owners = [*map(sharded.reducer_of, groups), *map(attached.state_of, wrappers)]
        return all(owner is not None and owner.policy == self.policy for owner in owners)


def _parts_of(model: nn.Module) -> Parts:
    """What `enable` takes of `model`."""
    if isinstance(model, DDP):
        return Parts([], [model], [])
    return Parts(groups_of(*model.modules()), [], [])


def _digests(found: dict[tuple[int, ...], list[str]]) -> Digests:
    return {_digest(ranks): (len(ranks), _digest(sorted(names))) for ranks, names in found.items()}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
