"""What `replicate` leaves on the model itself.

Process groups cannot be copied or pickled, so in a copy of the model these find no reducer.
"""

import inspect
import warnings

import torch
from torch import nn
from torch.distributed.algorithms.join import JoinHook

from .reducer import DDPReducer
from .registry import OWNER


def hook_model(reducer: DDPReducer) -> None:
    model = reducer.model
    reducer.take_up()
    vars(model)["join_hook"] = _JoinHook(reducer)
    if not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks, and cannot change
        reducer.handles = [
            model.register_forward_pre_hook(_BeforeForward(reducer)),
            model.register_forward_hook(_AfterForward(reducer), always_call=True),
        ]


def unhook_model(reducer: DDPReducer) -> None:
    reducer.retire()
    vars(reducer.model).pop("join_hook", None)
    while reducer.handles:
        reducer.handles.pop().remove()


class _Hook:
    """Refers to a reducer, and in a copy to none."""

    def __init__(self, reducer: DDPReducer | None = None) -> None:
        self.reducer = reducer

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class _BeforeForward(_Hook):
    """Also warns if a copy is trained."""

    def __call__(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        owner = vars(module).get(OWNER)
        if owner is self.reducer and self.reducer is not None:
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
    """Runs even if forward raises."""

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
