"""Noticing models that FSDP1, SimpleFSDP or DeepSpeed reduces, which `enable` cannot take over.

They are recognised by the names of their classes, so none of those packages is imported. FSDP1 and
DeepSpeed wrap the model in a module of their own. SimpleFSDP gives each module that has parameters
a new class, whose name is the old one with "SimpleFSDP" before it.
"""

import re
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._torch.fsdp1 import is_flattened
from .._torch.heap import instances
from .._torch.modules import children_of

_WRAPPERS = {"FullyShardedDataParallel": "FSDP1", "DeepSpeedEngine": "DeepSpeed"}
_SIMPLE = re.compile(r"SimpleFSDP(.+?)(_\d+)?")
_REASON = (
    "{} reduces its gradients by itself, and shardsync serves only FSDP2 and DDP. To use it, "
    "shard the model with torch.distributed.fsdp.fully_shard instead."
)
# The search is slow, and a script may make an optimiser for every parameter or for every step.
_MOST_OPTIMIZERS = 16


class ForeignModels:
    """Looks for such models at each optimiser's first step, until `remove` is called.

    `on_model` is called once for each, with its description and the reason why it is not taken.
    """

    def __init__(self, on_model: Callable[[str, str], None]) -> None:
        self._on_model = on_model
        self._optimizers: set[int] = set()  # the `id` of each live one that has stepped
        self._searches_left = _MOST_OPTIMIZERS
        self._named: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.remove = register_optimizer_step_pre_hook(self._before_step).remove

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if not self._searches_left or id(optimizer) in self._optimizers:
            return
        self._searches_left -= 1
        self._optimizers.add(id(optimizer))
        weakref.finalize(optimizer, self._optimizers.discard, id(optimizer))
        if not _may_be_in_use(optimizer):
            return
        for model, name, library in _find():
            if model not in self._named:
                self._named.add(model)
                self._on_model(f"{name} from {library}", _REASON.format(library))


def _may_be_in_use(optimizer: torch.optim.Optimizer) -> bool:
    """A quick test that spares other programs the search. FSDP1's class always exists."""
    if any(is_flattened(p) for group in optimizer.param_groups for p in group["params"]):
        return True
    classes, pending = set[type](), [nn.Module]
    while pending:
        pending += (new := set(type.__subclasses__(pending.pop())) - classes)
        classes |= new
    names = (kind.__name__ for kind in classes)
    return any(name == "DeepSpeedEngine" or _SIMPLE.fullmatch(name) for name in names)


def _find() -> Iterator[tuple[nn.Module, str, str]]:
    """Each such model in the process, with the name of its own class and of its library. Slow."""
    modules = list(instances(nn.Module))
    inner = {id(child) for module in modules for child in children_of(module).values()}
    for root in (module for module in modules if id(module) not in inner):
        seen, pending = {id(root)}, [root]
        while pending:
            module = pending.pop()
            children = [child for child in children_of(module).values() if child is not None]
            names = [kind.__name__ for kind in type(module).__mro__]
            if library := next(filter(None, map(_WRAPPERS.get, names)), None):
                yield module, _name(children[0] if children else module), library
            elif _SIMPLE.fullmatch(names[0]):
                yield root, _name(root), "SimpleFSDP"
                break
            else:
                pending += [child for child in children if id(child) not in seen]
                seen.update(map(id, children))


def _name(model: nn.Module) -> str:
    """The name that the model's class had before SimpleFSDP replaced it."""
    renamed = _SIMPLE.fullmatch(name := type(model).__name__)
    return renamed[1] if renamed else name
