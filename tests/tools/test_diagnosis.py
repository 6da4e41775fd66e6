"""`mark_partial`, `check_replicas` and `find_nonfinite`."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardsync
from shardsync import ReducePolicy, check_replicas, find_nonfinite, mark_partial
from shardsync._plan import marks
from tests.support.handover import Handover, from_local, placed
from tests.support.oracle import (
    FRONT_ENDS,
    WIDTH,
    Net,
    assert_grads,
    backward,
    data,
    dp_ranks,
    parallelise,
    reductions,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks


class Heads(nn.Module):
    """A per-head norm between a column-parallel and a row-parallel layer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.norm, self.down = nn.Linear(WIDTH, 12), nn.RMSNorm(3, 1e-5), nn.Linear(12, 2)

    def forward(self, x, normed=True):
        heads = self.up(x).unflatten(-1, (-1, 3))
        return self.down((self.norm(heads) if normed else heads).flatten(-2)).square().mean()

    def split(self, on):
        return parallelize_module(self, on, {"up": ColwiseParallel(), "down": RowwiseParallel()})


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("what", ["module", "parameter"])
def test_a_marked_gradient_is_summed_over_tp_and_averaged_over_dp(how, when, what):
    on = mesh(dp=2, tp=2)
    model, single = twins(Heads())
    model.split(on["tp"])
    for now in ("before", "after"):
        if now == when:
            mark_partial(model.norm if what == "module" else model.norm.weight, on["tp"])
        if now == "before":
            getattr(shardsync, how)(model, mesh=on["dp"])
    ranks = dp_ranks(on["dp"])
    backward(model, single, 0, ranks=ranks)
    with shardsync.no_sync(model):
        backward(model, single, 1, ranks=ranks)
    backward(model, single, 2, ranks=ranks)
    backward(model, single, 3, lambda model, x, rank: model(x, normed=False), ranks)
    backward(model, single, 4, lambda model, x, rank: model(x, normed=rank == 1), ranks)
    assert_grads(model, single)
    check_replicas(model)


def test_a_mark_survives_the_meta_device_and_rides_in_the_existing_collective():
    on = mesh(dp=2, tp=2)
    with torch.device("meta"):
        model = Heads().split(on["tp"])
    mark_partial(model.norm.weight, on["tp"])
    fsdp.fully_shard(model, mesh=on["dp"]).to_empty(device="cpu")
    single = Heads().double()
    for parameter, value in zip(model.parameters(), Heads().parameters()):
        parameter.detach().copy_(placed(value, parameter.device_mesh, *parameter.placements))
    shardsync.attach(model)
    backward(model, single, ranks=dp_ranks(on["dp"]))
    assert len(reductions(model(data(on["dp"].get_local_rank())).backward)) == 2
    model.zero_grad()
    model(data(on["dp"].get_local_rank())).backward()
    assert_grads(model, single)


def test_bad_marks():
    on = mesh(dp=2, tp=2)
    with pytest.raises(TypeError, match="mesh must be a DeviceMesh"):
        mark_partial(Heads(), on.get_group("tp"))
    with pytest.raises(ValueError, match="belongs to no module"):
        mark_partial(nn.Parameter(torch.ones(1)), on["tp"])
    for message, part, over in [("up.weight is sharded", "up", on["tp"]), ("overlaps", "norm", on)]:
        model = Heads().split(on["tp"])
        mark_partial(getattr(model, part), over)
        with pytest.raises(ValueError, match=message):
            shardsync.replicate(model, mesh=on["dp"])


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_check_replicas_catches_the_unmarked_norm(how):
    on = mesh(dp=2, tp=2)
    model = getattr(shardsync, how)(Heads().split(on["tp"]), mesh=on["dp"])
    check_replicas(model)
    model(data(on["dp"].get_local_rank())).backward()
    message = (
        r"gradient norm.weight differs across mesh axis 'tp', ranks \[\d\] vs \[\d\].*mark_partial"
    )
    with pytest.raises(RuntimeError, match=message):
        check_replicas(model)


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize("bit", [0, 31])
def test_check_replicas_catches_one_flipped_bit(how, bit):
    on = {"on": mesh(r=2, s=2)} if how == "fully_shard" else {}
    model = parallelise(how, Net(), **on)
    model(data()).backward()
    check_replicas(model)
    if dist.get_rank() == 2:
        weight = model.layers[1][0].weight.detach()
        local = weight.to_local() if on else weight
        local.view(torch.int32)[1, 2] ^= -(2**31) if bit else 1
    ranks = r"'r', ranks \[0\] vs \[2\]" if on else r"'dp', ranks \[0, 1, 3\] vs \[2\]"
    with pytest.raises(RuntimeError, match=rf"parameter layers.1.0.weight .* axis {ranks}"):
        check_replicas(model)


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize(
    "policy", [{}, {"algorithm": "native"}, {"wire": "int8"}], ids=["exchange", "native", "int8"]
)
@pytest.mark.parametrize("size", [8, 400_000])
def test_find_nonfinite_names_the_parameter_and_the_rank(how, policy, size):
    model = Handover(torch.zeros(size), torch.zeros(5), torch.zeros(3))
    getattr(shardsync, how)(model, mesh=mesh(dp=4), reduce=ReducePolicy(watch=True, **policy))
    gradients = [torch.ones(size), torch.ones(5), torch.ones(3)]
    if dist.get_rank() in (1, 3):
        gradients[0][-1] = torch.nan
    if dist.get_rank() == 2:
        gradients[2][0] = -torch.inf
    model(*gradients).backward()
    assert find_nonfinite(model) == {"p0": [1, 3], "p2": [2]}
    model.zero_grad()
    model(*map(torch.ones_like, gradients)).backward()
    assert find_nonfinite(model) == {}


def test_find_nonfinite_blames_only_the_sender_of_a_partial_gradient():
    on = mesh(dp=2, tp=2)
    model = Handover(*(placed(torch.zeros(4), on["tp"], p) for p in (Shard(0), Replicate())))
    shardsync.fully_shard(model, mesh=on["dp"], reduce=ReducePolicy(watch=True))
    local = torch.full((4,), torch.inf if dist.get_rank() == 3 else 1.0)
    model(*[from_local(local, on["tp"], Partial())] * 2).backward()
    assert find_nonfinite(model) == {"p0": [3], "p1": [3]}


def test_find_nonfinite_needs_watch():
    with pytest.raises(ValueError, match=r"ReducePolicy\(watch=True\)"):
        find_nonfinite(shardsync.replicate(Net()))


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.complex128, torch.float32, torch.half], ids=str
)
@pytest.mark.parametrize("change", ["negate", "swap"])
def test_check_replicas_catches_changes_that_could_cancel(dtype, change):
    model = shardsync.replicate(Handover(data(0, dtype=dtype)))
    if dist.get_rank() == 1:
        model.p0.data = -model.p0.data if change == "negate" else model.p0.data.flip(0)
    with pytest.raises(RuntimeError, match=r"parameter p0 differs.*vs \[1\]"):
        check_replicas(model)


@pytest.mark.ranks(1)
def test_marking_parameters_one_by_one_takes_linear_work():
    def lookups(count):
        model = nn.ModuleList(Handover(torch.zeros(1)) for _ in range(count))
        first, *rest = model.parameters()
        gc.freeze()  # which must not hide the parameters' modules
        mark_partial(first, mesh(tp=1))
        with mock.patch.object(marks, "parameters_of", wraps=marks.parameters_of) as looked:
            for parameter in rest:
                mark_partial(parameter, mesh(tp=1))
        return looked.call_count

    assert [lookups(11), lookups(101)] == [10, 100]
