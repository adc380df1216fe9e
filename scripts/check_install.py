"""Installs the committed tree into fresh environments, each way that a user might, and trains under a budget there.

The environments borrow their torch, so it is downloaded once for each version. It needs git, a compiler and an index.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from releases import torch_releases

ROOT = Path(__file__).resolve().parents[1]
COMPILING = "safe_ops: compiling the C++ extension"
WHEEL_LABEL = "import torch; print('torch' + torch.__version__.replace('+', '.'))"
INSTRUCTION_SETS = "from safe_ops._native import loader; print(*loader.native.cpu_backends())"


def expect(condition: object, what: str) -> None:
    print("  ok    " if condition else "  FAILED", what, flush=True)
    if not condition:
        sys.exit(1)


class Workplace:
    """A clone of the repository, an environment for each torch, and a cache. All lie outside the checkout."""

    def __init__(self, folder: Path, old_torch: str, new_torch: str, wheels: Path | None) -> None:
        self.folder, self.old_torch, self.new_torch = folder, old_torch, new_torch
        self.torches = list(dict.fromkeys([old_torch, new_torch]))
        self.clone, self.wheels, self.builds_wheels = folder / "clone", wheels or folder / "wheels", not wheels
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= {"SAFE_OPS_CACHE": str(folder / "cache"), "SAFE_OPS_NATIVE": "required"}
        if not self.clone.exists():
            self.run("git", "clone", "--quiet", ROOT, self.clone)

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

    def home(self, name: str, torch: str) -> Path:
        return self.folder / re.sub(r"[^\w.]+", "-", f"{name} {torch}").strip("-")

    def lend(self, torch: str, home: Path) -> None:
        """Makes the torch that meets this requirement the one that the environment in `home` sees."""
        base = self.home("", torch)
        self.run(sys.executable, "-m", "venv", base)
        self.run(base / "bin/pip", "install", torch, "numpy", "setuptools>=77")
        (packages,) = home.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(str(base / packages.relative_to(home)))

    def fresh(self, name: str, torch: str) -> Path:
        """The Python of a new environment."""
        home = self.home(name, torch)
        self.run(sys.executable, "-m", "venv", "--clear", "--without-pip", home)
        self.lend(torch, home)
        return home / "bin/python"

    def train(self, python: Path, **variables: str) -> None:
        output = self.run(python, self.clone / "scripts/train_under_budget.py", **variables)
        print("  ok    ", output.strip().splitlines()[-1], flush=True)

    def check(self, python: Path, **variables: str) -> str:
        output = self.run(python, "-m", "safe_ops", "check", **variables)
        expect("checks passed" in output, output.strip().splitlines()[-1])
        return output


def build_wheel(work: Workplace, torch: str) -> None:
    python = work.fresh("builder", torch)
    work.run(python, "-m", "pip", "install", "--requirement", work.clone / "scripts/wheel_requirements.txt")
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    work.run(work.clone / "scripts/build_wheel.sh", work.wheels, PATH=path)


def install_wheel(work: Workplace, name: str, torch: str) -> Path:
    """Picks the wheel for this torch from among the others, as a user does."""
    python = work.fresh(name, torch)
    label = work.run(python, "-c", WHEEL_LABEL).strip()
    if work.builds_wheels and not any(work.wheels.glob(f"*+{label}-*.whl")):
        build_wheel(work, torch)
    found = re.search(r'^version = "(.*)"', (work.clone / "pyproject.toml").read_text(), re.M)
    assert found
    work.run(python, "-m", "pip", "install", f"safe-ops=={found[1]}+{label}", "--find-links", work.wheels)
    return python


def wheel(work: Workplace) -> None:
    """A release's wheel, with no compiler, on each torch."""
    for torch in work.torches:
        python = install_wheel(work, "wheel", torch)
        output = work.check(python, CXX="no-such-compiler")
        expect(str(python.parents[1]) in output and COMPILING not in output, "the wheel's own binary is used")
        built = work.run(python, "-c", INSTRUCTION_SETS).strip()
        expect(built.endswith("avx2 baseline"), f"it has kernels for older processors too: {built}")
        expect(list(python.parents[1].glob("lib/*/site-packages/safe_ops/py.typed")), "py.typed is installed")
        work.train(python, CXX="no-such-compiler")


def upgrade(work: Workplace) -> None:
    """The old torch's wheel after an upgrade to the new, with three ranks starting together."""
    python = install_wheel(work, "upgrade", work.old_torch)
    work.lend(work.new_torch, python.parents[1])
    ranks = [work.start(python, "-m", "safe_ops", "check") for _ in range(3)]
    output = "".join(map(work.finish, ranks))
    expect(output.count(COMPILING) == 1 and "is for another torch" in output, "one rank compiles, and says why")
    expect(COMPILING not in work.check(python), "the next start compiles nothing")


def git(work: Workplace) -> None:
    """A git URL, with isolation, on each torch. The first import compiles, unless the cache has the binary."""
    for torch in work.torches:
        python = work.fresh("git", torch)
        work.run(python, "-m", "pip", "install", f"git+{work.clone.as_uri()}")
        expect(str(work.folder / "cache") in work.check(python), "the binary comes from the cache")
        expect("CPU kernels" in work.run(python.with_name("safe-ops"), "info"), "the safe-ops command is installed")
        work.train(python)


def editable(work: Workplace) -> None:
    """An editable install, with isolation."""
    python = work.fresh("editable", work.new_torch)
    work.run(python, "-m", "pip", "install", "--editable", work.clone)
    work.check(python)
    where = work.run(python, "-c", "import safe_ops; print(safe_ops.__file__)")
    expect(str(work.clone) in where, "the package is the checkout's")


def no_compiler(work: Workplace) -> None:
    """A path, with nothing on PATH, with and without isolation."""
    for options in ([], ["--no-build-isolation"]):
        python = work.fresh("no-compiler", work.new_torch)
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
    oldest, *_, newest = torch_releases()
    parser.add_argument("--old-torch", default=f"torch=={oldest}", help="for wheel, upgrade and git (%(default)s)")
    parser.add_argument("--new-torch", default=f"torch=={newest}", help="for every way (%(default)s)")
    parser.add_argument("--torch", help="one requirement in place of those two")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="take the wheels from here, and build none")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work here, go on from an earlier run, and keep it")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"unknown ways: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        old_torch, new_torch = arguments.torch or arguments.old_torch, arguments.torch or arguments.new_torch
        work = Workplace(folder, old_torch, new_torch, arguments.wheels and arguments.wheels.resolve())
        for name in arguments.ways or WAYS:
            print(f"{name}: {WAYS[name].__doc__}", flush=True)
            WAYS[name](work)


if __name__ == "__main__":
    main()
