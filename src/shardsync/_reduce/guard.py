"""The check before every optimiser's step: is each gradient that it will apply the reduced one?

Each front end has a `Watcher`, which knows what has happened to its parameters since their last
reduction. The guard keeps an index from parameters to watchers, and asks only about those that are
being stepped. A parameter that lies in a watched model, but belongs to no watcher, is a stray:
nothing reduces it at all. The check communicates nothing, and reads no tensor's values.
"""

import abc
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._torch.autograd import in_backward
from .causes import Cause
from .exempt import exempt_parameters
from .warning import warn

Faults = Iterable[tuple[Cause, Sequence[nn.Parameter]]]


class Watcher(abc.ABC):
    """Knows whether the gradients of some parameters have been reduced.

    Each front end has a subclass. The guard asks it from `start` until `stop`, or until it is
    collected.
    """

    def __init__(self) -> None:
        self.warned: set[Cause] = set()

    @abc.abstractmethod
    def models(self) -> Sequence[nn.Module]:
        """The modules in which to look for strays and for names."""

    @abc.abstractmethod
    def parameters(self) -> Sequence[nn.Parameter]:
        """The parameters that it watches. The guard calls this only when it rebuilds its index."""

    @abc.abstractmethod
    def check_finished(self, stepped: Sequence[nn.Parameter]) -> None:
        """Raise if the last backward through the `stepped` parameters failed, or has not ended."""

    @abc.abstractmethod
    def faults(self, stepped: Sequence[nn.Parameter]) -> Faults:
        """Each cause, with those of `stepped` that it affects. It must take linear time."""

    @abc.abstractmethod
    def stray_faults(self, strays: Sequence[nn.Parameter]) -> Faults:
        """Like `faults`, for strays: parameters in its models that no watcher has."""

    def names(self) -> dict[int, str]:
        """Names for the parameters in a message, by their `id`."""
        return {id(p): name for model in self.models() for name, p in model.named_parameters()}

    def start(self) -> None:
        """Register with the guard. Call it again whenever `parameters` or `models` has changed."""
        _guard().add(self)

    def stop(self) -> None:
        """Undo `start`."""
        _guard().remove(self)


# A parameter's key is the `id` of its attributes. Unlike its own `id`, that changes if
# `swap_tensors` replaces the parameter in place, which also disconnects its hooks.
_Key = int
# A parameter's watcher, whether it is a stray, and its `__dict__`. Holding that keeps its `id`,
# which is the key, from being reused.
_Entry = tuple["weakref.ref[Watcher]", bool, object]
# The parameters that were looked for and are in no watched model, and whether each had a gradient
# then. One that had none is looked for again when it gets one, since it may have been added since.
_Foreign = dict[_Key, bool]


class _Guard:
    """The process's watchers, and the index of their parameters."""

    def __init__(self) -> None:
        self._watchers: weakref.WeakKeyDictionary[Watcher, None] = weakref.WeakKeyDictionary()
        self._index: dict[_Key, _Entry] = {}
        # By the `id` of each live optimiser, since one that defines `__eq__` cannot be a key.
        self._foreign: dict[int, _Foreign] = {}

    def add(self, watcher: Watcher) -> None:
        self._watchers[watcher] = None
        self._forget()

    def remove(self, watcher: Watcher) -> None:
        self._watchers.pop(watcher, None)
        self._forget()

    def before_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Check the gradients before any optimiser's step.

        If the step has a closure, that runs the backward. It is then wrapped, so that the check
        follows it.
        """
        if not self._watchers:
            return None
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": self._checked(optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._checked(optimizer, args[1]), *args[2:]), kwargs
        self._check(optimizer)
        return None

    def faults(
        self, parameters: Sequence[nn.Parameter], foreign: _Foreign
    ) -> Iterator[tuple[Cause, Watcher, Sequence[nn.Parameter]]]:
        """Each fault among `parameters`, as its cause, its watcher and the affected parameters.

        `foreign` holds the keys of parameters that are in no watched model. This call adds to it,
        so that they cause no further search.
        """
        for (watcher, stray), own in self._by_watcher(parameters, foreign).items():
            if stray:
                own = [parameter for parameter in own if parameter.grad is not None]
            elif not in_backward():
                watcher.check_finished(own)
            faults = (watcher.stray_faults if stray else watcher.faults)(own) if own else ()
            yield from ((cause, watcher, found) for cause, found in faults if found)

    def _checked(self, optimizer: torch.optim.Optimizer, closure: Callable[..., Any]) -> Any:
        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            torch.compiler.disable(self._check)(optimizer)
            return loss

        return functools.update_wrapper(checked, closure)

    def _check(self, optimizer: torch.optim.Optimizer) -> None:
        stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        found: dict[Cause, dict[Watcher, Sequence[nn.Parameter]]] = {}
        foreign = self._foreign.get(id(optimizer), {})
        for cause, watcher, own in self.faults(stepped, foreign):
            if cause not in watcher.warned:
                found.setdefault(cause, {})[watcher] = own
        if foreign and id(optimizer) not in self._foreign:
            self._foreign[id(optimizer)] = foreign
            weakref.finalize(optimizer, self._foreign.pop, id(optimizer), None)
        for cause, by_watcher in found.items():
            warn(_message(cause, by_watcher.items()))
            # Only now, so that a warning that is raised as an error stops every later step too.
            for watcher in by_watcher:
                watcher.warned.add(cause)

    def _by_watcher(
        self, parameters: Sequence[nn.Parameter], foreign: _Foreign
    ) -> dict[tuple[Watcher, bool], list[nn.Parameter]]:
        """Group `parameters` by their watcher, and by whether they are strays.

        If one is unknown, or its watcher has gone, the index is rebuilt and a second try is made.
        """
        for last_try in (False, True):
            index, unknown = self._index, _Foreign()
            grouped: dict[tuple[weakref.ref[Watcher], bool], list[nn.Parameter]] = {}
            previous, own = None, list[nn.Parameter]()
            for parameter in parameters:
                if (entry := index.get(key := id(parameter.__dict__))) is None:
                    if key not in foreign or (not foreign[key] and parameter.grad is not None):
                        unknown[key] = parameter.grad is not None
                    continue
                # Neighbours usually have the same watcher, which saves a look-up.
                if previous is None or entry[0] is not previous[0] or entry[1] != previous[1]:
                    previous, own = entry, grouped.setdefault(entry[:2], [])
                own.append(parameter)
            live = {(w, stray): own for (ref, stray), own in grouped.items() if (w := ref())}
            if last_try or not (unknown or len(live) < len(grouped)):
                break
            self._scan()
        foreign.update(unknown)
        return live

    def _scan(self) -> None:
        """Rebuild the index. That is needed only when an optimiser has an unknown parameter."""
        watchers, index = list(self._watchers), dict[_Key, _Entry]()
        for watcher in watchers:
            reference = weakref.ref(watcher)
            index.update((id(vars(p)), (reference, False, vars(p))) for p in watcher.parameters())
        for model, watcher in {m: each for each in watchers for m in each.models()}.items():
            if unowned := [p for p in model.parameters() if id(vars(p)) not in index]:
                exempt, reference = exempt_parameters(model), weakref.ref(watcher)
                strays = [parameter for parameter in unowned if id(parameter) not in exempt]
                index.update((id(vars(p)), (reference, True, vars(p))) for p in strays)
        self._index = index

    def _forget(self) -> None:
        self._index = {}
        for foreign in list(self._foreign.values()):
            foreign.clear()


@functools.cache
def _guard() -> _Guard:
    """The process's one guard. The first call hooks it into all optimisers."""
    guard = _Guard()
    register_optimizer_step_pre_hook(torch.compiler.disable(guard.before_step))
    return guard


def _message(cause: Cause, found: Iterable[tuple[Watcher, Sequence[nn.Parameter]]]) -> str:
    labels = []
    for watcher, parameters in found:
        names = watcher.names()
        labels += [names.get(id(parameter), "a parameter") for parameter in parameters]
    return cause.message(labels)


def first_fault(parameters: Sequence[nn.Parameter], causes: Collection[Cause]) -> str | None:
    """The message for the first fault of these gradients that has one of `causes`, if any does."""
    faults = (each for each in _guard().faults(parameters, {}) if each[0] in causes)
    return next((_message(cause, [(watcher, own)]) for cause, watcher, own in faults), None)
