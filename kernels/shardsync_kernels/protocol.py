"""The interface that every set of kernels implements."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

import torch

from .layout import Layout
from .wire import Wire

Tensors = TypeVar("Tensors", Sequence[torch.Tensor], Sequence[torch.Tensor | None])


class Kernels(Protocol):
    """Moves values between tensors and a bucket's rows. All implementations write the same bits.

    A reduce-scatter is `pack`, an exchange of rows, and `reduce`. A large all-reduce takes two
    steps. Each rank packs one row that is cut into equal parts, receives everyone's copy of one
    part, and sums them with `relay`. The ranks then gather the summed parts and `unpack` them.

    [Note: a rank's own part]
    In that all-reduce, the part that a rank sums never leaves it, so it need not be packed or
    unpacked. If `can_reduce_part` says so, the caller may pass that part's columns as `skip` to
    `pack` and `unpack`, and call `reduce_part` instead of `relay`. The bits are the same, so ranks
    need not agree on this. The tensors must then stay unchanged until `reduce_part` has run.

    The methods share these terms:

    - A row is contiguous, has the dtype `wire.dtype`, and starts on a 16-byte boundary.
    - `sources` are the rows to sum, in order. They are matrices of equal height: either one that
      holds all the rows, or one for each row if the rows lie in different ranks' memory.
    - `targets` has a contiguous tensor for each slot, as large as the slot's shard. `accumulate`
      says for each whether to add to it or to overwrite it.
    - `key` is one int64 on the rows' device. It seeds the rounding of a narrow wire. Reading a row
      needs no key, since a rotated wire carries the seeds of its noise.

    The compiled kernels raise `ValueError` for a tensor or a row that does not fit, and for one
    that has no memory, such as a fake or meta tensor.
    """

    name: str

    def supports(self, dtype: torch.dtype) -> bool:
        """Say whether these kernels have their own code for `dtype`. If not, they call torch."""

    def can_reduce_part(self, dtypes: Iterable[torch.dtype], wire: Wire, out_wire: Wire) -> bool:
        """Say whether `reduce_part` and `unpack(skip=...)` work. See [Note: a rank's own part].

        Args:
            dtypes: Every dtype among the tensors and the targets.
            wire: The format of the packed row.
            out_wire: The format of the summed parts.

        Returns:
            True only for the Numba kernels, on exact wires, with fp32, bf16 and fp16.
        """

    def prepare(self, layout: Layout, tensors: Tensors, rank: int | None = None) -> Tensors:
        """Do the work for each tensor once, for a list that several calls will take.

        This is never required. The result may hold addresses, and copies of strided tensors. So
        make it once the tensors have their values, and drop it when the reduction is over.

        Args:
            layout: The layout that the later calls will be given.
            tensors: One for each slot.
            rank: None for the `tensors` of `pack` and `reduce_part`. For `targets` it is the rank
                whose shards they are, which is 0 in an all-reduce. An all-reduce in place needs
                only one result, made with None, which serves as both.

        Returns:
            A sequence of the same tensors, to pass in place of `tensors`.
        """

    def pack(
        self,
        layout: Layout,
        tensors: Sequence[torch.Tensor | None],
        out: torch.Tensor,
        wire: Wire,
        *,
        scale: float = 1.0,
        order: tuple[int, ...] | None = None,
        key: torch.Tensor | None = None,
        watch: torch.Tensor | None = None,
        accumulate: bool = False,
        skip: range | None = None,
    ) -> None:
        """Write each rank's shards of `tensors` to that rank's row, and zeros to the padding.

        Args:
            layout: Where each tensor lies in a row.
            tensors: A whole tensor for each slot. None counts as zeros.
            out: A matrix of `layout.world` rows.
            wire: The format of `out`.
            scale: Multiplies every value before it is rounded to `wire`.
            order: `order[i]` is the rank whose shards go to row `i`. By default it is `i`.
            key: Needed if `wire` is narrow.
            watch: A contiguous float64 vector on the device of `out`, with at least an entry for
                each slot. Each tensor's sum of squares is added to its entry. The sum is that of
                `measure`, so it comes before `scale` and any rounding, and covers the whole tensor
                once, skipped columns included. The entry also becomes NaN if a value times `scale`
                overflows an exact wire, or overflows fp32 on its way to a narrow one.
            accumulate: Whether to add to `out`, which must then be on an exact wire.
            skip: Columns that nobody will read. They may or may not be written.

        Raises:
            ValueError: If a tensor does not fit its slot, or `watch` is not as described.
        """

    def measure(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Give each tensor's sum of squares, which for complex values is the sum of `abs(x) ** 2`.

        A sum is right to about one part in a million, however long the tensor is and however large
        or small its values are. Its last bits may differ between implementations and between runs.
        The call only reads, makes no large temporary, never blocks the host, and can be captured
        in a CUDA graph.

        Args:
            tensors: At least one. They are strided, lie on one device, and are float or complex.
                They may differ in dtype, and may be empty or not contiguous.

        Returns:
            A new float64 vector on that device. An entry is NaN exactly if its tensor holds an inf
            or NaN. It is +inf if the sum overflows fp64, which only fp64 values can make it do.

        Raises:
            ValueError: If `tensors` is not as described.
        """

    def reduce(
        self,
        layout: Layout,
        sources: Sequence[torch.Tensor],
        wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        *,
        rank: int = 0,
        divisor: float = 1.0,
    ) -> None:
        """Sum rows in fp32 or wider, divide, and write or add each slot to its target.

        Args:
            layout: Where each target lies in a row.
            sources: The rows to sum.
            wire: The format of `sources`.
            targets: The tensors that get the result.
            accumulate: For each target, whether to add to it.
            rank: The rank whose shards the rows hold.
            divisor: Divides the sum.
        """

    def unpack(
        self,
        layout: Layout,
        parts: Sequence[torch.Tensor],
        wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        *,
        skip: range | None = None,
    ) -> None:
        """Write or add each slot of one row to its target.

        Args:
            layout: Where each target lies in the row.
            parts: The row, in pieces of equal size.
            wire: The format of `parts`.
            targets: The tensors that get the values.
            accumulate: For each target, whether to add to it.
            skip: Columns whose values in the targets are left alone. A part that lies wholly
                within them is not looked at, so any tensor can stand in for it.

        Raises:
            NotImplementedError: If `skip` is given although `can_reduce_part` says no.
        """

    def relay(
        self,
        sources: Sequence[torch.Tensor],
        wire: Wire,
        out: torch.Tensor,
        out_wire: Wire,
        *,
        divisor: float = 1.0,
        key: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        """Sum rows in fp32 or wider, divide, and store the result as one row.

        On the CPU and on exact wires, the Numba and torch kernels accept more. Rows may have any
        length and alignment, a source may be a flat tensor, and `out` may be the very same memory
        as one of the rows. It may not overlap one partly.

        Args:
            sources: The rows to sum.
            wire: The format of `sources`.
            out: The row that gets the result.
            out_wire: The format of `out`.
            divisor: Divides the sum.
            key: Needed if `out_wire` is narrow.
            accumulate: Whether to add to `out`, which must then be on an exact wire.
        """

    def reduce_part(
        self,
        layout: Layout,
        tensors: Sequence[torch.Tensor | None],
        sources: Sequence[torch.Tensor],
        wire: Wire,
        out: torch.Tensor,
        out_wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        *,
        part: int,
        divisor: float = 1.0,
    ) -> None:
        """Do `pack`, `relay` and `unpack` for this rank's own part. See [Note: a rank's own part].

        Args:
            layout: A layout of one row, with as many equal parts as there are ranks.
            tensors: This rank's term of the sum. It is rounded to `wire` as `pack` would round it,
                with no scale. None counts as zeros.
            sources: The other ranks' rows of this part, in rank order. Each is a flat row, or a
                matrix of any number of rows.
            wire: The format of `sources`.
            out: The row that gets the sum, for the other ranks to unpack.
            out_wire: The format of `out`.
            targets: Their slices in this part get the values that are stored in `out`. A target
                may be the same memory as its slot's tensor.
            accumulate: For each target, whether to add to it.
            part: The part's number, which is also this rank's place in the order of the sum.
            divisor: Divides the sum.

        Raises:
            NotImplementedError: If `can_reduce_part` says no.
        """
