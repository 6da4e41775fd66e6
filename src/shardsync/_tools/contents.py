"""Remembering what mutable Python objects hold, so that changes in place can be undone."""

import collections
import contextlib
import dataclasses
import random
import sys
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import nn

from .._torch.tensors import local_of

# The objects of these packages are not the program's own, and are never opened.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "shardsync", "torch", "triton"}
_SCALARS = {type(None), bool, int, float, complex, str, bytes}


class Contents:
    """A snapshot of `roots` and of what can be reached from them, which `restore` puts back.

    It follows lists, tuples, dicts, sets, deques, dataclasses and namespaces, and copies the
    tensors, arrays and random generators in them. It also opens an object of the program's own
    classes, but not a second such object inside that one, which could lead to the whole program.
    It never enters a module or copies a parameter.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._undo: list[Callable[[], object]] = []
        seen: dict[int, object] = {}
        pending = collections.deque((root, True) for root in roots)
        while pending:
            value, may_open = pending.popleft()
            if type(value) in _SCALARS or id(value) in seen:
                continue
            seen[id(value)] = value
            opens = may_open and _is_programs_object(value)
            members = [vars(value)] if opens or _is_record(value) else []
            pending += [(each, may_open and not opens) for each in members + self._keep(value)]

    def restore(self) -> None:
        """Put everything back in place."""
        for undo in self._undo:
            undo()

    def _keep(self, value: Any) -> list[Any]:
        """Remember `value`'s own contents, and return the objects that it holds."""
        if isinstance(value, nn.Module | nn.Parameter):
            return []
        if isinstance(value, torch.Tensor):
            if _has_values(value):
                self._undo.append(_tensor_undo(value))
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and not isinstance(value, numpy.memmap):
                self._undo.append(_array_undo(value))
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(value, dict | list | set | collections.deque | bytearray):
            self._undo.append(_container_undo(value))
            return list(value.values() if isinstance(value, dict) else value)
        elif (undo := _generator_undo(value)) is not None:
            self._undo.append(undo)
        return []


def copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of this rank's part of `tensor`. On the CPU it takes no memory from a GPU."""
    return local_of(tensor).detach().to("cpu", copy=True)


def differs(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether `tensor` no longer matches its copy `values`. A NaN equals a NaN here."""
    now, values = local_of(tensor).detach().cpu().to_dense(), values.to_dense()
    if (now.shape, now.dtype) != (values.shape, values.dtype):
        return True
    return not (torch.equal(now, values) or bool(_equal_or_nan(now, values).all()))


def put_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give `tensor` the values of its copy again, in its own memory unless it has been resized."""
    local = local_of(tensor)
    if (local.shape, local.dtype) == (values.shape, values.dtype):
        local.data.copy_(values)
    else:
        local.data = values.to(local.device, copy=True)


def _equal_or_nan(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _is_record(value: object) -> bool:
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value))
    return is_record and hasattr(value, "__dict__") and not is_shardsyncs(value)


def _is_programs_object(value: object) -> bool:
    if isinstance(value, nn.Module | torch.Tensor | type) or _is_record(value):
        return False
    package = type(value).__module__.partition(".")[0]
    return package not in _LIBRARIES and isinstance(getattr(value, "__dict__", None), dict)


def is_shardsyncs(value: object) -> bool:
    """Whether `value` is an object of one of shardsync's own classes."""
    return type(value).__module__.partition(".")[0] == "shardsync"


def _has_values(tensor: torch.Tensor) -> bool:
    """False for a meta tensor, and for a view of a parameter whose memory FSDP2 has freed."""
    local = local_of(tensor)
    if local.is_meta or local.is_nested or nn.parameter.is_lazy(local):
        return False
    dense = type(local) is torch.Tensor and local.layout is torch.strided
    return not (dense and local.numel() and not local.untyped_storage().nbytes())


def _tensor_undo(tensor: torch.Tensor) -> Callable[[], object]:
    values, had_graph = copy_to_cpu(tensor), tensor.grad_fn is not None

    def undo() -> None:
        if not had_graph and tensor.grad_fn is not None:  # as after `total += loss`
            with contextlib.suppress(RuntimeError):  # a view is detached through its base
                tensor.detach_()
        if _has_values(tensor) and differs(tensor, values):
            put_back(tensor, values)

    return undo


def _array_undo(array: numpy.ndarray) -> Callable[[], object]:
    values = array.copy()

    def undo() -> None:
        if array.tobytes() != values.tobytes():
            if array.shape != values.shape:
                array.resize(values.shape, refcheck=False)
            array[...] = values

    return undo


def _container_undo(container: Any) -> Callable[[], object]:
    def flat() -> list[object]:
        if isinstance(container, dict):
            return [each for pair in container.items() for each in pair]
        return list(container)

    before = flat()

    def undo() -> None:
        now = flat()
        if len(now) == len(before) and all(a is b for a, b in zip(now, before)):
            return
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(before[::2], before[1::2]):
                container[key] = value  # `update` would add to the counts of a Counter
        elif isinstance(container, set):
            container.update(before)
        else:
            container.extend(before)

    return undo


def _generator_undo(generator: Any) -> Callable[[], object] | None:
    """None unless `generator` is a random generator of torch, Python or NumPy."""
    get: Callable[[], Any]
    put: Callable[[Any], object]
    if isinstance(generator, torch.Generator | numpy.random.RandomState):
        get, put = generator.get_state, generator.set_state
    elif type(generator) is random.Random:
        get, put = generator.getstate, generator.setstate
    elif isinstance(generator, numpy.random.Generator):
        bits = generator.bit_generator
        get, put = lambda: bits.state, lambda state: setattr(bits, "state", state)
    else:
        return None
    state: Any = get()
    return lambda: put(state)
