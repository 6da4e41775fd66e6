"""Reading a record in batches of steps, past any lines that are damaged."""

import codecs
import io
import json
import operator
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .errors import PlotError
from .format import FORMAT, LINE_START, Alarm

# Lines are parsed this many characters at a time, which is much faster than one by one.
BATCH_CHARACTERS = 1 << 18
# A line of a million ranks is shorter than this. So a longer line is taken to be damaged, and a
# file that has no step in this many characters is taken not to be a record.
MOST_CHARACTERS = 1 << 25

# What Python and NumPy raise for text that is not JSON, or for JSON that is not a step.
DAMAGE = (ValueError, TypeError, KeyError, OverflowError, RecursionError)
# Where a line may have been joined to another. A crash can leave NULs in place of data, and `cat`
# can put a byte order mark, or the start of a line, right after a line that was cut short.
SEAM = re.compile(rf"[\0\ufeff]+|(?={LINE_START.pattern})")


class ByRank(NamedTuple):
    """One list by rank from each step of a batch, end to end, since their lengths may differ."""

    values: np.ndarray  # NaN where the record has null.
    lengths: np.ndarray  # One for each step.


class Batch(NamedTuple):
    """Steps that follow each other in a record, with one array for each field that is drawn."""

    step: np.ndarray
    run: Sequence[str]
    norm: np.ndarray  # NaN where the record has null, as in `noise_scale`.
    noise_scale: np.ndarray
    rank_norms: ByRank
    compute_seconds: ByRank
    wait_seconds: ByRank
    alarms: list[tuple[int, Alarm]]  # Each with the index of its step in this batch.


class RecordReader:
    """Iterates over the steps of the record at `path`, as `Batch`es.

    Iterating raises `PlotError` if the file cannot be read, has no step, or has a newer format.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self.damaged = 0  # How many lines have been left out so far.

    def __iter__(self) -> Iterator[Batch]:
        try:
            with open(self._path, "rb") as file:
                yield from self._batches(file)
        except OSError as error:
            raise PlotError(
                f"cannot read {self._path!r}: {error.strerror}. "
                "Name a readable file that `shardsync run --record FILE` wrote."
            ) from error

    def _batches(self, file: io.BufferedReader) -> Iterator[Batch]:
        head = file.peek()
        found, characters = False, 0
        with io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace") as decoded:
            while text := decoded.read(BATCH_CHARACTERS) + decoded.readline(MOST_CHARACTERS):
                characters += len(text)
                if batch := self._salvage([line for line in text.split("\n") if line.strip()]):
                    found = True
                    yield batch
                elif not found and characters > MOST_CHARACTERS:
                    break
        if not found:
            raise PlotError(f"{self._path!r} {self._why_no_steps(head)}")

    def _salvage(self, lines: list[str]) -> Batch | None:
        """The steps in `lines`, if there are any. The lines that hold none are counted."""
        if batch := self._parse(lines):
            return batch
        pieces = [piece for line in lines for piece in SEAM.split(line) if piece.strip()]
        whole = [piece for piece in pieces if self._parse([piece])]
        self.damaged += len(pieces) - len(whole)
        return self._parse(whole)

    def _parse(self, lines: list[str]) -> Batch | None:
        """The steps in `lines`, or None unless each line is exactly one step."""
        try:
            rows = json.loads(f"[{','.join(lines)}]")
            formats = {row["format"] for row in rows if "step" in row}
            if formats and (newest := operator.index(max(formats))) > FORMAT:
                raise PlotError(
                    f"{self._path!r} has lines of format {newest}, and this shardsync reads format "
                    f"{FORMAT}. Upgrade it: pip install --upgrade shardsync"
                )
            return _batch(rows) if formats == {FORMAT} and len(rows) == len(lines) else None
        except DAMAGE:
            return None

    def _why_no_steps(self, head: bytes) -> str:
        """The cause and the cure for a file that begins with `head`, and has no step."""
        if head.startswith(b"\x1f\x8b"):
            return "is compressed with gzip. Unpack it with gunzip, and plot the result."
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b'"\0f\0o\0r\0' in head:
            return "is in UTF-16 or UTF-32, and a record is in UTF-8. Save it again as UTF-8."
        if not self.damaged:
            return "is empty. Plot it once the job has taken an optimiser step."
        if head.startswith(b'{"format": %d,' % FORMAT):
            return "has no whole step, only damaged lines. Let the job record more steps."
        return (
            "is not a record: none of its lines is a step in JSON. "
            "Name a file that `shardsync run --record FILE` wrote."
        )


def _batch(rows: list[dict[str, Any]]) -> Batch:
    """The parsed lines `rows` as arrays. Raises one of `DAMAGE` if any of them is not a step."""
    fields = operator.itemgetter(*Batch._fields)
    step, run, norm, noise_scale, rank_norms, compute, wait, alarms = zip(*map(fields, rows))
    return Batch(
        np.fromiter(map(operator.index, step), np.int64),
        run,
        np.fromiter(norm, float),
        np.fromiter(noise_scale, float),
        _by_rank(rank_norms),
        _by_rank(compute),
        _by_rank(wait),
        [(index, _alarm(alarm)) for index, raised in enumerate(alarms) for alarm in raised],
    )


def _by_rank(lists: Sequence[list[float | None]]) -> ByRank:
    # Unlike `len`, `list.__len__` refuses a string, whose digits would be read as numbers.
    lengths = np.fromiter(map(list.__len__, lists), np.int64)
    return ByRank(np.fromiter(chain.from_iterable(lists), float, lengths.sum()), lengths)


def _alarm(fields: dict[str, Any]) -> Alarm:
    kind, rank, host, parameter, ratio = (fields[name] for name in Alarm._fields)
    names = (kind, host, "" if parameter is None else parameter)
    if not (all(isinstance(name, str) for name in names) and 0 <= operator.index(rank) < 2**31):
        raise ValueError("not an alarm")
    return Alarm(kind, rank, host, parameter, None if ratio is None else float(ratio))
