"""`shardsync demo`: its flags, and starting its ranks."""

import argparse
import importlib.util
import os
from pathlib import Path
from typing import Any

from .._demo import job, ranks, text
from .._record.writer import check_path


def add_parser(commands: Any) -> argparse.ArgumentParser:
    """Add this command and its flags to the subparsers `commands`."""
    demo = commands.add_parser(
        "demo",
        help="train a small model and check its gradients",
        description="Train a small Llama-style model with FSDP2 x TP through shardsync, on four "
        "local ranks or on torchrun's. Then inject a spike and a slow rank. Exits with 1 if the "
        "gradients differ from one process's, or if either rank is not named.",
    )
    demo.add_argument("--text", type=Path, metavar="FILE", help="read as bytes (default: pydoc's)")
    demo.add_argument("--steps", type=int, default=80, help="optimiser steps (default: 80)")
    demo.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    demo.add_argument("--record", metavar="FILE", help="keep the record of the injected faults")
    return demo


def main(demo: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    """Run the demo, and return 0 if all its checks passed."""
    if arguments.steps < 1:
        demo.error(f"--steps must be at least 1, not {arguments.steps}")
    device = arguments.device or ranks.best_device()
    if device != "cpu" and ranks.best_device() == "cpu":
        demo.error("--device cuda: torch finds no GPU here. Use --device cpu.")
    try:
        data = text.load(arguments.text)
    except (OSError, ValueError) as error:
        demo.error(f"--text: {error}")
    if arguments.record is not None:
        try:
            check_path(arguments.record)
        except ValueError as error:
            demo.error(str(error))

    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    triton = importlib.util.find_spec("triton") is not None
    options = data, arguments.steps, device, triton, arguments.record
    passed = ranks.launch(job.run, *options, ranks=4, device=device)
    ranks.leave()
    return 0 if passed else 1
