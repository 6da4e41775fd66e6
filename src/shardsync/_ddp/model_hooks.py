"""The forward hooks and the `join_hook` method that `replicate` puts on the model.

Process groups cannot be copied or pickled, so in a copy of the model these hooks have no reducer.
"""

import inspect
import warnings
from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.algorithms.join import JoinHook

from .reducer import DDPReducer
from .registry import OWNER

# What `enable` wants to hear of: each newly replicated model, and each eager forward of one.
on_new_model: list[Callable[[nn.Module], object]] = []
on_forward: list[Callable[[], object]] = []


def hook_model(reducer: DDPReducer) -> None:
    """Install `reducer` on its model, and let it hear of every forward."""
    model = reducer.model
    reducer.install()
    vars(model)["join_hook"] = _JoinHook(reducer)
    # A scripted module takes no hooks. It needs none, since it cannot gain parameters.
    if not isinstance(model, torch.jit.ScriptModule):
        reducer.handles = [
            model.register_forward_pre_hook(_BeforeForward(reducer)),
            model.register_forward_hook(_AfterForward(reducer), always_call=True),
        ]


def unhook_model(reducer: DDPReducer) -> None:
    """Undo `hook_model`."""
    reducer.uninstall()
    vars(reducer.model).pop("join_hook", None)
    while reducer.handles:
        reducer.handles.pop().remove()


class _Hook:
    """A callable that refers to a reducer. A copy or a pickle of it refers to none."""

    def __init__(self, reducer: DDPReducer | None = None) -> None:
        self.reducer = reducer

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class _BeforeForward(_Hook):
    """Tells the reducer that a forward begins. In a copy of the model, it warns of training."""

    def __call__(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        owner = vars(module).get(OWNER)
        if owner is self.reducer and self.reducer is not None:
            for callback in on_forward:
                callback()
            self.reducer.before_forward(inspect.currentframe().f_back)  # type: ignore[union-attr,arg-type]
        elif (
            not owner
            and torch.is_grad_enabled()
            and any(p.requires_grad for p in module.parameters())
        ):
            warnings.warn(
                "this is a copy of a replicated model, and its gradients are not reduced. "
                "Call shardsync.replicate on the copy to train it.",
                stacklevel=2,
            )


class _AfterForward(_Hook):
    """Tells the reducer that a forward has ended, also if it raised."""

    def __call__(self, module: nn.Module, args: object, output: object) -> None:
        if not torch.compiler.is_compiling() and self.reducer is not None:
            self.reducer.after_forward()


class _JoinHook(_Hook):
    """The method by which torch's `Join` asks what a joined rank must do."""

    def __call__(self, **options: bool) -> JoinHook:
        if self.reducer is None:
            raise RuntimeError(
                "this is a copy of a replicated model. Call shardsync.replicate on it."
            )
        return self.reducer.join_hook(**options)
