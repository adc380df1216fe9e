"""Loads the native extension."""

import importlib
from typing import Any

import torch  # noqa: F401  (its libraries must be loaded first)

native: Any = importlib.import_module("safe_ops._C")
