"""Rank 0 of a survey runs as it is. A fake all-reduce adds what the other ranks would have sent."""

import functools
import json
import types

import numpy as np

from shardsync._stats.channel import Channel
from shardsync._stats.survey import Survey, _Table


def survey_of_fake_ranks(world, families_of):
    """Gives a function that takes each rank's figures, and surveys them."""
    survey = Survey(world)
    cards = [[f"host{rank // 8}", [f.card for f in families_of(rank)]] for rank in range(world)]
    # Rank 0 holds every family, so the others send no names.
    scripted = [*_gathered(cards[1:]), *_gathered([{}] * (world - 1))]

    @functools.lru_cache(1)
    def others(figures_of):
        table = _Table(survey.roster)
        for rank in range(1, world):
            survey._fill(table, survey.roster, rank, families_of(rank), figures_of(rank))
        return table.values

    def take(figures_of):
        sums = []

        def all_reduce(tensor):
            values = tensor.numpy().reshape(-1)
            theirs = scripted.pop(0) if scripted else others(figures_of)
            values[-len(theirs) :] += theirs
            sums.append(values.copy())

        def on_rank_0(survey, all_reduce):
            reading = types.SimpleNamespace(
                figures=lambda _: figures_of(0), seconds=lambda: (0, 0), late=False, empty=False
            )
            return survey.take(Channel(range(world), 0, all_reduce), families_of(0), reading)

        def replay():
            """Do rank 0's work for a first survey again, with nothing of the other ranks'."""
            recorded = iter(sums)
            on_rank_0(Survey(world), lambda t: np.copyto(t.numpy().reshape(-1), next(recorded)))

        stats = on_rank_0(survey, all_reduce).stats
        return types.SimpleNamespace(stats=stats, sums=sums, replay=replay)

    return take


def _gathered(values):
    """The other ranks' parts of the two sums of a gather."""
    texts = [json.dumps(value).encode() for value in values]
    return np.array([len(text) for text in texts], float), np.frombuffer(b"".join(texts), np.uint8)
