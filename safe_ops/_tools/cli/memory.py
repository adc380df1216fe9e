"""Run a training script for two steps, and tell what the second holds in memory and which line would make it fit."""

import argparse
import json
import os
import sys
from pathlib import Path

from ..._sizes import size_in_bytes
from .. import script
from ..charts import check_plot
from ..memory.recorder import check_options
from ..memory.report import MemoryReport
from ..memory.trial import measure_script
from ..memory.verdict import advise

_KILLED = -9  # by SIGKILL


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=int, default=2, help="the optimizer step to measure and stop at (default: 2)")
    parser.add_argument("--memory", metavar="SIZE", help="what the step must fit in, such as 24GiB")
    parser.add_argument("--batch", type=int, help="default: the first size of the model's first input")
    parser.add_argument("--device", help="default: the accelerator that is used most, or else the CPU")
    parser.add_argument("--no-predict", action="store_true", help="try neither the levels of recompute nor a budget")
    parser.add_argument("--json", action="store_true", help="print JSON, and send the script's own output to stderr")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw memory over the step (needs matplotlib)")
    parser.epilog = "The exit status is the script's if it fails, 1 if it ran no backward pass, and otherwise 0."
    script.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    try:
        if arguments.step < 1:
            raise ValueError("--step must be at least 1")
        check_plot(arguments.plot)
        capacity = arguments.memory and size_in_bytes(arguments.memory)
        check_options(arguments.device, arguments.batch)
    except ValueError as error:
        print(f"safe-ops memory: {error}", file=sys.stderr)
        return 2
    with script.reserve_stdout(alone=arguments.json) as output:
        report, status = _investigate(arguments, capacity)
        if report:
            print(json.dumps(report.to_dict(), indent=1) if arguments.json else report, file=output, flush=True)
    if report and arguments.plot:
        report.plot(arguments.plot)
    if status:
        return 128 - status if status < 0 else status  # as a shell tells of a signal
    return 0 if report and report.tensors else 1


def _investigate(arguments: argparse.Namespace, capacity: int | None) -> tuple[MemoryReport | None, int]:
    """Measures the script as it is, and if it does not fit, again with the budget that the report advises."""
    report, status = measure_script(arguments)
    if report:
        report.capacity = capacity or report.capacity
    # Each process of a distributed job would decide by itself, and wait for those that had not run again.
    if arguments.no_predict or os.environ.get("WORLD_SIZE", "1") != "1" or not (report or status == _KILLED):
        return report, status
    while budget := (report._advice() if report else advise(None, capacity, bool(capacity))).budget:
        print(f'safe-ops memory: the step does not fit, so it runs again with budget="{budget}"', file=sys.stderr)
        trial, _ = measure_script(arguments, budget)
        if report:
            report._trials.append(trial)
        elif trial:
            report, trial.capacity, trial._was_killed = trial, capacity or trial.capacity, True
        else:
            break
    return report, status
