"""Process groups of shardsync's own, and the collectives whose names or costs differ by release.

NCCL runs one collective at a time on a communicator, in the order of issue. On the model's groups,
a late tensor-parallel sum would hold up the next block's backward, and `replicate`'s buckets could
interleave differently on each rank with FSDP's or SyncBatchNorm's calls.

They are made by the function behind `dist.new_group`, so torch builds the backend, wraps it for
debugging, and destroys or aborts it with the rest. `new_group` itself will not do: it names groups
by a counter that every rank of the job must advance alike, and with a bound device it splits the
default communicator, which is collective over the whole job. Pipeline stages and subgroups need
groups that only their members make.
"""

import contextlib
import hashlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import version

c10d: Any = dist.distributed_c10d
_PREFIX = "shardsync-"
_BROADCAST_BYTES = 64 * 2**20
_INHERITED_CONFIG = (
    "net_name", "traffic_class", "blocking", "cga_cluster_size", "min_ctas", "max_ctas",
)  # fmt: skip

default_group = c10d._get_default_group
default_store = c10d._get_default_store
# In this context a write is as unseen by autograd as a collective's: it leaves a tensor's version
# alone, and is allowed on leaves that require grad and on tensors from inference mode.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
# torch 2.13 renamed these three.
all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_ALL_TO_ALL, _REDUCE_SCATTER = (
    new if hasattr(dist.ProcessGroup, new) else old
    for new, old in [
        ("all_to_all_single", "alltoall_base"),
        ("reduce_scatter_single", "_reduce_scatter_base"),
    ]
)


def _blocking(options: Any) -> Any:
    options.asyncOp = False  # NCCL then runs on the current stream
    return options


# These three call the group directly. The argument checks of torch's functions of the same names
# take longer than the calls themselves. The default operation of a reduction is the sum.
_EXCHANGE = _blocking(c10d.AllToAllOptions())
_SCATTER = _blocking(c10d.ReduceScatterOptions())
_REDUCE = _blocking(c10d.AllreduceOptions())


def all_to_all(group: dist.ProcessGroup, send: torch.Tensor, receive: torch.Tensor) -> None:
    if (work := getattr(group, _ALL_TO_ALL)(receive, send, [], [], _EXCHANGE)) is not None:
        work.wait()


def reduce_scatter(group: dist.ProcessGroup, rows: torch.Tensor, total: torch.Tensor) -> None:
    if (work := getattr(group, _REDUCE_SCATTER)(total, rows, _SCATTER)) is not None:
        work.wait()


def all_reduce(group: dist.ProcessGroup, tensor: torch.Tensor) -> None:
    if (work := group.allreduce([tensor], _REDUCE)) is not None:
        work.wait()


def send_and_receive(
    group: dist.ProcessGroup,
    gloo: bool,
    tag: int,
    sends: Sequence[tuple[int, torch.Tensor]],
    receives: Sequence[tuple[int, torch.Tensor]],
) -> None:
    """Point-to-point messages, each with its peer's rank in `group`, all under way at once."""
    if gloo:  # which has nothing to batch, so torch's checks of a batch can be spared
        works = [group.recv([tensor], peer, tag) for peer, tensor in receives]
        works += [group.send([tensor], peer, tag) for peer, tensor in sends]
    else:
        works = dist.batch_isend_irecv([
            dist.P2POp(operation, tensor, group=group, tag=tag, group_peer=peer)
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
        ])  # fmt: skip
    for work in works:
        work.wait()


def broadcast(group: dist.ProcessGroup, tensors: Sequence[torch.Tensor], source: int) -> None:
    """Overwrite `tensors` with those of the group's rank `source`, in few messages."""
    dist._broadcast_coalesced(group, list(tensors), _BROADCAST_BYTES, source)


def device_types(group: dist.ProcessGroup) -> list[str]:
    return [device.type for device in group._device_types]


def main_device(group: dist.ProcessGroup) -> torch.device:
    """The current accelerator if `group` has another backend than gloo for it, or else the CPU."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type not in device_types(group):
        return torch.device("cpu")
    if backend_name(group, device) == "gloo":
        return torch.device("cpu")
    return torch.device(device.type, torch.accelerator.current_device_index())


def is_destroyed(group: dist.ProcessGroup) -> bool:
    return group not in c10d._world.pg_map


def in_use_here() -> bool:
    """Whether this call has interrupted torch's own work on its groups, as a finaliser can."""
    return any(frame.f_globals is vars(c10d) for frame, _ in traceback.walk_stack(sys._getframe()))


def destroy_own_groups(purpose: str) -> None:
    """Destroy this rank's groups for `purpose`, and those for purposes derived from it."""
    for group, name in c10d._world.pg_names.copy().items():
        if name.startswith(f"{_PREFIX}{purpose}-"):
            dist.destroy_process_group(group)


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """The name under which torch built `group`'s backend for `device`, such as `nccl2`."""
    by_device = c10d.BackendConfig(dist.get_backend_config(group)).get_device_backend_map()
    if device.type not in by_device:
        raise ValueError(
            f"the process group has no backend for {device.type} tensors, only for "
            f"{', '.join(by_device)}. Move the model, or name one in init_process_group."
        )
    return str(by_device[device.type])


def _options(group: dist.ProcessGroup, device: torch.device) -> Any:
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG wraps it
    return getattr(backend, "options", None)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    return getattr(_options(group, device), "_timeout", dist.default_pg_timeout)


def own_group(
    ranks: tuple[int, ...],
    purpose: str,
    like: dist.ProcessGroup,
    device: torch.device,
    max_channels: int | None = None,
    scope: str = "",
) -> dist.ProcessGroup:
    """The group of `ranks` for `purpose`, made once, with the backend and the options of `like`.

    Making it blocks until all of `ranks` do. `max_channels` caps an NCCL communicator's channels.
    Callers that pass different texts as `scope` get different groups.
    """
    backend = backend_name(like, device)
    digest = hashlib.sha256(repr((ranks, max_channels, scope)).encode()).hexdigest()[:16]
    name = f"{_PREFIX}{purpose}-{backend}-{digest}"
    # A copy, since the garbage collector may destroy a dropped model's groups meanwhile.
    for group, known in c10d._world.pg_names.copy().items():
        if known == name:
            return group
    if backend == "mpi":
        raise ValueError("MPI cannot make a group without the whole job. Use gloo or NCCL.")
    if getattr(c10d, "_use_torchcomms_enabled", bool)() and len(ranks) < dist.get_world_size():
        raise RuntimeError(
            f"shardsync needs a process group of its own for ranks {list(ranks)}, and with "
            "torchcomms a group can only be made by the whole job. Unset "
            "TORCH_DISTRIBUTED_USE_TORCHCOMMS, or leave this model to stock."
        )

    timeout, options = timeout_of(like, device), None
    if backend.startswith("nccl"):
        options = _nccl_options(_options(like, device), timeout, max_channels)
    _leave_out_of_count()
    with _unbound(default_group()):
        group, _ = c10d._new_process_group_helper(
            len(ranks), ranks.index(dist.get_rank()), list(ranks), dist.Backend(backend),
            default_store(), name, backend_options=options, timeout=timeout,
            pg_tag=name,  # or functional collectives could take it for the user's on these ranks
            device_id=_bound(device) if options else None, group_desc=f"{_PREFIX}{purpose}",
        )  # fmt: skip
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def _nccl_options(parents: Any, timeout: timedelta, max_channels: int | None) -> Any:
    """Options that keep a new communicator on the network and the settings of its parent."""
    options = c10d.ProcessGroupNCCL.Options()
    options.is_high_priority_stream = getattr(parents, "is_high_priority_stream", False)
    options._timeout = timeout
    for name in _INHERITED_CONFIG:
        if (value := getattr(getattr(parents, "config", None), name, None)) is not None:
            setattr(options.config, name, value)
    if max_channels is not None:
        options.config.max_ctas = max_channels
        options.config.min_ctas = min(options.config.min_ctas, max_channels)
    return options


def _bound(device: torch.device) -> torch.device:
    """A device for NCCL to connect on at once. It would otherwise guess one from the rank."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.device(device.type, index)


@contextlib.contextmanager
def _unbound(default: dist.ProcessGroup) -> Iterator[None]:
    """Keep torch from splitting the default communicator."""
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = bound


class _Names(dict[dist.ProcessGroup, str]):
    """torch's table of group names, with shardsync's groups left out of its length."""

    def __len__(self) -> int:
        return sum(not name.startswith(_PREFIX) for name in self.values())


def _leave_out_of_count() -> None:
    """Up to 2.13, torch derives some groups' names from how many groups a rank has.

    Ranks that had made different numbers of shardsync's would wait for each other for ever.
    """
    if version.installed() < (2, 14) and type(c10d._pg_names) is dict:
        c10d._pg_names = _Names(c10d._pg_names)
