"""A backward function or a hook that overwrites its gradient, while another node is waiting for the same tensor."""

import contextlib
import functools
import inspect
import linecache
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .. import _torch
from .._torch import backward
from .._torch import explain as private
from . import advice
from .calls import CallMode
from .history import birth_of_node
from .ledger import Ledger
from .report import Site
from .saved import Saved, storage_of

_CAUSE = (
    "is a gradient that two branches share. One overwrote it before the other had used it. Stock PyTorch does not "
    "notice, and gives wrong gradients."
)


class _Waiting:
    """A gradient that lies in a node's input buffer."""

    def __init__(self, gradient: Tensor, sender: Any) -> None:
        self.gradient, self.sender = gradient.detach(), sender
        self.saved: Saved | None = None  # once another node has been given the same memory


class _Pass:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._waiting: dict[Any, dict[int, _Waiting | None]] = {}  # by node and input. None is a sum, in new memory
        self._lock = threading.Lock()

    def after(self, node: Any, produced: Sequence[Tensor | None], _received: object) -> None:
        with self._lock, self._ledger.working():
            self._waiting.pop(node, None)
            self._check(node)
            for (following, index), gradient in zip(node.next_functions, produced, strict=False):
                if following is not None and gradient is not None:
                    self._deliver(node, following, index, gradient)

    def _all(self) -> Iterator[tuple[Any, _Waiting]]:
        return ((node, each) for node, inputs in self._waiting.items() for each in inputs.values() if each)

    def _deliver(self, node: Any, following: Any, index: int, gradient: Tensor) -> None:
        inputs = self._waiting.setdefault(following, {})
        storage = storage_of(gradient)
        if index in inputs or storage is None or not private.arrives_unchanged(gradient, following, index):
            inputs[index] = None
            return
        inputs[index] = _Waiting(gradient, node)
        sharing = [each for _, each in self._all() if storage_of(each.gradient) is storage]
        for each in sharing if len(sharing) > 1 else ():
            each.saved = each.saved or self._ledger.save(each.gradient)

    def _check(self, node: Any) -> None:
        """A custom Function may have written with a kernel of its own, which no mode sees."""
        function = private.function_of(node)
        for reader, each in self._all():
            saved = each.saved
            if not saved or saved.reported or not (saved.first_change or function) or not saved.is_altered():
                continue
            saved.reported = True
            if private.will_run(reader):
                write = saved.first_change or _site_of(function)
                birth = birth_of_node(each.sender)
                source = birth.site() if birth else Site(each.sender.name())
                self._ledger.add("gradient", saved.copy, source, write, _CAUSE, advice.OWN_GRADIENT, None)


def _site_of(function: Any) -> Site:
    code = inspect.unwrap(function.backward).__code__
    line = code.co_firstlineno
    while (source := linecache.getline(code.co_filename, line).strip()).startswith("@"):
        line += 1
    return Site(f"{function.__name__}.backward", code.co_filename, line, source, None)


@contextlib.contextmanager
def _follow(ledger: Ledger, calls: CallMode, roots: Sequence[Any]) -> Iterator[None]:
    this_pass = _Pass(ledger)
    with contextlib.ExitStack() as undo:
        # The mode has left the stack to call backward. A checkpoint needs it there to find the same compiled code.
        if calls not in _torch.function_modes():
            undo.enter_context(calls)
        undo.callback(ledger.settle_fixes)
        with ledger.working():
            for node in backward.nodes_behind(roots):
                undo.callback(node.register_hook(functools.partial(this_pass.after, node)).remove)
        yield


def watched(ledger: Ledger, calls: CallMode) -> contextlib.AbstractContextManager[None]:
    def round_backward(roots: Sequence[Any], _creates_graph: bool) -> contextlib.AbstractContextManager[None]:
        is_ours = any(getattr(mode, "ledger", None) is ledger for mode in private.dispatch_modes())
        return _follow(ledger, calls, roots) if is_ours and not private.is_in_transform() else contextlib.nullcontext()

    return backward.surrounded(round_backward)
