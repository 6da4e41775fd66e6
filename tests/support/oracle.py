"""Small models, different data for each rank, and the single process that they are held to."""

import contextlib
import copy
import os
import signal
import traceback
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import shardsync
from shardsync._demo import meters
from shardsync._torch import version

from .pool import mesh

TORCH = version.installed()
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
WIDTH = 6
TINY = 3e-4  # a `bucket_mb` that gives Net several buckets


class Net(nn.Module):
    """Sizes that no mesh divides, and a last bias that leaves some ranks an empty shard."""

    def __init__(self, layers=2, hidden=11):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))
            for _ in range(layers)
        )
        self.out = nn.Linear(WIDTH, 2)

    def forward(self, x, call=lambda layer, x: layer(x)):
        for layer in self.layers:
            x = call(layer, x)
        return self.out(x).square().mean()


class Experts(nn.Module):
    """Three experts, of which each call uses one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, expert):
        return self.experts[expert](x).square().mean()


def data(rank=None, step=0, dtype=torch.float32, shape=(4, WIDTH)):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(1000 * step + rank + 1)
    return torch.randn(shape, generator=generator).to(dtype)


def twins(model):
    """The model, and its fp64 copy for the single process."""
    return model, copy.deepcopy(model).double()


def shard(model, on=None, fully_shard=shardsync.fully_shard, **kwargs):
    on = mesh(dp=dist.get_world_size()) if on is None else on
    for layer in getattr(model, "layers", ()):
        fully_shard(layer, mesh=on, **kwargs)
    return fully_shard(model, mesh=on, **kwargs)


def parallelise(how, model, **kwargs):
    """For what must hold under several front ends. Gives the module to call."""
    if how == "fully_shard":
        return shard(model, **kwargs)
    if how == "ddp":
        on = kwargs.pop("mesh", None)
        options = {"process_group": on and on.get_group(), "bucket_cap_mb": TINY}
        options["find_unused_parameters"] = kwargs.pop("unused", False)
        return shardsync.attach(nn.parallel.DistributedDataParallel(model, **options), **kwargs)
    return shardsync.replicate(model, **{"bucket_mb": TINY, **kwargs})


FRONT_ENDS = ["fully_shard", "replicate"]
WITH_DDP = [*FRONT_ENDS, "ddp"]


def backward(model, single, step=0, loss=lambda model, x, rank: model(x), ranks=None, **options):
    """One backward on each: this rank's batch, and every rank's. `ranks` is (mine, how many)."""
    rank, world = ranks or (dist.get_rank(), dist.get_world_size())
    loss(model, data(rank, step, **options), rank).backward()
    options["dtype"] = next(single.parameters()).dtype
    (sum(loss(single, data(r, step, **options), r) for r in range(world)) / world).backward()


def dp_ranks(on):
    return on.get_local_rank(), on.size()


def whole(tensor):
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return tensor.detach().to_dense().cpu()


def assert_near(got, want, tolerance=1e-5, what=""):
    got, want = whole(got), whole(want)
    assert got.shape == want.shape, what
    error = (got.to(want.dtype) - want).norm()
    assert error <= tolerance * want.norm(), f"{what} is off by {error / want.norm():.2e}"


def assert_grads(model, single, tolerance=1e-5, factor=1):
    """Value, placement, local shape and dtype, and `None` where the single process has none."""
    for (name, got), want in zip(model.named_parameters(), single.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None), name
        if got.grad is None:
            continue
        assert got.grad.dtype == got.dtype, name
        if isinstance(got, DTensor):
            assert got.grad.placements == got.placements, name
            assert got.grad.to_local().shape == got.to_local().shape, name
        assert_near(got.grad, want.grad * factor, tolerance, name)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_equal_everywhere(tensors):
    first, *others = everyones([tensor.detach().clone() for tensor in tensors])
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def reductions(run):
    """The reducing collectives that `run` issues from this thread."""
    with meters.Collectives() as seen:
        run()
    return [name for name in seen.calls if "gather" not in name]


@contextlib.contextmanager
def hosts(*names):
    """Put rank `i` on the pretend host `names[i]`."""
    with mock.patch.dict(os.environ, SHARDSYNC_HOST=str(names[dist.get_rank()])):
        yield


class Boom(torch.autograd.Function):
    error = ArithmeticError

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise Boom.error("boom")


def in_forked_child(action):
    """Run `action` in a fork of this process, as a data loader would. Gives the exit status."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        child = os.fork()
    if child == 0:
        signal.alarm(20)
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
