"""Installs the committed tree into fresh environments, each way that a user might, and runs `safe_ops check`.

The environments borrow one torch, so it is downloaded once for each version. It needs git, a compiler and an index.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMPILING = "safe_ops: compiling the C++ extension"


def expect(condition: object, what: str) -> None:
    print("  ok    " if condition else "  FAILED", what, flush=True)
    if not condition:
        sys.exit(1)


class Workplace:
    """A clone of the repository, an environment that holds torch, and a cache. All lie outside the checkout."""

    def __init__(self, folder: Path, old_torch: str, new_torch: str) -> None:
        self.folder, self.old_torch, self.new_torch = folder, old_torch, new_torch
        self.clone, self.base, self.wheels = folder / "clone", folder / "torch", folder / "wheels"
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= {"SAFE_OPS_CACHE": str(folder / "cache"), "SAFE_OPS_NATIVE": "required"}
        if not self.clone.exists():
            self.run("git", "clone", "--quiet", ROOT, self.clone)
            self.run(sys.executable, "-m", "venv", self.base)

    def start(self, *command: object, **variables: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process: subprocess.Popen[str]) -> str:
        output = process.communicate()[0]
        if process.returncode:
            sys.exit(f"{process.args!r} failed:\n{output}")
        return output

    def run(self, *command: object, **variables: str) -> str:
        return self.finish(self.start(*command, **variables))

    def use_torch(self, requirement: str) -> None:
        self.run(self.base / "bin/pip", "install", requirement, "numpy", "setuptools>=77", "build")

    def fresh(self, name: str) -> Path:
        """The Python of a new environment."""
        home = self.folder / name
        self.run(sys.executable, "-m", "venv", "--clear", "--without-pip", home)
        (packages,) = home.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(str(self.base / packages.relative_to(home)))
        return home / "bin/python"

    def check(self, python: Path, **variables: str) -> str:
        output = self.run(python, "-m", "safe_ops", "check", **variables)
        expect("checks passed" in output, output.strip().splitlines()[-1])
        return output


def wheel(work: Workplace) -> None:
    """An sdist, and from it a wheel compiled without isolation."""
    work.use_torch(work.old_torch)
    python = work.fresh("wheel")
    shutil.rmtree(work.wheels, ignore_errors=True)
    work.run(python, "-m", "pip", "install", "ninja")
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    work.run(python, "-m", "build", "--no-isolation", "--outdir", work.wheels, work.clone, PATH=path)
    work.run(python, "-m", "pip", "install", *work.wheels.glob("*.whl"))
    expect(COMPILING not in work.check(python, CXX="no-such-compiler"), "the wheel's own binary is used")
    expect(list(python.parents[1].glob("lib/*/site-packages/safe_ops/py.typed")), "py.typed is installed")


def upgrade(work: Workplace) -> None:
    """That wheel after a torch upgrade, with three ranks starting together."""
    python = work.folder / "wheel/bin/python"
    if not python.exists():
        wheel(work)
    work.use_torch(work.new_torch)
    ranks = [work.start(python, "-m", "safe_ops", "check") for _ in range(3)]
    output = "".join(map(work.finish, ranks))
    expect(output.count(COMPILING) == 1 and "is for another torch" in output, "one rank compiles, and says why")
    expect(COMPILING not in work.check(python), "the next start compiles nothing")


def git(work: Workplace) -> None:
    """A git URL, with isolation. The first import compiles, unless the cache holds the binary already."""
    work.use_torch(work.new_torch)
    python = work.fresh("git")
    work.run(python, "-m", "pip", "install", f"git+{work.clone.as_uri()}")
    expect(str(work.folder / "cache") in work.check(python), "the binary comes from the cache")
    expect("CPU kernels" in work.run(python.with_name("safe-ops"), "info"), "the safe-ops command is installed")


def editable(work: Workplace) -> None:
    """An editable install, with isolation."""
    work.use_torch(work.new_torch)
    python = work.fresh("editable")
    work.run(python, "-m", "pip", "install", "--editable", work.clone)
    work.check(python)
    where = work.run(python, "-c", "import safe_ops; print(safe_ops.__file__)")
    expect(str(work.clone) in where, "the package is the checkout's")


def no_compiler(work: Workplace) -> None:
    """A path, with nothing on PATH, with and without isolation."""
    work.use_torch(work.new_torch)
    for options in ([], ["--no-build-isolation"]):
        python = work.fresh("no-compiler")
        bare = {"PATH": str(python.parent), "CXX": "", "SAFE_OPS_CACHE": str(python.parent), "SAFE_OPS_NATIVE": ""}
        work.run(python, "-m", "pip", "install", *options, work.clone, **bare)
        output = work.check(python, **bare)
        expect(output.count("Warning") == 1 and "apt install g++" in output, "one warning gives the cure")
    strict = work.start(python, "-c", "import safe_ops", **bare | {"SAFE_OPS_NATIVE": "required"})
    expect("forbids the fallback" in strict.communicate()[0] and strict.returncode, "SAFE_OPS_NATIVE=required raises")


WAYS = {way.__name__.replace("_", "-"): way for way in (wheel, upgrade, git, editable, no_compiler)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", metavar="WAY", help=f"any of {', '.join(WAYS)} (default: all)")
    parser.add_argument("--old-torch", default="torch==2.13.0", help="what the wheel is built for (%(default)s)")
    parser.add_argument("--new-torch", default="torch>=2.14", help="what the other ways use (%(default)s)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work here, go on from an earlier run, and keep it")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"unknown ways: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        work = Workplace(folder, arguments.old_torch, arguments.new_torch)
        for name in arguments.ways or WAYS:
            print(f"{name}: {WAYS[name].__doc__}", flush=True)
            WAYS[name](work)


if __name__ == "__main__":
    main()
