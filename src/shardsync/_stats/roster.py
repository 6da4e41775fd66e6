"""What all the ranks of a survey know of one another: their hosts, parameters and peers.

A seat is one rank's share in one family. A piece is one parameter as one set of data-parallel peers
holds it, so a parameter that is split over 8 tensor-parallel ranks has 8 pieces. Nothing here grows
with the number of ranks times the number of parameters: only one rank sends each family's names.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._plan.agreement import host_name
from .channel import Channel, Indices
from .inventory import Card, Family

SAMPLES = 8  # of each set of peers, at most this many send the norm of every parameter


class Block(NamedTuple):
    """All the sets of peers that hold the same family and have the same size."""

    names: Indices  # for each parameter, its index in `Roster.names`
    sampled: Indices  # the rows of the sampled ranks, by set of peers
    first_piece: int  # its pieces are numbered from here, by set of peers and then by parameter
    first_sample: int  # its samples are numbered from here, by set, sampled rank and parameter

    @property
    def shape(self) -> tuple[int, int, int]:
        """How many sets of peers, sampled ranks in each, and parameters it has."""
        return len(self.sampled), self.sampled.shape[1], len(self.names)


class Seat(NamedTuple):
    """Where the figures of one of this rank's families go."""

    names: Indices
    first_piece: int
    first_sample: int | None  # None unless this rank is sampled


class Roster:
    """It is the same on all ranks, but for `own` and `first_seat`. Making it takes four sums."""

    def __init__(self, channel: Channel, families: Sequence[Family]) -> None:
        self.own = [(family.card, family.names) for family in families]  # what it was made from
        self.ranks = channel.ranks
        everyones = channel.gather([host_name(), [family.card for family in families]])
        self.hosts: list[str] = [host for host, _ in everyones]
        cards = [(row, Card(*card)) for row, (_, held) in enumerate(everyones) for card in held]
        # Seats are numbered by rank, and then by family.
        self.rows = np.array([row for row, _ in cards], np.intp)  # of each seat's rank
        self.first_seat = int(np.searchsorted(self.rows, channel.row))
        # The sets of seats whose gradients are averaged, and those that hold the same values.
        self.peers = self._grids(cards, "peers")
        self.copies = self._grids(cards, "copies")

        names = self._exchange_names(channel, families, cards)
        self.blocks: list[Block] = []
        self.pieces = self.samples = 0
        # For each seat, its block, its first piece, and its first sample or else -1.
        self._places = np.full((len(cards), 3), -1, np.intp)
        self._lay_out(cards, names)
        self.piece_names = np.concatenate(
            [np.zeros(0, np.intp), *(np.tile(b.names, len(b.sampled)) for b in self.blocks)]
        )
        self.most_peers = max(map(len, self.peers), default=1)
        self.sampled_all = self.most_peers <= SAMPLES
        # For each rank that has peers, its largest set of them, by rows. They do the same work.
        teams: dict[int, tuple[int, ...]] = {}
        for seats in sorted(self.peers, key=len):
            teams |= dict.fromkeys(rows := tuple(self.rows[seats].tolist()), rows)
        self.teams = [np.array(rows) for rows in dict.fromkeys(teams.values()) if len(rows) > 1]

    def describes(self, families: Sequence[Family]) -> bool:
        """Whether this rank still holds what it told the others."""
        return self.own == [(family.card, family.names) for family in families]

    def seats_of(self, row: int) -> list[Seat]:
        """A rank's seats, in the order of its families."""
        first, end = np.searchsorted(self.rows, [row, row + 1])
        return [
            Seat(self.blocks[block].names, piece, None if sample < 0 else sample)
            for block, piece, sample in self._places[first:end].tolist()
        ]

    def _grids(self, cards: Sequence[tuple[int, Card]], axes: str) -> list[Indices]:
        """The seats that the card's field `axes` joins, directly or by way of other seats.

        Going to the lowest rank of an axis, again and again, ends at the grid's corner.
        """
        corners: dict[tuple[str, int], int] = {}
        grids = collections.defaultdict(list)
        for seat, (row, card) in enumerate(cards):
            rank = self.ranks[row]
            lowest = min([rank, *getattr(card, axes)])
            corner = corners[card.digest, rank] = corners.get((card.digest, lowest), lowest)
            grids[card.digest, corner, card.shard if axes == "copies" else 0].append(seat)
        return [np.array(seats, np.intp) for seats in grids.values()]

    def _exchange_names(
        self, channel: Channel, families: Sequence[Family], cards: Sequence[tuple[int, Card]]
    ) -> dict[str, Indices]:
        """Set `names`, in the model's order. Returns the indices of each family's, by digest."""
        senders = {card.digest: row for row, card in reversed(cards)}
        own = {f.card.digest: f.names for f in families if senders[f.card.digest] == channel.row}
        sent = channel.gather(own)
        listed = [name for found in sent for _, name in sorted(itertools.chain(*found.values()))]
        self.names: list[str] = list(dict.fromkeys(listed))
        index = {name: number for number, name in enumerate(self.names)}
        return {
            digest: np.array([index[name] for _, name in names], np.intp)
            for found in sent
            for digest, names in found.items()
        }

    def _lay_out(self, cards: Sequence[tuple[int, Card]], names: dict[str, Indices]) -> None:
        """Number the pieces and the samples, and find each seat's."""
        alike = collections.defaultdict(list)
        for seats in self.peers:
            alike[cards[seats[0]][1].digest, len(seats)].append(seats)
        for (digest, size), sets in alike.items():
            seats, width = np.stack(sets), len(names[digest])
            count = 0 if size == 1 else min(size, SAMPLES)
            sampled = seats[:, np.arange(count) * size // max(count, 1)]
            self._places[seats, 0] = len(self.blocks)
            self._places[seats, 1] = self.pieces + np.arange(len(sets))[:, None] * width
            self._places[sampled.ravel(), 2] = self.samples + np.arange(sampled.size) * width
            self.blocks.append(Block(names[digest], self.rows[sampled], self.pieces, self.samples))
            self.pieces += len(sets) * width
            self.samples += sampled.size * width
