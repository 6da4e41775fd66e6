"""The lines that rank 0 prints for the user, such as progress and the results of `run`'s flags."""

import contextlib
import os
import sys

import torch.distributed as dist


def say(text: str, speaker: int = 0) -> None:
    """Print `text` to stderr on the rank `speaker`, whatever the script has done to logging.

    It also works at exit, after the process group has been destroyed, and it never raises.
    """
    if rank() == speaker:
        # One write, so that other ranks' output cannot fall between the lines.
        with contextlib.suppress(OSError, ValueError):  # the disk is full, or stderr is closed
            print(f"{text}\n", end="", file=sys.stderr, flush=True)


def rank() -> int:
    """This process's rank. Without a process group, it is the rank that was seen last."""
    global _rank
    if dist.is_initialized():
        _rank = dist.get_rank()
    return _rank


_rank = int(os.environ.get("RANK", 0))
