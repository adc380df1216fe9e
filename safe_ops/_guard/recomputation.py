"""The levels of recomputation, and the switch that checks it."""

import os
import warnings
from typing import Literal

from .._native.loader import extension

Level = bool | Literal["more"]


def level_of(recompute: object) -> Level:
    """For a public function to call with its argument. A warning names that function's caller."""
    problem = f"recompute must be True, False or 'more', but got {recompute!r}"
    if isinstance(recompute, str):
        if recompute != "more":
            raise ValueError(problem)
        return "more"
    level = bool(recompute)
    # Flags often come as 0 and 1, which do what they seem to. 1.0 reads as a share of memory, and None as the default.
    if recompute != level or isinstance(recompute, float):
        warnings.warn(f"{problem}, which is taken as {level}", stacklevel=3)
    return level


if extension:
    extension.set_verifying(os.environ.get("SAFE_OPS_VERIFY", "") not in ("", "0"))
