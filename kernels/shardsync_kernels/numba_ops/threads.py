"""Sharing one call of a kernel among as many threads as torch uses.

These are not Numba's own threads, whose layers are unsafe under `fork` or under concurrent calls.
"""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch

from ..wire import CELL
from ..worker import Worker
from . import tuning


def run(kernel: Callable[..., None], columns: range, height: int, *arguments: object) -> None:
    """Call `kernel(first, last, *arguments)` for ranges that cover `columns`, and wait for all.

    Args:
        kernel: A function from `loops`.
        columns: The columns to work on. They are cut only at whole cells from their start.
        height: The number of values that the kernel moves for each column.
        arguments: The kernel's other arguments.
    """
    shares = len(columns) * height // tuning.GRAIN
    if shares <= 1 or (shares := min(shares, torch.get_num_threads())) == 1:
        kernel(columns.start, columns.stop, *arguments)
        return
    cuts = [columns[len(columns) * index // shares // CELL * CELL] for index in range(shares)]
    own, *others = itertools.pairwise([*cuts, columns.stop])
    futures: list[Future[None]] = []
    try:
        for index, share in enumerate(others):
            job = functools.partial(kernel, *share, *arguments)
            try:
                futures.append(_helper(index).submit(job))
            except RuntimeError:  # no thread can be started, as while Python 3.12 exits
                job()
        kernel(*own, *arguments)
    finally:
        _wait_despite_interrupts(futures)
    for future in futures:
        future.result()


@functools.cache
def _helper(index: int) -> Worker:
    """Give one of the workers that all callers share. They last as long as the process."""
    return Worker(f"shardsync-kernels-{index}")


def _wait_despite_interrupts(futures: list[Future[None]]) -> None:
    """Wait, and only then pass an interrupt on.

    The helpers hold addresses and not tensors. If the caller left early, it could free memory that
    they are still writing.
    """
    try:
        wait(futures)
    except BaseException:
        _wait_despite_interrupts(futures)
        raise
