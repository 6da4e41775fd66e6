"""`shardsync plot`: its flags, and its messages."""

import argparse
import sys
from typing import Any

from .._record.errors import PlotError
from .._record.plot import draw


def add_parser(commands: Any) -> argparse.ArgumentParser:
    """Add this command and its flags to the subparsers `commands`."""
    parser = commands.add_parser(
        "plot",
        usage="%(prog)s FILE -o PNG",
        help="draw a record of a job's steps",
        description="Draw the gradient's norm, the noise scale, and each rank's norm and time, "
        "step by step, with the alarms marked. It needs matplotlib: pip install 'shardsync[plot]'",
    )
    parser.add_argument("record", metavar="FILE", help="what `shardsync run --record` wrote")
    parser.add_argument("-o", "--output", metavar="PNG", required=True, help="the picture to write")
    return parser


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    """Draw the record. If that cannot be done, the process ends with one line and status 2."""
    try:
        damaged = draw(arguments.record, arguments.output)
    except PlotError as error:
        # `parser.error` would print the usage too, though it is not the flags that are wrong.
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    if damaged:
        lines = "1 damaged line" if damaged == 1 else f"{damaged:,} damaged lines"
        print(f"{parser.prog}: left out {lines} of {arguments.record!r}.", file=sys.stderr)
    return 0
