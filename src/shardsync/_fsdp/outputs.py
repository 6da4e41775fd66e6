"""Finding the tensors in a module's inputs and outputs, inside objects of any type."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .._torch.autograd import node_number

_ATOMS = (type(None), int, float, complex, str, bytes, type, ModuleType, nn.Module, torch.dtype)
_MAX_DEPTH = 8


def _fields(value: Any) -> list[Any]:
    """The values of an object's attributes, slots and closure variables."""
    slots = [name for kind in type(value).__mro__ for name in _names(vars(kind).get("__slots__"))]
    named = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    captured = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    return [*getattr(value, "__dict__", {}).values(), *named, *captured]


def _names(slots: Any) -> list[str]:
    return [slots] if isinstance(slots, str) else list(slots or ())


def walk(value: Any, objects: bool) -> Iterator[tuple[Any, bool]]:
    """Yield each tensor and each other object in `value`, with whether FSDP2 may overlook it.

    FSDP2 is sure to look only inside plain tuples, lists and dicts. This function looks inside
    other objects too, if `objects` is set.
    """
    seen, stack = set(), [(value, False, 0)]
    while stack:
        value, hidden, depth = stack.pop()
        if isinstance(value, torch.Tensor):
            yield value, hidden
            continue
        if isinstance(value, _ATOMS) or id(value) in seen or depth > _MAX_DEPTH:
            continue
        seen.add(id(value))
        if isinstance(value, tuple | list | dict):
            items = value.values() if isinstance(value, dict) else value
            # torch 2.11 opens only the container types that are registered with it.
            hidden = hidden or type(value) not in (tuple, list, dict)
            stack += [(item, hidden, depth + 1) for item in items]
        else:
            yield value, hidden
        if objects and type(value) not in (tuple, list, dict):
            stack += [(field, True, depth + 1) for field in _fields(value)]


def hidden_tensors(output: Any, since: int, owner: str) -> list[torch.Tensor]:
    """Tensors in `output` that FSDP2 may overlook, and so would not reduce a gradient for.

    Only those made from autograd sequence number `since` on count: a cache object also holds
    earlier modules' tensors, and a hook on those would start this module's backward again.
    """
    found = list(walk(output, objects=True))
    tensors = [(item, hidden) for item, hidden in found if isinstance(item, torch.Tensor)]
    if found and not tensors:
        raise TypeError(
            f"{owner} returned a {type(found[0][0]).__name__} with no tensor that shardsync can "
            "find, so its gradients would never be reduced. Return the tensors themselves, or as "
            "attributes of an object."
        )
    fresh = {
        id(tensor): tensor
        for tensor, hidden in tensors
        if hidden and tensor.grad_fn is not None and node_number(tensor.grad_fn) >= since
    }
    return list(fresh.values())
