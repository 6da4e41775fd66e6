"""Marks on plain parameters whose gradients are partial sums over a mesh.

A mark is kept on the module that owns the parameter, by name. Sharding and `to_empty` replace
parameters, but never modules.
"""

import weakref
from collections.abc import Sequence

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._torch.heap import instances
from .._torch.modules import parameters_of

_ATTRIBUTE = "_shardsync_partial"
version = 0  # rises with every mark, so that nobody need look for marks while it stays the same
_index: dict[int, list[tuple["weakref.ref[nn.Module]", str]]] = {}  # by a parameter's `id`


def mark_partial(module_or_parameter: nn.Module | nn.Parameter, mesh: DeviceMesh) -> None:
    """Sum the gradient over `mesh`, because each rank of it sees only its own slice of the input.

    For plain parameters inside a tensor-parallel region, such as a per-head norm. A module stands
    for all its parameters. Call it on every rank, before or after sharding.

    Args:
        module_or_parameter: What to mark.
        mesh: The ranks to sum over, such as `mesh["tp"]`.

    Raises:
        ValueError: If there is nothing to mark.
    """
    global version
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh such as mesh['tp'], not {type(mesh).__name__}")
    if isinstance(module_or_parameter, nn.Module):
        places = [
            (module, name)
            for module in module_or_parameter.modules()
            for name, _ in module.named_parameters(recurse=False)
        ]
        problem = f"{type(module_or_parameter).__name__} has no parameters to mark"
    elif isinstance(module_or_parameter, nn.Parameter):
        places = _owners(module_or_parameter)
        problem = "this parameter belongs to no module; assign it to one first, or pass the module"
    else:
        raise TypeError(
            "module_or_parameter must be an nn.Module or an nn.Parameter, "
            f"not {type(module_or_parameter).__name__}"
        )
    if not places:
        raise ValueError(f"module_or_parameter: {problem}")
    for module, name in places:
        vars(module).setdefault(_ATTRIBUTE, {})[name] = mesh
    version += 1


def marked_mesh(places: list[tuple[nn.Module, str]]) -> DeviceMesh | None:
    """The mark on a parameter, given every module and name under which it is registered."""
    meshes = (vars(module).get(_ATTRIBUTE, {}).get(name) for module, name in places)
    return next((mesh for mesh in meshes if mesh is not None), None)


class MarkedPlaces:
    """The marks on one model's parameters. A mark on another model does not change `current`."""

    def __init__(self, places: Sequence[list[tuple[nn.Module, str]]]) -> None:
        self._places, self._version = places, -1
        self._found: dict[int, DeviceMesh] = {}

    def current(self) -> dict[int, DeviceMesh]:
        """The mesh of each marked parameter, by the parameter's index in `places`."""
        if self._version != version:
            meshes = enumerate(map(marked_mesh, self._places))
            self._found = {index: mesh for index, mesh in meshes if mesh is not None}
            self._version = version
        return self._found


def _owners(parameter: nn.Parameter) -> list[tuple[nn.Module, str]]:
    """Where `parameter` is registered. It does not know, so all modules are indexed on a miss."""

    def search() -> list[tuple[nn.Module, str]]:
        places = ((reference(), name) for reference, name in _index.get(id(parameter), ()))
        return [(m, n) for m, n in places if m is not None and parameters_of(m).get(n) is parameter]

    if found := search():
        return found
    _index.clear()
    for module in instances(nn.Module):
        for name, each in parameters_of(module).items():
            _index.setdefault(id(each), []).append((weakref.ref(module), name))
    return search()
