"""The command line: `shardsync run`, `shardsync plot` and `shardsync demo`."""

import argparse
from collections.abc import Sequence

from . import demo, plot, run


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default this process's own, and return its exit code."""
    # An abbreviation could be taken for one of the script's own flags.
    parser = argparse.ArgumentParser(prog="shardsync", allow_abbrev=False)
    commands = parser.add_subparsers(dest="name", required=True)
    modules = {"run": run, "plot": plot, "demo": demo}
    parsers = {name: module.add_parser(commands) for name, module in modules.items()}
    arguments = parser.parse_args(argv)
    return modules[arguments.name].main(parsers[arguments.name], arguments)
