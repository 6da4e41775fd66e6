"""shardsync's kernels: pack, reduce, relay and unpack. Internal; not a public interface.

`Kernels` says what they do. `torch_ops`, `triton_ops` and `numba_ops` implement it, with the same
bits. Nothing here knows about process groups, and only the last two import a compiler.
"""

from .layout import Layout, Slot, plan
from .protocol import Kernels
from .wire import Wire

__all__ = ["Kernels", "Layout", "Slot", "Wire", "plan"]
