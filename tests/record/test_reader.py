"""Reading records that were cut short, edited or saved elsewhere, and files that are none."""

import codecs
import gzip
import json

import pytest

from shardsync._record import reader
from shardsync._record.errors import PlotError
from tests.record.steps import lines, read, saved

RECORD = lines(1, 2, 3)
FIELDS = json.loads(lines(2))
ALARM = {"kind": "slow", "rank": 1, "host": "a", "parameter": None, "ratio": 2}


def edited(**fields):
    """A record of three steps, with `fields` changed in the second."""
    return lines(1) + json.dumps(FIELDS | fields).encode() + b"\n" + lines(3)


@pytest.fixture(autouse=True, params=[1, 300, reader.BATCH_CHARACTERS])
def batch_characters(request, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_CHARACTERS", request.param)


WHOLE = {
    "CRLF": RECORD.replace(b"\n", b"\r\n"),
    "CR": RECORD.replace(b"\n", b"\r"),
    "mixed ends": RECORD.replace(b"\n", b"\r", 1).replace(b"\n", b"\r\r\n", 1),
    "no last end": RECORD.rstrip(),
    "blank lines": b"\n" + RECORD.replace(b"\n", b" \n\n \t\r\n"),
    "byte order mark": codecs.BOM_UTF8 + RECORD,
    "joined with their marks": codecs.BOM_UTF8.join([b"", lines(1), lines(2, 3)]),
    "joined with no end": lines(1).rstrip() + lines(2, 3),
    "zeros from a crash": lines(1) + bytes(500) + lines(2, 3) + bytes(500),
    "no spaces": RECORD.replace(b" ", b""),
    "sorted keys": lines(1) + json.dumps(FIELDS, sort_keys=True).encode() + b"\n" + lines(3),
    "a later field": edited(loss=2.5, alarms=[ALARM | {"kind": "new", "device": 0}]),
}


@pytest.mark.parametrize("name", WHOLE)
def test_every_step_is_read(tmp_path, name):
    assert read(saved(tmp_path, WHOLE[name])) == ([1, 2, 3], 0)


DAMAGED = {
    "cut and joined": lines(1) + lines(2)[:90] + lines(3),
    "a line of the log": lines(1) + b"loss 2.5 \xff\n" + lines(3),
    "other JSON": lines(1) + b'{"loss": 2.5, "step": 2}\n' + lines(3),
    "a number": lines(1) + b"5\n" + lines(3),
    "deep brackets": lines(1) + b"[" * 100_000 + b"\n" + lines(3),
    "step": edited(step=2.5),
    "huge step": edited(step=10**30),
    "format": edited(format="1"),
    "norm": edited(norm=[1]),
    "list": edited(rank_norms="12"),
    "rank": edited(alarms=[ALARM | {"rank": -1}]),
    "host": edited(alarms=[ALARM | {"host": 5}]),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_line_is_left_out_and_counted(tmp_path, name):
    assert read(saved(tmp_path, DAMAGED[name])) == ([1, 3], 1)


REFUSED = {
    r"format 2, and this shardsync reads format 1\. Upgrade": edited(format=2, norm={}),
    "format 10": lines(1)[:50] + b'\n{"format": 10, "step": 1}\n',
    "is empty": b"\n",
    "has no whole step": RECORD[:50],
    r"is not a record.* Name a file that `shardsync run --record": b"step,loss\n1,2.5\n",
    "is not a record": b'{"step": 1, "loss": 2.5}\n',
    "none of its lines": bytes(range(256)),
    "gunzip": gzip.compress(RECORD),
    "Save it again as UTF-8": RECORD.decode().encode("utf-16"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_cannot_be_drawn_is_refused_with_the_cure(tmp_path, message):
    with pytest.raises(PlotError, match=message):
        read(saved(tmp_path, REFUSED[message]))


def test_a_large_file_of_another_kind_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MOST_CHARACTERS", 1000)
    with pytest.raises(PlotError, match="is not a record"):
        read(saved(tmp_path, (b"text" * 100 + b"\n") * 2000 + RECORD))


def test_a_missing_file_and_a_folder(tmp_path):
    for path, cause in ((tmp_path / "absent", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(PlotError, match=f"cannot read .*{cause}"):
            read(path)
