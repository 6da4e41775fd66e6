"""The hooks on a replicated model's parameters."""

import functools
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils.hooks import RemovableHandle

from .._plan import marks
from .._torch.autograd import as_trainable, hook_first, hook_gradient, never_compiled
from .._torch.tensors import local_of
from .param import as_gradient_of, refuse_adding_in_graph
from .registry import ParamInfo, ParamRegistry


class ParamHooks:
    """Hooks every parameter, and calls `on_gradient` each time autograd has written its `.grad`.

    The hooks refer to this object weakly, so they do nothing once it has been collected.
    """

    def __init__(
        self, registry: ParamRegistry, on_gradient: Callable[[int, nn.Parameter], None]
    ) -> None:
        # The indices of the parameters whose `.grad` holds a local gradient that has not been sent.
        self.unreduced: set[int] = set()
        self._registry, self.on_gradient = registry, on_gradient
        self._handles: list[RemovableHandle] = []
        # The `mark_partial` marks for which the hooks were installed, or None if there are no
        # hooks.
        self._installed_for: dict[int, DeviceMesh] | None = None

    def install(self) -> None:
        """Hook every parameter, frozen ones too. A later call acts only if marks have changed."""
        if (marked := self._registry.marks.current()) == self._installed_for:
            return
        self.remove()
        self._installed_for, reference = marked, weakref.ref(self)
        for index, parameter in enumerate(self._registry.parameters):
            with as_trainable(parameter) as possible:
                if possible:
                    arrived = functools.partial(_arrived, reference, index)
                    self._handles.append(hook_first(parameter, arrived))
                if possible and (isinstance(parameter, DTensor) or index in marked):
                    before = functools.partial(_before_accumulation, reference, index)
                    self._handles.append(hook_gradient(parameter, before))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._installed_for = None

    def moved_to(self, registry: ParamRegistry) -> "ParamHooks":
        """Remove these hooks, and return new ones for `registry`, which keep `unreduced`."""
        self.remove()
        moved, old = ParamHooks(registry, self.on_gradient), self._registry.parameters
        indices = (registry.index.get(id(old[index])) for index in self.unreduced)
        moved.unreduced.update(index for index in indices if index is not None)
        return moved

    def forget_dropped(self) -> None:
        """Take the parameters whose `.grad` has been set to None out of `unreduced`."""
        parameters = self._registry.parameters
        self.unreduced -= {index for index in self.unreduced if parameters[index].grad is None}

    def take(self, indices: Iterable[int]) -> list[torch.Tensor | None]:
        """Take gradients out of `.grad` for sending, so that autograd cannot add to them meanwhile.

        A `.grad` that is left from an earlier round is first turned back into a partial sum.
        """
        parameters, unreduced, taken = self._registry.parameters, self.unreduced, []
        for index in indices:
            if index in unreduced:
                unreduced.remove(index)
            else:
                _to_partial_sum(self._registry.infos[index], None, marked=True)
            taken.append(parameters[index].grad)
            parameters[index].grad = None
        return taken

    def expect_direct_writes(self) -> None:
        """Treat every trainable parameter as if autograd had begun to add to its `.grad`."""
        for index, info in enumerate(self._registry.infos):
            if info.parameter.requires_grad:
                _to_partial_sum(info, None, marked=index not in self.unreduced)
                self.unreduced.add(index)

    def prepare_to_accumulate(self, index: int) -> None:
        """Arrange for an existing `.grad` to become a partial sum just before autograd adds to it.

        That cannot be done at once, because `torch.autograd.grad` also runs this hook, and must
        leave `.grad` alone. So it is done by a hook on the node that adds. A cast or a thaw
        replaces that node, which is why it is looked up each time.
        """
        info = self._registry.infos[index]

        @never_compiled
        def prepare(incoming: tuple[torch.Tensor, ...]) -> None:
            handle.remove()
            _to_partial_sum(info, incoming[0], marked=index not in self.unreduced)

        if info.parameter.grad is not None:
            handle = get_gradient_edge(info.parameter).node.register_prehook(prepare)


@never_compiled
def _arrived(reference: "weakref.ref[ParamHooks]", index: int, parameter: nn.Parameter) -> None:
    if (hooks := reference()) is not None:
        hooks.unreduced.add(index)
        hooks.on_gradient(index, parameter)


@never_compiled
def _before_accumulation(reference: "weakref.ref[ParamHooks]", index: int, _: torch.Tensor) -> None:
    if (hooks := reference()) is not None:
        hooks.prepare_to_accumulate(index)


def _to_partial_sum(info: ParamInfo, new: torch.Tensor | None, marked: bool) -> None:
    """Turn a `.grad` that has been summed over TP back into a partial sum, so `new` can be added.

    One TP rank keeps each value, and the others hold zeros, so the next TP sum counts it once.
    Without this, the old gradient of a parameter under `mark_partial` would count once for each
    rank. For a DTensor, adding a Partial `new` would start a collective on the compute stream, in
    the gradient's own dtype.

    `marked` says whether the parameter's mark, if it has one, has been applied to this `.grad`.
    """
    if (old := info.parameter.grad) is None:
        return
    mesh = marks.marked_mesh(info.places) if marked else None
    is_copy = mesh is not None and any(mesh.get_coordinate() or ())
    if not isinstance(old, DTensor):
        if is_copy:
            info.parameter.grad = torch.zeros_like(old) if old.requires_grad else old.zero_()
        return
    local, placements = old.to_local(), list(old.placements)
    for dim, have in enumerate(old.placements):
        if not isinstance(new, DTensor) or new.placements[dim] != Partial():
            continue
        at, size = old.device_mesh.get_local_rank(dim), old.device_mesh.size(dim)
        if have.is_replicate():
            placements[dim], is_copy = Partial(), is_copy or at > 0
        elif (
            type(have) is Shard
            and [getattr(p, "dim", None) for p in placements].count(have.dim) == 1
        ):
            refuse_adding_in_graph(info.name)
            length, count = old.shape[have.dim], local.shape[have.dim]
            whole = local.new_zeros(
                (*local.shape[: have.dim], length, *local.shape[have.dim + 1 :])
            )
            whole.narrow(have.dim, min(at * -(-length // size), length), count).copy_(local)
            placements[dim], local = Partial(), whole
    if is_copy:
        local = torch.zeros_like(local) if old.requires_grad else local_of(local).zero_()
    if is_copy or tuple(placements) != old.placements:
        info.parameter.grad = as_gradient_of(info.parameter, local, tuple(placements))
