"""Run a script or module, and list every in-place conflict with the lines that caused it."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys

from ..._explain import explain
from .. import script
from ..steps import Enough, Steps


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print the report as JSON, and send the script's own output to stderr"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="stop the script after N training steps")
    parser.epilog = "The exit status is the script's if it fails, 1 if a conflict needs fixing, and otherwise 0."
    script.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and arguments.steps < 1:
        print("safe-ops explain: --steps must be at least 1", file=sys.stderr)
        return 2
    steps = Steps(arguments.steps).counted() if arguments.steps else contextlib.nullcontext()
    completed, process = False, os.getpid()
    with script.reserve_stdout(alone=arguments.json) as output:
        try:
            with steps, explain(quiet=True) as report, contextlib.suppress(Enough):
                script.run(arguments)
            completed = True
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
            completed = True
        finally:
            script.flush_stdout()
            if arguments.json:
                conflicts = [dataclasses.asdict(conflict) for conflict in report]
                text = json.dumps({"completed": completed, "checked": report.checked, "conflicts": conflicts}, indent=2)
            else:
                text = f"{report}" if completed else f"{report}\nThe script stopped early, so there may be more."
            if os.getpid() == process:  # a forked child unwinds through here too
                print(text, file=output, flush=True)
    return 0 if all(conflict.handled for conflict in report) else 1
