import re
import runpy
import sys

import pytest
from support import ROOT, growth, native

pytest.importorskip("sklearn")


@pytest.mark.slow
def test_stock_fails_and_every_remedy_reaches_95_percent_and_the_budget_holds(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py"])
    with growth(native.kernel_calls) as calls:
        assert runpy.run_path(str(ROOT / "examples" / "demo.py"))["main"]() == 0
    text = capsys.readouterr().out
    accuracies = [float(found) for found in re.findall(r"([\d.]+)%", text)]
    assert "modified by an inplace operation" in text
    assert len(accuracies) == 4 and min(accuracies) >= 95
    assert calls() > 1000
    *unlimited, limited = (float(found) for found in re.findall(r"([\d.]+) MiB \(", text))
    budget, peak = map(float, re.search(r"budget of ([\d.]+) MiB, .* was ([\d.]+) MiB", text).groups())
    assert limited == peak <= budget < min(unlimited)
