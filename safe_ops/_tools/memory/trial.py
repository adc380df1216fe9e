"""Measuring a script in a process of its own, so that it can run out of memory and then be tried with a budget."""

import argparse
import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ..._guard import scope
from ..._guard.budget import Budget, bytes_of
from .. import script
from ..steps import Enough
from .recorder import Recorder
from .report import MemoryReport

_SECONDS_TO_EXIT = 20  # a script that was stopped may have left a thread that never ends


def measure_script(arguments: argparse.Namespace, budget: str | None = None) -> tuple[MemoryReport | None, int]:
    """The report, unless the script failed for some other reason than an out-of-memory error, and its exit status."""
    request = {name: getattr(arguments, name) for name in ("module", "program", "step", "device", "batch")}
    request |= {"predict": not (arguments.no_predict or budget), "budget": budget}
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # as multiprocessing passes them
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "report")
        with subprocess.Popen([sys.executable, *flags, "-m", __name__, result, json.dumps(request)]) as child:
            while child.poll() is None and not result.exists():
                time.sleep(0.05)
            report = pickle.loads(result.read_bytes()) if result.exists() else None
            try:
                return report, child.wait(_SECONDS_TO_EXIT)
            except subprocess.TimeoutExpired:
                child.kill()
                return report, int(bool(report and report.out_of_memory))


def _run(request: Any, result: Path) -> None:
    process, report = os.getpid(), MemoryReport()
    recorder = Recorder(request.device, request.batch, request.predict, last_step=request.step)
    if request.budget:  # as `patch` does it, except that the script's own call of `patch` does not replace this one
        scope.Scope(scope.Settings(route=True, recompute="budget"), budget=Budget(bytes_of(request.budget))).open()
    try:
        with recorder.running(), contextlib.suppress(Enough):
            try:
                script.run(request)
            except SystemExit as exit:
                if exit.code not in (None, 0):
                    raise
    finally:
        if recorder.has_result and os.getpid() == process:  # a forked child unwinds through here too
            report._fill(recorder, from_step=max(recorder.steps - (not recorder.failure), 0))
            script.flush_stdout()
            (draft := result.with_suffix(".part")).write_bytes(pickle.dumps(report))
            draft.rename(result)


if __name__ == "__main__":
    _run(argparse.Namespace(**json.loads(sys.argv[2])), Path(sys.argv[1]))
