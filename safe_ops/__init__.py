"""In-place activations, residual add and norms for PyTorch, with no version conflicts and less memory."""

import sys as _sys

from . import _forward, functional, nn  # noqa: F401
from ._convert import convert, revert
from ._explain import explain
from ._guard import guard, patch, unpatch
from ._guard.parameters import OverwrittenParameterWarning
from ._native import gpu as _gpu
from ._tools import check as _check
from ._tools.memory import memory
from ._tools.summary import summary

__version__ = "0.1.0"

__all__ = [
    "OverwrittenParameterWarning",
    "convert",
    "explain",
    "functional",
    "guard",
    "memory",
    "nn",
    "patch",
    "revert",
    "summary",
    "unpatch",
]

# A GPU's self-check is written with the ops, which lie above the code that runs it.
_gpu.prepare_on_first_use(_check.first_failure)

# New pickles name these two here, so that the files behind them are free to move.
OverwrittenParameterWarning.__module__ = summary.__module__ = __name__

# Old pickles name the first two of these modules, and scripts that read the counters or the scope name the others.
for _old, _new in {"_parameters": "", "_summary": "", "_loader": "._native.loader", "_scope": "._guard.scope"}.items():
    _sys.modules[f"{__name__}.{_old}"] = _sys.modules[__name__ + _new]
