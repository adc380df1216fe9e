"""Follows explain's advice to the letter, from its text alone."""

import contextlib
import re
import sys

import pytest
import torch

from safe_ops._torch.explain import COMPILES_UNDER_MODES

GIVES_CODE = sys.version_info >= (3, 11)
needs_columns = pytest.mark.skipif(not GIVES_CODE, reason="this Python gives advice in words only")

_SENTENCES = {
    "write": r"Write `(?P<new>.*?)`",
    "change": r"Change lines? (?P<first>\d+)(?: to (?P<last>\d+))? to `(?P<new>.*?)`",
    "replace": r"On line (?P<first>\d+), replace `(?P<old>.*?)` with `(?P<new>.*?)`",
    "put": r"Put `(?P<new>.*?)` before the (?:assignment|write|(?:loop|statement) on line (?P<first>\d+))",
}
_SETTING = r"Set inplace=False on (?:(\w+)\.([\w.]+) \()?(\w+)\)?\."


def has_code(conflict):
    return any(re.search(pattern, conflict.fix) for pattern in (*_SENTENCES.values(), _SETTING))


def edited(source, conflicts):
    """Every piece of code in a fix, other than a name, must be in one of the sentences that this knows."""
    steps = set()
    for conflict in conflicts:
        rest = conflict.fix
        for kind, pattern in _SENTENCES.items():
            for found in re.finditer(pattern, conflict.fix):
                fields = found.groupdict()
                first = int(fields.get("first") or conflict.written.line)
                steps.add(
                    (
                        kind.replace("write", "change"),
                        first,
                        int(fields.get("last") or first),
                        fields.get("old"),
                        fields["new"],
                    )
                )
            rest = re.sub(pattern, "", rest)
        assert not re.search("`", re.sub(r"`([\w.]+|with torch.no_grad\(\):)`", "", rest)), conflict.fix
    lines, inserted, rewritten = source.splitlines(), {}, set()
    for kind, first, last, old, new in sorted(steps, key=str):
        indent = re.match(" *", source.splitlines()[first - 1])[0]
        if kind == "put":
            inserted.setdefault(first, []).append(indent + new)
        elif kind == "replace":
            assert lines[first - 1].count(old) == 1
            lines[first - 1] = lines[first - 1].replace(old, new)
        else:
            assert first not in rewritten, "one fix would undo another"
            rewritten.add(first)
            lines[first - 1 : last] = [indent + new] + [""] * (last - first)
    return "\n".join(each for number, line in enumerate(lines, 1) for each in (*inserted.get(number, ()), line))


@contextlib.contextmanager
def settings_changed(conflicts):
    """Clears `inplace` on the modules that the fixes name, as they are about to run."""
    named = [found for conflict in conflicts for found in re.findall(_SETTING, conflict.fix)]

    def change(module, args):
        for owner, path, kind in named:
            layer = dict(module.named_modules()).get(path)
            if type(module).__name__ == (owner or kind) and type(layer).__name__ == kind:
                layer.inplace = False

    with torch.nn.modules.module.register_module_forward_pre_hook(change) if named else contextlib.nullcontext():
        yield


def executed(source, file="<edited>"):
    names = {"__name__": "program"}
    exec(compile(source, str(file), "exec"), names)
    return names


def run_edited(path, conflicts, function, *args):
    """Calls a function of a file on stock PyTorch, with the fixes made."""
    with settings_changed(conflicts):
        return executed(edited(path.read_text(), conflicts))[function](*args)


def skip_unless_explain_compiles():
    if not COMPILES_UNDER_MODES:
        pytest.skip("this torch cannot compile under a dispatch mode, so explain runs compiled code eagerly")
