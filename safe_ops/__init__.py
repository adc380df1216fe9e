"""In-place ReLU, residual add and BatchNorm for PyTorch, with no version conflicts and less memory."""

from . import functional, nn
from ._convert import convert, revert
from ._explain import explain
from ._guard import guard, patch, unpatch
from ._parameters import OverwrittenParameterWarning
from ._summary import summary

__version__ = "0.1.0"

__all__ = [
    "OverwrittenParameterWarning",
    "convert",
    "explain",
    "functional",
    "guard",
    "nn",
    "patch",
    "revert",
    "summary",
    "unpatch",
]
