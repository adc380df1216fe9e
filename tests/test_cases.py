"""The reproductions in cases/. `run(False)` is the code as people write it, and `run(True)` a rewrite that gives the
right answer on stock PyTorch."""

import importlib.util
from pathlib import Path

import pytest
import torch
from support import growth, native

import safe_ops

CASES = Path(__file__).parent / "cases"
pytestmark = pytest.mark.filterwarnings("ignore::safe_ops.OverwrittenParameterWarning")


def cases(*folders):
    paths = [path for folder in folders for path in sorted((CASES / folder).glob("*.py"))]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cases("drop_in", "guard", "silent")
def test_stock_gets_the_case_wrong(path):
    case = load(path)
    expected = case.run(True)
    with pytest.raises((RuntimeError, AssertionError)):
        torch.testing.assert_close(case.run(False), expected)


@cases("drop_in")
def test_swapping_the_import_is_enough(path):
    case = load(path)
    expected = case.run(True)
    case.nn, case.F = safe_ops.nn, safe_ops.functional
    with growth(native.kernel_calls) as calls:
        torch.testing.assert_close(case.run(False), expected)
    assert calls() > 0


@pytest.mark.parametrize("recompute", [False, True])
@cases("drop_in", "guard")
def test_patch_is_enough(path, recompute):
    case = load(path)
    expected = case.run(True)
    with safe_ops.patch(recompute=recompute):
        torch.testing.assert_close(case.run(False), expected)


@cases("silent")
def test_unversioned_writes_go_as_on_stock(path):
    case = load(path)
    expected = case.run(False)
    with safe_ops.patch():
        torch.testing.assert_close(case.run(False), expected)
