"""Appending steps to a record, in such a way that no trouble with the file ends the job."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from .format import LINE_START, OPENING, Step, encode

# How much of an existing file `check_path` reads to tell whether it is a record.
HEAD_CHARACTERS = 1 << 16


class RecordWriter:
    """Appends one line to a file for each step, and never raises.

    The file is opened at the first step. After a failure it is closed, and each later step opens it
    anew, so the record goes on by itself once the cause is gone.

    Args:
        path: The file. It is created if need be, and so are its folders.
        say: Takes a message for the user. It is called once for each cause of failure.
    """

    def __init__(self, path: str, say: Callable[[str], None]) -> None:
        self._path = Path(path)
        # The script may change its working directory before the file is opened.
        with contextlib.suppress(OSError):
            self._path = self._path.absolute()
        self._say = say
        self._descriptor: int | None = None  # Open from a step until a failure or `close`.
        self._inside_line = False  # Whether the file ends in a line that was cut short.
        self._causes: set[str] = set()  # Those that the user has been told.

    def write(self, step: Step) -> None:
        """Append the line for `step`. If that fails, the step is left out of the record."""
        try:
            if self._descriptor is None:
                self._descriptor = self._open()
            data = b"\n" * self._inside_line + encode(step)
            # One write usually takes it all. After a short one, the next raises with the cause.
            while data:
                written = os.write(self._descriptor, data)
                self._inside_line = not data[:written].endswith(b"\n")
                data = data[written:]
        except (OSError, ValueError) as error:
            self.close()
            self._tell(error, step.step)

    def close(self) -> None:
        """Close the file. Nothing is buffered, so a job that never calls this loses nothing."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            try:
                os.close(descriptor)
            except OSError as error:  # A network file system may report a failed write only now.
                self._tell(error, None)

    def _open(self) -> int:
        """Open the file for appending, and note whether its last line was cut short."""
        # Opened by name, a stream that is redirected to a file would get a second position in it,
        # and the script's own output would overwrite the record.
        if (stream := _standard_stream(self._path)) is not None:
            return os.dup(stream)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if self._path.is_file():
            self._inside_line = _ends_inside_line(self._path)
        # Without O_NONBLOCK, a named pipe that nobody reads would hold up the job for ever.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        descriptor = os.open(self._path, flags, 0o666)
        os.set_blocking(descriptor, True)
        return descriptor

    def _tell(self, error: Exception, step: int | None) -> None:
        """Tell the user of `error`, unless one with the same cause has been told."""
        cause = getattr(error, "strerror", None) or str(error)
        if cause in self._causes:
            return
        self._causes.add(cause)
        lost = "the last steps" if step is None else f"step {step}"
        # The log may be on the same full disk as the record.
        with contextlib.suppress(OSError, ValueError):
            self._say(
                f"--record: cannot write {lost} to {str(self._path)!r}: {cause}. "
                "Training goes on, and so will the record once the file can be written."
            )


def check_path(path: str) -> None:
    """Make sure that appending a record to `path` would spoil nothing.

    A path that cannot be read or written passes. `RecordWriter` reports that, and the job goes on.

    Raises:
        ValueError: If `path` is empty, a folder, or a regular file that is not a record.
    """
    if not path:
        raise ValueError("--record needs the name of a file, such as record.jsonl.")
    if os.path.isdir(path) or path.endswith(os.sep):
        example = os.path.join(path, "record.jsonl")
        raise ValueError(f"--record: {path!r} is a folder. Name a file, such as {example!r}.")
    if not os.path.isfile(path) or _standard_stream(Path(path)) is not None:
        return
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            head = file.read(HEAD_CHARACTERS)
    except OSError:
        return
    if not _begins_as_record(head):
        raise ValueError(
            f"--record: {path!r} exists and is not a record, so nothing will be appended to it. "
            "Name a new file or an earlier record, as in --record record.jsonl SCRIPT."
        )


def _begins_as_record(head: str) -> bool:
    """Whether a record's line comes first in `head`, apart from blank lines and mere beginnings."""
    for line in head.split("\n"):
        line = line.strip("\0 \t")
        if not OPENING.startswith(line):
            return LINE_START.match(line) is not None
    return True


def _ends_inside_line(path: Path) -> bool:
    """Whether the regular file at `path` has bytes after its last line end."""
    try:
        with open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            return file.read(1) not in (b"", b"\n")
    except PermissionError:  # The file may still be writable, and a blank line does no harm.
        return True


def _standard_stream(path: Path) -> int | None:
    """The descriptor of standard output or error, if `path` leads to the same file."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None
