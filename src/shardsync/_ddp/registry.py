"""Listing a replicated model's parameters and buffers, and noticing when the user changes them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from .._plan import marks
from .._torch.fsdp_group import groups_of
from .._torch.modules import (
    buffers_of,
    children_of,
    ignored_by_ddp,
    in_functional_call,
    parameters_of,
)
from .._torch.tensors import identities, local_of

OWNER = "_shardsync_replica"  # the attribute under which each module holds its reducer


class ParamInfo(NamedTuple):
    """A parameter, its name, and every module and name under which it is registered."""

    name: str
    parameter: nn.Parameter
    places: list[tuple[nn.Module, str]]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its gradient."""
        return self.parameter.grad_dtype or self.parameter.dtype

    @property
    def sparse(self) -> bool:
        """Whether its gradient is sparse. Its modules decide, as a rank may have no gradient."""
        kinds = (nn.Embedding, nn.EmbeddingBag)
        tables = all(isinstance(module, kinds) and module.sparse for module, _ in self.places)
        return tables and type(self.parameter) is nn.Parameter

    def describe(self) -> str:
        """A line with everything about the parameter that must be equal on all ranks."""
        parameter = self.parameter
        return (
            f"{self.name} (shape {tuple(parameter.shape)}, strides {parameter.stride()}, "
            f"{self.dtype}, placed {getattr(parameter, 'placements', 'plainly')}, "
            f"sparse={self.sparse}, marked={marks.marked_mesh(self.places) is not None})"
        )

    def check_materialised(self, device: torch.device) -> None:
        """Raise a ValueError unless the parameter is initialised and on `device`."""
        if nn.parameter.is_lazy(self.parameter):
            raise ValueError(
                f"{self.name} is uninitialised. Run one forward before shardsync.replicate."
            )
        if local_of(self.parameter).device != device:
            raise ValueError(
                f"{self.name} is on {self.parameter.device}, but the ranks reduce on {device}. "
                "Move the whole model there (from the meta device, with to_empty) before "
                "shardsync.replicate."
            )


class ParamRegistry:
    """The parameters that the reducer `owner` is to reduce in `model`, as they are now.

    It leaves out those of FSDP2, those of another `replicate` call, and those on DDP's ignore list.
    """

    def __init__(self, model: nn.Module, owner: object) -> None:
        groups, everything = groups_of(*model.modules()), list(model.modules())
        self.sharded = {place for group in groups for p in group.params() for place in p.places}
        self._ignored = ignored_by_ddp(model)
        self._children = [children for module in everything if (children := children_of(module))]
        self._registries = [r for m in everything for r in (parameters_of(m), children_of(m))]
        self.modules = {
            f"{prefix}." if prefix else "": module
            for prefix, module in model.named_modules()
            if vars(module).get(OWNER) is owner or not vars(module).get(OWNER)
        }
        found: dict[int, ParamInfo] = {}
        # Each place that holds a parameter, as a module's own dict and the key in it.
        self._cells = []
        for prefix, module in self.modules.items():
            for name, parameter in (cells := parameters_of(module)).items():
                if (module, name) not in self.sharded and prefix + name not in self._ignored:
                    self._cells.append((cells, name))
                    if parameter is not None:
                        info = found.setdefault(
                            id(parameter), ParamInfo(prefix + name, parameter, [])
                        )
                        info.places.append((module, name))
        self.infos = list(found.values())
        self.parameters = [info.parameter for info in self.infos]
        self.index = {key: index for index, key in enumerate(found)}  # by a parameter's `id`
        self.marks = marks.MarkedPlaces([info.places for info in self.infos])
        self._buffers = [(prefix, buffers_of(module)) for prefix, module in self.modules.items()]
        self._identity = self._identify()
        # What `_identify` gave inside the last `functional_call`.
        self._swapped_in: object = None
        # `swap_tensors` keeps a parameter's `id` but exchanges its `__dict__`, so that identifies
        # it. Holding the dicts keeps their ids from being reused.
        self._attributes = {id(vars(p)): vars(p) for p in self.parameters}

    def unregistered(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        """Those of `parameters` that are new, or that `swap_tensors` has replaced in place."""
        return [p for p in parameters if id(vars(p)) not in self._attributes]

    def stale(self) -> bool:
        """Whether a module or parameter was added, removed or replaced since this list was made."""
        return self._identify() != self._identity

    def needs_adopting(self) -> bool:
        """Whether the model has changed for good, so that its parameters must be listed again.

        `torch.func.functional_call` also replaces parameters, but only for one call.
        """
        if (identity := self._identify()) == self._identity or identity == self._swapped_in:
            return False
        found = [cells.get(name) for cells, name in self._cells]
        if any(each is not None and not isinstance(each, nn.Parameter) for each in found):
            return False  # only `functional_call` can put a plain tensor there
        if in_functional_call():
            self._swapped_in = identity  # so that the stack is not searched at every step
            return False
        return True

    def properties(self) -> list[object]:
        """The dtypes, sizes, strides, device and marks, for the planner to compare at each round.

        The buckets depend on these, and they can change while the parameters stay the same objects.
        """
        parameters = self.parameters
        # Lists of plain values: a tuple for each parameter would keep the garbage collector busy.
        return [
            [p.grad_dtype or p.dtype for p in parameters],
            [p.numel() for p in parameters],
            [p.is_contiguous() or p.stride() for p in parameters],
            [p.device for p in parameters[:1]],
            self.marks.current(),
        ]

    def buffers(self) -> dict[str, torch.Tensor]:
        """The module buffers by name. One that several modules share is listed once."""
        found = {
            id(buffer): (prefix + name, buffer)
            for prefix, buffers in self._buffers
            if buffers
            for name, buffer in buffers.items()
            if buffer is not None and prefix + name not in self._ignored
        }
        return dict(found.values())

    def _identify(self) -> object:
        """A value that changes whenever a module or parameter is added, removed or replaced."""
        return (
            identities([cells.get(name) for cells, name in self._cells]),
            list(map(len, self._registries)),
            [child for children in self._children for child in children.values()],
        )
