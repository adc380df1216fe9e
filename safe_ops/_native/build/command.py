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

    user_options = [  # noqa: RUF012
        *BuildExtension.user_options,
        ("this-machine", None, "compile only the instruction set of this machine"),
    ]
    boolean_options = [*BuildExtension.boolean_options, "this-machine"]  # noqa: RUF012
    build_temp: str
    this_machine = False

    def finalize_options(self) -> None:
        super().finalize_options()
        self.build_temp = os.path.join(self.build_temp, extension.stamp())

    def file_name(self) -> str:
        return extension.file_name_for_this_machine() if self.this_machine else extension.file_name()

    def plan(self) -> list[units.Unit]:
        """A first build for this machine takes the quickest way. Later ones go by folder, so an edit costs little."""
        if not self.this_machine:
            return units.for_any_machine()
        return units.for_this_machine_by_folder() if Path(self.build_temp).exists() else extension.first_import_units()

    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp, "units").resolve()
        texts = {folder / f"{unit.name}.cpp": unit.text() for unit in self.plan()}
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            if not (path.exists() and path.read_text() == text):
                path.write_text(text)
        joined = copy.copy(ext)
        joined.sources = list(map(str, texts))
        super().build_extension(joined)

    def get_ext_filename(self, ext_name: str) -> str:
        return os.path.join(os.path.dirname(super().get_ext_filename(ext_name)), self.file_name())

    def write_compile_commands(self, target: Path) -> None:
        """For clangd and other editors. It is ninja that knows the commands, so without ninja nothing is written."""
        if Path(self.build_temp, "build.ninja").exists():
            command = ["ninja", "-C", self.build_temp, "-t", "compdb", "compile"]
            entries = [
                {**entry, "file": source, "command": entry["command"].replace(entry["file"], source)}
                for entry in json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
                for source in units.sources_in(Path(entry["file"]).read_text())
            ]
            target.write_text(json.dumps(entries, indent=1))


def compile_to(target: Path) -> None:
    """For this machine alone. It uses the folder of `target` as scratch space."""
    os.chdir(extension.CSRC.parent)
    build = StampedBuild(Distribution({"ext_modules": [describe()]}))
    build.this_machine = True
    build.build_lib = build.build_temp = str(target.parent)
    build.ensure_finalized()
    build.run()
    os.replace(build.get_ext_fullpath(extension.NAME), target)


if __name__ == "__main__":
    compile_to(Path(sys.argv[1]))
