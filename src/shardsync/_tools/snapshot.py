"""What a forward and backward may change in a model and its process, to put it back afterwards."""

import random
from collections.abc import Mapping, Sequence

import numpy
import torch
from torch import nn

from .._torch.modules import buffers_of
from .._torch.tensors import local_of


class Snapshot:
    """Of `parameters`, their gradients, the buffers of `models` and the global generators.

    Modules' plain attributes are kept too, since one may say what a cached buffer holds.
    Copies are kept on the CPU, so that they take nothing from a GPU.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        parameters: Mapping[str, nn.Parameter],
        device: torch.device,
    ) -> None:
        self._weights = {name: (p, _copy(p)) for name, p in parameters.items()}
        self._gradients = [(parameter, parameter.grad) for parameter in parameters.values()]
        self._buffers = [
            (module, name, buffer, None if buffer is None else _copy(buffer))
            for model in models
            for module in model.modules()
            for name, buffer in buffers_of(module).items()
        ]
        self._attributes = {
            module: (_plain_attributes(module), set(buffers_of(module)))
            for model in models
            for module in model.modules()
            if not isinstance(module, nn.parallel.DistributedDataParallel | torch.jit.ScriptModule)
        }
        modules = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
        self._generators = [(module.set_rng_state, module.get_rng_state()) for module in modules]
        self._generators += [
            (random.setstate, random.getstate()),
            (numpy.random.set_state, numpy.random.get_state()),
        ]

    def rewind(self) -> None:
        """Put the buffers and the generators back, and leave no gradients."""
        for parameter, _ in self._gradients:
            parameter.grad = None
        for module, (attributes, buffers) in self._attributes.items():
            for name in {*_plain_attributes(module), *buffers_of(module)} - {*attributes, *buffers}:
                delattr(module, name)
            vars(module).update(attributes)
        for module, name, buffer, values in self._buffers:
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            if buffer is not None and values is not None and _differs(buffer, values):
                _put(buffer, values)
        for put, state in self._generators:
            put(state)

    def changed_weights(self) -> list[str]:
        return [name for name, pair in self._weights.items() if _differs(*pair)]

    def restore(self) -> None:
        self.rewind()
        for name in self.changed_weights():
            _put(*self._weights[name])
        for parameter, gradient in self._gradients:
            parameter.grad = gradient


def _plain_attributes(module: nn.Module) -> dict[str, object]:
    kinds = (type(None), int, float, str, tuple, torch.Tensor, torch.dtype, torch.device)
    return {name: value for name, value in vars(module).items() if isinstance(value, kinds)}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return local_of(tensor).detach().to("cpu", copy=True)


def _differs(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    now, values = local_of(tensor).detach().cpu().to_dense(), values.to_dense()
    if (now.shape, now.dtype) != (values.shape, values.dtype):
        return True
    return not (torch.equal(now, values) or torch.allclose(now, values, 0, 0, equal_nan=True))


def _put(tensor: torch.Tensor, values: torch.Tensor) -> None:
    local = local_of(tensor)
    if (local.shape, local.dtype) == (values.shape, values.dtype):
        local.data.copy_(values)
    else:
        local.data = values.to(local.device, copy=True)
