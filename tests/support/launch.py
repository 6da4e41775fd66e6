"""Running Python as a user would, on loopback."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

TORCHRUN = [
    "-m", "torch.distributed.run", "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1",
]  # fmt: skip


def python(*arguments, ranks=0, status=0, cwd=None, timeout=300, **variables):
    """With `ranks`, under torchrun. Gives the finished process, whose exit code is `status`."""
    launcher = [*TORCHRUN, f"--nproc-per-node={ranks}"] if ranks else []
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [sys.executable, *launcher, *map(str, arguments)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, **variables},
        cwd=cwd, capture_output=True, text=True, timeout=timeout,
    )  # fmt: skip
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-8000:]
    return done


def side_by_side(*calls):
    """Make all `calls` at once, and give their results. A starting Python uses only one core."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]
