"""Models that fit one bucket, over several steps."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardsync
from shardsync import ReducePolicy, replicate
from shardsync._comm.peer import peers_of
from shardsync._ddp import lockstep
from shardsync._reduce import guard
from tests.support.handover import Handover
from tests.support.oracle import Boom, Net, assert_grads, backward, data, twins
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks


def warmed(model, **options):
    model, single = twins(model)
    replicate(model, **options)(data(step=9)).backward()
    model.zero_grad()
    return model, single


def many(count, size, world=4, **options):
    model = Handover(*(torch.zeros(size) for _ in range(count)))
    replicate(model, mesh=mesh(other=4 // world, dp=world)["dp"], **options)
    gradients = [data(shape=(size,))] * count
    for _ in range(3):
        model(*gradients).backward()
        model.zero_grad()
    return model, model(*gradients)


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float64, torch.cfloat], ids=str
)
def test_ranks_that_have_and_lack_a_gradient_get_the_same_bits(world, dtype):
    def gradients(rank, step):
        made = [data(rank, 3 * step + i, dtype, shape) for i, shape in enumerate(shapes)]
        made[0][0, 0] = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps  # halves to 0
        return [*made[:2], None if rank % 2 and step == 2 else made[2]]

    on, shapes = mesh(other=4 // world, dp=world)["dp"], [(7, 5), (), (33,)]
    model = replicate(Handover(*(torch.zeros(s, dtype=dtype) for s in shapes)), mesh=on)
    wide = torch.promote_types(dtype, torch.float32)
    for step in range(4):
        model.zero_grad()
        model(*gradients(dist.get_rank(), step)).backward()
        terms = zip(*(gradients(rank, step) for rank in on.mesh.tolist()))
        for parameter, each in zip(model.parameters(), terms):
            total = sum(term.to(wide) for term in each if term is not None)
            assert torch.equal(parameter.grad, (total / world).to(dtype))


def test_a_gradient_that_shares_its_memory_is_left_alone():
    model, kept = replicate(Handover(torch.zeros(3))), []

    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, parameter):
            return parameter.sum()

        @staticmethod
        def backward(ctx, _):
            kept.append(data(shape=(3,)))
            return kept[-1].view(3)

    for _ in range(3):
        model.zero_grad()
        Keep.apply(model.p0).backward()
        assert torch.equal(kept[-1], data(shape=(3,)))
        assert torch.equal(model.p0.grad, sum(data(rank, shape=(3,)) for rank in range(4)) / 4)


def test_a_failed_backward_is_noticed_and_reset_recovers():
    model, single = warmed(Net())
    with pytest.raises(ArithmeticError):
        model(data(), lambda layer, x: Boom.apply(layer(x))).backward()
    with pytest.raises(RuntimeError, match=r"shardsync\.reset\(model\)"):
        model.forward(data()).backward()
    shardsync.reset(model)
    backward(model, single)
    assert_grads(model, single)


def test_one_rank_alone_fails_after_its_last_gradient():
    model, _ = warmed(Net())
    if dist.get_rank() == 1:
        with pytest.raises(ArithmeticError):
            model(Boom.apply(data().requires_grad_())).backward()
        shardsync.reset(model)
    else:
        model(data()).backward()
        assert all(parameter.grad.isnan().all() for parameter in model.parameters())


def test_a_later_hook_that_removes_a_gradient_is_noticed():
    model, _ = warmed(Net())
    weight = model.layers[0][0].weight
    weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with pytest.raises(RuntimeError, match=r"layers\.0\.0\.weight .*step_in_backward"):
        model(data()).backward()


def test_a_hook_on_one_rank_alone_changes_no_message():
    def reused(model, x, rank):
        x = x.requires_grad_()
        for _ in range(2):
            x = checkpoint(model.layers[0], x, use_reentrant=True)
        return model.out(x).square().mean()

    model, single = twins(Net())
    if dist.get_rank() == 0:
        model.layers[0][0].weight.register_post_accumulate_grad_hook(lambda p: None)
    replicate(model)
    for step in range(2):
        backward(model, single, step, reused)
        assert_grads(model, single)


def test_the_source_of_a_nan_is_noted():
    model, _ = warmed(Net(), reduce=ReducePolicy(watch=True))
    model.out.bias.register_hook(lambda g: g * (torch.nan if dist.get_rank() == 2 else 1))
    model(data()).backward()
    assert shardsync.find_nonfinite(model) == {"out.bias": [2]}


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("transport", ["group", "peer"])
@pytest.mark.slow
def test_three_buckets_keep_the_buffers_below_a_copy_of_the_gradients(world, transport):
    model, loss = many(400, 4096, world, reduce=shardsync.ReducePolicy(transport=transport))
    loss.backward()
    assert len(shardsync.explain(model).buckets) == 3
    planner = model._shardsync_replica.planner
    buffers = sum(storage.nbytes() for storage in planner.pool.free)
    buffers += 2 * peers_of(planner.pool, planner.axis).lane("data")._capacity
    assert 0 < buffers < 0.7 * sum(p.nbytes for p in model.parameters())


def test_an_optimiser_of_hooked_parameters_causes_no_search_of_the_model():
    pair = nn.ModuleList([warmed(Net())[0], warmed(Net())[0]])
    optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in (pair, Net())]
    with mock.patch.object(
        guard._Guard, "_scan", autospec=True, side_effect=guard._Guard._scan
    ) as scan:
        for optimizer in optimizers * 3:
            optimizer.step()
        torch.optim.SGD(pair.parameters(), lr=1).step()
    assert scan.call_count == 2  # once for each optimiser that brings parameters not seen before


def test_a_rank_that_gets_its_weights_from_another_searches_for_its_optimiser_once():
    model = replicate(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with mock.patch.object(lockstep, "instances", wraps=lockstep.instances) as search:
        for step in range(4):
            model.zero_grad()
            model(data(step=step)).backward()
            if dist.get_rank() == 0:
                optimizer.step()
            for parameter in model.parameters():
                dist.broadcast(parameter.data, 0)
    assert search.call_count == (dist.get_rank() != 0)


def test_one_tensor_as_the_gradient_of_two_parameters():
    on = mesh(other=2, dp=2)["dp"]
    model = replicate(Handover(torch.zeros(3), torch.zeros(3)), mesh=on)
    own = torch.full((3,), 1.0 + on.get_local_rank())
    for _ in range(2):
        model.p0.grad = model.p1.grad = torch.zeros(3)
        model(own, 10 * own).backward()
        assert model.p0.grad.tolist() == [16.5] * 3


@pytest.mark.parametrize(
    ("dtype", "value", "apart"), [(torch.half, 40_000, 4096), (torch.double, 1 / 3, 2**-6)], ids=str
)
def test_gradients_of_another_dtype_than_the_parameters(dtype, value, apart):
    model = Handover(torch.zeros(3))
    model.p0.grad_dtype = None
    on = mesh(other=2, dp=2)["dp"]
    replicate(model, mesh=on)
    own = value + (apart if on.get_local_rank() else -apart)
    for _ in range(2):
        model.zero_grad()
        model(torch.full((3,), own, dtype=dtype)).backward()
        assert torch.equal(model.p0.grad, torch.full((3,), float(value)).to(dtype))
