"""Launches, bytes, flops and host time of whole steps on the stand-in. No figure here is a GPU's."""

import json
import subprocess
import sys

import pytest
import roofline
import standin
from support import ROOT


@pytest.mark.published("modelled")
@pytest.mark.parametrize("case", roofline.JOBS)
def test_modelled_step(report, require, record, case):
    environment = {**standin.environment(), "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    printed = subprocess.check_output([sys.executable, roofline.__file__, case], env=environment, text=True)
    stock, ours, _ = results = [roofline.Counts(**row) for row in json.loads(printed.splitlines()[-1])]
    record(results)
    has_targets = case.startswith("Llama")
    report(f"{case}: host time on the stand-in", ours.host / stock.host, "at most 1.15" if has_targets else "none")
    for what, most in (("launches", 1.05), ("modelled", 1.02)):
        share = getattr(ours, what) / getattr(stock, what)
        require({f"{case}: {what}": (share, most)}) if has_targets else report(f"{case}: {what}", share, "none")
