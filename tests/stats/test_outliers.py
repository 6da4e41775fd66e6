"""`stats` names the rank, the host and the parameter of a fault."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate

import shardsync
from shardsync import Outlier, ReducePolicy
from tests.stats.oracle import named
from tests.support.handover import Handover, from_local, placed
from tests.support.oracle import FRONT_ENDS, WITH_DDP, Net, data, hosts, parallelise
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
WATCH = ReducePolicy(watch=True)


def send(model, *by_rank):
    """One backward. Each argument has one parameter's value on every rank."""
    model(*(torch.full((4,), float(values[dist.get_rank()])) for values in by_rank)).backward()


def handover(how, count=2):
    return parallelise(how, Handover(*(torch.zeros(4) for _ in range(count))), reduce=WATCH)


@pytest.mark.parametrize("how", WITH_DDP)
@pytest.mark.parametrize("factor", [1e6, 1e30])  # the square of the second overflows fp32
def test_a_scaled_loss_names_its_rank_and_host(how, factor):
    with hosts(*"aabb"):
        model = parallelise(how, Net(), reduce=WATCH)
        (model(data()) * (factor if dist.get_rank() == 2 else 1)).backward()
        stats = shardsync.stats(model)
    [outlier] = stats.outliers
    assert (outlier.rank, outlier.host) == (2, "b") and 0.5 < outlier.ratio / factor < 10
    assert math.isfinite(stats.norm) and shardsync.find_nonfinite(model) == {}


@pytest.mark.parametrize("how", WITH_DDP)
@pytest.mark.parametrize("value", [1000, math.nan, math.inf])
def test_a_fault_in_an_earlier_microbatch_that_synced(how, value):
    model = handover(how)
    for spoilt in (False, True, False):
        model.zero_grad()
        for microbatch in range(3):
            send(model, [1, value if spoilt and microbatch == 0 else 1, 1, 1], [1, 2, 3, 4])
        assert named(shardsync.stats(model)) == [(1, "p0")] * spoilt
        assert [*shardsync.find_nonfinite(model).values()] == [[1]] * (spoilt and value != 1000)


def test_the_ratio_is_to_the_median_of_the_other_ranks_and_the_worst_comes_first():
    model = handover("replicate", 3)
    with hosts(*"abcd"):
        send(model, [1, 2, 3, 40], [1, 1, 1, 15], [100, 1, 1, 1])
        found = shardsync.stats(model).outliers
    assert found == [Outlier(0, "a", "p2", 100), Outlier(3, "d", "p0", 20)]


def test_a_nan_is_traced_to_the_last_parameter_that_has_one():
    model = handover("fully_shard", 3)
    send(model, [1, 1, math.nan, 1], [1, 1, math.inf, 1], [1, 1, 1e9, 1])
    stats = shardsync.stats(model)
    assert named(stats) == [(2, "p1")] and stats.outliers[0].ratio == math.inf
    assert stats.rank_norms == pytest.approx([12**0.5, 12**0.5, math.nan, 12**0.5], nan_ok=True)


@pytest.mark.parametrize(
    ("values", "found"),
    [
        ([0, 0, 0, 3], []),  # an expert that only one rank has used
        ([0, 0, 0, 3000], [3]),
        ([0, 1, 1, 20], [3]),
        ([1e-9, 1e-9, 1e-9, 1e-6], []),  # too small to move the model
        ([1, 1, 1e-6, 1], []),
        ([1, 1000, 1, 1000], [1, 3]),
    ],
)
def test_what_counts_as_an_outlier(values, found):
    model = handover("replicate")
    send(model, [1, 1, 1, 1], values)
    assert named(shardsync.stats(model)) == [(rank, "p1") for rank in found]


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_a_partial_gradient_names_the_rank_before_the_sum_over_tp(how):
    on = mesh(dp=2, tp=2)
    model = Handover(placed(torch.zeros(4), on["tp"], Replicate()))
    getattr(shardsync, how)(model, mesh=on["dp"], reduce=WATCH)
    for values, found in (([1, 50, 1, 50], []), ([1, 50, 1, 5000], [(3, "p0")])):
        model.zero_grad()
        own = torch.full((4,), float(values[dist.get_rank()]))
        model(from_local(own, on["tp"], Partial())).backward()
        stats = shardsync.stats(model)
        assert named(stats) == found and stats.noise_scale is None
        assert stats.rank_norms == [2 * value for value in values] and stats.norm == sum(values)
