"""Running Python as a user would, on loopback."""

import os
import subprocess
import sys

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
