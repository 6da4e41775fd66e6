"""The flags of `shardsync run` in a process of the pool, which outlives the job."""

import collections
import contextlib
import gc
import io
import itertools
import time
from unittest import mock

import torch.distributed as dist

import shardsync
from shardsync._cli import run
from shardsync._run import meetings
from shardsync._run.optimizer_steps import OptimizerSteps
from shardsync._tools import switch

from .oracle import everyones


@contextlib.contextmanager
def following(*flags, **fields):
    """Run the block as `shardsync run` would with `flags`, and with a policy of `fields`.

    Gives what this rank prints to stderr. The end of the block stands for the process's exit.
    """
    policy, opened, start = shardsync.ReducePolicy(**fields), [], OptimizerSteps.__init__
    followers = run._followers(policy, {name: name in flags for name in run.FOLLOWING})
    # The ranks of the pool have not all run the same tests, and the store may have served others.
    first = everyones(time.monotonic_ns())[0]
    series = collections.defaultdict(lambda: itertools.count(first))

    def record(steps, *args, **kwargs):
        opened.append(steps)
        start(steps, *args, **kwargs)

    with (
        mock.patch.object(meetings, "_series", series),
        mock.patch.object(OptimizerSteps, "__init__", record),
        mock.patch.multiple(switch._switch, followers=followers, on_forward=[]),
        mock.patch.object(gc, "collect", lambda *_: 0),  # it takes longer than these steps
        contextlib.redirect_stderr(io.StringIO()) as output,
    ):
        shardsync.enable(policy)
        try:
            yield output
        finally:
            for steps in opened:
                steps._at_exit()
                steps.close()
                steps._remove_hooks()
            shardsync.disable()


def assert_said(output, *phrases, speaker=0):
    """The rank `speaker` has printed each of `phrases` once, and no other has printed them."""
    text = output.getvalue()
    for phrase in phrases:
        assert text.count(phrase) == (dist.get_rank() == speaker), f"{phrase!r} in:\n{text}"
