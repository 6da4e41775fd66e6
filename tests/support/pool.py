"""Four processes that stay alive across tests, since starting them costs seconds."""

import faulthandler
import gc
import logging
import multiprocessing
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

SIZE = 4
COLLECTIVE_TIMEOUT = timedelta(seconds=30)
TEST_TIMEOUT = 90


_meshes = {}


def mesh(device="cpu", **sizes):
    """`mesh(dp=2, tp=2)`, made once for as long as the process group lives."""
    key = (device, *sizes.items())
    if key not in _meshes:
        _meshes[key] = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _meshes[key]


class Pool:
    def __init__(self):
        self.processes, self.pipes = [], []
        self.folder, self.world, self.generation = None, None, 0

    def run(self, function, arguments, world=SIZE, dying=None, fresh=False, debug="OFF"):
        """Rank `dying` is meant to exit. A `fresh` test has a default group to itself.

        `debug` is that group's TORCH_DISTRIBUTED_DEBUG.
        """
        if not self.processes:
            self.start()
        if world != self.world or fresh:
            self.world, self.generation = world, self.generation + 1
        store = str(Path(self.folder.name) / str(self.generation))
        pending = self.pipes[:world]
        for pipe in pending:
            pipe.send((function, arguments, world, store, debug))
        died = False
        failures, skips, deadline = [], [], time.monotonic() + TEST_TIMEOUT
        while pending and (ready := wait(pending, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                pending.remove(pipe)
                try:
                    outcome, text = pipe.recv()
                except EOFError:
                    died, expected = True, self.pipes.index(pipe) == dying
                    outcome, text = "passed" if expected else "failed", "the process died"
                if outcome == "failed":
                    failures.append(f"rank {self.pipes.index(pipe)}: {text}")
                    deadline = min(deadline, time.monotonic() + 2)  # the rest may be waiting for it
                skips += [text] * (outcome == "skipped")
        if pending or died:
            self.close()
        if failures or pending or fresh:
            self.world = None
        if failures or pending:
            pytest.fail(failures[0] if failures else "the ranks timed out", pytrace=False)
        if skips:
            pytest.skip(skips[0])

    def start(self):
        from shardsync._plan.policy import select_kernels

        select_kernels("auto", "cpu")  # fills Numba's cache once, or all the ranks would compile
        context = multiprocessing.get_context("spawn")
        self.folder, self.world = tempfile.TemporaryDirectory(), None
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, theirs)))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.folder is not None:
            self.folder.cleanup()
        self.processes, self.pipes = [], []


def _serve(rank, pipe):
    from shardsync._demo import ranks
    from shardsync._torch import capture

    faulthandler.enable()
    ranks.use_loopback()
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    # Autograd starts its device threads at the first backward, and a process that has any cannot
    # run backward in a fork. Fake tensors, which DTensor uses, would make it count eight devices.
    torch.ones((), requires_grad=True).backward()
    joined = None
    while True:
        function, arguments, world, path, debug = pipe.recv()
        faulthandler.dump_traceback_later(TEST_TIMEOUT - 5)  # show where a rank hangs
        try:
            if path != joined:
                _forget_meshes()
                if dist.is_initialized():
                    dist.destroy_process_group()
                gc.collect()
                # A walk over all of torch's objects takes longer than most tests. They are frozen
                # only while no group is open, since a frozen group would keep polling for ever.
                gc.freeze()
                dist.set_debug_level(getattr(dist.DebugLevel, debug))
                options = {"rank": rank, "world_size": world, "timeout": COLLECTIVE_TIMEOUT}
                store = dist.FileStore(path, world)
                ranks.join(ranks.best_device(), rank, SIZE, store=store, **options)
                joined = path
            function(**arguments)
            pipe.send(("passed", ""))
        except pytest.skip.Exception as skip:
            pipe.send(("skipped", str(skip)))
        except BaseException:
            pipe.send(("failed", traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()
        capture._kept.clear()  # no graph outlives its test, and these hold groups
        gc.collect()


def _forget_meshes():
    """DTensor's caches would hand equal meshes of the next process group this one's groups."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()
    while _meshes:  # other caches keep a mesh, and each of its groups has a thread that polls
        _meshes.popitem()[1]._pg_registry.clear()
