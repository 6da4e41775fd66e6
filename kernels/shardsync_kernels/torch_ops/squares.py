"""Sums of squares with torch operations, for `Kernels.measure` and for `pack`'s `watch`.

The sums are made in fp64, in which the square of a narrower float can neither overflow nor
underflow. So unless a tensor is itself fp64, its sum is finite exactly if all its values are.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ..wire import Wire

# torch widens a tensor by copying it, except in CUDA's foreach kernel. So other tensors are cut
# into pieces of at most this many elements. On the CPU, a piece's copy stays in the cache.
CPU_PIECE = 64 * 1024
DEVICE_PIECE = 4 * 2**20

_FOREACH_DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16}


@torch.no_grad()
def measure(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Give each tensor's sum of squares, as `Kernels.measure` does, on any device.

    Args:
        tensors: At least one. They are strided, lie on one device, and are float or complex.

    Returns:
        A new float64 vector on that device. A tensor that holds an inf or NaN gives NaN.

    Raises:
        ValueError: If `tensors` is not as described.
    """
    return _sums(_real_views(tensors), Wire(torch.float64), 1.0)


@torch.no_grad()
def add_to_watch(
    watch: torch.Tensor, tensors: Sequence[torch.Tensor | None], wire: Wire, scale: float
) -> None:
    """Add to `watch` what `Kernels.pack` adds when it writes `tensors * scale` to `wire`."""
    nothing = watch.new_empty(0, dtype=torch.float16)
    views = _real_views([nothing if tensor is None else tensor for tensor in tensors])
    watch[: len(tensors)].add_(_sums(views, wire, scale))


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Sort a tensor's dimensions by stride. A transposed or channels-last one turns contiguous."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _real_views(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Check tensors, and view each as real values that have the same sum of squares."""
    if not tensors:
        raise ValueError("tensors is empty. Pass at least one, since they decide the device.")
    device, views = tensors[0].device, []
    for index, tensor in enumerate(tensors):
        view = tensor
        if tensor.is_complex():  # `view_as_real` refuses a lazy conjugate, so that is undone
            view = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
        if not view.is_floating_point() or view.layout != torch.strided or view.device != device:
            raise ValueError(
                f"tensors[{index}] is a {tensor.layout} tensor of {tensor.dtype} on "
                f"{tensor.device}. Pass strided float or complex tensors, all on {device}."
            )
        views.append(in_memory_order(view))
    return views


def _sums(views: list[torch.Tensor], wire: Wire, scale: float) -> torch.Tensor:
    """Give each sum of squares, or NaN where a value times `scale` is not finite on `wire`."""
    sums = _norms(views, 2).square_()
    wide = wire.sum_dtype.to_real()
    stored = wide if wire.narrow else wire.dtype.to_real()
    dtypes = {view.dtype for view in views}
    largest = max(torch.finfo(dtype).max for dtype in dtypes)
    if torch.float64 not in dtypes and largest * abs(scale) <= torch.finfo(stored).max:
        return sums.nan_to_num_(nan=math.nan, posinf=math.nan)
    # Here finite values can overflow the wire or the sum, so a second pass has to tell. Rounding
    # keeps the order of values, so it is enough to try each tensor's largest.
    peaks = _norms(views, math.inf).to(wide).mul_(scale).to(stored)
    return sums.where(peaks.isfinite(), math.nan)


def _norms(views: list[torch.Tensor], order: float) -> torch.Tensor:
    """Give each tensor's norm in fp64, with one foreach call for most tensors of each dtype."""
    first = views[0]
    piece = CPU_PIECE * torch.get_num_threads() if first.is_cpu else DEVICE_PIECE
    whole = math.inf if first.is_cuda else piece  # the most elements that need no cutting
    norms = [first.new_zeros((), dtype=torch.float64)] * len(views)
    batches: dict[torch.dtype, list[int]] = defaultdict(list)
    for index, view in enumerate(views):
        if not (numel := view.numel()):
            continue
        if numel <= whole and view.dtype in _FOREACH_DTYPES and view.is_contiguous():
            batches[view.dtype].append(index)
        else:
            parts = [_norm(part.double(), order) for part in _pieces(view, piece)]
            norms[index] = _norm(torch.stack(parts), order)
    for indices in batches.values():
        batch = torch._foreach_norm([views[index] for index in indices], order, torch.float64)
        for index, norm in zip(indices, batch):
            norms[index] = norm
    return torch.stack(norms)


def _norm(tensor: torch.Tensor, order: float) -> torch.Tensor:
    if order == math.inf:  # on the CPU, this is several times quicker than `vector_norm`
        return tensor.abs().amax()
    return torch.linalg.vector_norm(tensor, order)


def _pieces(tensor: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    """Cut a tensor of any strides into views of at most `size` elements."""
    if tensor.numel() <= size:
        yield tensor
    elif rows := size // (tensor.numel() // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor.unbind():
            yield from _pieces(row, size)
