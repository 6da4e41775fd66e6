"""Which parameters a replicated model has now. Users change models after wrapping them."""

import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import stateless

from .._core import marks
from .._core.entry import local_of
from .._fsdp import seam
from .member import gradient_dtype

OWNER = "_shardsync_replica"


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has swapped other tensors in for one call. Slow."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals is vars(stateless) for frame in frames)


class Found(NamedTuple):
    name: str
    parameter: nn.Parameter
    places: list[tuple[nn.Module, str]]

    @property
    def sparse(self) -> bool:
        """From the modules, which all ranks share, and not from a gradient, which one may lack."""
        kinds = (nn.Embedding, nn.EmbeddingBag)
        return all(isinstance(module, kinds) and module.sparse for module, _ in self.places)


class Roster:
    """The parameters that neither FSDP2 nor another `replicate` call has taken."""

    def __init__(self, model: nn.Module, owner: Any) -> None:
        sharded = {
            place
            for group in seam.groups_of(*model.modules())
            for param in group.params()
            for place in param.places
        }
        everything = list(model.modules())
        self._children = [module._modules for module in everything if module._modules]
        self._registries = [r for m in everything for r in (m._parameters, m._buffers, m._modules)]
        self.modules = {
            prefix: module
            for prefix, module in model.named_modules()
            if vars(module).get(OWNER) is owner or not vars(module).get(OWNER)
        }
        found: dict[int, Found] = {}
        self._cells = []
        for prefix, module in self.modules.items():
            for name, parameter in module._parameters.items():
                if (module, name) in sharded:
                    continue
                self._cells.append((module._parameters, name))
                if parameter is not None:
                    full = f"{prefix}.{name}" if prefix else name
                    found.setdefault(id(parameter), Found(full, parameter, []))
                    found[id(parameter)].places.append((module, name))
        self.found = list(found.values())
        self._parameters = [item.parameter for item in self.found]
        self._with_buffers = [m for m in self.modules.values() if m._buffers]
        self._identity = self._identify()
        self._attributes = {id(vars(p)): vars(p) for p in self._parameters}  # keeps the ids taken

    def strangers(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        """Those of `parameters` that were not found, or have been swapped since."""
        return [p for p in parameters if id(p.__dict__) not in self._attributes]

    def stale(self) -> bool:
        """Whether a module or parameter was added, removed or replaced. Quick."""
        return self._identify() != self._identity

    def _identify(self) -> Any:
        # `torch.utils.swap_tensors` keeps the parameter object, but swaps its `__dict__`.
        return (
            [id(getattr(cells.get(name), "__dict__", None)) for cells, name in self._cells],
            list(map(len, self._registries)),
            [child for children in self._children for child in children.values()],
        )

    def properties(self) -> list[Any]:
        """What a plan depends on, and can change while the parameter stays the same object."""
        parameters = self._parameters
        # Lists of plain values: a tuple for each parameter would keep the garbage collector busy.
        return [
            [p.requires_grad for p in parameters],
            [p.grad_dtype or p.dtype for p in parameters],
            [p.numel() for p in parameters],
            [p.is_contiguous() or p.stride() for p in parameters],
            [p.device for p in parameters[:1]],
        ]

    def buffers(self) -> list[torch.Tensor]:
        found = (buffer for module in self._with_buffers for buffer in module._buffers.values())
        return list({id(buffer): buffer for buffer in found if buffer is not None}.values())

    def buffer_names(self) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, module in self.modules.items()
            for name, buffer in module.named_buffers(recurse=False)
        }


def describe(item: Found) -> str:
    parameter = item.parameter
    return (
        f"{item.name} (shape {tuple(parameter.shape)}, strides {parameter.stride()}, "
        f"{gradient_dtype(parameter)}, placed {getattr(parameter, 'placements', 'plainly')}, "
        f"requires_grad={parameter.requires_grad}, sparse={item.sparse}, "
        f"marked={marks.marked_mesh(item.places) is not None})"
    )


def check_materialised(name: str, parameter: nn.Parameter, device: torch.device) -> None:
    if nn.parameter.is_lazy(parameter):
        raise ValueError(f"{name} is uninitialised. Run one forward before shardsync.replicate.")
    if local_of(parameter).device != device:
        raise ValueError(
            f"{name} is on {parameter.device}, but the ranks reduce on {device}. Move the whole "
            "model there (from the meta device, with to_empty) before shardsync.replicate."
        )
