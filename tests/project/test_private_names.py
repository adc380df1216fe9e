"""A torch that we have not seen: any private name may be gone, and what the guard assumes may be untrue.

The names that turn off the same features go together. Set SAFE_OPS_NAMES=each to take them one at a time.
"""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

import safe_ops
from safe_ops import _fallback
from safe_ops._native import assumptions, loader
from safe_ops._torch import features, versions

PACKAGE = ROOT / "safe_ops"
NAMES = {feature: [re.findall(r"\w+", name) for name in features.names_of(feature)] for feature in features.TABLE}

NOT_IN_THE_TABLE = {
    # These are read with a default, compared, set or overridden, so that nothing fails if torch drops them.
    *("_apply_instance_norm", "_dynamo_marked_constant", "_forward_cls", "_grad", "_is_exporting_flag", "_modules"),
    *("_saved_training", "_user_hooks", "_wrapped_node", "SavedTensor", "data"),
    # These begin the names of many.
    *("_foreach_", "_raw", "_raw_", "_raw_saved_", "_saved_"),
    # These are only compared with the names of operators.
    *("_like", "_unsafe_view", "_index_put_impl", "_to_copy", "_softmax", "_safe_softmax", "_log_softmax"),
    *("_softmax_backward_data", "_log_softmax_backward_data", "_backward"),
    # Only mypy and setup.py use these.
    *("_BatchNorm", "_get_cuda_arch_flags"),
    # These are Python's, timm's or ours.
    *("_asdict", "_current_frames", "_getframe", "_reconstruct", "_replace", "_run_module_as_main", "_fast_norm"),
    *("_args_from_interpreter_flags", "co_varnames", "_kernels", "_loader", "_scope", "_summary"),
}


def is_private(word):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", word))


def private_part(words):
    """All that lies behind a private name is private too."""
    return words[next((index for index, word in enumerate(words) if is_private(word)), len(words)) :]


def path_of(node, aliases):
    """The words of an expression that leads to something of torch's."""
    match node:
        case ast.Name(name):
            return aliases.get(name, [])
        case ast.Attribute(owner, name):
            return path_of(owner, aliases) and [*path_of(owner, aliases), name]
        case ast.Call(ast.Name("lookup") | ast.Attribute(_, "import_module"), [first, *_]):
            return path_of(first, aliases)
        case ast.Constant(str(text)) if re.fullmatch(r"torch[\w.:]*", text):
            return re.findall(r"\w+", text)
        case ast.Tuple(parts) | ast.Call(ast.Name("_place"), parts) if parts and path_of(parts[0], {}):
            return [word for part in parts for word in re.findall(r"\w+", str(getattr(part, "value", "")))]
    return []


def private_words(source, own=()):
    """Those behind a private name of torch's, and private attributes of anything that we do not define."""
    aliases, found = {"torch": ["torch"]}, set()
    for node in sorted(ast.walk(ast.parse(source)), key=lambda node: getattr(node, "lineno", 0)):
        found.update(private_part(path_of(node, aliases)))
        match node:
            case ast.Import(names):
                aliases |= {each.asname or each.name: each.name.split(".") for each in names if "torch" in each.name}
            case ast.ImportFrom(str(module), names, 0) if module.startswith("torch"):
                aliases |= {each.asname or each.name: [*module.split("."), each.name] for each in names}
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                aliases[name] = path_of(value, aliases) or aliases.get(name, [])
            case ast.Attribute(owner, word) if is_private(word) and getattr(owner, "id", None) != "self":
                found |= {word} - set(own)
            case ast.Constant(str(word)) if re.fullmatch(r"_(?!safe_ops)[a-z]\w*", word):
                found |= {word} - set(own)
    return found | {word for path in aliases.values() for word in private_part(path)}


def test_the_table_has_every_private_name_that_the_source_uses():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path.name != "features.py"}
    definition = r"(?:def |class |self\.)(_\w+)"
    own = {name for source in sources.values() for name in re.findall(definition, source)}
    own -= {*dir(torch.Tensor), *dir(torch.nn.BatchNorm2d(1))}
    listed = {word for names in NAMES.values() for name in names for word in name}
    used = {word: path.name for path, source in sources.items() for word in private_words(source, own)}
    assert {word: file for word, file in used.items() if word not in listed | NOT_IN_THE_TABLE} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch._C import new",
        "import torch._C.new as module",
        "alias: Any = torch._C\nalias.new()",
        "importlib.import_module('torch._C').new",
        "module = lookup('torch:_C')\ndef function(): module.new",
        "PLACE = ('torch._C', 'new')",
    ],
)
def test_a_new_use_would_be_found(source):
    assert private_words(source) == {"_C", "new"}
    assert private_words("tensor._new; getattr(node, '_other'); self._own; torch.public") == {"_new", "_other"}


def test_nothing_is_off_on_a_tested_torch():
    assert [name for name in features.TABLE if features.why_off(name)] == [] or versions.is_newer_than_tested()


def test_the_docs_list_every_feature():
    table = (
        (ROOT / "docs" / "install.md").read_text().partition("| Feature | While it is off |")[2].partition("\n\n")[0]
    )
    assert {name for row in re.findall(r"^\| (.*?) \|", table, re.M) for name in row.split(", ")} == set(features.TABLE)


def test_the_tested_versions_are_those_of_the_docs():
    rows = re.findall(r"^\| (\d+)\.(\d+)\.\d+[^|]*\| 3\.", (ROOT / "docs" / "compatibility.md").read_text(), re.M)
    assert tuple((int(major), int(minor)) for major, minor in rows) == versions.TESTED
    assert '"torch>={}.{}"'.format(*min(versions.TESTED)) in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("version", "is_newer"), [("2.9.1", False), ("2.14.9+cpu", False), ("2.100.0a0+git1", True), ("3.0.0.dev1", True)]
)
def test_which_versions_are_checked(monkeypatch, version, is_newer):
    monkeypatch.setattr(torch, "__version__", version)
    assert versions.is_newer_than_tested() == is_newer


def test_this_torch_passes_the_checks():
    assert assumptions.first_broken(assumptions.EXTENSION | assumptions.RECIPES, loader.native) is None
    assert assumptions.first_broken(assumptions.GUARD, _fallback) is None


def test_the_tools_are_attributes_like_any_other():
    everything = {}
    exec("from safe_ops import *", everything)
    assert set(safe_ops.__all__) <= everything.keys() & set(dir(safe_ops))
    assert {name for name in dir(safe_ops) if not name.startswith("_")} == set(safe_ops.__all__)
    assert not hasattr(safe_ops, "explian")


# To rename one of these words in our source would change what has nothing to do with torch's private names.
COMMON_WORDS = {"_C", "__code__", "_ops", "callback", "forward", "torch", "utils"}
WORDS = sorted({word for names in NAMES.values() for name in names for word in private_part(name)} - COMMON_WORDS)
TRAINING = ["train", "hook"]


def off_without(word):
    off = set()
    for name, feature in features.TABLE.items():
        if feature.needs in off or any(word in each for each in NAMES[name]):
            off.add(name)
    return off


def renames():
    each, groups = os.environ.get("SAFE_OPS_NAMES") == "each", {}
    for word in WORDS:
        groups.setdefault(word if each else frozenset(off_without(word)), []).append(word)
    for words in groups.values():
        # Compiling is slow, so by default it is tried only where nothing but the compiler's names are gone.
        compiles = each or off_without(words[0]) <= {"compile", "compiled recomputation"}
        uses = [*TRAINING, "fallback", "names", "explain", "memory", "info", *["compile"] * compiles]
        yield " ".join(words), {"rename": words, "uses": uses}


RENAMES = dict(renames())
CHANGES = {
    **RENAMES,
    "nothing": {"uses": ["loaded", *TRAINING]},
    "deleted name": {"delete": "torch._C._profiler._EventType", "uses": [*TRAINING, "names", "memory", "info"]},
    "deleted module": {"delete": "torch._C._profiler", "uses": [*TRAINING, "names"]},
    "deleted threading": {"delete": "torch.nn.parallel.parallel_apply.threading", "uses": TRAINING},
    "no bench": {"rename": ["tree_map_only"], "uses": ["bench"]},
    "no extension": {"rename": ["_storage_Use_Count"], "mode": "off", "uses": TRAINING},
    "new, no extension": {"fault": "versions", "mode": "off", "uses": TRAINING},
    **{f"new, {fault}": {"fault": fault, "uses": TRAINING} for fault in ("sound", "barrier", "routing", "recipes")},
    "new, versions": {"fault": "versions", "uses": TRAINING},
}
AS_EVER = {"net": "right", "conflict": "right", "layers": "right", "spared": "right", "rebuilt": True}
AS_STOCK = AS_EVER | {"conflict": "stock's error", "spared": "stock's error", "rebuilt": False}


def check_renamed(change, found):
    off, uses = off_without(change["rename"][0]), change["uses"]
    expected = (AS_STOCK if "guard" in off else AS_EVER) | {"spared": "stock's error" if "sparing" in off else "right"}
    assert found["train"] == expected
    assert found["hook"] == expected["conflict"]
    assert found["fallback"]["conflict"] == expected["conflict"] and "wrong" not in found["fallback"].values()
    assert (found["explain"], found["memory"]) == ("explain" not in off, ["memory" not in off] * 2)
    assert set(re.findall(r"^off +([\w ]+)[:,]", found["info"][1], re.M)) == off
    if "compile" in uses:
        assert found["compile"] == ["right", "right", "stock's error" if "compile" in off else "right"]
    # A feature warns once it is used, unless it is off for want of one that has warned.
    used = {"operators", "sparing", "guard", "fusion", "DataParallel", *uses}
    used |= {"compiled recomputation"} if "compile" in uses else set()
    warners = [features.TABLE[name] for name in off & used if features.TABLE[name].needs not in off]
    assert len(found["warnings"]) == len(warners)
    assert all(any(word in warning for word in change["rename"]) for warning in found["warnings"])
    assert all(any(feature.without in warning for warning in found["warnings"]) for feature in warners)


def check_deleted(found):
    assert found["nothing"] == {"state is kept": True, "loaded": [], "train": AS_EVER, "hook": "right", "warnings": []}
    for change, warned in (("name", ["_EventType"]), ("module", []), ("threading", ["DataParallel"])):
        result = found[f"deleted {change}"]
        assert result["train"] == AS_EVER
        assert all(word in warning for word, warning in zip(warned, result["warnings"], strict=True))
    assert re.search(r"^off +memory: torch .* has no .*_EventType", found["deleted name"]["info"][1], re.M)
    assert found["no bench"]["bench"][0] == 2 and "bench is off" in found["no bench"]["bench"][1]
    assert (found["no extension"]["train"], len(found["no extension"]["warnings"])) == (AS_STOCK, 1)


def check_new(found):
    assert found["new, sound"] == {"state is kept": True, "train": AS_EVER, "hook": "right", "warnings": []}
    for fault, expected, words in (
        ("barrier", AS_STOCK, "old values come back"),
        ("routing", AS_STOCK, "the schema of relu_ has changed"),
        ("versions", AS_STOCK, "counts every write"),
        ("no extension", AS_STOCK, "counts every write"),
        ("recipes", AS_EVER | {"rebuilt": False}, "as with recompute=False"),
    ):
        result = found[f"new, {fault}"]
        (warning,) = result["warnings"]
        assert (result["train"], result["hook"]) == (expected, expected["conflict"])
        assert words in warning and result["state is kept"]


@pytest.mark.slow
def test_with_any_name_gone_or_assumption_broken_only_its_feature_is_off(subtests):
    """One test, so that one process imports torch for all of them."""
    command = [sys.executable, Path(__file__).with_name("other_torch.py")]
    output = subprocess.check_output(command, input=json.dumps(list(CHANGES.values())), text=True)
    found = dict(zip(CHANGES, map(json.loads, output.splitlines()), strict=True))
    assert {change: result["error"] for change, result in found.items() if "error" in result} == {}
    for name, change in RENAMES.items():
        with subtests.test(name):
            check_renamed(change, found[name])
    check_deleted(found)
    check_new(found)
