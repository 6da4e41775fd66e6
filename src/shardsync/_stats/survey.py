"""Adding up every rank's reading in one table, from which all ranks work out the same `Stats`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import noise, outliers
from .channel import Channel, Floats
from .inventory import Family
from .reading import Figures, Reading
from .result import Outlier, Stats
from .roster import Roster


class Summary(NamedTuple):
    """The outcome of one survey. It is the same on every rank."""

    stats: Stats
    terms: noise.Terms | None  # of the noise scale
    empty: list[int]  # the global ranks that had no complete reduction to report
    late: bool  # whether some rank's reduced gradient was gone, so that the norms are NaN


class _Table:
    """One vector of float64, and its parts. Each rank fills in its own share, and leaves zeros."""

    def __init__(self, roster: Roster) -> None:
        ranks, names = len(roster.ranks), len(roster.names)
        shapes = [(2,), (5, names), (4, ranks), (ranks, outliers.NOMINATIONS, 2), (roster.samples,)]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        self.values = np.zeros(ends[-1])
        parts = map(np.reshape, np.split(self.values, ends[:-1]), shapes)
        flags, self.by_name, by_rank, self.nominations, self.samples = parts
        self.changed, self.late = flags[:1], flags[1:]
        self.reduced, self.present, self.noise, self.signal, self.unusable = self.by_name
        self.sent, self.compute, self.wait, self.empty = by_rank


class Survey:
    """What the ranks of one channel remember between surveys. All must call its methods alike."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.roster: Roster | None = None
        self._yardsticks: outliers.Yardsticks | None = None

    def enrol(self, channel: Channel, families: Sequence[Family]) -> Roster:
        """Learn anew what every rank holds."""
        self.roster, self._yardsticks = Roster(channel, families), None
        return self.roster

    @np.errstate(all="ignore")  # an inf or a NaN is a figure like any other here
    def take(self, channel: Channel, families: Sequence[Family], reading: Reading) -> Summary:
        """Survey the ranks. It takes one sum, but for the first time and after a change."""
        figures, roster = reading.figures(families), self.roster or self.enrol(channel, families)
        while True:
            table = _Table(roster)
            if roster.describes(families):
                self._fill(table, roster, channel.row, families, figures)
            else:
                table.changed[:] = 1
            table.late[:], table.empty[channel.row] = reading.late, reading.empty
            table.compute[channel.row], table.wait[channel.row] = reading.seconds()
            channel.sum(table.values)
            if table.changed[0]:
                roster = self.enrol(channel, families)
                continue
            blind = self._yardsticks is None and not roster.sampled_all
            findings, self._yardsticks = outliers.judge(roster, table.samples, table.nominations)
            if not blind:  # the nominations were made with some medians in hand
                return self._summarise(table, roster, findings)

    def _fill(
        self,
        table: _Table,
        roster: Roster,
        row: int,
        families: Sequence[Family],
        figures: Sequence[Figures],
    ) -> None:
        batches = noise.fewest_reductions(figures)
        norms, pieces = [np.zeros(0)], [np.zeros(0, np.intp)]
        for family, seat, own in zip(families, roster.seats_of(row), figures):
            shares = noise.shares(family, own, batches, roster.most_peers)
            values = family.reduced_weight * own.reduced, own.present, *shares
            np.add.at(table.by_name.T, seat.names, np.stack(values, axis=1))
            table.sent[row] += own.sent.sum()
            if (first := seat.first_sample) is not None:
                table.samples[first : first + len(own.sent)] = np.sqrt(own.sent)
            else:
                norms.append(np.sqrt(own.sent))
                pieces.append(seat.first_piece + np.arange(len(own.sent)))
        table.nominations[row] = outliers.nominate(
            np.concatenate(norms), np.concatenate(pieces), self._yardsticks
        )

    def _summarise(
        self, table: _Table, roster: Roster, findings: Sequence[outliers.Finding]
    ) -> Summary:
        def by_rank(values: Floats) -> list[float]:
            spread = np.full(self._world_size, np.nan)
            spread[roster.ranks] = values
            return spread.tolist()

        late = bool(table.late[0])
        squares = np.full_like(table.reduced, np.nan) if late else table.reduced
        usable, terms = (table.unusable == 0) & (table.present > 0), None
        if usable.any() and not late:
            terms = noise.Terms(float(table.noise[usable].sum()), float(table.signal[usable].sum()))
        named = zip(roster.names, np.sqrt(squares).tolist(), table.present)
        stats = Stats(
            norm=float(np.sqrt(squares.sum())),
            norms={name: norm for name, norm, present in named if present},
            rank_norms=by_rank(np.sqrt(table.sent)),
            outliers=[
                Outlier(roster.ranks[row], roster.hosts[row], roster.names[name], ratio)
                for ratio, name, row in findings
            ],
            noise_scale=None if terms is None else terms.scale,
            compute_seconds=by_rank(table.compute),
            wait_seconds=by_rank(table.wait),
        )
        return Summary(stats, terms, [roster.ranks[row] for row in table.empty.nonzero()[0]], late)
