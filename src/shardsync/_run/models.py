"""The models that take part in `--compare`, and moving them between stock and the policies.

Unlike the trials of `compare`, this happens in the middle of training. So no gradient is dropped,
and a forward whose backward is still to come stays valid.
"""

import collections
import hashlib
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from .._ddp import attached
from .._ddp.reducer import StepState
from .._fsdp import api as sharded
from .._fsdp.root import RootState
from .._plan import marks
from .._plan.axis import Axis
from .._plan.policy import ReducePolicy
from .._tools.attachment import Parts, attach_parts, check_detachable
from .._tools.reducers import ddp_reducers_of, names_of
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

    Args:
        home: The policy that they begin under, and return to.
        scripted: Whether the script has chosen that policy, and not the flags of the command.
    """

    def __init__(self, home: ReducePolicy, scripted: bool) -> None:
        self.home, self.scripted = home, scripted
        self.policy: ReducePolicy | None = home
        self.device = torch.device("cpu")
        self._models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._changed = ""  # the objection that follows from having let one go

    def add(self, model: nn.Module) -> bool:
        """Let `model` take part, and return True, unless any of it has another policy."""
        if not self._is_as_left(model):
            return False
        self._models[model] = None
        groups, wrappers, replicated = _parts_of(model)
        first = [*groups, *wrappers, *(reducer.axis for reducer in replicated)][0]
        self.device = first.device  # type: ignore[attr-defined]
        return True

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    @property
    def warm_up(self) -> int:
        """The steps after a change that are not yet steady. DDP reorders its buckets after one."""
        _, wrappers, replicated = self._parts()
        return 2 if wrappers or replicated else 1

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
        if any(each.state in (StepState.BACKWARD, StepState.FAILED) for each in parts.replicated):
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
        _, wrappers, replicated = self._parts()
        if any(map(stock.is_joining, wrappers)) or any(each.joining for each in replicated):
            return "the job uses Join, so its ranks may run different numbers of steps"
        if any(each.hook_name is not None for each in replicated):
            return "a communication hook does the sending, so no policy would be used"
        return self._changed

    def objection_to_stock(self) -> str:
        """Why stock may take no turn with these models, or an empty string if it may."""
        if self.scripted:
            return "the script sets shardsync up by itself, and may rely on it"
        params = (param for group in self._parts().groups for param in group.params())
        if any(marks.marked_mesh(param.places) is not None for param in params):
            return "stock would ignore mark_partial, and so train wrongly"
        return ""

    def can_take(self, policy: ReducePolicy) -> bool:
        """Whether `put_under(policy)` would succeed."""
        groups, wrappers, replicated = self._parts()
        try:
            sharded.prepare(groups, policy)
            for reducer in replicated:
                reducer.check_policy(policy)
            for ddp in wrappers:
                attached.check_attachable(ddp, policy)
        except (ValueError, RuntimeError):
            return False
        return True

    def names(self) -> Digests:
        """Which models and groups this rank reduces with each set of peers."""
        found = collections.defaultdict(list)
        for model in self._models:
            groups, wrappers, replicated = _parts_of(model)
            for replica in replicated:
                found[replica.axis.ranks].append(name_of(model))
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
        found: dict[tuple[int, ...], list[str]] = collections.defaultdict(list)
        for reducer in filter(None, map(sharded.reducer_of, self._parts().groups)):
            for axis in reducer.planner.data_axes if reducer.absent else ():
                found[axis.ranks] += reducer.absent
        return _digests(found)

    def put_under(self, policy: ReducePolicy | None) -> None:
        """Hand all models to `policy`, or to stock. All ranks must do so at the same place."""
        if policy == self.policy:
            return
        parts = self._parts()
        for reducer in filter(None, map(sharded.reducer_of, parts.groups)):
            reducer.wait()
        for group in parts.groups:
            if policy is None:
                sharded.remove(group)
        for group in parts.groups:
            RootState.take(group)  # so that one turn's buffers burden no other's
        if policy is None:
            for ddp in parts.wrappers:
                attached.detach(ddp)
        else:
            for ddp in parts.wrappers:
                stock.free_old_reducers(ddp)
            attach_parts(parts, policy)
        self.policy = policy

    def _parts(self) -> Parts:
        by_kind = zip(Parts([], [], []), *map(_parts_of, self._models))
        return Parts(*([part for parts in kind for part in parts] for kind in by_kind))

    def _is_as_left(self, model: nn.Module) -> bool:
        """Whether all of `model` is under `policy`, with no other choice by the script."""
        groups, wrappers, _ = _parts_of(model)
        if self.policy is None:
            chosen = (d in attached.left_to_stock or stock.comm_hook_of(d)[0] for d in wrappers)
            return not any(chosen) and not any(map(sharded.is_decided, groups))
        return policy_of(model) == self.policy


def policy_of(model: nn.Module) -> ReducePolicy | None:
    """The policy that all of `model` is under, or None if there is no such policy."""
    groups, wrappers, replicated = _parts_of(model)
    owners = [*map(sharded.reducer_of, groups), *map(attached.state_of, wrappers), *replicated]
    policies = {None if owner is None else owner.policy for owner in owners}
    return policies.pop() if len(policies) == 1 else None


def _parts_of(model: nn.Module) -> Parts:
    """What takes turns in `model`. The replicated rest of a sharded model stays as it is."""
    if isinstance(model, DDP):
        return Parts([], [model], [])
    if groups := groups_of(*model.modules()):
        return Parts(groups, [], [])
    return Parts([], [], [each for each in ddp_reducers_of(model) if each.model is model])


def _digests(found: dict[tuple[int, ...], list[str]]) -> Digests:
    return {_digest(ranks): (len(ranks), _digest(sorted(names))) for ranks, names in found.items()}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
