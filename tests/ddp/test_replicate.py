"""`replicate` does DDP's job."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardsync
from shardsync import ReducePolicy, replicate
from shardsync._demo.meters import Collectives
from shardsync._demo.ranks import best_device
from tests.support.handover import Handover, from_local, placed
from tests.support.interpreter import quick_interpreter
from tests.support.oracle import (
    TINY,
    WIDTH,
    Experts,
    Net,
    assert_equal_everywhere,
    assert_grads,
    assert_near,
    backward,
    data,
    dp_ranks,
    everyones,
    shard,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks


def test_parameters_and_buffers_follow_the_first_rank():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(WIDTH, 3), nn.BatchNorm1d(3))
        model[1].running_mean += seed
        return model

    model, first = build(dist.get_rank()), build(0)
    assert replicate(model) is model
    torch.testing.assert_close(model.state_dict(), first.state_dict())
    for step in range(2):
        (model(data(step=step)).sum() + model(data(step=9)).sum()).backward()
        first(data(0, step)), first(data(0, 9))
        torch.testing.assert_close(model.state_dict(), first.state_dict())


@pytest.mark.parametrize("difference", ["shape", "bucket_mb", "policy", "dtype"])
def test_ranks_that_differ_are_refused(difference):
    odd = difference if dist.get_rank() == 2 else None
    model = Net(hidden=11 + (odd == "shape")).to(torch.float64 if odd == "dtype" else torch.float32)
    with pytest.raises(RuntimeError, match=r"the ranks differ\. Where rank 0 has .* rank 2 has"):
        replicate(
            model,
            bucket_mb=1 + (odd == "bucket_mb"),
            reduce=ReducePolicy(seed=int(odd == "policy")),
        )


def test_bad_arguments():
    on = mesh(dp=2, tp=2)
    with torch.device("meta"):
        meta = Net()
    for message, model, arguments in [
        ("bucket_mb must be a positive number", Net(), {"bucket_mb": 0}),
        ("mesh must be a DeviceMesh", Net(), {"mesh": dist.group.WORLD}),
        ("use DistributedDataParallel", Net(), {"reduce": None}),
        ("layers.0.0.weight is on meta.*to_empty", meta, {}),
        ("weight is uninitialised", nn.LazyLinear(2), {}),
        ("shardsync.ddp_hook", nn.parallel.DistributedDataParallel(Net()), {}),
        ("already replicated", replicate(Net()).out, {}),
        (r"p0 .*mesh=mesh\['dp'\]", Handover(placed(torch.ones(2), on["tp"], Replicate())), {}),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            replicate(model, **arguments)


@pytest.mark.parametrize("algorithm", ["exchange", "native"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation(algorithm, set_to_none):
    model, single = twins(Net())
    replicate(model, bucket_mb=TINY, reduce=ReducePolicy(algorithm))
    for step in (0, 3):
        with shardsync.no_sync(model):  # on the very first step too
            backward(model, single, step)
        assert len({g.sum().item() for g in everyones(model.out.weight.grad)}) == 4
        backward(model, single, step + 1)
        backward(model, single, step + 2)
        assert_grads(model, single)
        model.zero_grad(set_to_none)
        single.zero_grad(set_to_none)


def test_through_the_triton_kernels():
    pytest.importorskip("triton")

    model, single = twins(Net(layers=1))
    replicate(model.to(best_device()), reduce=ReducePolicy("exchange", kernels="triton"))
    with quick_interpreter():
        backward(model, single, loss=lambda model, x, _: model(x.to(model.out.bias.device)))
    assert_grads(model, single)


def test_buckets_leave_while_backward_runs_in_the_order_in_which_they_fill():
    model = Net()
    model.layers = nn.ModuleList(reversed(model.layers))  # defined in the wrong order
    replicate(model, bucket_mb=TINY)
    sent = []

    def hook(state, bucket):
        sent.append(bucket.parameters()[0])
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    shardsync.register_comm_hook(model, None, hook)
    for _ in range(2):
        sent.clear()
        x = data().requires_grad_()
        x.register_hook(lambda _: sent.append("input"))
        model.out(model.layers[0](model.layers[1](x))).sum().backward()
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    order = [names.get(id(item), item)[:8].removesuffix(".bias") for item in sent]
    assert list(dict.fromkeys(order))[:3] == ["out", "layers.0", "layers.1"]
    assert order.index("input") >= len(order) - 2


def test_bits_depend_on_neither_bucket_size_nor_step():
    shapes = [(7, 5), (300, 1000), (), (33,), (100, 800)]
    a, b, c, d = ([data(rank, shape=shape) for shape in shapes] for rank in range(4))
    for bucket_mb in (1e-5, 0.4, 25):
        model = replicate(Handover(*map(torch.zeros, shapes)), bucket_mb=bucket_mb)
        for _ in range(2):
            model.zero_grad()
            model(*(data(shape=shape) for shape in shapes)).backward()
            for parameter, *terms in zip(model.parameters(), a, b, c, d):
                assert torch.equal(parameter.grad, sum(terms) / 4)


def test_mixed_dtypes_and_memory_formats():
    def tensors(rank):
        made = [data(rank, i, shape=(2, 3, 4, 5)) for i in range(7)]
        return [
            made[0].bfloat16(),
            made[1].half(),
            made[2].double(),
            torch.complex(made[3], made[4]),
            made[5].contiguous(memory_format=torch.channels_last),
            made[6].permute(3, 0, 2, 1),
            made[6][:, :, ::2],
            made[0][:0],
        ]

    model = replicate(Handover(*tensors(0), torch.zeros(2)))
    model.register_parameter("count", nn.Parameter(torch.ones(2).long(), requires_grad=False))
    model(*(t.contiguous() for t in tensors(dist.get_rank())), None, None).backward()
    for parameter, *terms in zip(model.parameters(), *map(tensors, range(4))):
        wide = torch.promote_types(parameter.dtype, torch.float32)
        assert torch.equal(parameter.grad, (sum(t.to(wide) for t in terms) / 4).to(parameter.dtype))
    assert model.p4.grad.stride() == model.p4.stride()
    assert model.p5.grad.stride() == model.p5.stride()


def test_tied_and_frozen_parameters():
    model = Net()
    model.layers[1][0].weight = model.layers[0][0].weight
    model.layers[0][2].requires_grad_(False)
    model, single = twins(model)
    backward(replicate(model, bucket_mb=TINY), single)
    assert_grads(model, single)


def test_autocast_with_a_gradient_scaler():
    model, single = twins(Net())
    replicate(model, bucket_mb=TINY)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 256)

    def loss(model, x, rank):
        with torch.autocast("cpu", torch.float16):
            return scaler.scale(model(x).float())

    (loss(model, data(), 0) * (1e6 if dist.get_rank() == 1 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 128
    optimizer.zero_grad()
    backward(model, single, loss=loss)
    assert_grads(model, single, 4e-3)


@pytest.mark.slow
def test_torch_compile():
    model, single = twins(Net())
    compiled = torch.compile(replicate(model, bucket_mb=TINY), backend="aot_eager", fullgraph=True)
    with shardsync.no_sync(compiled):
        backward(compiled, single)
    backward(compiled, single, 1)
    assert_grads(model, single)


@pytest.mark.parametrize("dp", [2, 1])
def test_with_tensor_parallelism(dp):
    on = mesh(dp=dp, tp=4 // dp)
    model, single = twins(Net(hidden=12))
    parallelize_module(model.layers[0], on["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    replicate(model, mesh=on["dp"], bucket_mb=TINY)
    for step in range(2):
        backward(model, single, step, ranks=dp_ranks(on["dp"]))
    assert_grads(model, single)


def test_partial_gradients_accumulate_without_a_collective_of_dtensors():

    on = mesh(dp=2, tp=2)
    model = replicate(Handover(placed(torch.zeros(3), on["tp"], Replicate())), mesh=on["dp"])
    for step in range(3):
        with Collectives() as seen:
            model(from_local(data(step=step, shape=(3,)), on["tp"], Partial())).backward()
    assert seen.calls == ["peer"] * 2  # the bucket's own: over DP, then over TP
    assert_near(model.p0.grad, sum(data(r, s, shape=(3,)) for r in range(4) for s in range(3)) / 2)


def test_ranks_need_not_have_collected_the_same_old_models():
    on = mesh(dp=2, tp=2)

    def build():
        return replicate(Handover(placed(torch.zeros(3), on["tp"], Replicate())), mesh=on["dp"])

    old = [build()][: dist.get_rank() % 2]  # only one of each pair of TP peers keeps it
    gc.collect()
    model = build()
    model(from_local(data(shape=(3,)), on["tp"], Partial())).backward()
    assert_near(model.p0.grad, sum(data(rank, shape=(3,)) for rank in range(4)) / 2)
    old.clear()


def test_it_takes_the_parameters_that_fsdp_ignored():
    model, single = twins(Net())
    on = mesh(r=2, s=2)
    shard(model, on, ignored_params={model.out.bias})
    replicate(model, mesh=on)
    with shardsync.no_sync(model):
        backward(model, single)
    backward(model, single, 1)
    assert_grads(model, single)


def test_on_a_subgroup_that_the_other_ranks_never_hear_of():
    on = mesh(other=2, dp=2)
    if on["other"].get_local_rank() == 1:
        model, single = twins(Net())
        backward(replicate(model, mesh=on["dp"]), single, ranks=dp_ranks(on["dp"]))
        assert_grads(model, single)
    dist.barrier(dist.new_group(backend="gloo"))  # the job's count of groups is undisturbed


@pytest.mark.parametrize("wire", ["bf16", "int8", "int4"])
def test_narrow_wires(wire):
    model, single = twins(Experts())
    replicate(model, reduce=ReducePolicy(wire=wire))
    backward(model, single, loss=lambda model, x, rank: model(x, int(rank == 3)))
    assert_grads(model, single, {"bf16": 6e-3, "int8": 2e-2, "int4": 0.3}[wire])
    assert_equal_everywhere(parameter.grad for parameter in model.experts[:2].parameters())


def test_grad_dtype():
    model = Handover(torch.zeros(3, dtype=torch.bfloat16))
    model.p0.grad_dtype = torch.float32
    replicate(model)
    model.p0.grad = None if dist.get_rank() else torch.full((3,), 2.0**-10)
    model(torch.ones(3)).backward()
    assert model.p0.grad.tolist() == [1 + 2**-12] * 3


def test_buffers_can_be_left_alone():
    model = Net()
    model.register_buffer("cache", torch.ones(dist.get_rank()))
    replicate(model, broadcast_buffers=False)(data()).backward()
    assert len(model.cache) == dist.get_rank()
