"""`shardsync plot`: what the picture shows, and what the command says."""

import json
import math
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from matplotlib.text import Text

from shardsync._cli.main import main
from shardsync._record import figure, marks, names
from shardsync._record.format import Alarm, Step, encode
from shardsync._record.plot import draw
from tests.record.steps import lines, saved, step
from tests.support.launch import python

ROOT = Path(__file__).parents[2]
# Users keep their records, so this file is never written anew. A new format gets a new file.
STORED = ROOT / "tests" / "data" / "record-1.jsonl"

# matplotlib and NumPy tell of a missing glyph or an overflow by a warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


class Picture:
    """A record as `draw` drew it: the pixels of the PNG, and the words and panels behind them."""

    def __init__(self, record, folder):
        compose, composed = figure.compose, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(figure, "compose", lambda *a: composed.append(compose(*a)) or composed[0])
            self.damaged = draw(record, folder / "plot.png")
        self.pixels = imread(folder / "plot.png")[..., :3]
        self.texts = [text.get_text() for text in composed[0].findobj(Text)]
        self.panels = {axes.get_title("left"): axes for axes in composed[0].axes}

    def colour(self, panel, across, down):
        """The colour at a point of a panel, given as shares of its width and height."""
        x, y = self.panels[panel].transAxes.transform((across, 1 - down))
        return self.pixels[int(len(self.pixels) - y), int(x)]

    def alarm_kinds(self, panel):
        """The kinds of alarm whose colour is in a panel."""
        left, bottom, right, top = self.panels[panel].bbox.extents.astype(int)
        pixels = self.pixels[::-1][bottom:top, left:right]
        return {
            kind
            for kind, colour in marks.COLOURS.items()
            if kind != "other" and (abs(pixels - to_rgb(colour)).max(axis=2) < 0.01).any()
        }


def refusal(capsys, *arguments):
    """The one line with which the command ends."""
    with pytest.raises(SystemExit) as ended:
        main(["plot", *map(str, arguments)])
    assert ended.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_the_stored_record_opens(tmp_path):
    picture = Picture(STORED, tmp_path)
    assert picture.damaged == 1
    shown = "\n".join(picture.texts)
    assert "12 steps, 4 ranks, 1 restart" in shown
    assert "spike\n3\n2\nnode-1\nlayers.0.mlp.weight\n950\N{MULTIPLICATION SIGN}" in shown
    assert "slow\n5 to 6\n1\nnode-0" in shown
    assert "nonfinite\n7\n3\nnode-1\nembed.weight" in shown
    assert "drift\n9\n0\nnode-0\nnorm.weight" in shown
    assert picture.alarm_kinds("Each rank's own norm") == {"spike", "nonfinite", "drift"}
    assert picture.alarm_kinds("Seconds at work") == {"slow"}
    assert picture.alarm_kinds("Gradient norm") == {"nonfinite"}


def test_the_format_still_writes_every_field_of_the_stored_record():
    for line in STORED.read_bytes().splitlines()[:6]:
        stored = json.loads(line)
        fields = stored | {"alarms": [Alarm(**alarm) for alarm in stored["alarms"]]}
        del fields["format"]
        assert json.loads(encode(Step(**fields))).items() >= stored.items()


def test_the_docs_name_every_field():
    page = (ROOT / "docs" / "records.md").read_text()
    assert [name for name in (*Step._fields, *Alarm._fields) if f"`{name}`" not in page] == []
    (example,) = (line for line in page.splitlines() if line.startswith('{"format"'))
    assert list(json.loads(example)) == ["format", *Step._fields]


@pytest.mark.slow
def test_one_rank_of_4096_is_dark_in_its_place(tmp_path):
    steps = [step(number, 4096) for number in range(10)]
    steps[2].rank_norms[3001], steps[7].compute_seconds[77] = 2e3, 1.0
    picture = Picture(saved(tmp_path, steps), tmp_path)
    assert "10 steps, 4,096 ranks, no alarms" in picture.texts
    assert "A cell shows the largest value of 1 step on 64 ranks" in picture.texts
    for panel, at in (("Each rank's own norm", (2, 3001 // 64)), ("Seconds at work", (7, 1))):
        assert picture.alarm_kinds(panel) == set()
        dark = [
            (column, row)
            for column, row in np.ndindex(10, 64)
            if picture.colour(panel, (column + 0.5) / 10, (row + 0.5) / 64).mean() < 0.3
        ]
        assert dark == [at]


def test_names_stay_text_whatever_the_user_has_set(tmp_path):
    alarms = [Alarm("spike", 0, r"$\nosuch{$", "a_b^$x$\\\n\x1b\0\udcff", 20.0)]
    record = saved(tmp_path, [step(1, alarms=alarms)]).rename(tmp_path / "$^$\t.jsonl")
    with matplotlib.rc_context({"text.usetex": True}):
        picture = Picture(record, tmp_path)
    assert {r"$\nosuch{$", r"a_b^$x$\\n\x1b\x00\udcff", r"$^$\t.jsonl"} <= set(picture.texts)


def test_a_long_name_loses_its_middle():
    assert names.shown("model." + "x" * 10**6 + ".7.weight", 16).text == "model…x.7.weight"
    assert names.shown("größe.вес", 16).text == "größe.вес"


NAN, HUGE = math.nan, sys.float_info.max


def level(number, value):
    """A step in which every figure is `value`."""
    return Step(number, 0, "a", *[value] * 4, *[[value] * 2] * 3, [])


ODD = {
    "one step": [step(1, 1, noise_scale=None)],
    "only NaN": [level(1, NAN), level(2, NAN)],
    "zeros": [level(0, 0.0), level(1, 0.0)],
    "extremes": [level(1, HUGE), level(2, 5e-324), level(2**62, -HUGE)],
    "no ranks": [step(1, 0)],
    "a restart at every step": [step(1, run=str(run)) for run in range(700)],
    "alarms everywhere": [
        step(n, 16, alarms=[Alarm("new", r, "a", None, HUGE) for r in range(n % 2, 20, 2)])
        for n in range(40)
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ODD)
def test_odd_records_are_drawn_without_a_warning(tmp_path, name):
    picture = Picture(saved(tmp_path, ODD[name]), tmp_path)
    assert picture.damaged == 0
    assert any(text.startswith(f"{len(ODD[name])} step") for text in picture.texts)


def test_the_command_tells_of_damaged_lines(tmp_path, capsys):
    record, png = saved(tmp_path, lines(1, 2)[:-20]), tmp_path / "plot.png"
    assert main(["plot", str(record), "-o", str(png)]) == 0
    assert png.read_bytes().startswith(b"\x89PNG")
    assert f"left out 1 damaged line of {str(record)!r}" in capsys.readouterr().err


def test_a_refusal_spoils_neither_file(tmp_path, capsys):
    record, png, link = saved(tmp_path, lines(1)), tmp_path / "plot.png", tmp_path / "link.png"
    png.write_bytes(b"an earlier picture")
    link.symlink_to(record)
    assert "is the record itself" in refusal(capsys, record, "-o", link)
    assert "ends in .png" in refusal(capsys, png, "-o", record)
    assert "No such file" in refusal(capsys, tmp_path / "\n\x1b", "-o", png)
    assert (record.read_bytes(), png.read_bytes()) == (lines(1), b"an earlier picture")


def test_a_picture_that_cannot_be_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(figure, "render", lambda *_: b"a picture")
    line = refusal(capsys, STORED, "-o", tmp_path / "absent" / "plot.png")
    assert "cannot write" in line and "Give -o a file in a folder that exists" in line


def test_without_matplotlib_the_command_gives_the_cure(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    line = refusal(capsys, STORED, "-o", tmp_path / "plot.png")
    assert line.endswith("Install it: pip install 'shardsync[plot]'")


@pytest.mark.slow
def test_only_drawing_needs_matplotlib(tmp_path):
    script = f"""
import sys
sys.modules["matplotlib"] = None
import shardsync._record.writer
from shardsync._cli.main import main
main(["plot", {str(STORED)!r}, "-o", {str(tmp_path / "plot.png")!r}])
"""
    assert "pip install 'shardsync[plot]'" in python("-c", script, status=2).stderr
