"""Two hosts on one Linux machine: network namespaces, joined by a link of limited speed.

They live in a user namespace of their own, so they need no privileges and end with the benchmark.
"""

import ctypes
import os
import subprocess
import sys

_INSIDE = "SHARDSYNC_BENCHMARK_LINK"
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
_SET_UP = """
mount -t tmpfs none /run
ip link set lo up
ip netns add host0
ip netns add host1
ip link add link0 netns host0 type veth peer name link0 netns host1
for n in 0 1; do
  ip -n host$n address add 192.0.2.1$n/24 dev link0
  ip -n host$n link set lo up
  ip -n host$n link set link0 up
  tc -n host$n qdisc add dev link0 root tbf rate "$1"mbit burst 128kb latency 200ms
done
shift
exec "$@"
"""


def enter(module: str, megabits: int) -> None:
    """Run `module` again where the two hosts exist, and exit. There, and under torchrun, return."""
    if _INSIDE in os.environ or "RANK" in os.environ:
        return
    command = [*_UNSHARE, "sh", "-ec", _SET_UP, "sh", str(megabits)]
    try:
        subprocess.run([*command, "true"], check=True)
    except (OSError, subprocess.CalledProcessError):
        print(f"\n{module} is left out: it needs Linux with user namespaces, and iproute2.")
        sys.exit()
    command += [sys.executable, "-m", module, *sys.argv[1:]]
    os.execvpe(command[0], command, {**os.environ, _INSIDE: "1"})


def name_host(rank: int, ranks: int) -> None:
    """Let each half of the ranks count as a host, and yet talk over loopback."""
    os.environ["SHARDSYNC_HOST"] = f"host{2 * rank // ranks}"


def move_to_host(rank: int, ranks: int) -> None:
    """Put each half of the ranks at one end of the link."""
    name_host(rank, ranks)
    with open(f"/run/netns/{os.environ['SHARDSYNC_HOST']}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
    os.environ["GLOO_SOCKET_IFNAME"] = "link0"
