"""How ranks decide something together between two steps, without any risk of waiting for ever.

[Note: meetings] A collective cannot be called off, so a rank that has skipped a step, or has run
out of data, would hang the others. A meeting goes through the job's store instead. Each rank leaves
a note, and waits for a limited time. The last to arrive proposes an outcome, and a rank whose time
is up proposes that there is none. The store keeps only the first proposal, so all read the same.

If there is an outcome, all ranks were waiting at the same moment. Each had finished all the
collectives that it had begun, so all stand at the same place in the order of those. That is what
makes it safe to change the reduction, however the ranks have counted their steps.
"""

import collections
import contextlib
import itertools
import json
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._torch import c10d
from .restarts import store_prefix

# By topic, the numbers of this process's series of meetings.
_series: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class EndedError(RuntimeError):
    """There will be no further meeting. The message says why."""


class Meetings:
    """One rank's part in a series of meetings of all the ranks that have made such an object.

    Notes and outcomes are whatever JSON can hold. Every method raises a RuntimeError if the store
    cannot be reached. The objects of one `topic` are matched in the order in which they were made.
    """

    def __init__(self, topic: str = "") -> None:
        self._prefix = f"{store_prefix('meetings')}/{topic}{next(_series[topic])}"
        self._group = weakref.ref(c10d.default_group())
        self._number = 0  # of the first meeting whose end this rank has not seen
        self._size = 0  # how many ranks meet. The first meeting with an outcome settles that.
        self._store.add("members", 1)

    def missed(self) -> bool:
        """Whether a meeting has ended without this rank."""
        return self._store.check([self._key("end")])

    def attend(self, note: Any, conclude: Callable[[list[Any]], Any], patience: float) -> Any:
        """Wait up to `patience` seconds for the others. The last calls `conclude` on all notes.

        Returns:
            The same on every rank that came: what `conclude` returned, or None if not all came.

        Raises:
            EndedError: If a rank has called `end`, or if the others meet without this rank.
        """
        store = self._store
        while self.missed():
            self._propose({}, place=None)
        store.append(self._key("notes"), json.dumps(note) + "\n")  # type: ignore[attr-defined]
        place = store.add(self._key("present"), 1)
        if place == (self._size or store.add("members", 0)):
            notes = [json.loads(line) for line in store.get(self._key("notes")).splitlines()]
            return self._propose({"outcome": conclude(notes), "size": place}, place)
        with contextlib.suppress(RuntimeError):  # the time is up
            store.wait([self._key("end")], timedelta(seconds=patience))
        return self._propose({}, place)

    def end(self, reason: str) -> None:
        """Come to no further meeting. The other ranks hear `reason`, and do not wait."""
        with contextlib.suppress(EndedError):
            while True:
                self._propose({"ended": reason}, place=None)

    def _propose(self, proposal: dict[str, Any], place: int | None) -> Any:
        """End this meeting unless it has ended, and return its outcome.

        `place` is this rank's in the order of arrival, or None if it has not come.
        """
        first = json.loads(self._store.compare_set(self._key("end"), "", json.dumps(proposal)))
        self._number += 1
        if "ended" in first:
            raise EndedError(first["ended"])
        if "outcome" in first:
            if place is None or place > first["size"]:
                raise EndedError("the other ranks began before this one had a model")
            self._size = first["size"]
        return first.get("outcome")

    def _key(self, name: str) -> str:
        return f"{self._number}/{name}"

    @property
    def _store(self) -> dist.Store:
        """It is not kept, so that it ends with the process group."""
        if (group := self._group()) is None or c10d.is_destroyed(group):
            raise EndedError("the process group was destroyed")
        return dist.PrefixStore(self._prefix, c10d.default_store())
