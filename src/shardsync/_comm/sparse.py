"""The sum of sparse tensors. Their sizes differ by rank, so this synchronises the host."""

import torch

from .._plan.axis import Axis
from .._torch import capture
from .buffers import BufferPool
from .transport import GroupTransport


def as_sparse(gradient: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    """The rows of an embedding's gradient, each once; none for a missing gradient."""
    capture.refuse(
        "a sparse gradient, whose size varies,", "Build the embedding with sparse=False."
    )
    if gradient is None:
        indices = like.new_empty((1, 0), dtype=torch.int64)
        return _rows(indices, like.new_empty((0, *like.shape[1:])), like.shape)
    return gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)


def sparse_sum(gradient: torch.Tensor, axis: Axis, divisor: float) -> torch.Tensor:
    """Summed in rank order, in fp32 or wider, so that every rank gets the same bits."""
    gradient = as_sparse(gradient, gradient)
    indices, values = gradient.indices().T, gradient.values()
    counts = _gather(indices.new_tensor([len(values)]), 1, axis).view(-1).tolist()
    if max(counts) == 0:
        return gradient
    all_indices, all_values = (_gather(part, max(counts), axis) for part in (indices, values))
    found = torch.cat([rows[:count] for rows, count in zip(all_indices, counts)])
    unique, places = found.unique(dim=0, return_inverse=True)
    wide = torch.promote_types(values.dtype, torch.float32)
    total = values.new_zeros((len(unique), *values.shape[1:]), dtype=wide)
    for rows, place in zip(all_values, places.split(counts)):
        total.index_add_(0, place, rows[: len(place)].to(wide))
    return _rows(unique.T.contiguous(), (total / divisor).to(values.dtype), gradient.shape)


def _rows(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=True, check_invariants=False
    )


def _gather(tensor: torch.Tensor, length: int, axis: Axis) -> torch.Tensor:
    """Every rank's `tensor`, padded to `length`."""
    padded = tensor.new_zeros((length, *tensor.shape[1:]))
    padded[: len(tensor)] = tensor
    if axis.size == 1:
        return padded[None]
    (gathered,) = GroupTransport(axis, BufferPool(axis.device)).gather(padded)
    return gathered.view(axis.size, *padded.shape)
