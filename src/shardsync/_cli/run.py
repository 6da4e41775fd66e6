"""`shardsync run`: a script, unchanged, with `enable` in force in it and in all that it starts.

This process becomes `python SCRIPT`, so arguments, `__main__`, signals and the exit code are
Python's own. `startup/sitecustomize.py` then enables shardsync in every Python that inherits the
environment, once that starts a process group.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._plan.policy import CHOICES, ReducePolicy
from .._record.writer import check_path
from .._reduce.warning import STRICT
from .._run.comparing import Compare
from .._run.explaining import Explain
from .._run.turns import MOST_STEPS
from .._run.watching import Watch
from .._tools.switch import Follower, enable_for_run
from .._torch import first_forward
from .._torch.version import check_version
from .environment import BEFORE_IMPORT

STARTUP = Path(__file__).with_name("startup")
# The flags that make each process of the run follow its models. `_followers` acts on them.
FOLLOWING = ("watch", "record", "explain", "compare")


def add_parser(commands: Any) -> argparse.ArgumentParser:
    """Add this command and its flags to the subparsers `commands`."""
    parser = commands.add_parser(
        "run",
        allow_abbrev=False,
        usage="%(prog)s [FLAGS] (SCRIPT | -m MODULE) [ARGS ...]",
        help="run a training script with its gradients reduced by shardsync",
        description="Run a script unchanged, and take over the gradient reduction of every FSDP2 "
        "or DDP model in it. A flag that has the name of a field of ReducePolicy sets that field.",
    )
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", choices=choices, default=choices[0])
    parser.add_argument("--seed", type=int, default=0, help="of a narrow wire's rounding")
    parser.add_argument(
        "--watch",
        action="store_true",
        help="name the rank behind a NaN, a spike, a slow step or a replica that has drifted",
    )
    parser.add_argument(
        "--record", metavar="FILE", help="watch, and append a line of JSON to FILE for each step"
    )
    parser.add_argument("--strict", action="store_true", help="make GradientWarning an error")
    parser.add_argument("--explain", action="store_true", help="print the plan after one step")
    parser.add_argument(
        "--compare",
        action="store_true",
        help=f"time stock and the exact policies on the job's first steps, at most {MOST_STEPS}",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module by name")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    return parser


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    """Replace this process with the script's. Bad arguments end it through `parser.error`."""
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        parser.error("name a SCRIPT, or -m MODULE")
    if not (arguments.module or os.path.exists(command[0])):
        parser.error(f"SCRIPT: there is no file {command[0]!r}. For a module, use -m {command[0]}.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S would keep shardsync out. Call shardsync.enable().")
    arguments.watch |= arguments.record is not None
    fields = {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(ReducePolicy)
    }
    try:
        ReducePolicy(**fields)
        check_version()
        first_forward.check_methods()
        if arguments.record is not None:
            check_path(arguments.record)
            arguments.record = os.path.abspath(arguments.record)  # the script may change folder
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    with tempfile.NamedTemporaryFile(prefix="shardsync-run-", delete=False) as receipt:
        settings = {"policy": fields, "receipt": receipt.name, "process": os.getpid()}
    settings["flags"] = {name: getattr(arguments, name) for name in FOLLOWING}
    path = os.pathsep.join(filter(None, [str(STARTUP), BEFORE_IMPORT.get("PYTHONPATH")]))
    environment = BEFORE_IMPORT | {"SHARDSYNC_RUN": json.dumps(settings), "PYTHONPATH": path}
    if arguments.strict:
        environment[STRICT] = "1"
    script = ["-m" if arguments.module else "--", *command]
    os.execve(sys.executable, [sys.executable, *_interpreter_flags(), *script], environment)


def _interpreter_flags() -> list[str]:
    """The flags that this Python was started with, such as torchrun's `-u`."""
    *flags, last = ["", *sys.orig_argv[1 : -len(sys.argv)]]
    if last.startswith("-") and last.endswith("m"):  # `-m`, or as in `-um`
        last = last[:-1].rstrip("-")
    return [flag for flag in (*flags, last) if flag]


def start(fields: dict[str, Any], flags: dict[str, Any], receipt: str) -> None:
    """Enable shardsync in one process of the run. `sitecustomize` calls this.

    Args:
        fields: Those of the `ReducePolicy`.
        flags: The value of each flag in `FOLLOWING`.
        receipt: The file from which the run's first process makes its message at exit. Each model
            adds a line of JSON: null if it was taken, and otherwise its description.
    """

    def report(left: str | None) -> None:
        with contextlib.suppress(OSError):  # the first process has ended, and removed the file
            descriptor = os.open(receipt, os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "w") as file:
                print(json.dumps(left), file=file)

    policy = ReducePolicy(**fields)
    enable_for_run(policy, report, _followers(policy, flags))


def _followers(policy: ReducePolicy, flags: dict[str, Any]) -> list[Follower]:
    """What `flags` ask for. Each is called with every model that shardsync reduces."""
    followers: list[Follower] = []
    if flags["watch"]:
        followers.append(Watch(flags["record"]))
    if flags["explain"]:
        followers.append(Explain())
    if flags["compare"]:  # last, so that the others have seen a step before it changes the policy
        followers.append(Compare(policy))
    return followers
