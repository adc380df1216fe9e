import re
import runpy
import sys
from pathlib import Path

import pytest
from support import growth, native

pytest.importorskip("sklearn")


def test_stock_fails_and_every_remedy_reaches_95_percent(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py"])
    with growth(native.kernel_calls) as calls:
        assert runpy.run_path(str(Path(__file__).parent.parent / "examples" / "demo.py"))["main"]() == 0
    text = capsys.readouterr().out
    accuracies = [float(found) for found in re.findall(r"([\d.]+)%", text)]
    assert "modified by an inplace operation" in text
    assert len(accuracies) == 3 and min(accuracies) >= 95
    assert calls() > 1000
