"""`shardsync run`."""

import json
import re

import pytest

from shardsync._cli.main import main
from tests.support.launch import python

RUN = ["-m", "shardsync", "run"]
REPORT = """
import json, sys, torch
print(json.dumps([__name__, sys.argv[1:], sys.path[0], "torch._dynamo" in sys.modules,
                  sys.stdout.write_through, getattr(sys, "customised", False)]))
sys.exit(7)
"""
TRAIN = """
import os, sys, time
{first}
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

def train(rank=None, store=None):
    dist.init_process_group("gloo", **({{}} if store is None else
        {{"init_method": "file://" + store, "rank": rank, "world_size": 2}}))
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
    for model in (fully_shard(torch.nn.Linear(3, 3), mesh=mesh), ddp):
        model(torch.ones(3)).sum().backward()
        import shardsync
        print("wire", shardsync.explain(model).buckets[0].transfers[0].wire + ".", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.25)

if __name__ == "__main__":
    if "RANK" in os.environ:
        train()
    else:
        torch.multiprocessing.spawn(train, (os.path.abspath("store"),), 2)
"""


@pytest.mark.parametrize("module", [False, True])
@pytest.mark.slow
def test_the_script_runs_as_python_would_run_it(module, tmp_path):
    (tmp_path / "my script.py").write_text(REPORT)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.customised = True")
    script = ["-m", "my script"] if module else ["my script.py"]
    script += ["--wire", "x", "--w", "--", "-h", "-m", "a b; $HOME", ""]
    plain, ours = (
        python("-u", *prefix, *script, status=7, cwd=tmp_path, PYTHONPATH=str(site))
        for prefix in ([], [*RUN, "--wire", "int8"])
    )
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
    for rank in "01":
        done = python("-c", "import shardsync; shardsync.enable()", RANK=rank)
        assert ("took over nothing" in done.stderr) == (rank == "0")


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
