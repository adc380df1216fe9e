"""PyTorch's own samples of every differentiable operator. SAFE_OPS_SAMPLES sets how many of each one's are run."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT

PARTS = 2


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_gradients_survive_a_write_to_every_input_and_output_and_reading_copies_nothing(part):
    """An operator that copies what it only reads belongs in csrc/intercept/readers.cpp."""
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "support.op_samples", str(part), str(PARTS), os.getenv("SAFE_OPS_SAMPLES", "12")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    print(found["compared"], "samples")
    assert (found["wrong"], found["copying"]) == ([], []) and found["compared"] > 1000
    assert found["rebuilt"] > 1000
