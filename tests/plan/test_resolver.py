import pytest
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardsync._plan.placement import Route, Step, resolve

R, S0, S1, SUM, AVG = Replicate(), Shard(0), Shard(1), Partial(), Partial("avg")
SLOW = Route(redistribute=True)


@pytest.mark.parametrize(
    ("gradient", "parameter", "route"),
    [
        (SUM, R, Route((Step("all_reduce", 0),))),
        (SUM, S0, Route((Step("reduce_scatter", 0, 0),))),
        (SUM, S1, Route((Step("reduce_scatter", 0, 1),))),
        (AVG, R, Route((Step("all_reduce", 0),), divisor=3)),
        (AVG, S0, Route((Step("reduce_scatter", 0, 0),), divisor=3)),
        (AVG, S1, Route((Step("reduce_scatter", 0, 1),), divisor=3)),
        (R, R, Route()),
        (R, S0, Route((Step("slice", 0, 0),))),
        (R, S1, Route((Step("slice", 0, 1),))),
        (S0, R, SLOW),
        (S0, S0, Route()),
        (S0, S1, SLOW),
        (S1, R, SLOW),
        (S1, S0, SLOW),
        (S1, S1, Route()),
        (Partial("max"), R, SLOW),
    ],
)
def test_one_axis(gradient, parameter, route):
    assert resolve([gradient], [parameter], [3]) == route


def test_two_axes_go_in_mesh_order():
    steps = (Step("reduce_scatter", 0, 0), Step("reduce_scatter", 1, 0))
    assert resolve([AVG, AVG], [S0, S0], [2, 3]) == Route(steps, divisor=6)


def test_a_dimension_cannot_be_cut_outside_an_earlier_cut():
    assert resolve([SUM, S0], [S0, S0], [2, 2]) == SLOW
    assert resolve([S0, SUM], [S0, S0], [2, 2]) == Route((Step("reduce_scatter", 1, 0),))
    strided = _StridedShard(0, split_factor=2)
    assert resolve([strided, SUM], [strided, S0], [2, 2]) == SLOW


def test_data_axes_and_axes_of_one_rank_need_nothing():
    assert resolve([SUM, SUM], [R, S0], [4, 1], data_axes={0}) == Route()


def test_placements_of_another_mesh_are_refused():
    with pytest.raises(ValueError, match=r"not both on a mesh of shape \(2,\)"):
        resolve([SUM, SUM], [R], [2])
