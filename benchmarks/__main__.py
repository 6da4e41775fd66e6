"""Runs every benchmark, each in a process of its own. Arguments are passed on."""

import subprocess
import sys

NAMES = [
    "kernels", "reduction", "all_reduce", "training", "slow_link", "accumulation",
    "host", "clipping", "watching", "records", "links",
    "pretrained", "wires", "convergence", "alarms",  # last, since they download models
]  # fmt: skip

if __name__ == "__main__":
    for name in NAMES:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]], check=True)
