"""Builds a file once, however many processes ask for it and however an earlier build ended.

The lock is the operating system's, so it goes with its holder. A file appears in the cache whole or not at all.
"""

import contextlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from . import BuildError

# Given where to put the file, returns a command line and its environment.
Command = Callable[[Path], tuple[list[str], dict[str, str] | None]]

_log = logging.getLogger("safe_ops")


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "safe_ops")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("SAFE_OPS_CACHE") or default)))


def build_once(target: Path, command: Command, message: str, objects: int = 0) -> None:
    """Makes `target`, which has a folder of the cache to itself.

    The process that builds it logs `message`, and shows its progress if told how many `objects` it will compile.
    """
    failure = target.with_name("failed.log")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        earlier_failure = _written(failure)
        with _locked(target.parent):
            if target.exists():
                return
            # Those who waited share a failure. A later start tries again, since the cause may have been cured.
            if _written(failure) in (None, earlier_failure):
                _log.warning("safe_ops: %s The result is kept in %s.", message, target.parent)
                _build(target, command, failure, objects)
    except OSError as error:
        raise BuildError(f"the build could not run ({error}). Set SAFE_OPS_CACHE to a writable folder.") from error
    if not target.exists():
        raise BuildError(f"compiling failed. Its output is in {failure}: fix the error there, and start again.")


def _written(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import fcntl  # Windows lacks it, and must still be able to import this module

    with open(folder / "lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _log.warning("safe_ops: waiting for another process to finish compiling in %s.", folder)
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:  # a file system without locks: each process builds, and any one result will do
            yield
            return
        for left_by_a_killed_build in folder.glob("scratch-*"):
            shutil.rmtree(left_by_a_killed_build, ignore_errors=True)
        yield


def _show_progress(process: subprocess.Popen[bytes], scratch: Path, objects: int) -> None:
    from tqdm import tqdm  # setup.py does without it

    layout = "safe_ops: {percentage:3.0f}%|{bar}| {n} of {total} steps, {elapsed}"
    with tqdm(total=objects + 1, bar_format=layout) as bar:
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            done = objects + 1 if process.returncode == 0 else len(list(scratch.rglob("*.o")))
            # A log file gets a line for each step, and a terminal a clock that ticks.
            if done != bar.n or sys.stderr.isatty():
                bar.n = done
                bar.refresh()


def _build(target: Path, command: Command, failure: Path, objects: int) -> None:
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=target.parent, ignore_cleanup_errors=True) as scratch:
        product, log = Path(scratch, target.name), Path(scratch, "log")
        arguments, environment = command(product)
        with log.open("wb") as output:
            process = subprocess.Popen(
                arguments, env=environment, cwd=scratch, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            if objects and _log.isEnabledFor(logging.WARNING):
                _show_progress(process, Path(scratch), objects)
            process.wait()
        finally:
            process.kill()
        if process.returncode == 0 and product.exists():
            os.replace(product, target)
            failure.unlink(missing_ok=True)
        else:
            os.replace(log, failure)
