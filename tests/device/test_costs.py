"""What the default policy does on NCCL, counted beside what stock does for the same step.

gloo does the sending, but the plan is NCCL's, and memory and streams are treated as on a GPU.
docs/gpu.md explains every difference that `EXTRA` allows.
"""

import collections
import contextlib
import gc
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardsync
from shardsync_kernels.torch_ops import TorchKernels
from tests.support.backends import as_nccl
from tests.support.handover import Handover
from tests.support.oracle import BF16, WITH_DDP, Net, data, parallelise
from tests.support.pool import mesh
from tests.support.streams import StreamCheck

pytestmark = pytest.mark.ranks

SHAPES = [(256, 256)] * 3 + [(256,)] * 2
BLOCKS = 4
# For a bucket's flags on four ranks, each padded to 8 values of fp32: written once, and read once.
FLAGS = 2 * 4 * 2 * 8 * 4
FLAGS_ONLY = {"bytes moved": BLOCKS * FLAGS, "peak bytes": BLOCKS * FLAGS}
EXTRA = {
    "fsdp": FLAGS_ONLY,
    "hsdp": FLAGS_ONLY,
    "ddp": {},
    "replicate": {
        "bytes moved": BLOCKS * FLAGS,
        "communicators": 1,
        "host waits": 1,
        "collectives": 1,
    },
}


def nbytes(value):
    return sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))


class Costs(TorchDispatchMode):
    """Counts torch's operations, and each call of shardsync's kernels as the one launch it is."""

    def __init__(self):
        super().__init__()
        self.counts, self.live, self.known = collections.Counter(), 0, set()
        self.inside_kernel = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if self.inside_kernel or func.is_view or func.namespace == "profiler":
            return result
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.note(tensor.untyped_storage())
        if "c10d" in func.namespace:
            self.counts["collectives"] += 1
        elif name == "_local_scalar_dense":
            self.counts["host waits"] += 1
        elif "empty" not in name and name not in ("record_stream", "record_grad_output_stream"):
            in_place = any(a.alias_info and a.alias_info.is_write for a in func._schema.arguments)
            self.launch(nbytes((args, kwargs)) + (0 if in_place else nbytes(result)))
        return result

    def launch(self, moved):
        self.counts.update({"launches": 1, "bytes moved": moved})

    def note(self, storage):
        if storage._cdata not in self.known:
            self.known.add(storage._cdata)
            self.live += storage.nbytes()
            self.counts["peak bytes"] = max(self.counts["peak bytes"], self.live)
            weakref.finalize(storage, self.free, storage._cdata, storage.nbytes())

    def free(self, key, size):
        self.known.discard(key)
        self.live -= size

    @contextlib.contextmanager
    def counting(self):
        def kernel(method):
            def counted(*args, **kwargs):
                self.launch(nbytes((args, kwargs)))
                with mock.patch.object(self, "inside_kernel", True):
                    method(*args, **kwargs)

            return counted

        def tolist(tensor):
            self.counts["host waits"] += 1
            return original(tensor)

        original, names = torch.Tensor.tolist, ("pack", "reduce", "relay", "unpack")
        with (
            mock.patch.multiple(
                TorchKernels, **{n: kernel(getattr(TorchKernels, n)) for n in names}
            ),
            mock.patch.object(torch.Tensor, "tolist", tolist),
            self,
        ):
            yield


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Handover(*map(torch.zeros, SHAPES)) for _ in range(BLOCKS))

    def forward(self, gradients):
        return sum(layer(*gradients) for layer in self.layers)


def wrap(how, ours, dtype):
    model, reduce = Blocks(), shardsync if ours else None
    if how in ("fsdp", "hsdp"):
        on = mesh(dp=4) if how == "fsdp" else mesh(r=2, s=2)
        options = {"mp_policy": BF16} if dtype == torch.bfloat16 else {}
        for module in (*model.layers, model):
            shardsync.fully_shard(module, mesh=on, reduce=reduce, **options)
        return model
    if how == "replicate" and ours:
        return shardsync.replicate(model.to(dtype))
    ddp = nn.parallel.DistributedDataParallel(model.to(dtype))
    return shardsync.attach(ddp) if ours else ddp


def costs(how, ours, dtype, microbatches, keeps_grad):
    """Of the third step. Its peak includes whatever is left from the earlier ones."""
    gradients, meter = [data(dtype=dtype, shape=shape) for shape in SHAPES], Costs()
    gc.collect()
    with as_nccl() as groups, StreamCheck().recording(), meter.counting():
        model = wrap(how, ours, dtype)
        for _ in range(3):
            model.zero_grad(set_to_none=not keeps_grad)
            meter.counts.clear()
            for index in reversed(range(microbatches)):
                with shardsync.no_sync(model) if index else contextlib.nullcontext():
                    model(gradients).backward()
    meter.counts["communicators"] = len(groups)
    return meter.counts


@pytest.mark.parametrize("how", EXTRA)
@pytest.mark.parametrize(
    ("dtype", "microbatches", "keeps_grad"),
    [
        (torch.bfloat16, 1, False),
        pytest.param(torch.float32, 1, False, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, 3, False, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, 1, True, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_default_does_no_more_work_than_stock(how, dtype, microbatches, keeps_grad):
    mesh(dp=4), mesh(r=2, s=2)
    stock, ours = (costs(how, ours, dtype, microbatches, keeps_grad) for ours in (False, True))
    assert all(stock[name] for name in ("launches", "bytes moved", "collectives", "peak bytes"))
    more = {name: ours[name] - stock[name] for name in ours}
    assert all(more[name] <= EXTRA[how].get(name, 0) for name in more), (more, stock)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", WITH_DDP)
@pytest.mark.parametrize("transport", ["peer", "group"])
@pytest.mark.slow
def test_the_default_profiler_shows_the_wait_for_a_late_rank(how, transport):
    """The sleep makes rank 1 late. At least half of it must lie in one of rank 0's ranges."""
    options = {"reshard_after_forward": False} if how == "fully_shard" else {}
    policy = shardsync.ReducePolicy(transport=transport)
    model = parallelise(how, Net(), reduce=policy, **options)
    for _ in range(2):
        model(data()).backward()
    loss = model(data())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        dist.barrier()
        time.sleep(0.2 * dist.get_rank())
        loss.backward()
    ranges = [event.cpu_time_total for event in trace.events() if "shardsync::" in event.name]
    assert dist.get_rank() == 1 or max(ranges) > 1e5
