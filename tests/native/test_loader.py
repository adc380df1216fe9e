"""Stamps, the cache and its lock, and the fallback. Small programs stand in for the compilers."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
import torch

from safe_ops import _fallback
from safe_ops._native import build, interface, loader
from safe_ops._native.build import BuildError, cache, extension, units

# Builds argv[1] without importing torch. Its "compiler" counts its runs, and waits for a line on the FIFO argv[2].
BUILDER = textwrap.dedent(f"""
    import sys
    from pathlib import Path
    sys.path.insert(0, {str(build.PACKAGE / "_native")!r})
    from build import cache
    script = 'echo run >> "$1.runs"; echo half > "$2"; read verdict < "$1"; echo whole > "$2"; echo oops; $verdict'
    command = lambda product: (["sh", "-c", script, "sh", sys.argv[2], str(product)], None)
    cache.build_once(Path(sys.argv[1]), command, "compiling.")
    print(Path(sys.argv[1]).read_text(), end="")
""")


class Builders:
    def __init__(self, folder):
        self.target, self.gate, self.started = folder / "entry" / "binary", folder / "gate", []
        os.mkfifo(self.gate)

    def start(self, first_words):
        process = subprocess.Popen(
            [sys.executable, "-c", BUILDER, self.target, self.gate],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        assert process.stderr.readline().startswith(f"safe_ops: {first_words}")
        return process

    def finish(self, verdict):
        self.gate.write_text(f"{verdict}\n")

    def runs(self):
        return self.gate.with_suffix(".runs").read_text().count("run")


@pytest.fixture
def builders(tmp_path):
    builders = Builders(tmp_path)
    yield builders
    for process in builders.started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def test_ranks_that_start_together_build_once(builders):
    ranks = [builders.start("compiling"), builders.start("waiting"), builders.start("waiting")]
    assert not builders.target.exists()
    builders.finish("true")
    assert [rank.communicate(timeout=60)[0] for rank in ranks] == ["whole\n"] * 3
    assert builders.runs() == 1


def test_a_killed_build_leaves_no_lock_and_no_half_file(builders):
    first, second = builders.start("compiling"), builders.start("waiting")
    with builders.gate.open("w"):  # opens once the compiler has written half of its output
        os.kill(first.pid, signal.SIGKILL)  # the compiler outlives it, and must not hold the lock
        assert second.stderr.readline().startswith("safe_ops: compiling")
        assert not builders.target.exists()
        os.killpg(first.pid, signal.SIGKILL)
        first.wait()
        builders.finish("\n")  # two empty lines, since the dying compiler may take one
        assert second.communicate(timeout=60) == ("whole\n", "")
    assert sorted(path.name for path in builders.target.parent.iterdir()) == ["binary", "lock"]


def test_waiters_share_a_failure_and_a_later_start_tries_again(builders):
    ranks = [builders.start("compiling"), builders.start("waiting")]
    builders.finish("false")
    log = builders.target.with_name("failed.log")
    assert all(f"output is in {log}" in rank.communicate(timeout=60)[1] for rank in ranks)
    assert (builders.runs(), log.read_text(), builders.target.exists()) == (1, "oops\n", False)
    later = builders.start("compiling")
    builders.finish("true")
    assert later.communicate(timeout=60)[0] == "whole\n"
    assert not log.exists()


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BuildError, match="Set SAFE_OPS_CACHE"):
        cache.build_once(tmp_path / "file" / "entry" / "binary", lambda product: (["true"], None), "")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package folder with no binary, an empty cache, a compiler that is `cp`, and a loader that reads text."""
    (tmp_path / "package").mkdir()
    (tmp_path / "compiled").write_text("fresh")

    def load(path):
        if path.read_text() == "broken":
            raise ImportError("invalid ELF header")
        return path.read_text()

    monkeypatch.setenv("SAFE_OPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "PACKAGE", tmp_path / "package")
    monkeypatch.setattr(extension, "command", lambda product: (["cp", tmp_path / "compiled", product], None))
    monkeypatch.setattr(loader, "_open", load)
    return tmp_path / "package"


def test_a_cached_binary_serves_one_instruction_set(installed, monkeypatch, caplog):
    for capability in ("AVX2", "AVX512", "AVX2"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda capability=capability: capability)
        assert loader._load_extension() == "fresh"
        kernels = {source.stem for unit in extension.first_import_units() for source in unit.sources}
        assert {name for name in kernels if name.startswith("isa_")} == {f"isa_{capability.lower()}"}
    assert len(caplog.messages) == 2


def test_a_binary_with_one_instruction_set_serves_only_that(installed, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    (installed / extension.file_name_for_this_machine()).write_text("one")
    assert loader._load_extension() == "one"
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert loader._load_extension() == "fresh"
    assert "is for another instruction set" in caplog.text
    (installed / extension.file_name_for_this_machine()).write_text("one")
    (installed / extension.file_name()).write_text("all")
    assert loader._load_extension() == "all"


def test_builds_share_an_object_only_where_they_compile_the_same_text():
    everything = {unit.name: unit.text() for unit in units.for_any_machine()}
    for plan in (units.for_this_machine_by_folder(), extension.first_import_units()):
        own = [unit for unit in plan if unit.name not in everything]
        assert all(unit.text() == everything[unit.name] for unit in plan if unit not in own)
        assert all("SAFE_OPS_ONLY_ISA" in unit.preamble for unit in own)
        assert any(build.CSRC / "cpu" / "backends.cpp" in unit.sources for unit in own)
    assert len([unit for unit in units.for_this_machine_by_folder() if unit.name not in everything]) == 1


@pytest.mark.slow
def test_a_wheel_cannot_be_built_for_one_machine(tmp_path):
    for name in ("setup.py", "pyproject.toml", "README.md", "safe_ops", "csrc"):
        (tmp_path / name).symlink_to(build.PACKAGE.parent / name)
    command = [sys.executable, "setup.py", "build_ext", "--this-machine", "bdist_wheel"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and "a wheel must run on any machine" in result.stderr


@pytest.mark.parametrize("count", [1, 2, 64])
def test_each_source_is_compiled_once_however_many_cores_there_are(count):
    grouped = [source for unit in units.for_this_machine(count) for source in unit.sources if "isa_" not in source.name]
    assert sorted(grouped) == [source for source in extension.sources() if "isa_" not in source.name]


@pytest.mark.slow
def test_any_folders_can_share_a_unit(tmp_path):
    from torch.utils.cpp_extension import include_paths

    (tmp_path / "all.cpp").write_text(units.for_this_machine(1)[0].text())
    folders = [f"-isystem{folder}" for folder in (*include_paths(), sysconfig.get_path("include"))]
    standard = "-std=c++20" if torch.__version__ >= "2.13" else "-std=c++17"
    subprocess.run(["c++", standard, "-fsyntax-only", *extension.FLAGS, *folders, tmp_path / "all.cpp"], check=True)


def test_the_build_shows_its_progress(tmp_path, capsys):
    script = 'touch first.o second.o "$1"'
    cache.build_once(tmp_path / "binary", lambda product: (["sh", "-c", script, "sh", product], None), "", objects=2)
    shown = capsys.readouterr().err
    assert shown.index("0 of 3 steps") < shown.index("3 of 3 steps")


def test_a_binary_for_this_torch_is_used_as_it_is(installed):
    (installed / extension.file_name()).write_text("bundled")
    assert loader._load_extension() == "bundled"
    assert not cache.root().exists()


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch, "__version__"), (torch.version, "git_version"), (torch.version, "cuda")],
    ids=["version", "commit", "cuda"],
)
def test_a_binary_for_another_torch_is_rebuilt_once(installed, monkeypatch, caplog, owner, name):
    (installed / extension.file_name()).write_text("bundled")
    monkeypatch.setattr(owner, name, "9.9")
    assert [loader._load_extension() for _ in range(2)] == ["fresh", "fresh"]
    (message,) = caplog.messages
    assert f"compiling the C++ extension for torch {torch.__version__} (the installed binary is for another" in message


def test_a_binary_from_other_sources_is_never_used(installed, tmp_path, monkeypatch, caplog):
    (installed / extension.file_name()).write_text("bundled")
    edited = Path(shutil.copytree(build.CSRC, tmp_path / "csrc"))
    for module in (build, extension):
        monkeypatch.setattr(module, "CSRC", edited)
    assert loader._load_extension() == "bundled"
    (edited / "backend.h").write_text("")
    assert loader._load_extension() == "fresh"
    assert "the sources have changed" in caplog.text


def test_a_binary_that_does_not_load_is_rebuilt(installed, caplog):
    (installed / extension.file_name()).write_text("broken")
    assert loader._load_extension() == "fresh"
    assert "invalid ELF header" in caplog.text


def test_a_cached_binary_needs_no_compiler(installed, monkeypatch):
    loader._load_extension()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert loader._load_extension() == "fresh"


def test_the_cache_is_keyed_by_the_sources_and_not_their_place(tmp_path, monkeypatch):
    before = extension.cache_key()
    moved = Path(shutil.copytree(build.CSRC, tmp_path / "csrc"))
    for module in (build, extension):
        monkeypatch.setattr(module, "CSRC", moved)
    assert extension.cache_key() == before
    (moved / "math" / "stage.h").write_text("")
    assert extension.cache_key() != before


def import_without_a_compiler(folder, mode):
    shutil.copytree(build.PACKAGE, folder / "safe_ops", ignore=shutil.ignore_patterns("*.so"))
    environment = {**os.environ, "CXX": "no-such-compiler", "SAFE_OPS_CACHE": str(folder), "SAFE_OPS_NATIVE": mode}
    command = [sys.executable, "-m", "safe_ops", "check"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_with_no_compiler_there_is_one_warning_and_the_ops_work(tmp_path):
    result = import_without_a_compiler(tmp_path, "auto")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("RuntimeWarning") == 1 and "apt install g++" in result.stderr
    assert "takes more memory than stock" in result.stderr
    assert "checks passed with plain PyTorch" in result.stdout


@pytest.mark.slow
def test_the_fallback_can_be_made_an_error(tmp_path):
    result = import_without_a_compiler(tmp_path, "required")
    assert result.returncode != 0
    assert "SAFE_OPS_NATIVE=required forbids the fallback: no C++ compiler" in result.stderr


def test_a_misspelt_mode_is_refused(monkeypatch):
    monkeypatch.setenv("SAFE_OPS_NATIVE", "require")
    with pytest.raises(ValueError, match="'auto', 'required' or 'off'"):
        build.mode()


@pytest.mark.parametrize(
    ("module", "protocols"),
    [(loader.extension, [interface.Native, interface.Extension]), (_fallback, [interface.Native])],
    ids=["extension", "fallback"],
)
def test_the_interface_is_provided(module, protocols):
    """mypy checks the fallback's types. It cannot see into the extension, which must offer nothing undeclared."""
    declared = {name for protocol in protocols for name in vars(protocol) if not name.startswith("_")}
    offered = {name for name in dir(module) if not name.startswith("_")}
    assert declared == offered if module is loader.extension else declared <= offered
