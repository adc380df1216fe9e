"""Each reproduction in cases/ fails on stock PyTorch, and is cured in the way that its folder names."""

import pytest
import torch
from support import growth, native
from support.cases import cases, load

import safe_ops

pytestmark = pytest.mark.filterwarnings("ignore::safe_ops.OverwrittenParameterWarning")


@cases("drop_in", "guard", "views", "compiled", "silent")
def test_stock_gets_the_case_wrong(path):
    case = load(path)
    expected = case.run(True)
    with pytest.raises((RuntimeError, AssertionError)):
        torch.testing.assert_close(case.run(False), expected)


@cases("drop_in")
def test_swapping_the_import_is_enough(path, anywhere):
    case = load(path)
    expected = case.run(True)
    case.nn, case.F = safe_ops.nn, safe_ops.functional
    with growth(native.kernel_calls) as calls:
        torch.testing.assert_close(case.run(False), expected)
    assert calls() > 0


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.filterwarnings("ignore:.*runs uncompiled")
@cases("drop_in", "guard", "views", "compiled")
def test_patch_is_enough(path, recompute, anywhere):
    case = load(path)
    expected = case.run(True)
    with safe_ops.patch(recompute=recompute):
        torch.testing.assert_close(case.run(False), expected)


@cases("views", "compiled")
def test_convert_is_enough(path, anywhere):
    case = load(path)
    expected = case.run(True)
    case.wrap = safe_ops.convert
    torch.testing.assert_close(case.run(False), expected)


@cases("silent")
def test_unversioned_writes_go_as_on_stock(path):
    case = load(path)
    expected = case.run(False)
    with safe_ops.patch():
        torch.testing.assert_close(case.run(False), expected)
