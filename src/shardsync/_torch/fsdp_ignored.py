"""Which parameters the user has passed to `fully_shard` as `ignored_params`.

FSDP2 keeps no record of them. Afterwards they look just like parameters that were added too late,
of which the user must be warned. So importing this module wraps the one private function that sees
them. The wrapper only takes note, and changes nothing.
"""

import functools
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_init

# By place and not by parameter, because `to_empty` replaces the parameters.
_ignored: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()
_stock = getattr(_fsdp_init, "_adjust_managed_modules", None)
# Whether every ignore list has been seen. That is certain only if this module was imported before
# there was a process group, since nothing can be sharded without one.
complete = _stock is not None and not dist.is_initialized()


def is_ignored(module: nn.Module, name: str) -> bool:
    """Whether `module`'s parameter `name` was passed in `ignored_params`."""
    return name in _ignored.get(module, ())


def note(modules: Iterable[nn.Module], parameters: Collection[nn.Parameter]) -> None:
    """Count `parameters` as ignored, wherever they are registered in `modules`."""
    keys = set(map(id, parameters))
    for module in modules:
        if names := {n for n, p in module.named_parameters(recurse=False) if id(p) in keys}:
            _ignored.setdefault(module, set()).update(names)


def _noting(modules: list[nn.Module], ignored_params: Collection[nn.Parameter]) -> Any:
    assert _stock is not None
    note(modules, ignored_params)
    return _stock(modules, ignored_params)


if _stock is not None:
    _fsdp_init._adjust_managed_modules = functools.wraps(_stock)(_noting)
