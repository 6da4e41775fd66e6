"""`replicate` and `register_comm_hook`."""

from collections.abc import Callable
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._plan.axis import Axis, axis_name
from .._plan.policy import DEFAULT, Reduce, as_policy, require_local_accumulation, select_kernels
from .._torch import c10d
from .._torch.tensors import local_of, refuse_fake_mode
from .._torch.version import check_version
from .comm_hook import CommHook, Hook
from .model_hooks import hook_model, on_new_model, unhook_model
from .planner import Options
from .reducer import DDPReducer
from .registry import OWNER, ParamRegistry

_Module = TypeVar("_Module", bound=nn.Module)


def replicate(
    model: _Module,
    *,
    mesh: DeviceMesh | None = None,
    reduce: Reduce = DEFAULT,
    bucket_mb: float = 25,
    broadcast_buffers: bool | Literal["before_forward"] = True,
) -> _Module:
    """Make `model` data-parallel in place, with all-reduce buckets.

    Every rank of `mesh` must call it. Parameters and buffers take the first rank's values.
    Parameters that FSDP2 has sharded are left to FSDP2.

    Args:
        model: Materialised, on one device. Its parameters may be DTensors on other mesh axes.
        mesh: The ranks to average over, by default all. A mesh of several axes counts as one.
        reduce: The `shardsync` module for the default policy, or a `ReducePolicy`.
        bucket_mb: The most that a bucket of several parameters holds, in MiB.
        broadcast_buffers: When the first rank's buffers go out: `True` is after a backward that
            syncs, `"before_forward"` is when DDP sends them, and `False` is never.

    Returns:
        `model`.

    Raises:
        TypeError, ValueError: If an argument is not as above, or `model` is wrapped already.
        RuntimeError: On every rank, if their models or arguments differ.
    """
    policy = as_policy(reduce, "For stock data parallelism, use DistributedDataParallel.")
    require_local_accumulation(policy, "replicate")
    check_version()
    refuse_fake_mode()
    _check_arguments(model, mesh, bucket_mb, broadcast_buffers)
    existing = vars(model).get(OWNER)
    registry = ParamRegistry(model, existing)
    device = _device(mesh, registry.parameters)
    for info in registry.infos:
        info.check_materialised(device)
    if device.type != "cpu" and torch.get_device_module(device).current_device() != device.index:
        raise ValueError(
            f"model is on {device}, which is not the current device. "
            f"Call torch.{device.type}.set_device({device.index}) first."
        )
    select_kernels(policy.kernels, device.type)

    if mesh is None:
        axes = [Axis("dp", c10d.default_group(), device)]
        ranks = list(axes[0].ranks)
    else:
        dims = range(mesh.ndim)
        axes = [Axis(axis_name(mesh, d, "dp"), mesh.get_group(d), device) for d in dims]
        ranks = sorted(mesh.mesh.flatten().tolist())
    timing = broadcast_buffers if broadcast_buffers == "before_forward" else bool(broadcast_buffers)
    options = Options(policy, bucket_mb * 2**20, timing)
    if existing is None:
        hook_model(DDPReducer(model, mesh, axes, ranks, options))
        for callback in on_new_model:
            callback(model)
    elif c10d.is_destroyed(existing.axis.parent):
        _replace(existing, lambda: DDPReducer(model, mesh, axes, ranks, options))
    elif existing.model is model and list(existing.axis.ranks) == ranks:
        existing.reconfigure(options)
    else:
        raise ValueError(
            "model is already replicated, over other ranks or as part of a larger model. "
            "Call replicate once, on the outermost module."
        )
    return model


def _replace(old: DDPReducer, make: Callable[[], DDPReducer]) -> None:
    """Replace `old`, whose process group is gone, with `make()`. If that raises, `old` stays."""
    unhook_model(old)
    try:
        (new := make()).inherit(old)
    except BaseException:
        hook_model(old)
        raise
    hook_model(new)


def register_comm_hook(model: nn.Module, state: object, hook: Hook) -> None:
    """Reduce a replicated model's buckets with a DDP-style `hook(state, bucket) -> Future`.

    The bucket holds this rank's undivided gradients, and the future's tensor becomes `.grad` as it
    is. Register once, on every rank, before the first backward.

    Args:
        model: A module that `replicate` was called on, or one that holds it.
        state: Passed to `hook` as it is.
        hook: Takes `state` and a bucket, and returns a future for the reduced tensor.

    Raises:
        TypeError: If `hook` is not callable.
        ValueError: If `model` is not replicated, or its policy sets an algorithm or a wire.
        RuntimeError: If it has a hook already, or has had a backward.
    """
    if not callable(hook):
        raise TypeError(f"hook must be callable as hook(state, bucket), not {type(hook).__name__}")
    reducers = {vars(module).get(OWNER) for module in model.modules()} - {None}
    if len(reducers) != 1:
        raise ValueError(
            f"model must be the result of one shardsync.replicate call, but has {len(reducers)}. "
            "For stock DDP, use its own register_comm_hook."
        )
    (reducer,) = filter(None, reducers)
    reducer.use_hook(CommHook(state, hook))


def _check_arguments(model: object, mesh: object, bucket_mb: object, buffers: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError(
            "model is wrapped in DistributedDataParallel. Call shardsync.attach(model), which "
            "registers shardsync.ddp_hook, or replicate the bare module instead."
        )
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"mesh must be a DeviceMesh, not {type(mesh).__name__}. "
            "DeviceMesh.from_group makes one from a process group."
        )
    if mesh is not None and mesh.get_coordinate() is None:
        raise ValueError(
            "mesh does not include this rank. Call replicate on the mesh's ranks only."
        )
    if isinstance(bucket_mb, bool) or not isinstance(bucket_mb, int | float) or not bucket_mb > 0:
        raise ValueError(f"bucket_mb must be a positive number, not {bucket_mb!r}")
    if isinstance(buffers, str) and buffers != "before_forward":
        raise ValueError(
            f"broadcast_buffers must be True, False or 'before_forward', not {buffers!r}"
        )
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group before shardsync.replicate")


def _device(mesh: DeviceMesh | None, parameters: list[nn.Parameter]) -> torch.device:
    """The device to reduce on: that of the first real parameter, or else the mesh's."""
    kind = mesh.device_type if mesh is not None else None
    for parameter in parameters:
        device = local_of(parameter).device
        if device.type != "meta" and kind in (None, device.type):
            return device
    if kind in (None, "cpu"):
        return torch.device("cpu")
    return torch.device(kind or "", torch.get_device_module(kind).current_device())
