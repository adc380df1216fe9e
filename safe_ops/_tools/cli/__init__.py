"""The command line. Each command is a module with a docstring, `configure(parser)` and `main(arguments)`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="safe-ops", description="Conflict-free in-place ops for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {
        found.name: importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    }
    for name, module in modules.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(modules["run"].with_level_joined(words) if words[:1] == ["run"] else words)
    return modules[arguments.command].main(arguments)
