"""The thread on which each rank shares the figures of its steps with the others.

[Note: watching never holds up training]
A rank cannot know that the others have reached the same optimiser step. One may have skipped it, or
run out of data. So the training thread only leaves a report in a queue, and never waits. This
thread pairs the ranks' reports, on a process group of its own. If it gets stuck, the queue fills
and reports are dropped, and training goes on.

A report carries its ledger's position, which data-parallel peers share. A rank that is behind its
peers has a report that they lack. It drops that one, and so the ranks fall into step again.
"""

import queue
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from .._reduce.ledger import totals
from .._stats.channel import Channel
from .._stats.inventory import Family
from .._stats.reading import Reading
from .._stats.survey import Survey
from . import drift
from .reporter import Reporter, tell
from .side_group import AbandonedError, SideGroup

MOST_WAITING = 256  # reports. Beyond this, new ones are dropped
PATIENCE = 5.0  # the seconds for which a rank that is ending waits for the others' next report


class Report(NamedTuple):
    """One rank's figures for one step."""

    step: int
    applied: bool  # whether an optimiser stepped with the gradient, even if it was not finite
    families: Sequence[Family]
    reading: Reading
    checksums: drift.Checksums  # taken before `reading`, whose events therefore cover them


class Monitor:
    """It lasts from a process group's first report until `close`. It never raises after it is made.

    Args:
        reporter: It takes the outcome of each step, on rank 0. `close` closes it.
    """

    def __init__(self, reporter: Reporter | None) -> None:
        self._reports: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        self._group, self._survey = SideGroup(self._out_of_patience), Survey(dist.get_world_size())
        self._reporter = reporter
        self._closing, self._progress = False, 0.0  # the last is when it last got anywhere
        self._overflowed = False
        self._thread = threading.Thread(target=self._run, name="shardsync-watch", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        """Whether it still takes reports."""
        return self._thread.is_alive()

    def submit(self, report: Report) -> None:
        """Queue `report`. See [Note: watching never holds up training]."""
        if self._reports.qsize() < MOST_WAITING:
            self._reports.put(report)
        elif not self._overflowed:
            self._overflowed = True
            tell(
                f"step {report.step} is {MOST_WAITING} steps ahead of what all ranks have "
                "reported, so steps are left out until they catch up. Every rank must train a "
                "model that shardsync reduces. Training goes on."
            )

    def close(self) -> None:
        """Finish the reports that the other ranks have too, and end the thread."""
        self._closing, self._progress = True, time.monotonic()
        self._reports.put(None)
        # A device that hangs would hold up the thread for good. The job must still be able to end.
        while self._thread.is_alive() and time.monotonic() < self._progress + 3 * PATIENCE:
            self._thread.join(PATIENCE)
        if self._reporter is not None:
            self._reporter.close()

    def _out_of_patience(self) -> bool:
        return self._closing and time.monotonic() > self._progress + PATIENCE

    def _run(self) -> None:
        step = 1
        try:
            channel = self._group.connect()
            while (report := self._reports.get()) is not None:
                step = report.step
                self._share(channel, report)
                self._progress = time.monotonic()
        except AbandonedError as error:
            tell(f"the steps from {step} on were not watched, because {error}.")
        except Exception as error:  # such as a rank that has ended
            tell(f"the steps from {step} on are not watched. Training goes on. The cause: {error}")
        finally:
            self._group.close()

    @torch.no_grad()
    def _share(self, channel: Channel, report: Report) -> None:
        # A new thread begins on GPU 0, where timing an event would give every rank a context.
        if (device := report.reading.device).type != "cpu" and device.index is not None:
            torch.accelerator.set_device_index(device.index)
        families, roster = report.families, self._survey.roster
        while True:
            known = roster is not None and roster.describes(families)
            everyone_known, positions = channel.rows([known, report.reading.position]).T
            if roster is None or not everyone_known.all():
                roster = self._survey.enrol(channel, families)
            behind = np.zeros(len(positions), bool)
            for rows in roster.teams if np.ptp(positions) else ():
                behind[rows] |= positions[rows] < positions[rows].max()
            if behind[channel.row]:
                return
            if not behind.any():
                break
        summary = self._survey.take(channel, families, report.reading)
        # A rank that has run out of data under `join` is behind by design, until all have.
        checksums = {} if summary.late else totals(report.checksums.entries)
        apart = drift.find(channel, roster, positions, families, checksums)
        if self._reporter is not None:
            self._reporter.note(report.step, report.applied, roster, summary, apart)
