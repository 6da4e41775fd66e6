"""Runs tests under pytest, and records each result as it comes.

With the word `marked` it runs the tests marked `gpu`, and otherwise the parity tests. Tests that
would not fit in the time that is left are skipped, and the table says how many.
"""

import sys
from pathlib import Path

import pytest

from .results import FAILED, PASSED, SKIPPED, record, seconds_left

PARITY = "tests/fsdp/test_parity.py"
OUT_OF_TIME = "out of time; pass ARGS='--patience 2'"
LEAST_SECONDS = 15  # no test is started with less time left than this


class Recorder:
    """A pytest plugin that reports to `make gpu`, and keeps to the part's deadline."""

    def __init__(self) -> None:
        self._longest = 0.0  # the seconds that the slowest test so far took
        self._left_out = 0  # how many tests were skipped for lack of time

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Put the tests on four ranks first, so that they are the last to be left out."""

        def on_fewer_ranks(item: pytest.Item) -> bool:
            marker = item.get_closest_marker("ranks")
            return marker is not None and marker.args[:1] not in ((), (4,))

        items.sort(key=on_fewer_ranks)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Record a file that cannot be imported."""
        if report.failed:
            record(report.nodeid, FAILED, _why_it_failed(report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """Skip a test that might not end before the part is killed."""
        if seconds_left() < max(LEAST_SECONDS, self._longest):
            self._left_out += 1
            pytest.skip(OUT_OF_TIME)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Record a test's result. pytest calls this for its setup, its body and its teardown."""
        self._longest = max(self._longest, report.duration)
        name = report.nodeid.partition("::")[2]
        if report.failed:
            record(name, FAILED, _why_it_failed(report))
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            record(name, SKIPPED, reason.removeprefix("Skipped: "))
        elif report.when == "call":
            record(name, PASSED)

    def pytest_sessionfinish(self) -> None:
        """Give the tests that were left out a line of their own in the table."""
        if self._left_out:
            line = f"{self._left_out} tests"
            record(line, SKIPPED, OUT_OF_TIME, line=line)


def _why_it_failed(report: pytest.TestReport | pytest.CollectReport) -> str:
    """One line of the error. A rank's failure is a whole traceback, which ends with the error."""
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).strip().splitlines() or [""]
    return lines[-1] if crash is None or "Traceback" in lines[0] else lines[0]


def marked_paths() -> list[str]:
    """The files that use the `gpu` mark, and the folders whose conftest.py does.

    Collecting all tests would import packages that the GPU's machine need not have.
    """
    files = [
        file for file in sorted(Path("tests").rglob("*.py")) if b"mark.gpu" in file.read_bytes()
    ]
    folders = [file.parent for file in files if file.name == "conftest.py"]
    others = [file for file in files if not any(map(file.is_relative_to, folders))]
    return [str(path) for path in (*folders, *others)]


def run(*arguments: str) -> int:
    """Run pytest with `arguments`. Returns 0 unless pytest itself could not do its work."""
    options = ["-v", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    status = pytest.main([*options, *arguments], [Recorder()])
    return 0 if status == pytest.ExitCode.TESTS_FAILED else status  # each failure is recorded


if __name__ == "__main__":
    if "marked" in sys.argv:
        sys.exit(run("-m", "gpu", *marked_paths()))
    sys.exit(run(PARITY) if sys.argv[1] == "cuda" else run(PARITY, "-k", "each_algorithm"))
