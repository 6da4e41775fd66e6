"""The order of `--compare`'s turns, and the table that follows from their times."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

from .._plan.policy import ReducePolicy, as_code
from .._tools import measuring
from .._tools.comparison import Comparison, Trial, advise, tabulate

MOST_STEPS = 100
ROUNDS = 5  # each contender has one turn in each round
FEWEST_FOR_ADVICE = 3  # rounds. With fewer, an interval says too little about the noise.


class Turns:
    """The turns of `contenders`, which fill at most `steps` steps. It is the same on every rank.

    A turn has `warm_up` untimed steps, and then `timed` ones. In the first round one more follows,
    in which memory is measured. Speeds are relative to the first contender. That is None, which
    stands for stock, unless stock can take no turn.
    """

    def __init__(self, contenders: Sequence[ReducePolicy | None], warm_up: int, steps: int) -> None:
        count = len(contenders)
        self.contenders, self.warm_up = contenders, warm_up
        self.timed = max(1, (steps - count) // (ROUNDS * count) - warm_up)
        self.steps = ROUNDS * count * (warm_up + self.timed) + count
        # In rotating order, so that drift and what ran before affect all alike.
        self._order = [contenders[(at + i) % count] for at in range(ROUNDS) for i in range(count)]
        self._seconds: dict[ReducePolicy | None, list[float]] = {each: [] for each in contenders}
        self._peaks: dict[ReducePolicy | None, int | None] = {}
        self._done = 0

    @property
    def rounds(self) -> int:
        """How many rounds are complete."""
        return self._done // len(self.contenders)

    @property
    def contender(self) -> ReducePolicy | None:
        """Whose turn it is."""
        return self._order[self._done]

    @property
    def length(self) -> int:
        """The steps of the present turn."""
        return self.warm_up + self.timed + (self.rounds == 0)

    def finish_turn(self, seconds: float, peak_bytes: int | None) -> None:
        """Note the slowest rank's step and the highest peak, and go on to the next turn."""
        self._seconds[self.contender].append(seconds)
        self._peaks.setdefault(self.contender, peak_bytes)
        self._done += 1

    def report(self, spell: Callable[[ReducePolicy], str]) -> list[str]:
        """The table so far and the advice, as lines. There are none until two have had a turn.

        `spell` gives what the user must type for a policy.
        """
        if self._done < 2:
            return []
        rows, first = [], self._seconds[self.contenders[0]]
        for policy, peak in self._peaks.items():
            speed, low, high = measuring.speed(self._seconds[policy], first)
            seconds = statistics.median(self._seconds[policy])
            # Each turn has batches of its own, so there is no distance from stock to measure.
            rows.append(Trial(policy, seconds, speed, (low, high), peak, error=0.0))
        result = Comparison(tuple(rows))
        lines = tabulate(result, distances=False)
        if self.rounds < FEWEST_FOR_ADVICE:
            return [*lines, f"That is too few turns for advice. All take {self.steps} steps."]
        if self.rounds < ROUNDS:
            lines += [
                f"With {self.rounds} of {ROUNDS} rounds, the intervals are less sure than 95%."
            ]
        return [*lines, *advise(result, spell)]


def command_for(policy: ReducePolicy) -> str:
    """The shortest `shardsync run` that sets `policy`."""
    words = ["shardsync run"]
    for field in dataclasses.fields(policy):
        if (value := getattr(policy, field.name)) != field.default:
            words.append(f"--{field.name}" if value is True else f"--{field.name} {value}")
    return " ".join([*words, "SCRIPT"])


def argument_for(policy: ReducePolicy) -> str:
    """What sets `policy` in a script that chooses its own, and so ignores the flags."""
    return f"reduce=shardsync.{as_code(policy)}"
