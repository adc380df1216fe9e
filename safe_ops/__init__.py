"""In-place activations, residual add and norms for PyTorch, with no version conflicts and less memory."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from . import _forward, functional, nn  # noqa: F401
from ._convert import convert, revert
from ._guard import guard, patch, unpatch
from ._guard.parameters import OverwrittenParameterWarning
from ._native import gpu as _gpu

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

# The tools load on first use, since training needs none of them.
_TOOLS = {"explain": "._explain", "memory": "._tools.memory", "summary": "._tools.summary"}

if _typing.TYPE_CHECKING:
    from ._explain import explain
    from ._tools.memory import memory
    from ._tools.summary import summary
else:

    def __getattr__(name: str) -> _typing.Any:
        if name not in _TOOLS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        tool = globals()[name] = getattr(_importlib.import_module(_TOOLS[name], __name__), name)
        return tool


def __dir__() -> list[str]:
    return sorted({*globals(), *_TOOLS})


# A GPU's self-check is written with the ops, which lie above the code that runs it.
_gpu.prepare_on_first_use(lambda *given: _importlib.import_module("._tools.check", __name__).first_failure(*given))

# New pickles name this here, so that the file behind it is free to move.
OverwrittenParameterWarning.__module__ = __name__

# Old pickles name the first two of these modules, and scripts that read the counters or the scope name the others.
for _old, _new in {"_parameters": "", "_summary": "", "_loader": "._native.loader", "_scope": "._guard.scope"}.items():
    _sys.modules[f"{__name__}.{_old}"] = _sys.modules[__name__ + _new]
