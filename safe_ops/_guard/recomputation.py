"""The levels of recomputation, and the switch that checks it."""

import os
from typing import Literal

from .._native.loader import extension

Level = bool | Literal["more"]


def level_of(recompute: object) -> Level:
    if not isinstance(recompute, str):
        return bool(recompute)
    if recompute != "more":
        raise ValueError(f"recompute must be True, False or 'more', but got {recompute!r}")
    return "more"


if extension:
    extension.set_verifying(os.environ.get("SAFE_OPS_VERIFY", "") not in ("", "0"))
