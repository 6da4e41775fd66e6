"""HSDP, and the other ways in which FSDP2 lays parameters over a mesh."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardsync
from shardsync import ReducePolicy
from tests.support.handover import Handover, from_local, placed
from tests.support.oracle import (
    BF16,
    TORCH,
    Experts,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    dp_ranks,
    everyones,
    reductions,
    shard,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
HSDP = pytest.mark.parametrize("shape", [(2, 2), (4, 1), (1, 4)], ids=str)


def hsdp(shape=(2, 2)):
    return mesh(replicate=shape[0], shard=shape[1])


@HSDP
@pytest.mark.parametrize("algorithm", ["exchange", "native"])
def test_hsdp(shape, algorithm):
    model, single = twins(Net())
    shard(model, hsdp(shape), reduce=ReducePolicy(algorithm))
    for step in range(2):
        backward(model, single, step)
        assert_grads(model, single)
    shardsync.check_replicas(model)


@pytest.mark.parametrize("shape", [(2, 1, 2), (1, 2, 2)], ids=str)
def test_hsdp_with_tp(shape):
    on = mesh(**dict(zip(("replicate", "shard", "tp"), shape)))
    model = Handover(*(placed(torch.zeros(5, 3), on["tp"], p) for p in (Replicate(), Shard(0))))
    shardsync.fully_shard(model, mesh=on["replicate", "shard"])
    for step in range(2):
        model.set_requires_all_reduce(step == 1)
        model(*[from_local(data(step=step, shape=(5, 3)), on["tp"], Partial())] * 2).backward()
    total = sum(data(rank, step, shape=(5, 3)) for rank in range(4) for step in range(2))
    for parameter in model.parameters():
        assert parameter.grad.placements == parameter.placements
        assert_near(parameter.grad, total / 2)


@pytest.mark.parametrize("shape", [(2, 2), (4, 1)], ids=str)
def test_set_requires_all_reduce(shape):
    model, single = twins(Experts())
    shard(model, hsdp(shape))
    for step in range(3):
        model.set_requires_all_reduce(step == 2)

        def loss(model, x, rank, step=step):  # only one rank's first microbatch uses expert 1
            return model(x, int((step, rank) == (0, 3)))

        calls = reductions(lambda step=step: backward(model, single, step, loss))
        assert len(calls) == (shape[1] > 1) + (step == 2)
        if step == 0 and shape[1] > 1:
            with pytest.raises(RuntimeError, match="set_requires_all_reduce"):
                shardsync.detach(model)
    assert_grads(model, single)


@pytest.mark.parametrize("native_hsdp", [False, True])
def test_set_all_reduce_hook(native_hsdp):
    seen = []

    def hook(output):
        seen.append(output.clone())
        if not native_hsdp:  # HSDP by hand
            dist.all_reduce(output, group=hsdp().get_group("replicate"))
            output /= 2

    for reduce in (None, shardsync):
        model, single = twins(Net(layers=0))
        shard(model, hsdp() if native_hsdp else hsdp()["shard"], reduce=reduce)
        model.set_all_reduce_hook(hook)
        for step in range(2):
            backward(model, single, step)
        assert_grads(model, single)
    torch.testing.assert_close(seen[:2], seen[2:])  # the hook sees what it sees under stock


def test_torchs_fsdp_based_replicate():
    from torch.distributed._composable.replicate_with_fsdp import replicate

    model, single = twins(Net())
    shardsync.attach(shard(model, mesh(replicate=4), fully_shard=replicate))
    assert "allreduce_" not in reductions(lambda: backward(model, single))
    assert_grads(model, single)


def test_shard_placement_fn():
    model, single = twins(Net(hidden=12))
    shard(model, shard_placement_fn=lambda p: Shard(1) if p.shape[1:] == (12,) else None)
    for step in range(2):
        backward(model, single, step)
    assert model.layers[0][2].weight.grad.placements == (Shard(1),)
    assert_grads(model, single)


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("hidden", [11, 5], ids=["short shard", "empty shard"])
def test_uneven_shards_on_a_later_dimension(hidden, hook):
    if TORCH < (2, 16):
        pytest.skip("this torch shards only the first dimension unevenly")
    seen = []
    for reduce in (None, shardsync):
        model, single = twins(Net(hidden=hidden))
        shard(model, reduce=reduce, shard_placement_fn=lambda p: Shard(p.dim() - 1))
        if hook:
            model.layers[0].set_all_reduce_hook(lambda flat: seen.append(flat.clone()))
        for step in range(2):
            backward(model, single, step)
        assert_grads(model, single)
    torch.testing.assert_close(seen[:2], seen[2:])


def test_per_parameter_meshes_for_expert_parallelism():
    common = fsdp._fully_shard._fsdp_common
    if not hasattr(common, "ShardPlacementResult"):
        pytest.skip("this torch has no per-parameter meshes")
    dense = mesh(dp=4)
    sparse = dense._unflatten(0, (2, 2), ("edp", "ep"))
    model = Handover(torch.zeros(5, 3), placed(torch.zeros(4, 6), sparse["ep"], Shard(0)))
    experts = common.FSDPMeshInfo(sparse["edp"], shard_mesh_dim=0)

    def placement(parameter):
        is_expert = parameter.shape == (4, 6)
        return common.ShardPlacementResult(Shard(1), experts) if is_expert else None

    shardsync.fully_shard(model, mesh=dense, shard_placement_fn=placement)
    mine = from_local(data(shape=(2, 6)), sparse["ep"], Shard(0), shape=(4, 6))
    model(data(shape=(5, 3)), mine).backward()
    want = [sum(data(rank, shape=(5, 3)) for rank in range(4)) / 4]
    want.append(torch.cat([data(r, shape=(2, 6)) + data(r + 2, shape=(2, 6)) for r in (0, 1)]) / 2)
    assert_near(model.p0.grad, want[0])
    assert_near(model.p1.grad, want[1])
    norm = torch.cat([gradient.flatten() for gradient in want]).norm()
    assert_near(shardsync.clip_grad_norm_(model, 1e9), norm)


def test_dp_mesh_dims():
    if not hasattr(fsdp, "DataParallelMeshDims"):
        pytest.skip("this torch has no dp_mesh_dims")
    on = mesh(dp=2, tp=2)
    model = Handover(
        *(placed(torch.zeros(8, 3), on, Replicate(), p) for p in (Replicate(), Shard(0)))
    )
    shardsync.fully_shard(model, mesh=on, dp_mesh_dims=fsdp.DataParallelMeshDims(shard="dp"))
    model(*[from_local(data(shape=(8, 3)), on, Partial(), Partial())] * 2).backward()
    for parameter in model.parameters():
        assert parameter.grad.placements == parameter.placements
        assert_near(parameter.grad, sum(data(rank, shape=(8, 3)) for rank in range(4)) / 2)


def test_spmd_types_parameters():
    if not hasattr(fsdp._fully_shard._fsdp_param.FSDPParam, "_restore_spmd_types"):
        pytest.skip("this torch has no spmd_types parameters")
    spmd = pytest.importorskip("spmd_types")
    on, model = mesh(dp=2, tp=2), Handover(torch.zeros(8, 3), torch.zeros(8, 3))
    dp, tp = on.get_group("dp"), on.get_group("tp")
    spmd.assert_type(model.p0, {dp: spmd.R, tp: spmd.R})  # its gradient is Partial
    spmd.assert_type(model.p1, {dp: spmd.R, tp: spmd.S(1)})
    shardsync.fully_shard(model, mesh=on, dp_mesh_dims=fsdp.DataParallelMeshDims(shard="dp"))
    model(*[data(shape=(8, 3))] * 2).backward()
    a, b, c, d = (data(rank, shape=(8, 3)) for rank in range(4))
    assert_near(model.p0.grad, (a + b + c + d) / 2)
    assert_near(model.p1.grad, torch.cat([a + c, b + d], dim=1) / 2)


def test_plain_and_tensor_parallel_layers_together():
    on = mesh(dp=2, tp=2)
    model, single = twins(Net(hidden=12))
    parallelize_module(model.layers[0], on["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    shard(model, on["dp"])
    backward(model, single, ranks=dp_ranks(on["dp"]))
    assert_grads(model, single)


@pytest.mark.parametrize("wire", ["bf16", "int8", "int4"])
def test_narrow_wires_keep_replicas_equal_and_unused_parameters_none(wire):
    model, single = twins(Experts())
    shard(model, hsdp(), reduce=ReducePolicy(wire=wire), mp_policy=BF16)
    backward(model, single, loss=lambda model, x, rank: model(x, int(rank == 3)))
    assert_grads(model, single, {"bf16": 2e-2, "int8": 3e-2, "int4": 0.3}[wire])
    shardsync.check_replicas(model)


def test_tp_sums_stay_exact_on_a_narrow_wire():
    on = mesh(dp=1, tp=4)
    model = Handover(*(placed(torch.zeros(8, 3), on["tp"], p) for p in (Replicate(), Shard(0))))
    shardsync.fully_shard(model, mesh=on["dp"], reduce=ReducePolicy(wire="int4"))
    model(*[from_local(data(shape=(8, 3)), on["tp"], Partial())] * 2).backward()
    for parameter in model.parameters():
        assert torch.equal(parameter.grad.full_tensor(), sum(everyones(data(shape=(8, 3)))))


def test_complex_and_fp64_parameters():
    for dtype in (torch.complex64, torch.float64):
        model = shardsync.fully_shard(Handover(torch.zeros(5, 3, dtype=dtype)), mesh=hsdp())
        mine = torch.randn(5, 3, dtype=dtype, generator=torch.manual_seed(dist.get_rank()))
        model(mine).backward()
        a, b, c, d = everyones(mine)
        want = ((a + b + (c + d)) / 4).chunk(2)[dist.get_rank() % 2]
        assert torch.equal(model.p0.grad.to_local(), want)


def test_module_lists():
    model, single = twins(Net(layers=3))
    layers = list(model.layers)
    assert shardsync.fully_shard(layers[:2], mesh=mesh(dp=4)) == layers[:2]
    shardsync.fully_shard(model, mesh=mesh(dp=4))
    assert isinstance(layers[2], nn.Sequential)
    backward(model, single)
    assert len(reductions(lambda: backward(model, single, 1))) == 2
    assert_grads(model, single)
