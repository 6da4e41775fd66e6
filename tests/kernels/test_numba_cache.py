"""Numba's cache on disk: it follows every source file, and the kernels work without it."""

import logging
import resource
import sys
import types
from pathlib import Path

import numba
import numpy
import pytest

from shardsync_kernels import addresses, noise, rotated, wire
from shardsync_kernels.numba_ops import compiling

# The real kernels take seconds to compile, so these tests put a tiny one through their decorator.
KERNEL = "def fill(first, last, out):\n    out[first] = VALUE\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives a function that loads the kernel as a new process would, with a constant `value`."""
    source, constants = tmp_path / "tiny.py", tmp_path / "constants.py"
    source.write_text(KERNEL)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiling, "SOURCES", [source, constants])
    monkeypatch.setattr(compiling, "_warned", False)

    def load(value=1):
        constants.write_text(f"VALUE = {value}\n")
        module = types.ModuleType("tiny")
        monkeypatch.setitem(sys.modules, "tiny", module)
        for path in (constants, source):
            exec(compile(path.read_text(), str(path), "exec"), vars(module))
        kernel, out = compiling.kernel("int64[::1]")(module.fill), numpy.zeros(1, numpy.int64)
        kernel(0, 1, out)
        assert out[0] == value
        return "cached" if kernel.stats.cache_hits else "compiled"

    return load


def warnings_in(caplog):
    records = [each for each in caplog.records if each.levelno == logging.WARNING]
    return [(each.name, "NUMBA_CACHE_DIR" in each.getMessage()) for each in records]


def test_a_change_in_another_file_is_compiled(load, caplog):
    assert [load(1), load(1), load(2), load(2)] == ["compiled", "cached", "compiled", "cached"]
    assert warnings_in(caplog) == []


def test_every_file_that_is_compiled_in_is_watched():
    prefix = "shardsync_kernels.numba_ops"
    modules = [module for name, module in sys.modules.items() if name.startswith(prefix)]
    files = {Path(module.__file__) for module in (*modules, addresses, noise, rotated, wire)}
    assert len(files) > 10 and files <= set(compiling.SOURCES)


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda data: b""),
        ("nbi", lambda data: data[:100]),
        ("nbc", lambda data: data[:1000]),
        ("nbc", lambda data: data[:300] + bytes(200) + data[500:]),  # this one still unpickles
    ],
)
def test_a_damaged_file_is_reported_and_then_replaced(load, tmp_path, caplog, suffix, damage):
    load()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [load(), load(), load()] == ["compiled", "compiled", "cached"]
    assert warnings_in(caplog) == [("shardsync", True)]


def test_a_full_disk(load, caplog):
    load(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # room for the index alone
    try:
        found = [load(2), load(2)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [*found, load(2), load(2)] == ["compiled"] * 3 + ["cached"]
    assert warnings_in(caplog) == [("shardsync", True)]


def test_no_folder_can_be_made(load, tmp_path, monkeypatch, caplog):
    for name in ("cache", "__pycache__", "home"):
        (tmp_path / name).touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    assert [load(), load()] == ["compiled", "compiled"]
    assert warnings_in(caplog) == [("shardsync", True)]
