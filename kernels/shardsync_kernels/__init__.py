"""shardsync's kernels: pack, reduce, relay, unpack and measure. This is not a public interface.

A bucket is a list of gradients that are reduced together. They travel in rows, which are flat
buffers. `Layout` says where each gradient lies in a row, and `Wire` says how its values are stored.

Start with `Kernels`, which says what the kernels do. `torch_ops`, `triton_ops` and `numba_ops`
implement it, and give the same bits. Only the last two import a compiler. Nothing here knows about
process groups.
"""

from .layout import Layout, Slot, plan
from .protocol import Kernels
from .wire import Wire

__all__ = ["Kernels", "Layout", "Slot", "Wire", "plan"]
