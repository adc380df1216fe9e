"""Running the user's script or module in this process, as `python` itself would."""

import argparse
import builtins
import io
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import TextIO


class _Command(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option: str | None = None
    ) -> None:
        assert isinstance(values, list)
        command = values[1:] if values[:1] == ["--"] else values
        if not command:
            parser.error("expected a script, or -m and a module")
        if not namespace.module and not os.path.exists(command[0]):
            parser.error(f"can't open file {command[0]!r}: no such file or directory")
        namespace.program = command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Everything from the script's name on belongs to the script."""
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [options] (script | -m module) [args ...]"
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, action=_Command, help="the script or module, then its own arguments"
    )


def run(arguments: argparse.Namespace) -> None:
    """Hands the process to the program. Its exceptions pass through, so Python ends as it would have."""
    target, *rest = arguments.program
    # Unlike runpy's public functions, this leaves the program as __main__ for its threads and exit handlers.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what the interpreter calls
    sys.argv = ["-m" if arguments.module else target, *rest]
    path = os.path.join(os.getcwd(), target)
    try:
        if arguments.module:
            _lead_path_with(os.getcwd())
            run_as_main(target)
        elif pkgutil.get_importer(path) is not None:  # a folder or zip file
            _lead_path_with(path, always=True)
            run_as_main("__main__", alter_argv=False)
        else:
            _lead_path_with(os.path.dirname(os.path.realpath(path)))
            vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            with io.open_code(path) as file:
                source = file.read()
            exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        assert error.__traceback__
        _start_traceback_at(error, error.__traceback__.tb_next)
        raise


def reserve_stdout(alone: bool) -> TextIO:
    """A stream to the real stdout, whatever the script does to sys.stdout. If `alone`, all else goes to stderr."""
    sys.stdout.flush()
    stream = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    if alone:
        os.dup2(2, 1)
    return stream


def flush_stdout() -> None:
    if sys.__stdout__ and not sys.__stdout__.closed:
        sys.__stdout__.flush()


def _lead_path_with(folder: str, always: bool = False) -> None:
    """Replaces the entry that Python put first for this command line. Under -P or -I there is none."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _start_traceback_at(error: BaseException, start: TracebackType | None) -> None:
    """Keeps our frames out of the traceback that Python prints, through whichever hook the program left."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], value: BaseException, traceback: TracebackType | None) -> None:
        sys.excepthook = previous
        if value is error:
            value.__traceback__ = traceback = start
        previous(kind, value, traceback)

    sys.excepthook = hook
