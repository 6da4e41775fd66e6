"""Finding copies of a parameter that have drifted apart, at a small cost in each step.

A checksum is the wrapping sum of a tensor's words, which reads the tensor once and copies nothing.
A large family is read a tenth at a time. The part follows from the ledger's position, which copies
share. It moves on by the golden ratio, so that all parts come up with any number of microbatches.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from .._record.format import Alarm
from .._reduce.ledger import Entry, to_host
from .._stats.channel import Channel, Floats
from .._stats.inventory import Family
from .._stats.roster import Roster
from .._tools.diagnosis import WORDS
from .._torch.tensors import local_of, plain

PART_BYTES = 16 * 2**20  # a family of up to this size is read whole in every step
MOST_PARTS = 10
_GOLDEN = (math.sqrt(5) - 1) / 2
_EXACT = 2**52  # a whole number below this is exact in float64


class Checksums(NamedTuple):
    """Those of some of this rank's parameters. Wait for the current stream before reading them."""

    entries: list[Entry]

    @classmethod
    def take(
        cls, families: Sequence[Family], reduced: Mapping[int, nn.Parameter], position: int
    ) -> "Checksums":
        """Read this step's part of each family that has copies. `reduced` is by `id`."""
        by_device: dict[torch.device, dict[int, torch.Tensor]] = collections.defaultdict(dict)
        for family in [each for each in families if each.copies > 1]:
            held = [(key, local_of(reduced[key])) for key in family.keys if key in reduced]
            size = sum(tensor.numel() * tensor.itemsize for _, tensor in held)
            parts = min(size // PART_BYTES + 1, MOST_PARTS)
            for key, tensor in held[int(position * _GOLDEN % 1 * parts) :: parts]:
                if tensor.numel():
                    by_device[tensor.device][key] = _checksum(tensor)
        sums = [(tuple(each), torch.stack([*each.values()])) for each in by_device.values()]
        return cls(to_host([Entry(keys, values.double()) for keys, values in sums]))


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    tensor = plain(tensor.detach())
    if tensor.itemsize > 4:  # only a last dimension without gaps can be cut into smaller words
        tensor = tensor.contiguous().view(-1)
    words = tensor.view(WORDS[min(tensor.itemsize, 4)])
    return words.sum(dtype=words.dtype)


def find(
    channel: Channel,
    roster: Roster,
    positions: Floats,
    families: Sequence[Family],
    checksums: Mapping[int, float],
) -> list[Alarm]:
    """The ranks whose copies differ from most others, or in a tie from the lowest rank's.

    It takes one sum. If some differ, it takes two more to name a parameter for the first few.
    """
    own = [[int(checksums.get(key, 0)) for key in family.keys] for family in families]
    totals = np.zeros(len(roster.rows))
    for seat, sums in enumerate(own, roster.first_seat):
        totals[seat] = sum(value * (2 * at + 1) for at, value in enumerate(sums)) % _EXACT
    channel.sum(totals)

    odd: dict[int, tuple[int, int]] = {}  # for a rank's row, its seat and one that is as most are
    for seats in roster.copies:
        if np.ptp(totals[seats]) and not np.ptp(positions[roster.rows[seats]]):
            usual = collections.Counter(totals[seats].tolist()).most_common(1)[0][0]
            sound = int(seats[totals[seats] == usual][0])
            for seat in seats[totals[seats] != usual].tolist():
                odd.setdefault(int(roster.rows[seat]), (seat, sound))
    if not odd:
        return []

    asked = {seat for pair in list(odd.values())[:8] for seat in pair}
    listed = {
        seat: [[name, value] for (_, name), value in zip(family.names, sums)]
        for seat, (family, sums) in enumerate(zip(families, own), roster.first_seat)
        if seat in asked
    }
    lists = {int(seat): sums for sent in channel.gather(listed) for seat, sums in sent.items()}
    alarms = []
    for row, (seat, sound) in odd.items():
        pairs = zip(lists.get(seat, ()), lists.get(sound, ()))
        name = next((ours[0] for ours, theirs in pairs if ours != theirs), None)
        alarms.append(Alarm("drift", roster.ranks[row], roster.hosts[row], name, None))
    return alarms
