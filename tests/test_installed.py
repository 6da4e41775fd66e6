"""The package as users get it, away from the checkout, and the README's script."""

import re
from pathlib import Path

import pytest

from tests.support.launch import python
from tests.support.scripts import RUN

ROOT = Path(__file__).parents[1]
JOBS = ROOT / "tests" / "run" / "watched_jobs.py"
QUICKSTART = ROOT / "examples" / "quickstart.py"


@pytest.mark.slow
def test_a_wheel_runs_outside_the_checkout(tmp_path):
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, wheel)
    check = f"import shardsync; assert shardsync.__file__.startswith({str(site)!r})"
    (tmp_path / "train.py").write_text(f"{check}\n{JOBS.read_text()}")
    there = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    flags = ["--kernels=torch", "--record=record.jsonl", "--explain", "--compare"]
    done = python(*RUN, *flags, "train.py", tmp_path, "two_optimisers", ranks=2, **there)
    for words in ("has taken over", "--explain: the plan", "--compare ", "steps watched"):
        assert words in done.stderr
    python("-m", "shardsync", "plot", "record.jsonl", "-o", "record.png", **there)
    assert (tmp_path / "record.png").read_bytes().startswith(b"\x89PNG")


def test_the_readme_shows_the_quickstart():
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert QUICKSTART.read_text().endswith(f'"""\n\n{script}')


@pytest.mark.slow
def test_the_quickstart_runs():
    assert "95% interval" in python(QUICKSTART, ranks=2).stdout
