"""From a record to a PNG. matplotlib is imported only once there is something to draw."""

import contextlib
import importlib
import os
from pathlib import Path

from .errors import PlotError
from .reader import RecordReader
from .summary import Summary


def draw(record_path: str | os.PathLike[str], png_path: str | os.PathLike[str]) -> int:
    """Draw a record as a picture.

    Args:
        record_path: A file that `shardsync run --record` wrote.
        png_path: Where the picture goes. A file that is there already is replaced.

    Returns:
        How many damaged lines of the record were left out.

    Raises:
        PlotError: If matplotlib is missing, the record has no step or a newer format, or either
            file cannot be used.
    """
    record, png = os.fspath(record_path), os.fspath(png_path)
    _check_output(record, png)
    _check_matplotlib()
    from .figure import render

    reader, summary = RecordReader(record), Summary()
    for batch in reader:
        summary.add(batch)
    picture = render(summary, os.path.basename(record))
    try:
        Path(png).write_bytes(picture)
    except OSError as error:
        raise PlotError(
            f"cannot write {png!r}: {error.strerror}. "
            "Give -o a file in a folder that exists, can be written and has room."
        ) from error
    return reader.damaged


def _check_output(record: str, png: str) -> None:
    """Refuse an output that would replace the record, or whose name promises another format."""
    with contextlib.suppress(OSError):  # A file that is missing is not the same as another.
        if os.path.samefile(record, png):
            raise PlotError(
                f"{png!r} is the record itself. Give -o another name, such as plot.png."
            )
    if Path(png).suffix.lower() not in ("", ".png"):
        raise PlotError(f"the picture is a PNG, so give -o a name that ends in .png, not {png!r}.")


def _check_matplotlib() -> None:
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        raise PlotError(
            f"drawing needs matplotlib ({cause}). Install it: pip install 'shardsync[plot]'"
        ) from error
