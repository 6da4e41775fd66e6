"""A container's /dev/shm may be tiny, or full."""

import subprocess
import sys
from pathlib import Path

import pytest

import shardsync
from shardsync._demo import ranks
from tests.support.oracle import Net, assert_grads, backward, shard, twins

FILL = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && head -c 65536 /dev/zero > /dev/shm/all && "$@"'
IN_NAMESPACE = ["unshare", "--map-root-user", "--mount", "sh", "-c", FILL, "sh"]


def job():
    model, single = twins(Net(hidden=2**14))
    backward(shard(model, reduce=shardsync.ReducePolicy(transport="peer")), single)
    assert_grads(model, single)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_peer_memory_needs_no_room_in_dev_shm():
    if subprocess.run([*IN_NAMESPACE, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace here")
    command = [*IN_NAMESPACE, sys.executable, "-m", "tests.test_small_shm"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()


if __name__ == "__main__":
    ranks.launch(job, ranks=2, device="cpu")
