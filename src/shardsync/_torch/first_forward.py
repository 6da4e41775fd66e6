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
from torch._dynamo import eval_frame
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.parallel import DistributedDataParallel as DDP

# The methods that `listen` replaces, and the functions that it needs to do so.
_NEEDED = {
    FSDPState: "_lazy_init",
    DDP: "_pre_forward _register_accum_grad_hook join_hook register_comm_hook",
    eval_frame: "skip_code",
}


def listen(
    on_model: Callable[[nn.Module], bool],
    on_new_ddp: Callable[[DDP], None],
    on_comm_hook: Callable[[DDP, object], None],
    on_forward: Callable[[], None],
) -> Callable[[], None]:
    """Call `on_model` with each FSDP root and each DDP, at each forward until it returns True.

    `on_new_ddp` is called once a DDP has been built. `on_comm_hook` is called before a DDP takes a
    communication hook, with that hook. `on_forward` is called before every forward of any of them.

    Returns:
        A function that puts torch's own methods back.

    Raises:
        RuntimeError: If this torch lacks one of the methods. Nothing has been replaced then.
    """
    check_methods()
    seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
    undo = contextlib.ExitStack()

    def notice(model: nn.Module) -> None:
        if model not in seen and on_model(model):
            seen.add(model)
        on_forward()

    def replace(
        owner: type, name: str, wrapper: Callable[..., Any], traced: Callable[[Any], bool] = _never
    ) -> None:
        stock = getattr(owner, name)
        setattr(owner, name, _replacement(stock, wrapper, traced))
        undo.callback(setattr, owner, name, stock)

    def lazy_init(stock: Callable[..., None], state: FSDPState, /) -> None:
        stock(state)
        if state._is_root:
            notice(state._modules[0])

    def before_use(stock: Callable[..., Any], ddp: DDP, /, *args: Any, **kwargs: Any) -> Any:
        notice(ddp)
        return stock(ddp, *args, **kwargs)

    def build(stock: Callable[..., None], ddp: DDP, /, *args: Any, **kwargs: Any) -> None:
        stock(ddp, *args, **kwargs)
        on_new_ddp(ddp)

    def register(stock: Callable[..., None], ddp: DDP, /, state: object, hook: object) -> None:
        on_comm_hook(ddp, hook)
        stock(ddp, state, hook)

    replace(FSDPState, "_lazy_init", lazy_init, _always)
    replace(DDP, "__init__", build)
    replace(DDP, "_pre_forward", before_use, _has_python_reducer)
    # A DDP with the Python reducer calls this when it is built. Its forward may never run eagerly.
    replace(DDP, "_register_accum_grad_hook", before_use)
    replace(DDP, "join_hook", before_use)  # a rank without data joins before any forward
    replace(DDP, "register_comm_hook", register)
    return undo.close


def check_methods() -> None:
    """Raise a RuntimeError unless torch has every method that `listen` relies on."""
    missing = [
        f"{owner.__name__}.{name}"  # type: ignore[attr-defined]
        for owner, names in _NEEDED.items()
        for name in names.split()
        if not callable(getattr(owner, name, None))
    ]
    if missing:
        raise RuntimeError(
            f"shardsync cannot find models by itself, because torch {torch.__version__} lacks "
            f"{', '.join(missing)}. Call shardsync.attach(model) in place of shardsync.enable() or "
            "`shardsync run`."
        )


def _replacement(
    stock: Callable[..., Any], wrapper: Callable[..., Any], traced: Callable[[Any], bool]
) -> Callable[..., Any]:
    """A method that calls `wrapper(stock, self, ...)`, out of the compiler's sight.

    That breaks the graph. So where `traced(self)` says that the compiler can trace stock's method
    whole, a compiled call goes straight to it, and `fullgraph=True` holds.
    """
    eager = torch.compiler.disable(wrapper)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and traced(self):
            return stock(self, *args, **kwargs)
        return eager(stock, self, *args, **kwargs)

    # The compiler may trace `method` as part of its caller, but must not compile it by itself.
    eval_frame.skip_code(method.__code__)
    return functools.wraps(stock)(method)


def _never(_: object) -> bool:
    return False


def _always(_: object) -> bool:
    return True


def _has_python_reducer(ddp: DDP) -> bool:
    return ddp._use_python_reducer
