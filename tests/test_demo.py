import contextlib
import os
import re
from unittest import mock

import pytest
import torch

from shardsync._cli import main as cli
from shardsync._demo import job, ranks, text
from shardsync._plan import bucket, collective
from shardsync._torch import c10d
from tests.support.launch import python


@pytest.mark.slow
def test_the_demo_trains_on_a_file_under_torchrun(tmp_path):
    path = tmp_path / "text.bin"
    path.write_bytes("\ufeffnaïve\r\n".encode("utf-16") * 20 + bytes(range(256)))
    flags = ["--device=cpu", "--steps=6", f"--text={path}"]
    done = python("-m", "shardsync", "demo", *flags, ranks=2)
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", done.stdout)]
    assert losses[-1] < losses[0]
    for algorithm in (*job.ALGORITHMS, "auto"):
        assert re.search(rf"loss .* {algorithm}\n", done.stdout)
    for expected in ("1x2 mesh", "Partial(sum)", "stock FSDP2", "95% interval", "Parity: passed"):
        assert expected in done.stdout
    assert re.search("step 12: rank 1 on host .* has sent a spike", done.stderr)
    assert re.search("rank 1 on host .* has been steadily slow", done.stderr)


@pytest.mark.ranks
def test_the_demos_check_fails_if_the_tp_sum_is_dropped():
    demo = job.Demo(text.load(), "cpu")
    assert demo.check_kernels(triton=False)
    with mock.patch.object(bucket, "model_axes_of", lambda specs: []):
        assert not demo.check_kernels(triton=False)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("broken", [None, "native", "two_level"])
def test_the_demo_checks_each_algorithm(broken):
    demo = job.Demo(text.load(), "cpu")
    faults = {
        None: contextlib.nullcontext(),
        "native": mock.patch.object(
            c10d, "reduce_scatter", lambda group, rows, total: total.zero_()
        ),
        "two_level": mock.patch.object(
            collective, "itertools", mock.Mock(chain=lambda *_: range(4))
        ),
    }
    with faults[broken]:
        assert demo.check_algorithms() == (broken is None)


@pytest.mark.slow
@pytest.mark.ranks
def test_constant_text_passes_unless_something_is_wrong():
    demo = job.Demo(b"a" * 99, "cpu")
    assert demo.check_kernels(triton=False) and demo.compare()
    with mock.patch.object(bucket, "model_axes_of", lambda specs: []):
        assert not demo.check_kernels(triton=False)


@pytest.mark.parametrize(("gpus", "shared"), [(1, True), (3, True), (4, False)])
def test_ranks_use_nccl_however_few_gpus_there_are(gpus, shared):
    names = set()
    for rank in range(4):
        with (
            mock.patch.dict(os.environ),
            mock.patch.multiple(torch.cuda, device_count=lambda: gpus, set_device=mock.DEFAULT),
            mock.patch.object(torch, "set_num_threads"),
            mock.patch.object(torch.distributed, "init_process_group") as init,
        ):
            ranks.join("cuda", rank, 4, rank=rank, world_size=4)
            assert "cuda:nccl" in init.call_args.args[0]
            torch.cuda.set_device.assert_called_once_with(rank % gpus)
            names.add(os.environ.get("NCCL_HOSTID"))
    assert len(names) == (4 if shared else 1)


@pytest.mark.parametrize("passed", [True, False])
def test_the_exit_status_follows_parity(passed, monkeypatch):
    monkeypatch.setattr(ranks, "launch", lambda *args, **kwargs: passed)
    with mock.patch.dict(os.environ):
        assert cli.main(["demo"]) == (0 if passed else 1)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"short", "has 5 bytes.*at least 65")]
)
def test_unusable_text_is_refused_before_any_rank_starts(content, message, tmp_path, capsys):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", "--text", str(tmp_path / "text")])
    assert re.search(f"--text: .*{message}", capsys.readouterr().err)
