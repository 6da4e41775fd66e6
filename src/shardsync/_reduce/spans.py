"""Dividing a list of tensors into buckets of bounded size."""

from collections.abc import Sequence
from typing import NamedTuple

from shardsync_kernels.wire import CELL


class Span(NamedTuple):
    """The elements from `start` to `stop`, in row-major order, of the list's tensor `number`."""

    number: int
    start: int
    stop: int


def divide(sizes: Sequence[int], limit: int) -> list[list[Span]]:
    """Buckets of about equal size, of at most `limit` elements, for tensors of these `sizes`.

    It counts in the cells of a block-coded wire. So a tensor is cut only between two cells, and the
    padding of many tiny tensors counts too.
    """
    cells = [-(-size // CELL) for size in sizes]
    count = max(1, -(-sum(cells) // max(1, limit // CELL)))
    share = -(-sum(cells) // count)
    buckets: list[list[Span]] = [[]]
    room = share
    for number, (size, left) in enumerate(zip(sizes, cells)):
        start = 0
        while True:
            if left and not room:
                buckets.append([])
                room = share
            taken = min(left, room)
            stop = min(size, start + taken * CELL)
            buckets[-1].append(Span(number, start, stop))
            room, left, start = room - taken, left - taken, stop
            if not left:
                break
    return buckets
