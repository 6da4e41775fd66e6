"""A survey of 4,096 fake ranks, all in this process."""

import tracemalloc

import numpy as np
import pytest

from shardsync._stats import outliers
from shardsync._stats.inventory import Card, Family
from shardsync._stats.reading import Figures
from tests.stats.fake_ranks import survey_of_fake_ranks


def families_of(tp, parameters, world):
    """Under `tp` ranks of tensor parallelism, with the rest data-parallel."""
    names = tuple((place, f"layers.{place}.weight") for place in range(parameters))
    return lambda rank: [
        Family(Card("all", [rank % tp], [rank % tp], rank), names, (), world // tp, 1, 1.0, 1.0)
    ]


def figures_of(parameters, faults):
    sizes = 10 ** np.random.default_rng(0).uniform(-1, 1, parameters)

    def figures(rank):
        norms = sizes * np.random.default_rng(rank).uniform(0.7, 1.4, parameters)
        for (faulty, parameter), factor in faults.items():
            norms[parameter] *= factor if faulty == rank else 1
        ones = np.ones(parameters)
        return [Figures(norms**2, ones, ones, ones, ones, 0 * ones)]

    return figures


@pytest.mark.slow
def test_any_of_4096_ranks_is_named_from_one_small_table():
    faults = {(3001, int(np.argmin(figures_of(300, {})(0)[0].sent))): 500, (77, 5): np.nan}
    faults[0, 200] = 100  # one of the sampled ranks
    survey = survey_of_fake_ranks(4096, families_of(8, 300, 4096))
    assert survey(figures_of(300, {})).stats.outliers == []
    found = survey(figures_of(300, faults))
    assert [(each.rank, each.parameter) for each in found.stats.outliers] == [
        (rank, f"layers.{parameter}.weight") for rank, parameter in np.array([*faults])[[1, 0, 2]]
    ]
    assert found.stats.outliers[1].ratio == pytest.approx(500, rel=0.5)
    [table] = found.sums
    assert table.size == 2 + 5 * 300 + (4 + 2 * outliers.NOMINATIONS) * 4096 + 8 * 8 * 300


def test_a_fault_is_found_at_the_very_first_call():
    smallest = int(np.argmin(figures_of(50, {})(0)[0].sent))
    found = survey_of_fake_ranks(64, families_of(1, 50, 64))(figures_of(50, {(13, smallest): 300}))
    assert [(each.rank, each.parameter) for each in found.stats.outliers] == [
        (13, f"layers.{smallest}.weight")
    ]


@pytest.mark.slow
def test_memory_does_not_grow_with_ranks_times_parameters():
    def peak(ranks, parameters):
        found = survey_of_fake_ranks(ranks, families_of(1, parameters, ranks))(
            figures_of(parameters, {})
        )
        tracemalloc.start()
        try:
            found.replay()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # One byte for each rank and parameter would add 3.6 MB.
    assert peak(4096, 1000) - peak(4096, 100) < 1.5e6


@pytest.mark.parametrize("ranks", [2, 4, 16])
def test_experts_that_differ_widely_are_no_outliers_but_gross_faults_are(ranks):
    """Of 100 parameters, 90 are small, and differ between healthy ranks by up to 100 times."""

    def figures_with(factors):
        def figures(rank):
            experts = 0.01 * 10 ** np.random.default_rng(rank).uniform(-1, 1, 90)
            norms = np.concatenate([np.ones(10), experts]) * (factors if rank == 1 else 1)
            ones = np.ones(100)
            return [Figures(norms**2, ones, ones, ones, ones, 0 * ones)]

        return figures

    survey = survey_of_fake_ranks(ranks, families_of(1, 100, ranks))
    assert survey(figures_with(1)).stats.outliers == []
    for factors in (12, np.where(np.arange(100) == 3, 12, 1)):
        assert [each.rank for each in survey(figures_with(factors)).stats.outliers] == [1]
