"""The figures of `stats`, worked out in one process from every rank's own gradient."""

import math

import pytest
import torch
import torch.distributed as dist

from tests.support.oracle import data, everyones


def gradients_of(single, ranks, steps=(0,), loss=lambda model, x, rank: model(x)):
    """For each step and then each rank, the gradients by name."""
    found = []
    for step in steps:
        for rank in range(ranks):
            single.zero_grad()
            loss(single, data(rank, step, torch.float64), rank).backward()
            named = single.named_parameters()
            found.append({name: p.grad.clone() for name, p in named if p.grad is not None})
    return found


def squares(gradients):
    return sum(each.square().sum().item() for each in gradients.values())


def noise_scale(samples):
    count = len(samples)
    mean = {name: sum(each[name] for each in samples) / count for name in samples[0]}
    noise = (sum(map(squares, samples)) - count * squares(mean)) / (count - 1)
    signal = squares(mean) - noise / count
    return noise / signal if signal > 0 else math.inf


def assert_stats(stats, samples, ranks, rel=1e-4, scale=1, rank_norms=True):
    """Hold `stats` to `samples`, which come from `ranks` data-parallel ranks."""
    names = {name: None for each in samples for name in each}
    total = {name: scale * sum(each.get(name, 0) for each in samples) / ranks for name in names}
    norms = {name.removeprefix("module."): norm for name, norm in stats.norms.items()}
    assert norms == pytest.approx({name: each.norm().item() for name, each in total.items()}, rel)
    assert stats.norm == pytest.approx(squares(total) ** 0.5, rel)
    if rank_norms:
        own = [sum(map(squares, samples[rank::ranks])) ** 0.5 for rank in range(ranks)]
        assert stats.rank_norms == pytest.approx(own, rel)
    assert len(stats.compute_seconds) == len(stats.wait_seconds) == dist.get_world_size()
    assert set(everyones(repr(stats))) == {repr(stats)}


def named(stats):
    return [(each.rank, each.parameter.removeprefix("module.")) for each in stats.outliers]
