"""How long this rank works in forward and backward, and how long it waits for other ranks.

A rank has one clock for each device, which all watched models share, since their forward and
backward passes may lie inside one another. The front ends switch it between work, waiting and
idleness. On a GPU a switch records an event on the current stream, so the host never waits.
"""

import contextlib
import enum
import itertools
import math
import time
import weakref
from collections.abc import Iterator

import torch

from .._torch import capture, pipelining

_MOST_STAMPS = 256  # beyond this, a lap adds up the events that have passed, and frees them
_NOTHING = contextlib.nullcontext()


class Activity(enum.Enum):
    """What a rank is doing."""

    IDLE = enum.auto()  # anything outside forward and backward, such as loading data
    WORK = enum.auto()
    WAIT = enum.auto()  # for a collective, or for another pipeline stage


class _HostStamp:
    """A moment on the host's clock, with the methods of a device's event."""

    __slots__ = ("_seconds",)

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_HostStamp") -> float:
        return (later._seconds - self._seconds) * 1000


class Lap:
    """The time from the end of one backward to the end of the next."""

    def __init__(self) -> None:
        self._stamps: list[tuple[torch.Event, Activity]] = []  # each with what began at it
        self._totals = dict.fromkeys(Activity, 0.0)
        self.captured = False  # it lies in a CUDA graph, whose replays cannot be timed

    def note(self, stamp: torch.Event, activity: Activity) -> None:
        """Record that `activity` began at `stamp`."""
        self._stamps.append((stamp, activity))
        if len(self._stamps) % _MOST_STAMPS == 0:
            passed = list(itertools.takewhile(lambda each: each[0].query(), self._stamps))
            self._totals = _add_up(passed, self._totals)
            del self._stamps[: max(len(passed) - 1, 0)]

    def seconds(self) -> tuple[float, float]:
        """The seconds of work and of waiting. It blocks until the device has finished the lap."""
        if self.captured:
            return math.nan, math.nan
        for stamp, _ in self._stamps:
            stamp.synchronize()
        totals = _add_up(self._stamps, self._totals)
        return totals[Activity.WORK], totals[Activity.WAIT]


def _add_up(
    stamps: list[tuple[torch.Event, Activity]], earlier: dict[Activity, float]
) -> dict[Activity, float]:
    totals = dict(earlier)
    for (start, activity), (end, _) in itertools.pairwise(stamps):
        totals[activity] += start.elapsed_time(end) / 1000
    return totals


class Clock:
    """The clock of one device. Get it with `clock_of`. It lasts as long as any ledger holds it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._activity = device, Activity.IDLE
        self.lap = Lap()  # the one that is running

    def switch(self, activity: Activity) -> None:
        """Count the time from now on as `activity`."""
        if activity is self._activity:
            return
        self._activity = activity
        if capture.capturing():
            self.lap.captured = True
        else:
            self.lap.note(_stamp(self.device), activity)

    def work(self) -> None:
        """Note that a training forward or a backward is running."""
        pipelining.listen_to_waits(self)
        self.switch(Activity.WORK)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Count this block as waiting."""
        before = self._activity
        self.switch(Activity.WAIT)
        try:
            yield
        finally:
            if self._activity is Activity.WAIT:  # or else the lap has ended meanwhile
                self.switch(before)

    def waiting_in_step(self) -> contextlib.AbstractContextManager[None]:
        """Like `waiting`, but it counts nothing outside a training step, as in an evaluation."""
        return self.waiting() if self._activity is Activity.WORK else contextlib.nullcontext()

    def end_lap(self) -> None:
        """Note that a backward has ended, and begin a new lap."""
        self.switch(Activity.IDLE)
        self.lap = Lap()


def _stamp(device: torch.device) -> torch.Event:
    if device.type == "cpu":
        return _HostStamp()  # type: ignore[return-value]
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


_clocks: "weakref.WeakValueDictionary[torch.device, Clock]" = weakref.WeakValueDictionary()


def clock_of(device: torch.device) -> Clock:
    """This process's clock for `device`."""
    return _clocks.setdefault(device, Clock(device))


def waiting(clock: Clock | None) -> contextlib.AbstractContextManager[None]:
    """`clock.waiting()`, or a context that does nothing if there is no clock."""
    return _NOTHING if clock is None else clock.waiting()
