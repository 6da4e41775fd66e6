"""Putting alarms into words for the log, without flooding it."""

import collections
from collections.abc import Callable, Sequence

from .._record.format import Alarm

MOST_NAMED = 3  # of the ranks that raise the same kind of alarm in one step
FIRST_FEW = 3  # so many spikes or NaNs are all printed. After that the gaps between lines double
QUIET_STEPS = 1000  # after this many steps without an alarm of some kind, it is news again
MOST_RANKS = 16  # so many ranks are each named at once the first time. Others wait for a line


class _Kind:
    """What has been said of one kind of alarm, since it was last quiet."""

    def __init__(self) -> None:
        self.steps = self.last_step = self.unsaid = 0  # the first counts the steps that had one
        self.named: set[int] = set()


class AlarmLog:
    """Prints a rank's first alarm of each kind at once, and its repeats more and more rarely."""

    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._kinds: dict[str, _Kind] = {}

    def note(self, step: int, alarms: Sequence[Alarm], applied: bool) -> None:
        """Print what is due. `applied` says whether an optimiser stepped with this gradient."""
        by_kind = collections.defaultdict(list)
        for alarm in alarms:
            by_kind[alarm.kind].append(alarm)
        for name, same in by_kind.items():
            kind = self._kinds.get(name)
            if kind is None or step - kind.last_step > QUIET_STEPS:
                kind = self._kinds[name] = _Kind()
            kind.steps, kind.last_step = kind.steps + 1, step
            same.sort(key=lambda alarm, named=kind.named: alarm.rank in named)  # type: ignore[misc]
            news = same[0].rank not in kind.named and len(kind.named) < MOST_RANKS
            if not (news or _is_due(name, kind.steps)):
                kind.unsaid += 1
                continue
            if len(kind.named) < MOST_RANKS:
                kind.named.update(alarm.rank for alarm in same)
            self._say(_line(step, same, kind.unsaid, applied))
            kind.unsaid = 0


def _is_due(kind: str, count: int) -> bool:
    """Whether to print the `count`th alarm of `kind`. Those that last are printed less often."""
    if kind in ("slow", "drift"):
        return count >= 100 and str(count).rstrip("0") == "1"
    return count <= FIRST_FEW or (count >= 8 and count.bit_count() == 1)


def _line(step: int, alarms: Sequence[Alarm], unsaid: int, applied: bool) -> str:
    parts = [describe(alarm) for alarm in alarms[:MOST_NAMED]]
    if more := len(alarms) - len(parts):
        parts.append(f"so {'has 1 more rank' if more == 1 else f'have {more} more ranks'}")
    line = f"step {step}: {'; '.join(parts)}."
    if alarms[0].kind == "nonfinite" and not applied:
        line += " No optimiser applied it. Under a GradScaler that is normal now and then."
    if unsaid:
        line += f" Steps with such an alarm since the last line: {unsaid}."
    return line


def describe(alarm: Alarm) -> str:
    """One alarm as a clause. A name's control characters are escaped, so it stays on its line."""
    who = f"rank {alarm.rank} on host {_text(alarm.host)}"
    where = "" if alarm.parameter is None else f" in {_text(alarm.parameter)}"
    if alarm.kind == "nonfinite":
        return f"{who} has sent a NaN or an inf{where}"
    if alarm.kind == "spike":
        return f"{who} has sent a spike{where}, {alarm.ratio:.3g} times its peers' norm"
    if alarm.kind == "slow":
        return f"{who} has been steadily slow, taking {alarm.ratio:.2f} times as long as its peers"
    return f"{who} has drifted apart from the other replicas{where}"


def _text(name: str) -> str:
    return name if name.isprintable() else repr(name)
