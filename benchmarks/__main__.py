"""Runs every benchmark, each in a process of its own. Arguments are passed on."""

import subprocess
import sys

NAMES = [
    "kernels", "reduction", "training", "slow_link", "accumulation",
    "host", "clipping", "wires", "convergence", "links",
    "pretrained",  # last, since it downloads a model and so is the one that fails without a network
]  # fmt: skip

if __name__ == "__main__":
    for name in NAMES:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]], check=True)
