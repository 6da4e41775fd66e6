"""This rank's parameters, sorted into families that are spread over the ranks in the same way."""

import collections
import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from .._tools.ownership import Holding, Line, Ownership, fingerprint, ranks_in


class Card(NamedTuple):
    """What the other ranks must know of a family. It is short, however large the family is."""

    digest: str  # of the family's names, and so equal on all the ranks that hold it
    peers: Sequence[int]  # the lowest rank of each axis over which its gradient is averaged
    copies: Sequence[int]  # the lowest rank of each axis on which something keeps copies equal
    shard: int  # which of the parameters' different pieces this rank holds


class Family(NamedTuple):
    """Parameters that have the same peers, the same copies and the same number of shards."""

    card: Card
    names: tuple[tuple[int, str], ...]  # each with its place among the rank's parameters
    keys: tuple[int, ...]  # the `id` of each parameter
    peers: int  # how many ranks' gradients are averaged, this one's included
    copies: int  # how many ranks are kept equal in this rank's part, this one included
    # One over the number of ranks that hold the same values: of the reduced gradient, and of the
    # gradient that this rank sends.
    reduced_weight: float
    sent_weight: float


class Inventory:
    """The families of some models. They hold no parameter, and so keep none alive."""

    def __init__(self) -> None:
        self._key: list[object] | None = None
        self.last: list[Family] = []  # what `of` has returned last

    def of(self, models: Sequence[nn.Module], ranks: Sequence[int] | None = None) -> list[Family]:
        """The families of `models`, among `ranks` or the whole job. Only a change costs much time.

        Raises:
            ValueError: If some parameter is reduced with a rank outside `ranks`.
        """
        if (key := [*fingerprint(models), ranks]) != self._key:
            self._key, self.last = key, _families(models, ranks)
        return self.last


def _families(models: Sequence[nn.Module], ranks: Sequence[int] | None) -> list[Family]:
    alike = collections.defaultdict(list)
    for place, held in enumerate(Ownership(models, None).holdings):
        kind = held.data, held.reduced_over, held.span, held.shards, held.shard, held.data_shards
        alike[kind].append((place, held))
    # Two models may have the same names and be spread differently. Their digests must differ.
    # Two pipeline stages may share a digest, since they never lie on one axis of a family.
    families, earlier = [], collections.Counter[str]()
    for members in alike.values():
        names = repr([held.name for _, held in members])
        digest = hashlib.sha256(f"{earlier[names]}{names}".encode()).hexdigest()[:16]
        earlier[names] += 1
        families.append(_family(members, digest, ranks))
    return families


def _family(
    members: Sequence[tuple[int, Holding]], digest: str, ranks: Sequence[int] | None
) -> Family:
    first = members[0][1]
    spanned: Iterable[Line] = first.span
    if ranks is not None:
        within = set(ranks)
        if outside := {rank for line in first.reduced_over for rank in line.ranks} - within:
            raise ValueError(
                f"group lacks rank {min(outside)}, which holds a shard or a copy of {first.name}. "
                "Pass a group with all the ranks that hold this model."
            )
        spanned = [Line(name, tuple(sorted(within.intersection(each)))) for name, each in spanned]
    peers, span = ranks_in(first.data), ranks_in(spanned)
    return Family(
        Card(digest, _lowest(first.data), _lowest(first.reduced_over), first.shard),
        names=tuple((place, held.name) for place, held in members),
        keys=tuple(id(held.parameter) for _, held in members),
        peers=peers,
        copies=ranks_in(first.reduced_over) // first.shards,
        reduced_weight=first.shards / span,
        sent_weight=(first.shards / first.data_shards) / (span / peers),
    )


def _lowest(lines: Iterable[Line]) -> list[int]:
    return sorted({min(line.ranks) for line in lines})
