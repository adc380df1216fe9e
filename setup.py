"""Ships the C++ sources, and compiles them for the torch that the build can see, if it sees one.

An isolated build sees none, and leaves the compiling to the first import: see docs/install.md.
"""

import importlib.util
import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import setup
from setuptools.command.build_py import build_py


def load_build_package() -> Any:
    """safe_ops._native.build under another name: importing safe_ops itself would need torch and start a build."""
    spec: Any = importlib.util.spec_from_file_location(
        "safe_ops_build", Path("safe_ops/_native/build/__init__.py").resolve()
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


build = load_build_package()


class ShipSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "safe_ops", "csrc")
            shutil.rmtree(shipped, ignore_errors=True)
            shutil.copytree(build.CSRC, shipped)


def put_off(what: str, error: Exception) -> None:
    if build.mode() == "required":
        sys.exit(f"safe_ops: cannot compile {what}: {error}")
    print(f"safe_ops: leaving {what} to be compiled on first use: {error}", file=sys.stderr)


def build_cuda(folder: Path) -> None:
    cuda = importlib.import_module("safe_ops_build.cuda")
    try:
        cuda.prebuild(folder, cuda.wanted_architectures())
    except build.BuildError as error:
        put_off("the CUDA kernels", error)


def compiled_parts() -> dict[str, Any]:
    """What to add to the arguments of `setup`."""
    if "build_ext" not in sys.argv and (build.mode() == "off" or not importlib.util.find_spec("torch")):
        return {}
    extension = importlib.import_module("safe_ops_build.extension")
    try:
        extension.check_tools()
    except build.BuildError as error:
        if "build_ext" in sys.argv:
            sys.exit(f"safe_ops: {error}")
        put_off("the C++ extension", error)
        return {}
    command: Any = importlib.import_module("safe_ops_build.command")

    class BuildAll(command.StampedBuild):
        def run(self) -> None:
            if self.this_machine and not self.inplace:
                sys.exit("safe_ops: --this-machine needs --inplace, since a wheel must run on any machine.")
            for earlier in Path(self.build_lib, "safe_ops").glob("_C.*"):  # or a wheel would take them along
                if earlier.name != self.file_name():
                    earlier.unlink()
            folder = Path(self.get_ext_fullpath(extension.NAME)).parent
            current = {folder / extension.file_name(), folder / extension.file_name_for_this_machine()}
            # Either serves this machine. Without this, a second run would compile the same sources again, by folder.
            if not (self.this_machine and any(path.exists() for path in current)):
                super().run()
            for outdated in set(folder.glob(extension.file_name("*"))) - current:
                outdated.unlink()
            if self.inplace:
                self.write_compile_commands(Path("compile_commands.json"))
            build_cuda(folder)

    return {"ext_modules": [command.describe()], "cmdclass": {"build_py": ShipSources, "build_ext": BuildAll}}


setup(**{"cmdclass": {"build_py": ShipSources}, **compiled_parts()})
