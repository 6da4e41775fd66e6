"""How the CPU's kernels are compiled, and how they are kept in Numba's cache on disk."""

import contextlib
import functools
import hashlib
import logging
import zlib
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
    *(_FOLDER.parent / name for name in ("addresses.py", "noise.py", "rotated.py", "wire.py")),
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
        _check_seals(compiled)
        compiled.compile(signature)
        if compiled.stats.cache_misses:
            for path in _files(compiled, "nbc"):
                _seal(path).touch()
    except Exception as error:  # a damaged file can make pickle raise nearly anything
        if compiled is not None:
            _remove_files(compiled)
        if compiled is None or not compiled.signatures:  # otherwise only the saving failed
            compiled = jit(signature)(function)
        _warn_once(error)
    compiled.disable_compile()
    return compiled


def _digest() -> str:
    contents = [numba.__version__.encode(), *(path.read_bytes() for path in SOURCES)]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]


def _files(compiled: Any, ending: str) -> list[Path]:
    """List a kernel's files in the cache. Numba's index ends in `nbi`, and its code in `nbc`."""
    return [*Path(compiled.stats.cache_path).glob(f"*.{compiled.py_func.__qualname__}-*.{ending}")]


def _seal(path: Path) -> Path:
    """Name the empty file that vouches for the present contents of `path`."""
    return path.with_name(f"{path.name}.{zlib.crc32(path.read_bytes()):08x}.seal")


def _check_seals(compiled: Any) -> None:
    """Raise if cached code has changed since it was written. Numba would run it unchecked.

    A file with no seal at all passes, since another rank may have written it a moment ago.
    """
    for path in _files(compiled, "nbc"):
        seals = [*path.parent.glob(f"{path.name}.*.seal")]
        if seals and _seal(path) not in seals:
            raise ValueError(f"{path} is damaged")


def _remove_files(compiled: Any) -> None:
    """Remove one kernel's files from the cache, so that the next process can write them afresh."""
    with contextlib.suppress(OSError):
        for path in (*_files(compiled, "nb[ic]"), *_files(compiled, "seal")):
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
