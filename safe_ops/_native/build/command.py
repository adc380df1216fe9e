"""The setuptools command that compiles the extension. Run as a module, it compiles to the path given."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, Extension
from torch.utils.cpp_extension import BuildExtension, CppExtension

from . import extension, units


def describe() -> Extension:
    """The extension, with paths relative to the working directory, as setuptools demands."""
    return CppExtension(
        extension.NAME,
        [os.path.relpath(path) for path in extension.sources()],
        depends=[
            os.path.relpath(path)
            for path in [*extension.sources(), *extension.sources("*.h"), Path(extension.__file__)]
        ],
        extra_compile_args=list(extension.FLAGS),
    )


class StampedBuild(BuildExtension):
    """Keeps the objects and the binary of each torch apart."""

    build_temp: str
    plan = staticmethod(units.for_any_machine)
    _units: dict[str, list[Path]]

    def finalize_options(self) -> None:
        super().finalize_options()
        self.build_temp = os.path.join(self.build_temp, extension.stamp())

    def build_extension(self, ext: Extension) -> None:
        folder, self._units = Path(self.build_temp, "units").resolve(), {}
        folder.mkdir(parents=True, exist_ok=True)
        for unit in self.plan():
            path = folder / f"{unit.name}.cpp"
            if not (path.exists() and path.read_text() == unit.text()):
                path.write_text(unit.text())
            self._units[str(path)] = unit.sources
        joined = copy.copy(ext)
        joined.sources = list(self._units)
        super().build_extension(joined)

    def get_ext_filename(self, ext_name: str) -> str:
        return os.path.join(os.path.dirname(super().get_ext_filename(ext_name)), extension.file_name())

    def write_compile_commands(self, target: Path) -> None:
        """For clangd and other editors. It is ninja that knows the commands, so without ninja nothing is written."""
        if Path(self.build_temp, "build.ninja").exists():
            command = ["ninja", "-C", self.build_temp, "-t", "compdb", "compile"]
            entries = [
                {**entry, "file": str(source), "command": entry["command"].replace(entry["file"], str(source))}
                for entry in json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
                for source in self._units[entry["file"]]
            ]
            target.write_text(json.dumps(entries, indent=1))


def compile_to(target: Path) -> None:
    """For this machine alone. It uses the folder of `target` as scratch space."""
    os.chdir(extension.CSRC.parent)
    build = StampedBuild(Distribution({"ext_modules": [describe()]}))
    build.plan = extension.first_import_units
    build.build_lib = build.build_temp = str(target.parent)
    build.ensure_finalized()
    build.run()
    os.replace(build.get_ext_fullpath(extension.NAME), target)


if __name__ == "__main__":
    compile_to(Path(sys.argv[1]))
