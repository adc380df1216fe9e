"""Runs tests/gpu on the stand-in, each file in a process of its own."""

import os
import re
import subprocess
import sys

import pytest
import standin
from support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/gpu/test_*.py")), ids=lambda path: path.stem)
def test_on_the_stand_in(path):
    # With no toolkit on the path, as most users have none.
    environment = {**standin.environment(), "PATH": os.defpath, "CUDA_HOME": os.devnull}
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "--tb=short", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d+ passed", result.stdout) and "no GPU" not in result.stdout, result.stdout
