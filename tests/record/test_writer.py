"""Appending to a record, whatever happens to the file."""

import errno
import json
import math
import os

import numpy as np
import pytest

from shardsync._record.format import Alarm
from shardsync._record.writer import RecordWriter, check_path
from tests.record.steps import lines, read, saved, step


def append(path, *numbers):
    """Write steps as one start of a job would. Gives what the user was told."""
    said = []
    writer = RecordWriter(str(path), said.append)
    for number in numbers:
        writer.write(step(number))
    writer.close()
    return said


def test_a_step_is_in_the_file_at_once_and_a_restart_appends(tmp_path):
    path = tmp_path / "new" / "folder" / "record.jsonl"
    writer = RecordWriter(str(path), pytest.fail)
    writer.write(step(1))
    assert path.read_bytes() == lines(1)
    writer.close()
    writer.close()
    assert append(path, 1, 2) == []
    assert path.read_bytes() == lines(1, 1, 2)


def test_a_line_is_strict_json_whatever_the_figures_and_names():
    name = 'a"\\\n\r\0\u2028\udcff节'
    alarm = Alarm("spike", np.int64(1), name, name, math.inf)
    norms = np.array([1.2345678e30, math.nan, math.inf, -math.inf, 0, 1e-7], np.float32)
    line = lines(np.int64(7), norm=math.inf, noise=None, rank_norms=norms, alarms=[alarm])
    assert len(line.decode("ascii").splitlines()) == 1
    got = json.loads(line, parse_constant=pytest.fail)
    assert (got["format"], got["step"], got["norm"], got["noise"]) == (1, 7, None, None)
    assert got["rank_norms"] == [1.2346e30, None, None, None, 0, 1e-7]
    assert got["alarms"] == [alarm._replace(ratio=None)._asdict()]


def test_a_job_killed_at_any_byte_loses_only_that_step(tmp_path):
    last = lines(2, alarms=[Alarm("spike", 1, "host", "weight", 20.0)])
    for length in range(1, len(last) - 1):
        path = saved(tmp_path, lines(1) + last[:length])
        assert read(path) == ([1], 1)
        check_path(str(path))
        append(path, 3)
        assert path.read_bytes().endswith(b"\n" + lines(3))
        assert read(path) == ([1, 3], 1)


def test_a_job_killed_in_its_first_line_can_restart_twice(tmp_path):
    for length in range(len(lines(1))):
        path = saved(tmp_path, lines(1)[:length])
        for number in (2, 3):
            check_path(str(path))
            append(path, number)
        assert read(path)[0][-2:] == [2, 3]


@pytest.mark.parametrize("part", [0, 30])
def test_a_full_disk_is_told_once_and_the_record_goes_on_later(tmp_path, monkeypatch, part):
    path, said, write = tmp_path / "record.jsonl", [], os.write

    def write_what_fits(descriptor, data):
        room = len(lines(1)) + part - os.fstat(descriptor).st_size
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:room])

    writer = RecordWriter(str(path), said.append)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_what_fits)
        for number in (1, 2, 3, 4):
            writer.write(step(number))
    writer.write(step(5))
    writer.close()
    (message,) = said
    assert f"cannot write step 2 to {str(path)!r}: No space left on device" in message
    assert "Training goes on" in message
    assert read(path) == ([1, 5], bool(part))


def test_a_log_that_fails_too_does_not_end_the_job(tmp_path):
    def say(message):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    RecordWriter(str(saved(tmp_path, b"") / "below-a-file"), say).write(step(1))


def test_a_pipe_that_nobody_reads_does_not_hold_up_the_job(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    check_path(str(path))
    (message,) = append(path, 1, 2)
    assert "cannot write step 1" in message


def test_the_script_may_change_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = RecordWriter("record.jsonl", pytest.fail)
    os.mkdir("other")
    os.chdir("other")
    writer.write(step(1))
    writer.close()
    assert read(tmp_path / "record.jsonl") == ([1], 0)


def test_a_record_on_standard_output_takes_turns_with_the_log(capfd):
    print("before", flush=True)
    check_path("/dev/stdout")
    assert append("/dev/stdout", 1) == []
    print("after", flush=True)
    assert capfd.readouterr().out == f"before\n{lines(1).decode()}after\n"


@pytest.mark.parametrize(
    "content",
    [b"", b"\r\n\n" + lines(1), b"\xef\xbb\xbf" + lines(1), lines(1).replace(b" ", b"")],
    ids=["empty", "blank lines", "byte order mark", "no spaces"],
)
def test_a_record_may_be_appended_to(tmp_path, content):
    check_path(str(saved(tmp_path, content)))


@pytest.mark.parametrize(
    "content", [b"import torch\n", b'{"text": "a sample"}\n', b'{\n "lr": 1\n}\n', b"PK\3\4\xff"]
)
def test_another_file_is_not_appended_to(tmp_path, content):
    with pytest.raises(ValueError, match=r"--record: .* is not a record.* Name a new file"):
        check_path(str(saved(tmp_path, content)))


def test_a_path_must_name_a_file(tmp_path):
    for folder in (str(tmp_path), f"{tmp_path}/new/"):
        with pytest.raises(ValueError, match=r"is a folder\. Name a file"):
            check_path(folder)
    with pytest.raises(ValueError, match="--record needs the name of a file"):
        check_path("")
    check_path(str(tmp_path / "new" / "record.jsonl"))
    assert not any(tmp_path.iterdir())
