"""`shardsync run`."""

import json
import re
from functools import partial
from unittest import mock

import pytest
from torch.nn.parallel import DistributedDataParallel

import shardsync
from shardsync._cli.main import main
from shardsync._reduce.warning import warn
from tests.support.launch import python, side_by_side
from tests.support.scripts import RUN, TRAIN

REPORT = """
import json, sys, torch
print(json.dumps([__name__, sys.argv[1:], sys.path[0], "torch._dynamo" in sys.modules,
                  sys.stdout.write_through, getattr(sys, "customised", False)]))
sys.exit(7)
"""


@pytest.mark.parametrize("module", [False, True])
@pytest.mark.slow
def test_the_script_runs_as_python_would_run_it(module, tmp_path):
    (tmp_path / "my script.py").write_text(REPORT)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.customised = True")
    script = ["-m", "my script"] if module else ["my script.py"]
    script += ["--wire", "x", "--w", "--", "-h", "-m", "a b; $HOME", ""]
    run = partial(python, "-u", status=7, cwd=tmp_path, PYTHONPATH=str(site))
    plain, ours = side_by_side(partial(run, *script), partial(run, *RUN, "--wire", "int8", *script))
    assert json.loads(ours.stdout) == json.loads(plain.stdout)
    assert json.loads(ours.stdout)[-3:] == [False, True, True]
    assert ours.stderr.count("took over nothing") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "first"), [(2, ""), (0, "import shardsync")], ids=["torchrun", "spawn"]
)
def test_every_rank_is_reached(ranks, first, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN.format(first=first))
    done = python(*RUN, "--wire=int8", "train.py", ranks=ranks, cwd=tmp_path)
    assert done.stdout.count("int8.") == 4
    assert re.findall(r"has taken over \w+ from (\w+)", done.stderr) == ["FSDP2", "DDP"]
    assert "took over nothing" not in done.stderr


@pytest.mark.slow
def test_enable_warns_at_exit_on_rank_0_if_nothing_was_taken():
    run = partial(python, "-c", "import shardsync; shardsync.enable()")
    first, second = side_by_side(partial(run, RANK="0"), partial(run, RANK="1"))
    assert "took over nothing" in first.stderr
    assert "took over nothing" not in second.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a SCRIPT"),
        (["missing.py"], "no file 'missing.py'"),
        (["--wire", "int3", __file__], "invalid choice"),
        (["--algorithm=native", "--wire=int8", __file__], "cannot send wire='int8'"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err


def test_a_torch_without_a_replaced_method_is_refused_before_the_script_starts(capsys):
    with (
        mock.patch.object(DistributedDataParallel, "_pre_forward", None),
        pytest.raises(SystemExit),
    ):
        main(["run", __file__])
    assert "lacks DistributedDataParallel._pre_forward" in capsys.readouterr().err


ENVIRONMENT = """
import json, os
first = dict(os.environ)
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(json.dumps([first, dict(os.environ)]))
"""


@pytest.mark.slow
def test_the_script_has_its_own_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # this process's torch has set it
    (script := tmp_path / "script.py").write_text(ENVIRONMENT)
    both = side_by_side(partial(python, script), partial(python, *RUN, script))
    plain, ours = (json.loads(done.stdout) for done in both)
    for theirs, own in zip(plain, ours, strict=True):
        changed = {name for name, _ in theirs.items() ^ own.items()}
        assert changed == {"SHARDSYNC_RUN", "PYTHONPATH"}


WARN = """
import warnings
warnings.simplefilter("ignore")
import shardsync
from shardsync._reduce.warning import warn
try:
    warn("not the mean")
    print("went on.")
except shardsync.GradientWarning as error:
    print(f"stopped: {error}.")
"""


@pytest.mark.slow
def test_strict_makes_the_warning_an_error_on_every_rank_whatever_the_filters(tmp_path):
    (script := tmp_path / "script.py").write_text(WARN)
    strict, lenient = side_by_side(
        partial(python, *RUN, "--strict", script, ranks=2), partial(python, *RUN, script)
    )
    assert strict.stdout.count("stopped: not the mean.") == 2
    assert lenient.stdout == "went on.\n"


def test_without_strict_it_is_a_warning():
    with pytest.warns(shardsync.GradientWarning, match="not the mean"):
        warn("not the mean")
    assert issubclass(shardsync.GradientWarning, UserWarning)


LEFT = """
{first}
import torch, torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
hooked = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
hooked.register_comm_hook(None, allreduce_hook)
hooked(torch.ones(3))
class DeepSpeedEngine(torch.nn.Sequential): pass
engine = DeepSpeedEngine(torch.nn.Embedding(3, 3))
torch.optim.SGD(engine.parameters()).step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["run", "enable"])
def test_the_message_at_exit_names_what_was_not_taken(how, tmp_path):
    first = "import shardsync; shardsync.enable()" * (how == "enable")
    (script := tmp_path / "script.py").write_text(LEFT.format(first=first))
    lines = python(*RUN * (how == "run"), script).stderr.splitlines()
    (line,) = [line for line in lines if "took over nothing" in line]
    assert line.endswith("It did not take Linear from DDP; Embedding from DeepSpeed.")
