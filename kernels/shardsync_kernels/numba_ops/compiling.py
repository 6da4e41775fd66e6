"""How the CPU's kernels are compiled, and how they are kept in Numba's cache on disk."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

if numba.config.DISABLE_JIT:
    raise RuntimeError("NUMBA_DISABLE_JIT is set, and these kernels cannot run as plain Python")

_FOLDER = Path(__file__).parent
# Every file whose code or constants are compiled into the kernels.
SOURCES = [
    *sorted(_FOLDER.glob("*.py")),
    *(_FOLDER.parent / name for name in ("addresses.py", "codec.py", "wire.py")),
]

# Decorates a function that only kernels call. Python's error model would check each division for
# zero, which keeps a loop from being vectorised.
inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

_warned = False  # whether this process has said that the cache does not work


def kernel(arguments: str) -> Callable[[Callable[..., None]], Any]:
    """Make a decorator that compiles a kernel, or loads it from the cache.

    This happens at import, so never while a peer waits. A kernel has only one signature, so ranks
    that fill the cache at the same time all write the same code. If the cache cannot be read or
    written, one warning is logged and the kernel is compiled in memory.

    Args:
        arguments: The Numba types of the kernel's arguments, apart from the first two, which are
            the start and the end of a range of columns.

    Returns:
        The decorator. The compiled function releases the GIL while it runs.
    """
    return functools.partial(_compile, f"void(int64, int64, {arguments})")


def _compile(signature: str, function: Callable[..., None]) -> Any:
    jit = functools.partial(numba.njit, nogil=True, error_model="numpy")
    compiled = None
    try:
        # Numba watches only the function's own file for changes. But it names the cache's files
        # after the function, so a name that holds a digest of all the sources covers the rest.
        function.__qualname__ += f"_{_digest()}"
        compiled = jit(cache=True)(function)
        compiled.compile(signature)
    except Exception as error:  # a damaged file can make pickle raise nearly anything
        if compiled is not None:
            _remove_files(Path(compiled.stats.cache_path), function.__qualname__)
        if compiled is None or not compiled.signatures:  # otherwise only the saving failed
            compiled = jit(signature)(function)
        _warn_once(error)
    compiled.disable_compile()
    return compiled


def _digest() -> str:
    contents = [numba.__version__.encode(), *(path.read_bytes() for path in SOURCES)]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]


def _remove_files(folder: Path, name: str) -> None:
    """Remove one kernel's files from the cache, so that the next process can write them afresh."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"*.{name}-*.nb[ic]"):
            path.unlink(missing_ok=True)


def _warn_once(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        logging.getLogger("shardsync").warning(
            "Numba's cache on disk could not be used (%s: %s), so the CPU's kernels were compiled "
            "in memory. If this happens again, set NUMBA_CACHE_DIR to a writable folder with room.",
            type(error).__name__,
            error,
        )
