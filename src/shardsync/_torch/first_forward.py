"""Hearing of every FSDP2 and DDP model in the process, just before its first forward.

Methods of torch's classes are replaced, so it does not matter who has imported which name.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.parallel import DistributedDataParallel as DDP


def listen(
    on_model: Callable[[nn.Module], bool], on_comm_hook: Callable[[DDP, object], None]
) -> Callable[[], None]:
    """Call `on_model` with each FSDP root and each DDP, at each forward until it returns True.

    `on_comm_hook` is called before a DDP takes a communication hook, with that hook. Gives the
    function that ends both.
    """
    seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
    undo = contextlib.ExitStack()

    def notice(model: nn.Module) -> None:
        if model not in seen and on_model(model):
            seen.add(model)

    def replace(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
        stock = getattr(owner, name)
        method = functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
        setattr(owner, name, torch.compiler.disable(method))
        undo.callback(setattr, owner, name, stock)

    def lazy_init(stock: Callable[..., None], state: FSDPState, /) -> None:
        stock(state)
        if state._is_root:
            notice(state._modules[0])

    def before_use(stock: Callable[..., Any], ddp: DDP, /, *args: Any, **kwargs: Any) -> Any:
        notice(ddp)
        return stock(ddp, *args, **kwargs)

    def register(stock: Callable[..., None], ddp: DDP, /, state: object, hook: object) -> None:
        on_comm_hook(ddp, hook)
        stock(ddp, state, hook)

    replace(FSDPState, "_lazy_init", lazy_init)
    replace(DDP, "_pre_forward", before_use)
    replace(DDP, "join_hook", before_use)  # a rank without data joins before any forward
    replace(DDP, "register_comm_hook", register)
    return undo.close
