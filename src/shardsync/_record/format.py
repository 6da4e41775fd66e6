"""The format of a record: one line of strict JSON for each optimiser step.

Users keep records and read them with their own tools. So a field may be added under the same
`FORMAT`, but removing one, or changing what it means, needs a new number.
"""

import json
import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

FORMAT = 1

# How every line begins, in any format. `LINE_START` also allows for other spacing.
OPENING = f'{{"format": {FORMAT}, "step": '
LINE_START = re.compile(r'\{\s*"format"\s*:\s*\d+\s*,\s*"step"')

AlarmKind = Literal["nonfinite", "spike", "slow", "drift"]


class Alarm(NamedTuple):
    """Something that went wrong on one rank in one step."""

    kind: AlarmKind
    rank: int  # The global rank.
    host: str
    parameter: str | None  # None if the alarm is about the rank as a whole.
    ratio: float | None  # The rank's figure over that of its peers, where there is one.


class Step(NamedTuple):
    """What a record holds about one optimiser step."""

    step: int  # After a restart this may go back, repeat, or begin at 1 again.
    time: float  # In seconds since the Unix epoch.
    run: str  # Differs for each start of the job.
    norm: float  # Of the reduced gradient.
    noise: float | None  # This and `signal` are the two terms of this step's noise scale.
    signal: float | None
    noise_scale: float | None  # The ratio of the two terms, each smoothed over recent steps.
    rank_norms: Sequence[float]  # This and the two lists of times are by global rank.
    compute_seconds: Sequence[float]
    wait_seconds: Sequence[float]
    alarms: Sequence[Alarm]


def encode(step: Step) -> bytes:
    """The line for `step`, with its line end. It is ASCII, since JSON escapes all else."""
    head = {
        "format": FORMAT,
        "step": int(step.step),
        "time": _finite(step.time),
        "run": step.run,
        "norm": _finite(step.norm),
        "noise": _finite(step.noise),
        "signal": _finite(step.signal),
        "noise_scale": _finite(step.noise_scale),
    }
    alarms = [
        alarm._asdict() | {"rank": int(alarm.rank), "ratio": _finite(alarm.ratio)}
        for alarm in step.alarms
    ]
    members = [
        json.dumps(head)[1:-1],
        f'"rank_norms": {_json_list(step.rank_norms)}',
        f'"compute_seconds": {_json_list(step.compute_seconds)}',
        f'"wait_seconds": {_json_list(step.wait_seconds)}',
        f'"alarms": {json.dumps(alarms)}',
    ]
    return ("{" + ", ".join(members) + "}\n").encode()


def _finite(value: float | None) -> float | None:
    """`value`, or None in place of an inf or NaN, which strict JSON cannot hold."""
    return float(value) if value is not None and math.isfinite(value) else None


def _json_list(values: Sequence[float]) -> str:
    """`values` as JSON, to five significant digits, since they are most of a record's size.

    The job waits for this, and one call of `format` is much faster than rounding and `json.dumps`.
    """
    text = ", ".join(["{:.5}"] * len(values)).format(*map(float, values))
    return "[" + text.replace("-inf", "null").replace("inf", "null").replace("nan", "null") + "]"
