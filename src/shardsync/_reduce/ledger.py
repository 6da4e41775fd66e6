"""What `watch=True` knows of a model's present gradients: what was sent, and in what time.

[Note: the life of a gradient's figures]
The figures last as long as the gradient does. Nothing tells shardsync of `zero_grad`, so when a
backward has finished writing `.grad`, the ledger is sealed: it notes each gradient's version. The
next backward opens it again. It then drops the figures of every gradient that has been freed or
written to since, and adds to the others. So figures can still be read after `zero_grad`.
Some writes leave the version as it is, so the seal also keeps a few values, in a `Probe`.

A part of a model with a ledger of its own may sit out a backward, and is then not opened. So the
first ledger that is opened notes which others have lost their gradients, and `current` omits those.

[Note: the norm of the reduced gradient]
`stats` usually reads it from `.grad`, which costs nothing in the steps that do not ask. That fails
once `.grad` has been clipped or freed. So it can be measured when the ledger is sealed instead.
That is done for a model's first gradient, and for every one after a reader has come too late.
"""

import collections
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import nn

from .._plan.policy import select_kernels
from .._torch import capture, pipelining
from .._torch.tensors import local_of, plain, version_of
from .clock import Lap, clock_of
from .probe import Probe

_MOST_ENTRIES = 256  # beyond this, the entries of equal buckets are added up
_MOST_LAPS = 1024  # a gradient that is never dropped keeps the times of this many backward passes


class Entry(NamedTuple):
    """Sums of squares on a device. A sum is NaN if its gradient held an inf or a NaN."""

    keys: tuple[int, ...]  # the `id` of each sum's parameter
    squares: torch.Tensor  # float64. Any values beyond the last key mean nothing
    ignored: frozenset[int] = frozenset()  # the keys whose sums do not count


class Ledger:
    """The figures of one FSDP root, one DDP, or one `replicate` call. Its front end owns it.

    Args:
        device: Where the model computes.
        kernels: The policy's choice of kernels.
    """

    # `shardsync run --watch` sets these two. One is told of each new gradient, and the other of
    # each ledger that is about to drop figures.
    after_reducing: Callable[[], None] | None = None
    before_drop: Callable[["Ledger"], None] | None = None
    latest = 0  # the highest `position` so far
    _all: ClassVar["weakref.WeakSet[Ledger]"] = weakref.WeakSet()
    _swept = 0  # what `latest` was when all ledgers were last looked at

    def __init__(self, device: torch.device, kernels: str) -> None:
        self.clock, self._kernels = clock_of(device), "torch" if kernels == "torch" else "auto"
        self.sent: list[Entry] = []  # this rank's own gradients, by reduction
        self.laps: collections.deque[Lap] = collections.deque(maxlen=_MOST_LAPS)
        # These two are by a parameter's `id`. A divisor is listed only if the user has set one.
        self.counts: collections.Counter[int] = collections.Counter()  # of its reductions
        self.divisors: dict[int, float] = {}
        # The `id`s of the gradients that are no independent samples, such as Partial ones.
        self.dependent: set[int] = set()
        self.microbatches = 1  # by which a pipeline has divided the gradients after the reduction
        # The number of its last reducing backward among those of all ledgers in this process.
        # Data-parallel peers reduce together, and so have the same number.
        self.position = 0
        self.captured = False  # whether its last reduction was captured in a CUDA graph
        self.measures = False  # see [Note: the norm of the reduced gradient]
        self.parameters: dict[int, nn.Parameter] = {}  # those that have figures
        self._versions: list[int | None] | None = None  # while it is sealed, one for each of those
        self._probe = Probe({})
        self._gone_at: int | None = None  # what `latest` was when its gradients were found gone
        self._counted = False  # whether a reduction has been counted since the last seal
        self._joined = False  # whether this rank sent zeros under `join`, and kept no result
        self._dropped_any = False  # whether the model's first gradient is gone
        # This rank's part of the reduced gradients: those that were stepped in backward, and the
        # others if they were measured at the seal.
        self._stepped: list[Entry] = []
        self._measured: list[Entry] | None = None
        Ledger._all.add(self)

    # For the front ends

    def open(self) -> None:
        """Call it before anything writes `.grad`. See [Note: the life of a gradient's figures]."""
        self._sweep()
        if self._versions is None:
            return
        changed = set(self.parameters) if self._joined else self._changed()
        kept = self._keeps_any(changed)
        if (changed or not kept) and Ledger.before_drop is not None:
            Ledger.before_drop(self)
        if not kept:
            self.clear()
        elif changed:
            self._drop(changed)
        self._versions, self._stepped, self._gone_at = None, [], None
        if len(self.sent) > _MOST_ENTRIES:
            self._add_up()

    def stand_by(self) -> None:
        """In place of `open`, on a rank that has run out of data and only matches the others."""
        self._joined = True
        self.open()
        self._joined = True

    def clear(self) -> None:
        """Drop all figures."""
        self._dropped_any |= bool(self.parameters)
        self.sent, self.divisors, self.dependent, self.microbatches = [], {}, set(), 1
        self.parameters, self._versions, self._counted = {}, None, False
        self._stepped, self._measured, self._joined = [], None, False
        self._probe, self._gone_at = Probe({}), None
        self.counts.clear()
        self.laps.clear()

    def add(
        self, parameters: Sequence[nn.Parameter], squares: torch.Tensor, ignored: Iterable[int] = ()
    ) -> None:
        """Add sums of squares of what this rank sent, but for the `id`s in `ignored`."""
        self.sent.append(Entry(tuple(map(id, parameters)), squares, frozenset(ignored)))

    def count(self, parameters: Sequence[nn.Parameter], divisor: float | None = None) -> None:
        """Note one reduction of `parameters`, whose sum is divided by `divisor` if one is given."""
        keys = list(map(id, parameters))
        self.parameters.update(zip(keys, parameters))
        self.counts.update(keys)
        self._counted, self.captured = True, capture.capturing()
        if divisor is not None:
            self.divisors.update(dict.fromkeys(keys, divisor))

    def before_stepping(self, parameters: Iterable[nn.Parameter]) -> None:
        """Measure these reduced gradients, which an optimiser is about to free in backward."""
        self._stepped += self.measure_gradients(parameters)

    def seal(self) -> None:
        """Note that `.grad` is complete, and safe to read on the current stream."""
        if self._versions is None and self.parameters:
            self._note_gradients()
        if self._counted:
            Ledger.latest += 1
            self._counted, self.position, self._measured = False, Ledger.latest, None
            pipelining.listen_to_gradients(self)
            if Ledger.after_reducing is not None:
                Ledger.after_reducing()
            if self.measures or not self._dropped_any:
                self._measured = self.measure_gradients(self.parameters.values())

    def end_lap(self) -> None:
        """Count the clock's lap for the present gradients, and end it."""
        self.laps.append(self.clock.lap)
        self.clock.end_lap()

    def after_scaling(self, parameters: Collection[int], microbatches: int) -> None:
        """Follow a pipeline stage that has divided the gradients of `parameters`, given by `id`."""
        if self._versions is not None and not self.parameters.keys().isdisjoint(parameters):
            self._note_gradients()
            self.microbatches = microbatches
            if self._measured is not None:
                scale = microbatches**-2
                self._measured = [e._replace(squares=e.squares * scale) for e in self._measured]

    def after_trial(self, parameters: Collection[int]) -> None:
        """Forget what a pipeline stage has reduced while it inferred shapes, which is no step.

        Only some stages reduce then, such as a last one whose loss runs a backward of its own.
        """
        if not self.parameters.keys().isdisjoint(parameters) and self._has_lost_all():
            dropped_any = self._dropped_any
            self.clear()
            self._dropped_any = dropped_any

    # For the readers

    @staticmethod
    def current(ledgers: Sequence["Ledger"]) -> list["Ledger"]:
        """`ledgers`, without those whose gradients were gone before another's last backward."""
        last = max((each.position for each in ledgers), default=0)
        return [each for each in ledgers if each._gone_at is None or each._gone_at >= last]

    @property
    def complete(self) -> bool:
        """Whether it has figures, and every reduction that they cover has ended."""
        return self._versions is not None

    def reduced(self) -> list[Entry] | None:
        """This rank's part of the reduced gradient, or None if that is gone and was not measured.

        See [Note: the norm of the reduced gradient].
        """
        if self._joined:
            return None
        late = bool(self._changed(may_wait=self._measured is None))
        self.measures |= late
        if self._measured is not None:
            return self._stepped + self._measured
        return None if late else self._stepped + self.measure_gradients(self.parameters.values())

    def measure(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The sum of squares of this rank's part of each of `tensors`, which share a device."""
        parts = [local_of(tensor).detach() for tensor in tensors]
        dense = [plain(part.coalesce().values() if part.is_sparse else part) for part in parts]
        return select_kernels(self._kernels, dense[0].device.type).measure(dense)

    def measure_gradients(self, parameters: Iterable[nn.Parameter]) -> list[Entry]:
        """The sums of squares of `.grad` as it is now, with one entry for each device."""
        by_device: dict[torch.device, dict[int, torch.Tensor]] = collections.defaultdict(dict)
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                by_device[local_of(gradient).device][id(parameter)] = gradient
        return [Entry(tuple(each), self.measure([*each.values()])) for each in by_device.values()]

    def _sweep(self) -> None:
        """Note which other ledgers have lost all their gradients. It acts once after each seal."""
        if Ledger._swept == Ledger.latest:
            return
        Ledger._swept = Ledger.latest
        for other in Ledger._all:
            if other is not self and other.complete and other._gone_at is None:
                other._gone_at = Ledger.latest if other._has_lost_all() else None

    def _has_lost_all(self) -> bool:
        """Whether the seal found gradients, and none is left. One that is left ends the search."""
        found = False
        for parameter, old in zip(self.parameters.values(), self._versions or ()):
            found |= old is not None
            if (gradient := parameter.grad) is not None and old == version_of(gradient):
                return bool(self._probe.changed(may_wait=False)) and not self._keeps_any(
                    self._changed()
                )
        return found

    def _keeps_any(self, changed: set[int]) -> bool:
        """Whether the seal found any gradient that is not among `changed`."""
        pairs = zip(self.parameters, self._versions or ())
        return any(version is not None and key not in changed for key, version in pairs)

    def _note_gradients(self) -> None:
        self._versions, self._probe = self._present_versions(), Probe(self.parameters)

    def _present_versions(self) -> list[int | None]:
        gradients = [parameter.grad for parameter in self.parameters.values()]
        return [None if each is None else version_of(each) for each in gradients]

    def _changed(self, may_wait: bool = False) -> set[int]:
        """The `id`s of the parameters whose gradient has been freed or written since the seal."""
        triples = zip(self.parameters, self._versions or (), self._present_versions())
        same = {key: old == new for key, old, new in triples if old is not None}
        # A write that no version shows may have reached any of the gradients.
        unseen = any(same.values()) and any(map(same.get, self._probe.changed(may_wait)))
        return {key for key in same if unseen or not same[key]}

    def _drop(self, keys: set[int]) -> None:
        """Drop the figures of some parameters, as when only one of two optimisers has stepped."""
        self._dropped_any, self._measured = True, None
        entries = [e._replace(ignored=e.ignored | keys.intersection(e.keys)) for e in self.sent]
        self.sent = [entry for entry in entries if not entry.ignored.issuperset(entry.keys)]
        self.dependent -= keys
        self.laps.clear()
        for key in keys:
            del self.parameters[key], self.counts[key]

    def _add_up(self) -> None:
        """Bound the memory of gradients that are accumulated for long, or never dropped."""
        alike = collections.defaultdict(list)
        for keys, squares, ignored in self.sent:
            alike[keys, ignored].append(squares[: len(keys)])
        self.sent = [
            Entry(keys, torch.stack(parts).sum(0) if len(parts) > 1 else parts[0], ignored)
            for (keys, ignored), parts in alike.items()
        ]


def to_host(entries: Sequence[Entry]) -> list[Entry]:
    """`entries` as one on the CPU for each device. Wait for the current stream before reading."""
    by_device = collections.defaultdict(list)
    for entry in entries:
        by_device[entry.squares.device].append(entry)
    found = []
    for same in by_device.values():
        # No parameter has the `id` 0, so that can stand for all the sums that do not count.
        keys = tuple(0 if key in e.ignored else key for e in same for key in e.keys)
        squares = torch.cat([entry.squares[: len(entry.keys)] for entry in same])
        found.append(Entry(keys, squares.to("cpu", non_blocking=True), frozenset([0])))
    return found


def totals(entries: Iterable[Entry]) -> dict[int, float]:
    """The total of `entries` for each parameter, by its `id`. It synchronises with a device."""
    found: dict[int, float] = {}
    for keys, squares, ignored in entries:
        for key, value in zip(keys, squares.tolist()):
            if key not in ignored:
                found[key] = found.get(key, 0.0) + value
    return found
