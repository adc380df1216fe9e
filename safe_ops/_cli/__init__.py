"""The command line. Each command is a module with a docstring, `configure(parser)` and `main(arguments)`."""

import argparse
from collections.abc import Sequence

from . import info

COMMANDS = {"info": info}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="safe-ops", description="Conflict-free in-place ops for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    return COMMANDS[arguments.command].main(arguments)
