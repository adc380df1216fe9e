"""Every attribute of PyTorch that this package replaces. docs/architecture.md lists them with their lifetimes.

The kernels that the extension puts into the dispatcher are in csrc/intercept/.
"""

import os
import threading

import torch
from torch.autograd import graph
from torch.utils.hooks import BackwardHook

from .features import lookup


def _place(owner: str, name: str) -> tuple[object, str]:
    """If this torch lacks the attribute, its feature is off, and a replacement goes where nothing will call it."""
    found = lookup(owner)
    return found if hasattr(found, name) else type("Missing", (), {name: None}), name


# While any scope is open.
PUSH_HOOKS = _place("torch:_C._autograd", "_push_saved_tensors_default_hooks")
DISABLE_HOOKS = _place("torch:_C._autograd", "_saved_tensors_hooks_disable")
ENABLE_HOOKS = _place("torch:_C._autograd", "_saved_tensors_hooks_enable")
SET_TRACING = _place("torch:_C._autograd", "_saved_tensors_hooks_set_tracing")
DATA_PARALLEL_THREADING = _place("torch.nn.parallel.parallel_apply:", "threading")

# While `explain` runs.
ENTER_HOOKS = (graph.saved_tensors_hooks, "__enter__")
WITHOUT_HOOKS = (graph, "disable_saved_tensors_hooks")
BACKWARD_HOOK_FORWARD = _place("torch.nn.modules._functions:BackwardHookFunction", "forward")
COMPILATION = ("torch._dynamo.callback", "CompilationCallbackHandler", "install_callbacks")

# While `explain` or `memory` runs.
RUN_BACKWARD = _place("torch.autograd:", "_engine_run_backward")

# While `memory` runs.
FORMAT_STACK = _place("torch.fx.traceback:", "format_stack")
SET_ANOMALY = (torch, "set_anomaly_enabled")
SET_AUTOCAST = (torch, "set_autocast_enabled")

# For good, and only with the extension.
MODULE_CALL = (torch.nn.Module, "_compiled_call_impl")
SAVED_TENSORS = (torch.autograd.function.BackwardCFunction, "saved_tensors")
TRITON_LAUNCH = ("triton.runtime.jit", "JITFunction", "run")  # by name, since it is never imported for our sake

# For good, once `explain` has run, or `torch.compile` has met a scope or a converted model.
CALL_BACKEND = ("torch._dynamo.output_graph", "OutputGraph", "call_user_compiler")

# While a converted model's graph is compiled.
CHOOSE_SAVED = ("torch._functorch", "partitioners", "choose_saved_values_set")

# For good, and only with no extension.
BACKWARD_HOOK_INIT = (BackwardHook, "__init__")


class Shims:
    """Replacements that are in place while anyone holds them. In other threads they must act as the originals.

    Either call may be repeated, so that one which Ctrl-C has cut short can be completed.
    """

    def __init__(self, replacements: dict[tuple[object, str], object]) -> None:
        self._replacements = replacements
        self._originals: dict[tuple[object, str], object] = {}
        self._holders: set[object] = set()
        self._complete = False
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def hold(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)
            if not self._complete:
                for place, replacement in self._replacements.items():
                    self._originals.setdefault(place, getattr(*place))
                    setattr(*place, replacement)
                self._complete = True

    def drop(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._complete = False
                for place, original in self._originals.items():
                    setattr(*place, original)
                self._originals.clear()
