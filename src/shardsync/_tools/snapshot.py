"""What a forward and backward may change in a model and its process, to put it back afterwards."""

import random
from collections.abc import Mapping, Sequence

import numpy
import torch
from torch import nn

from .._torch.modules import buffers_of
from .contents import Contents, copy_to_cpu, differs, is_shardsyncs, put_back

# Every module has these attributes. They hold its parameters, buffers, children and hooks.
_REGISTRIES = set(vars(nn.Module())) - {"training"}
# Attributes that begin so hold the state of shardsync and of FSDP2, which `compare` itself changes.
_RESERVED = ("_shardsync", "__composable_api")


class Generators:
    """The state of the global random generators of torch, NumPy and Python."""

    def __init__(self, device: torch.device) -> None:
        modules = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
        self._states = [(module.set_rng_state, module.get_rng_state()) for module in modules]
        self._states += [
            (random.setstate, random.getstate()),
            (numpy.random.set_state, numpy.random.get_state()),
        ]

    def rewind(self) -> None:
        """Put every generator back."""
        for put, state in self._states:
            put(state)


class Snapshot:
    """The state of `models`, of their `parameters` and gradients, and of the global generators.

    A model's state is its buffers and its plain attributes, with all that those hold. Copies are
    kept on the CPU, so that they take no memory from a GPU.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        parameters: Mapping[str, nn.Parameter],
        device: torch.device,
    ) -> None:
        modules = [module for model in models for module in model.modules()]
        self._weights = {name: (p, copy_to_cpu(p)) for name, p in parameters.items()}
        self._gradients = [(parameter, parameter.grad) for parameter in parameters.values()]
        self._buffers = [
            (module, name, buffer)
            for module in modules
            for name, buffer in buffers_of(module).items()
        ]
        # For each module, its plain attributes and the names of its buffers.
        self._attributes = {
            module: (_plain_attributes(module), set(buffers_of(module)))
            for module in modules
            if not isinstance(module, nn.parallel.DistributedDataParallel | torch.jit.ScriptModule)
        }
        # A buffer may be a frozen `nn.Parameter`, which `Contents` would pass over.
        buffers = [b.data if isinstance(b, nn.Parameter) else b for _, _, b in self._buffers]
        values = [value for plain, _ in self._attributes.values() for value in plain.values()]
        self._contents = Contents([*buffers, *values])
        self._generators = Generators(device)

    def rewind(self) -> None:
        """Put the buffers, the attributes and the generators back, and leave no gradients."""
        for parameter, _ in self._gradients:
            parameter.grad = None
        for module, (attributes, buffers) in self._attributes.items():
            for name in {*_plain_attributes(module), *buffers_of(module)} - {*attributes, *buffers}:
                delattr(module, name)
            vars(module).update(attributes)
        for module, name, buffer in self._buffers:
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
        self._contents.restore()
        self._generators.rewind()

    def changed_weights(self) -> list[str]:
        """The names of the parameters whose values have changed on this rank."""
        return [name for name, pair in self._weights.items() if differs(*pair)]

    def restore(self) -> None:
        """Rewind, and put the weights and the gradients back too."""
        self.rewind()
        for name in self.changed_weights():
            put_back(*self._weights[name])
        for parameter, gradient in self._gradients:
            parameter.grad = gradient


def _plain_attributes(module: nn.Module) -> dict[str, object]:
    """The attributes that hold the program's own data, and not methods or a library's state."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _REGISTRIES
        and not name.startswith(_RESERVED)
        and not (callable(value) or is_shardsyncs(value))
    }
