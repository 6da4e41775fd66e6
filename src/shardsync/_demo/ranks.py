"""Starting local ranks, or joining the ones that `torchrun` started."""

import contextlib
import functools
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from .._plan.agreement import host_name
from .._plan.topology import Hosts

TIMEOUT = timedelta(minutes=5)
_Place = Callable[[int, int], None]


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def use_loopback() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def share_gpus(local_rank: int, one_host: bool) -> None:
    """Let NCCL run several ranks on one GPU, as if each were a host of its own.

    That checks results only: such ranks talk over sockets, and take turns on the GPU. gloo will not
    do instead, since some of its collectives read GPU memory from the host.
    """
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{local_rank}"
    os.environ.setdefault("NCCL_MAX_CTAS", "2")
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def join(device: str, local_rank: int, local_ranks: int, **kwargs: Any) -> None:
    """Join the default group: gloo on the CPU, and NCCL on GPUs, even if there are too few."""
    backend = "gloo"
    if device == "cuda":
        backend, gpus = "cpu:gloo,cuda:nccl", torch.cuda.device_count()
        torch.cuda.set_device(local_rank % gpus)
        if gpus < local_ranks:
            world = kwargs.get("world_size") or int(os.environ["WORLD_SIZE"])
            share_gpus(local_rank, one_host=world <= local_ranks)
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // local_ranks))
    dist.init_process_group(backend, **{"timeout": TIMEOUT, **kwargs})


def sharing_gpus() -> bool:
    """Whether this host has more ranks than GPUs."""
    return _host_names().count(host_name()) > torch.cuda.device_count()


def hosts_are_even() -> bool:
    return Hosts(_host_names()).even


def _host_names() -> list[str]:
    names = [""] * dist.get_world_size()
    dist.all_gather_object(names, host_name())
    return names


@contextlib.contextmanager
def two_levels() -> Iterator[bool]:
    """If the job has one host, let its two halves count as two. Gives whether they do."""
    names = _host_names()
    pretend = len(set(names)) == 1 and len(names) % 2 == 0
    half = {"SHARDSYNC_HOST": f"half {2 * dist.get_rank() // len(names)}"}
    with mock.patch.dict(os.environ, half if pretend else {}):
        yield pretend


def launch(
    job: Callable[..., Any], *args: Any, ranks: int, device: str, place: _Place | None = None
) -> Any:
    """Run `job(*args)` on `torchrun`'s ranks, or on `ranks` new ones. Gives rank 0's result there.

    Under `torchrun`, each rank gets its own result. A new rank calls `place(rank, ranks)` first.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        if not dist.is_initialized():
            local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            join(device, *local)
        return job(*args)
    call = functools.partial(job, *args)
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_run, (ranks, device, Path(folder), place, call), ranks)  # type: ignore[attr-defined]
        return torch.load(Path(folder) / "result", weights_only=False)


def leave() -> None:
    """Destroy the default process group, once every rank has finished with it."""
    if dist.is_initialized():
        dist.all_reduce(torch.zeros(1))  # nobody is still receiving
        dist.destroy_process_group()
        # gloo's threads need the GIL to drop their last tensors, and abort if Python is exiting.
        time.sleep(0.25)


def _run(
    rank: int, ranks: int, device: str, folder: Path, place: _Place | None, job: Callable[[], Any]
) -> None:
    if place is not None:
        place(rank, ranks)
    use_loopback()
    store = dist.FileStore(str(folder / "store"), ranks)
    join(device, rank, ranks, store=store, rank=rank, world_size=ranks)
    result = job()
    if rank == 0:
        torch.save(result, folder / "result")
    leave()
