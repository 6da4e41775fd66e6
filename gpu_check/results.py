"""What a part reports. Each result is written at once, so a crash or a timeout loses none."""

import contextlib
import json
import os
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The environment variables in which a part finds its file of results, and the `time.time()` at
# which it will be killed.
FILE, DEADLINE = "GPU_CHECK_RESULTS", "GPU_CHECK_DEADLINE"

Result = dict[str, Any]  # the arguments of one call to `record`

# "missed" is a right result below a target of speed. It does not fail the run.
PASSED, MISSED, SKIPPED, FAILED = "passed", "missed", "skipped", "FAILED"


def record(check: str, status: str, detail: str = "", **data: Any) -> None:
    """Write one result. If `data` has a `line`, the table shows the result under that name."""
    with open(os.environ[FILE], "a") as file:
        print(json.dumps({"check": check, "status": status, "detail": detail, **data}), file=file)


def seconds_left() -> float:
    """How long this part has until it is killed."""
    return float(os.environ[DEADLINE]) - time.time()


def read(path: Path) -> list[Result]:
    """The results in a part's file. A last line that a kill has cut short is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


@contextlib.contextmanager
def checking(check: str, reports_success: bool = True) -> Iterator[dict[str, Any]]:
    """Record whether the block raises, with what it adds to the given dict, and carry on."""
    data: dict[str, Any] = {}
    try:
        yield data
    except Exception as error:
        traceback.print_exc()
        record(check, FAILED, f"{type(error).__name__}: {error}".splitlines()[0])
    else:
        if reports_success:
            record(check, PASSED, **data)
