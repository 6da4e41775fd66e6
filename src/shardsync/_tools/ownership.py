"""Who holds what: for each of this rank's parameters, the ranks that hold its shards or its copies.

It follows from this rank's own model and meshes, so a change on one rank needs no communication.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .._ddp.registry import OWNER
from .._plan import marks
from .._plan.axis import axis_name
from .._torch.ddp import ddp_around
from .._torch.fsdp_group import groups_of
from .._torch.modules import ignored_by_ddp, parameters_of
from .._torch.tensors import root_mesh
from .reducers import ddp_reducers_of, names_of

# For modules or parameters, the ranks that hold copies of them. None is this rank alone.
ReplicatedOver = Mapping[nn.Module | nn.Parameter, DeviceMesh | None]


class Line(NamedTuple):
    """The global ranks that lie on one mesh axis together with this rank."""

    name: str
    ranks: tuple[int, ...]


class Holding(NamedTuple):
    """This rank's part of one parameter."""

    name: str
    parameter: nn.Parameter
    shards: int  # how many different pieces there are
    shard: int  # which of them this rank holds
    span: tuple[Line, ...]  # the axes over which the pieces and their copies lie
    reduced_over: tuple[Line, ...]  # those of them on which something keeps the copies equal
    stated: bool  # whether `replicated_over` names it, so that no rank outside `span` has a copy
    data: tuple[Line, ...]  # the data-parallel axes, over which its gradient is averaged
    data_shards: int  # into how many pieces FSDP2 has cut it


class Ownership:
    """Works out how each parameter of `models` is spread over the ranks.

    `holdings` has one entry for each parameter. `lines` lists every mesh axis that any of them
    uses.
    """

    def __init__(self, models: Sequence[nn.Module], replicated_over: ReplicatedOver | None) -> None:
        parameters: dict[int, tuple[str, nn.Parameter]] = {}
        # By a parameter's `id`: the axes on which FSDP2, DDP or `replicate` reduces it, and those
        # on which `mark_partial` has it summed.
        self._data, self._marked = dict[int, list[Line]](), dict[int, list[Line]]()
        self._data_shards: dict[int, int] = {}
        self._ignored: set[int] = set()  # the `id` of each parameter on an ignore list
        self.meshes: dict[DeviceMesh, None] = {}
        for model in models:
            parameters |= self._read(model)
        own = {
            key: self._lines(getattr(p, "device_mesh", None)) for key, (_, p) in parameters.items()
        }
        data = {line: None for lines in self._data.values() for line in lines}
        others = [line for lines in (*own.values(), *self._marked.values()) for line in lines]
        # A TP axis counts even if no parameter is sharded over it.
        others += [
            line
            for mesh in list(self.meshes)
            for line in _lines(root_mesh(mesh))
            if line.name == "tp"
        ]
        self.lines = tuple(dict.fromkeys([*data, *others]))
        # Ranks on these see the same data, so what is not sharded over one is equal along it.
        model_parallel = [
            line for line in self.lines if all(len({*line.ranks} & {*d.ranks}) == 1 for d in data)
        ]
        stated, self.holdings = _by_parameter(replicated_over or {}, parameters), []
        for key, (name, parameter) in parameters.items():
            reduced = (*own[key], *self._data.get(key, ()), *self._marked.get(key, ()))
            # If nothing known reduces it, assume that the user keeps it equal on all axes.
            span: Iterable[Line] = self.lines
            if key in stated:
                span = reduced = (*reduced, *self._lines(stated[key]))
            elif key in self._data or key in self._ignored:
                span = (*reduced, *model_parallel)
            span = tuple(dict.fromkeys(span))
            self.holdings.append(
                Holding(
                    name, parameter, *_shard(parameter), span, reduced, key in stated,
                    tuple(self._data.get(key, ())), self._data_shards.get(key, 1),
                )
            )  # fmt: skip

    def _read(self, model: nn.Module) -> dict[int, tuple[str, nn.Parameter]]:
        """Note what reduces each of `model`'s parameters, and return them with their names by `id`.

        Under FSDP2 these are the sharded parameters, which an optimiser sees.
        """
        names, sharded, found = names_of(model), {}, {}
        for group in groups_of(*model.modules()):
            axes = filter(None, map(group.data_group, ("shard", "replicate")))
            lines = [_line(axis_name(mesh, dim, "dp"), each) for mesh, dim, each in axes]
            shards = 1 if group.data_group("shard") is None else len(lines[0].ranks)
            for param in group.params():
                self._data_shards[id(param.parameter)] = shards
                sharded.update(dict.fromkeys(param.places, param.parameter))
                self._data[id(param.parameter)] = lines
        for reducer in ddp_reducers_of(model):
            self._lines(reducer.mesh)
            self._reduces(
                reducer.model, reducer.parameters(), Line(reducer.axis.name, reducer.axis.ranks)
            )
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                self._read_ddp(module)
            for name, parameter in module.named_parameters(recurse=False):
                parameter = sharded.get((module, name), parameter)
                found[id(parameter)] = names[id(parameter)], parameter
                if (mesh := marks.marked_mesh([(module, name)])) is not None:
                    self._marked[id(parameter)] = self._lines(mesh)
        # `model` may be the module inside a DDP, which it has no reference to. The search is slow.
        if self._data.keys().isdisjoint(found) and (ddp := ddp_around(model)) is not None:
            self._read_ddp(ddp)
        return found

    def _read_ddp(self, ddp: DistributedDataParallel) -> None:
        if (mesh := getattr(ddp, "device_mesh", None)) is not None:
            self.meshes[mesh] = None
        self._reduces(ddp.module, ddp.parameters(), _line("DDP", ddp.process_group))

    def _reduces(self, model: nn.Module, parameters: Iterable[nn.Parameter], line: Line) -> None:
        """Note that `parameters` are reduced over `line`, but for those that `model` ignores."""
        names = ignored_by_ddp(model)
        # Stock DDP's reducer looks up a root's own parameter with a dot before its name.
        root = "." if line.name == "DDP" else ""
        named = [(name if "." in name else root + name, p) for name, p in model.named_parameters()]
        ignored = {id(parameter) for name, parameter in named if name in names}
        self._ignored |= ignored
        for parameter in parameters:
            if id(parameter) not in ignored:
                self._data[id(parameter)] = [*self._data.get(id(parameter), ()), line]

    def _lines(self, mesh: DeviceMesh | None) -> list[Line]:
        if mesh is None:
            return []
        self.meshes[mesh] = None
        return _lines(mesh)


def fingerprint(models: Sequence[nn.Module]) -> list[object]:
    """A value that is quick to make, and changes whenever the `Ownership` of `models` may have."""
    modules = [module for model in models for module in model.modules()]
    found: list[object] = [id(p) for module in modules for p in parameters_of(module).values()]
    return [*found, *(id(vars(module).get(OWNER)) for module in modules), marks.version]


def pipeline_axes(meshes: Iterable[DeviceMesh]) -> list[Line]:
    """The axes named `pp` of the meshes that `meshes` were cut from."""
    roots = dict.fromkeys(map(root_mesh, meshes))
    named = [root for root in roots if "pp" in (root.mesh_dim_names or ())]
    return sorted({_line("pp", root.get_group("pp")) for root in named})


def _line(name: str, group: dist.ProcessGroup) -> Line:
    return Line(name, tuple(dist.get_process_group_ranks(group)))


def _lines(mesh: DeviceMesh) -> list[Line]:
    dims = [dim for dim in range(mesh.ndim) if mesh.size(dim) > 1]
    return [_line(axis_name(mesh, dim, f"dimension {dim}"), mesh.get_group(dim)) for dim in dims]


def _shard(parameter: torch.Tensor) -> tuple[int, int]:
    """How many different pieces `parameter` has, and which of them this rank holds."""
    count, index = 1, 0
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        for placement, size, at in zip(
            parameter.placements, mesh.shape, mesh.get_coordinate() or ()
        ):
            if not placement.is_replicate():
                count, index = count * size, index * size + at
    return count, index


def _by_parameter(stated: ReplicatedOver, known: Collection[int]) -> dict[int, DeviceMesh | None]:
    """The stated meshes by a parameter's `id`. If one is named twice, the later entry holds."""
    found: dict[int, DeviceMesh | None] = {}
    for part, mesh in stated.items():
        if mesh is not None and not isinstance(mesh, DeviceMesh):
            raise TypeError(f"replicated_over must give a DeviceMesh or None, not {mesh!r}")
        keys = names_of(part).keys() if isinstance(part, nn.Module) else {id(part)}
        if keys.isdisjoint(known):
            raise ValueError(
                f"replicated_over names a {type(part).__name__} with no parameter of the model. "
                "Use the model's own modules or parameters as keys."
            )
        found.update(dict.fromkeys(keys, mesh))
    return found


def ranks_in(lines: Iterable[Line]) -> int:
    """The size of the grid that `lines` span. They may be axes of several meshes, and so overlap.

    A rank's number is its mesh coordinate in row-major order, so each axis is like a digit of that
    number. An axis of `size` ranks that lie `stride` apart covers the place values from `stride` up
    to `stride * size`. The grid covers every place value that any of its axes does.
    """
    sets = {frozenset(line.ranks) for line in lines}
    spans, size, reached = [], 1, 1
    for ranks in [each for each in sets if not any(each < other for other in sets)]:
        if (digits := _digits(sorted(ranks))) is None:
            size *= len(ranks)
        spans += digits or []
    for low, high in sorted(spans):
        size, reached = size * max(high // max(low, reached), 1), max(high, reached)
    return size


def _digits(ranks: Sequence[int]) -> list[tuple[int, int]] | None:
    """The ranges of place values in which `ranks` differ, or None if they form no grid."""
    offsets, found = [rank - ranks[0] for rank in ranks], []
    while len(offsets) > 1:
        stride = offsets[1]
        size = next((i for i, at in enumerate(offsets) if at != i * stride), len(offsets))
        if offsets != [at + i * stride for at in offsets[::size] for i in range(size)]:
            return None
        found.append((stride, stride * size))
        offsets = offsets[::size]
    return found
