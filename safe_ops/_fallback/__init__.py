"""Stands in for the extension where it cannot be built, and serves devices that have no kernels.

It keeps the promises about values, aliasing and errors. Since it cannot see a write coming, it copies up front.
"""

from collections.abc import Callable

import torch

from .._torch.fallback import is_ordinary
from .hooks import Loan, hook_stack, make_delegate, make_hooks, set_hook_stack, settings_of
from .interception import as_if_intercepted, is_intercepted
from .ops import activate, add, batch_norm
from .snapshot import bytes_copied


def set_write_locator(locator: Callable[[], str | None]) -> None:
    """The locator is never called, because no write is seen as it happens."""


def thread_waker(refresh: Callable[[], None]) -> Callable[[], None]:
    """Here a thread learns that its scope was closed only when it next opens or closes one."""
    return lambda: None


def backend_name(device: torch.device) -> str | None:
    return None


def cpu_backends() -> dict[str, int]:
    return {}


def kernel_calls() -> int:
    return 0


def rebuilds() -> int:
    return 0
