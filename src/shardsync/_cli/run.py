"""`shardsync run`: a script, unchanged, with `enable` in force in it and in all that it starts.

This process becomes `python SCRIPT`, so arguments, `__main__`, signals and the exit code are
Python's own. `startup/sitecustomize.py` then enables shardsync in every Python that inherits the
environment, once that starts a process group.
"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._plan.policy import CHOICES, ReducePolicy
from .._tools.switch import enable_for_run
from .._torch.version import check_version

STARTUP = Path(__file__).with_name("startup")


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "run",
        allow_abbrev=False,
        usage="%(prog)s [policy flags] (SCRIPT | -m MODULE) [ARGS ...]",
        help="run a training script with its gradients reduced by shardsync",
        description="Run a script unchanged, and take over the gradient reduction of every FSDP2 "
        "or DDP model in it. The flags before the script are the fields of ReducePolicy.",
    )
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", choices=choices, default=choices[0])
    parser.add_argument("--seed", type=int, default=0, help="of a narrow wire's rounding")
    parser.add_argument("--watch", action="store_true", help="for find_nonfinite")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module by name")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    return parser


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        parser.error("name a SCRIPT, or -m MODULE")
    if not (arguments.module or os.path.exists(command[0])):
        parser.error(f"SCRIPT: there is no file {command[0]!r}. For a module, use -m {command[0]}.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S would keep shardsync out. Call shardsync.enable().")
    fields = {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(ReducePolicy)
    }
    try:
        ReducePolicy(**fields)
        check_version()
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    with tempfile.NamedTemporaryFile(prefix="shardsync-run-", delete=False) as receipt:
        settings = {"policy": fields, "receipt": receipt.name, "process": os.getpid()}
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    os.environ.update(SHARDSYNC_RUN=json.dumps(settings), PYTHONPATH=path)
    script = ["-m" if arguments.module else "--", *command]
    os.execv(sys.executable, [sys.executable, *_interpreter_flags(), *script])


def _interpreter_flags() -> list[str]:
    """Those that this Python was started with, such as torchrun's `-u`."""
    *flags, last = ["", *sys.orig_argv[1 : -len(sys.argv)]]
    if last.startswith("-") and last.endswith("m"):  # `-m`, or as in `-um`
        last = last[:-1].rstrip("-")
    return [flag for flag in (*flags, last) if flag]


def start(fields: dict[str, Any], receipt: str) -> None:
    """What `sitecustomize` calls. A byte in the file `receipt` says that a model was taken."""

    def sign() -> None:
        if os.path.exists(receipt):
            Path(receipt).write_bytes(b"1")

    enable_for_run(ReducePolicy(**fields), sign)
