"""What can be wrong with an FSDP group's gradients when an optimiser is about to step."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._reduce.causes import Cause
from .._reduce.guard import Faults, Watcher
from .._torch import autograd, fsdp_ignored
from .._torch.fsdp_group import ParamGroup, groups_of
from .._torch.fsdp_param import ShardedParam
from .._torch.modules import parameters_of
from .reducer import FSDPReducer


class GroupWatcher(Watcher):
    """Checks the sharded parameters of `group` before a step.

    `reducer` is a function, because a change of policy replaces the group's reducer.
    """

    def __init__(
        self,
        group: ParamGroup,
        check_finished: Callable[[Sequence[ShardedParam]], None],
        reducer: Callable[[], FSDPReducer],
    ) -> None:
        super().__init__()
        self._group, self._check_finished, self._reducer = group, check_finished, reducer
        self._params = reducer().params
        self._alone = math.prod(axis.size for axis in reducer().planner.data_axes) == 1
        self._places = [(parameters_of(p.places[0][0]), p.places[0][1], p) for p in self._params]
        self._outer: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # see `watch_also`
        self._by_id: dict[int, ShardedParam] = {}  # by the `id` of each hooked sharded parameter
        self._handles: list[RemovableHandle] = []
        # The `id`s of the sharded parameters to which autograd itself has given a gradient.
        self._used_directly: set[int] = set()
        # The parameters that the user has assigned after sharding, by name. FSDP2 puts its own back
        # at the next forward, so these get no gradient.
        self._displaced: dict[str, nn.Parameter] = {}
        self._note_unknown_ignore_lists(group.modules)

    def watch_also(self, model: nn.Module) -> None:
        """Look for strays in all of `model`, which holds this group."""
        if model not in self._outer:
            self._outer.add(model)
            self._note_unknown_ignore_lists([model])
            self.start()

    def stop(self) -> None:
        super().stop()
        self._unhook()

    def prepare(self) -> None:
        """Hook the parameters, unless that is done. Until a forward, they may be meta tensors."""
        if not self._by_id:
            self._hook()
            self.warned = self._reducer().root.warned
            # A root without parameters of its own has no group, and so no watcher to search it.
            if not groups_of(*self._group.root_modules):
                for root in self._group.root_modules:
                    self.watch_also(root)

    def before_forward(self) -> None:
        """Notice a parameter that was replaced, before FSDP2 puts the old one back."""
        self.prepare()
        if self._group.sharded:
            for cells, name, param in self._places:
                found = cells.get(name)
                if found is not param.parameter and isinstance(found, nn.Parameter):
                    self._displaced[param.name] = found
                    self.start()

    def before_reduction(self) -> None:
        """Forget a direct use whose gradient `zero_grad` has dropped since."""
        if self._used_directly:
            dropped = [k for k, param in self._by_id.items() if param.parameter.grad is None]
            self._used_directly.difference_update(dropped)

    def models(self) -> Sequence[nn.Module]:
        return [*self._outer, *self._group.modules]

    def parameters(self) -> Sequence[nn.Parameter]:
        if self._by_id:
            self._hook()  # a cast or a checkpoint may have replaced them
        return [*(param.parameter for param in self._params), *self._displaced.values()]

    def names(self) -> dict[int, str]:
        root = self._group.root_modules
        models = [*self._group.modules, *root, *self._outer]  # the outermost gives the full name
        names = {id(p): name for model in models for name, p in model.named_parameters()}
        names |= {id(param.parameter): param.name for param in self._params}
        return names | {id(parameter): name for name, parameter in self._displaced.items()}

    def check_finished(self, stepped: Sequence[nn.Parameter]) -> None:
        by_id = self._by_id
        self._check_finished([by_id[key] for key in map(id, stepped) if key in by_id])
        if self._group.finalized_manually and self._reducer().writer.stepper is None:
            raise RuntimeError(
                f"the gradients of {self._group.name} are not ready, because manual backward "
                "finalization is on. Call finalize_backward() on the root module before the "
                "optimiser steps, and wait() on its handle if it returns one."
            )

    def faults(self, stepped: Sequence[nn.Parameter]) -> Faults:
        if self._alone:
            return
        if self._displaced:
            displaced = set(map(id, self._displaced.values()))
            yield Cause.FSDP_REPLACED, [p for p in stepped if id(p) in displaced]
        if self._used_directly:
            direct = [p for p in stepped if id(p) in self._used_directly]
            self._used_directly.difference_update(id(p) for p in direct if p.grad is None)
            yield Cause.FSDP_DIRECT_USE, [p for p in direct if p.grad is not None]
        own = bool(self._by_id)  # the number of hooks that are this watcher's
        hooked = [p for p in stepped if len(autograd.gradient_hooks(p)) > own]
        yield Cause.FSDP_TENSOR_HOOK, [p for p in hooked if p.grad is not None]
        if autograd.in_backward():
            return  # a hook is stepping what has just been reduced
        reducer = self._reducer()
        if reducer.accumulating or reducer.held is not None:
            yield Cause.NOT_SYNCED, [p for p in stepped if p.requires_grad]
        elif not self._group.sharded:
            yield Cause.FSDP_GATHERED, [p for p in stepped if p.grad is not None]

    def stray_faults(self, strays: Sequence[nn.Parameter]) -> Faults:
        return [] if self._alone else [(Cause.FSDP_LATE_PARAMETER, strays)]

    def _hook(self) -> None:
        """Hook the sharded parameters, to notice a loss that uses one directly.

        FSDP2 gives autograd only unsharded copies, so these hooks never run in a usual step.
        """
        self._unhook()
        for param in self._params:
            parameter = param.parameter
            self._by_id[id(parameter)] = param
            with autograd.as_trainable(parameter) as possible:
                if possible:
                    note = functools.partial(_note_use, self._used_directly, id(parameter))
                    self._handles.append(autograd.hook_gradient(parameter, note))

    def _unhook(self) -> None:
        self._by_id = {}
        while self._handles:
            self._handles.pop().remove()

    def _note_unknown_ignore_lists(self, models: Sequence[nn.Module]) -> None:
        """If shardsync was imported late, whatever is not sharded by now may have been ignored."""
        for model in () if fsdp_ignored.complete else models:
            fsdp_ignored.note(model.modules(), list(model.parameters()))


@autograd.never_compiled
def _note_use(used: set[int], key: int, gradient: torch.Tensor) -> None:
    used.add(key)
