"""Runs a program on the stand-in: `python -m standin` takes a script, `-m MODULE` or `-c CODE`, as Python does.

Stock's operators get their values from the CPU, and our kernels fail if they reach outside an allocation. pytest is
left to tests/conftest.py, which chooses for each test.
"""

import os
import runpy
import sys

import standin
from standin import arithmetic

if not standin.IS_THE_GPU:
    os.execve(sys.executable, [sys.executable, "-m", "standin", *sys.argv[1:]], standin.environment())

kind = sys.argv[1] if sys.argv[1] in ("-m", "-c") else "script"
del sys.argv[: 1 if kind == "script" else 2]
if sys.argv[0] == "pytest":
    runpy.run_module("pytest", run_name="__main__")
else:
    with arithmetic.computing(), standin.set_to(checks_addresses=1, order=standin.ORDERS["shuffled"]):
        if kind == "-m":
            runpy.run_module(sys.argv[0], run_name="__main__")
        elif kind == "-c":
            exec(sys.argv[0], {"__name__": "__main__"})
        else:
            sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
            runpy.run_path(sys.argv[0], run_name="__main__")
