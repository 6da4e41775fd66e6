"""The simple gradient noise scale of McCandlish et al., 2018.

Take n gradients x, one for each rank and reduction, and their mean m. The noise is
S = (sum |x|^2 - n |m|^2) / (n - 1), the signal is |m|^2 - S / n, and the scale is their ratio. Both
terms are linear in the sums of squares, so each rank works out its share, and the shares are added.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .channel import Floats
from .inventory import Family
from .reading import Figures


class Terms(NamedTuple):
    """The two terms, in the units of the reduced gradient's square."""

    noise: float
    signal: float

    @property
    def scale(self) -> float:
        """Their ratio. One step's estimate of the signal can be negative."""
        if self.signal <= 0:
            return math.inf if self.noise > 0 else 0.0
        return max(self.noise / self.signal, 0.0)


def fewest_reductions(figures: Sequence[Figures]) -> float:
    """The number of this rank's batches in the gradient.

    A group that is reduced more often than the others, as one that runs twice in a forward is,
    sends only a part of a batch's gradient each time.
    """
    counts = [each.reductions[each.reductions > 0] for each in figures]
    return min((float(each.min()) for each in counts if len(each)), default=1.0)


def shares(
    family: Family, figures: Figures, batches: float, most_peers: int
) -> tuple[Floats, Floats, Floats]:
    """This rank's share of each parameter's noise and signal, and 1 where it has none.

    An expert has fewer peers than the dense layers, and each of its samples covers the batches of
    several ranks. Its noise is scaled up to that of one rank's batch.
    """
    k = figures.reductions
    n = family.peers * k
    usable = (n > 1) & (figures.dependent == 0)
    squared_mean = family.reduced_weight * figures.reduced / k**2
    noise = (figures.gain**2 * family.sent_weight * figures.sent - n * squared_mean) / (n - 1)
    signal = k**2 * (squared_mean - noise / n)
    noise = noise * k * batches * (most_peers / family.peers)
    return np.where(usable, noise, 0), np.where(usable, signal, 0), (~usable).astype(np.float64)
