"""Reducing tensors that the kernels cannot take as they lie: strided ones, and overlapping ones.

How a rank's tensors lie in memory is its own affair, so nothing here changes a message.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from .._comm.buffers import BufferPool
from .._reduce.spans import Span

_Pair = tuple[torch.Tensor, torch.Tensor]


@contextlib.contextmanager
def separated(tensors: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    """`tensors`, with copies in place of those that may share memory. These are written back.

    Otherwise a later bucket could read what an earlier one has reduced, and count it again.
    """
    copies = {
        number: tensors[number].clone(memory_format=torch.contiguous_format)
        for number in _overlapping(tensors)
    }
    yield [copies.get(number, tensor) for number, tensor in enumerate(tensors)]
    for number, copy in copies.items():
        # torch refuses to write along an expanded dimension, whose entries are all one element.
        once = tuple(slice(None if stride else 1) for stride in tensors[number].stride())
        tensors[number][once].copy_(copy[once])


@contextlib.contextmanager
def dense_views(
    tensors: Sequence[torch.Tensor], spans: Sequence[Span], pool: BufferPool
) -> Iterator[Sequence[torch.Tensor]]:
    """A contiguous tensor for each span: flat for a part of a tensor, and otherwise of its shape.

    The spans of strided tensors are copied into one buffer, and written back at the end.
    """
    views: list[torch.Tensor] = []
    staged = []  # the indices of the views that need a copy
    for number, start, stop in spans:
        tensor = tensors[number]
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            staged.append(len(views))
        elif stop - start != tensor.numel():
            tensor = tensor.view(-1)[start:stop]
        views.append(tensor)
    if not staged:
        yield views
        return
    sizes = [spans[index].stop - spans[index].start for index in staged]
    row = pool.allocate((1, sum(sizes)), views[0].dtype)
    pairs: list[_Pair] = []
    for index, flat in zip(staged, row[0].split(sizes)):
        tensor = views[index]
        pairs += _blocks(tensor, spans[index].start, flat)
        views[index] = flat.view(tensor.shape) if len(flat) == tensor.numel() else flat
    for block, copy in pairs:
        copy.copy_(block)
    yield views
    for block, copy in pairs:
        block.copy_(copy)
    pool.release([row])


def _blocks(tensor: torch.Tensor, start: int, flat: torch.Tensor) -> Iterator[_Pair]:
    """Views that cover `len(flat)` elements of `tensor` from `start`, each with its part of `flat`.

    Such a range is the end of one slice along the first dimension, some whole slices, and the
    beginning of another. The two ends are divided in the same way.
    """
    if len(flat) == tensor.numel():
        yield tensor, flat.view(tensor.shape)
        return
    each = tensor.numel() // len(tensor)
    while len(flat):
        index, offset = divmod(start, each)
        if offset or len(flat) < each:
            taken = min(each - offset, len(flat))
            yield from _blocks(tensor[index], offset, flat[:taken])
        else:
            taken = len(flat) // each * each
            yield from _blocks(tensor[index : index + taken // each], 0, flat[:taken])
        start, flat = start + taken, flat[taken:]


def _overlapping(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The numbers of some tensors without which no two elements of the list share an address.

    It goes by the first and the last address of each, so interleaved views count as overlapping.
    """
    found, reached = [], 0
    for start, number in sorted(zip(map(torch.Tensor.data_ptr, tensors), range(len(tensors)))):
        tensor = tensors[number]
        extent = tensor.nbytes if tensor.is_contiguous() else _extent(tensor)
        if extent is None or (extent and start < reached):
            found.append(number)
        elif extent:
            reached = start + extent
    return sorted(found)


def _extent(tensor: torch.Tensor) -> int | None:
    """The bytes from a strided tensor's first element to its end. None if it may overlap itself."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < reach:
            return None
        reach += stride * (size - 1)
    return reach * tensor.itemsize
