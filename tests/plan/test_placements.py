"""The resolver's routes, run on real ranks: value, placement, local shape and collective counts."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard

import shardsync
from shardsync import ReducePolicy
from tests.support.handover import Handover, from_local, placed
from tests.support.oracle import BF16, FRONT_ENDS, assert_near, data, reductions, whole
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
R, S0, S1, SUM, AVG = Replicate(), Shard(0), Shard(1), Partial(), Partial("avg")


def wrap(how, model, on, **kwargs):
    return getattr(shardsync, how)(model, mesh=on, **kwargs)


def cut(tensor, placements, sizes, coordinate):
    for placement, size, at in zip(placements, sizes, coordinate):
        if placement.is_shard():
            chunks = tensor.chunk(size, placement.dim)
            tensor = chunks[at] if at < len(chunks) else tensor.narrow(placement.dim, 0, 0)
    return tensor


def gradient(shape, on, placements, seed):
    """A DTensor whose partial terms differ on every rank, and the value that it stands for."""
    partial = [dim for dim, placement in enumerate(placements) if placement.is_partial()]
    terms = {
        at: data(index, seed, shape=shape)
        for index, at in enumerate(itertools.product(*(range(on.size(d)) for d in partial)))
    }
    value = sum(terms.values())
    for dim in partial:
        value = value / (on.size(dim) if placements[dim] == AVG else 1)
    coordinate = on.get_coordinate()
    local = cut(terms[tuple(coordinate[d] for d in partial)], placements, on.shape, coordinate)
    return from_local(local.contiguous(), on, *placements, shape=shape), value


def check_pairs(how, dp, on, pairs, shape, **kwargs):
    model = wrap(
        how, Handover(*(placed(torch.zeros(shape), on, *p) for _, p in pairs)), dp, **kwargs
    )
    seeds = [[100 * r + i for r in range(dp.size())] for i in range(len(pairs))]
    made = [[gradient(shape, on, g, seed) for seed in row] for (g, _), row in zip(pairs, seeds)]
    for accumulated in (1, 2):
        model(*(row[dp.get_local_rank()][0] for row in made)).backward()
        for parameter, pair, row in zip(model.parameters(), pairs, made):
            assert parameter.grad.placements == parameter.placements, pair
            assert parameter.grad.placements[-on.ndim :] == pair[1]
            want = cut(
                sum(value for _, value in row) / dp.size(), pair[1], on.shape, on.get_coordinate()
            )
            if how == "fully_shard":
                want = cut(want, [S0], dp.shape, dp.get_coordinate())
            assert parameter.grad.to_local().shape == parameter.to_local().shape
            assert_near(
                parameter.grad.to_local().flatten(), accumulated * want.flatten(), what=pair
            )


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize("shape", [(8, 4), (7, 5)], ids=["even", "uneven"])
@pytest.mark.parametrize(("dp", "tp"), [(2, 2), (1, 4)])
def test_every_pair_on_one_axis(how, shape, dp, tp):
    on = mesh(dp=dp, tp=tp)
    pairs = [((g,), (p,)) for g in (SUM, AVG, R, S0, S1) for p in (R, S0, S1)]
    check_pairs(how, on["dp"], on["tp"], pairs, shape)


@pytest.mark.parametrize("shape", [(8, 4), (7, 5)], ids=["even", "uneven"])
@pytest.mark.slow
def test_every_pair_on_two_axes(shape):
    on = mesh(dp=1, ep=2, tp=2)
    gradients = itertools.product((SUM, AVG, R, S0, S1), repeat=2)
    # DTensor itself does not allow a sum and an average in one tensor.
    gradients = [g for g in gradients if set(g) != {SUM, AVG}]
    pairs = list(itertools.product(gradients, itertools.product((R, S0, S1), repeat=2)))
    check_pairs("fully_shard", on["dp"], on["ep", "tp"], pairs, shape)


@pytest.mark.parametrize("algorithm", ["exchange", "native"])
def test_large_partial_gradients(algorithm):
    on = mesh(dp=2, tp=2)
    pairs = [((SUM,), (R,)), ((SUM,), (S0,)), ((SUM,), (S1,)), ((R,), (R,))]
    policy = ReducePolicy(algorithm=algorithm)
    check_pairs("fully_shard", on["dp"], on["tp"], pairs, (701, 403), reduce=policy)


def test_a_bucket_makes_one_tp_collective_of_each_kind():
    on = mesh(dp=2, tp=2)
    shapes = [(6, 4)] * 10 + [(300, 220)] + [(6, 4)] * 10
    wanted = [R] * 11 + [S0] * 10
    model = Handover(*(placed(torch.zeros(s), on["tp"], p) for s, p in zip(shapes, wanted)))
    shardsync.fully_shard(model, mesh=on["dp"])
    gradients = [from_local(data(shape=shape), on["tp"], SUM) for shape in shapes]
    model(*gradients).backward()
    assert len(reductions(model(*gradients).backward)) == 3  # TP scatter, DP scatter, TP sum


@pytest.mark.parametrize("wanted", [R, S0])
@pytest.mark.parametrize("algorithm", ["exchange", "native"])
def test_tp_sums_are_in_fp32(wanted, algorithm):
    dp = 2 if wanted == R else 1  # an early sum is rounded to the wire, if there is one
    on = mesh(dp=dp, tp=4 // dp)
    model = Handover(placed(torch.zeros(4), on["tp"], wanted))
    shardsync.fully_shard(model, mesh=on["dp"], mp_policy=BF16, reduce=ReducePolicy(algorithm))
    term = [1, 2**-9, 0, 0][on["tp"].get_local_rank()]
    model(from_local(torch.full((4,), term, dtype=torch.bfloat16), on["tp"], SUM)).backward()
    assert whole(model.p0.grad).tolist() == [1.001953125] * 4


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize("shape", [(6, 4), (300, 220)], ids=["small", "large"])
def test_placements_and_presence_may_differ_by_rank_and_step(how, shape):
    on = mesh(dp=2, tp=2)
    rank = on["dp"].get_local_rank()
    zeros = [placed(torch.zeros(shape), on["tp"], p) for p in (R, R, S0, R)]
    model = wrap(how, Handover(*zeros), on["dp"])
    schedule = [
        [(SUM, None), (R, R), (None, SUM), (R, R)],
        [(R, SUM), (SUM, None), (SUM, R), (None, None)],
        [(None, R), (SUM, R), (None, None), (SUM, SUM)],
    ]
    for step, by_parameter in enumerate(schedule):
        made = [
            [p and gradient(shape, on["tp"], (p,), 10 * step + r) for r, p in enumerate(by_rank)]
            for by_rank in by_parameter
        ]
        model.zero_grad()
        model(*(row[rank] and row[rank][0] for row in made)).backward()
        for parameter, row in zip(model.parameters(), made):
            values = [pair[1] for pair in row if pair]
            assert (parameter.grad is None) == (not values)
            if values:
                assert_near(parameter.grad, sum(values) / 2)


def test_a_partial_gradient_may_be_missing_on_a_tp_peer():
    on = mesh(dp=2, tp=2)
    model = Handover(*(placed(torch.zeros(4, 2), on["tp"], p) for p in (R, S0)))
    shardsync.fully_shard(model, mesh=on["dp"])
    mine = from_local(data(shape=(4, 2)), on["tp"], SUM) if dist.get_rank() == 3 else None
    model(mine, mine).backward()
    for parameter in model.parameters():
        assert_near(parameter.grad, data(3, shape=(4, 2)) / 2)


def test_an_oversized_gradient_is_refused_before_any_collective():
    on = mesh(dp=2, tp=2)
    model = shardsync.fully_shard(Handover(placed(torch.zeros(8, 2), on["tp"], S0)), mesh=on["dp"])
    loss = model(from_local(torch.ones(8, 2), on["tp"], S0, shape=(8, 2)))

    def run():
        with pytest.raises(ValueError, match=r"p0 has local shape \(8, 2\).*calls for \(4, 2\)"):
            loss.backward()

    assert reductions(run) == []
