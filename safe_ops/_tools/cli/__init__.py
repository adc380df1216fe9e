"""The command line. Each command is a module with a docstring, `configure(parser)` and `main(arguments)`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from ..._torch import features


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="safe-ops", description="Conflict-free in-place ops for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    words = list(sys.argv[1:] if argv is None else argv)
    names = [found.name for found in pkgutil.iter_modules(__path__)]
    wanted = [name for name in names if words[:1] == [name]] or names  # only the help needs them all
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in wanted}
    for name, module in modules.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(modules["run"].with_level_joined(words) if words[:1] == ["run"] else words)
    if arguments.command in features.TABLE and (reason := features.why_off(arguments.command)):
        print(f"safe-ops {arguments.command} is off: {reason}", file=sys.stderr)
        return 2
    return modules[arguments.command].main(arguments)
