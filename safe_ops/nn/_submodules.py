"""Makes `import safe_ops.nn.init` and its like give torch's modules. The import system never asks `__getattr__`."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OURS, _TORCH = "safe_ops.nn.", "torch.nn."


class _Aliases:
    """For modules that torch has not imported yet, which would otherwise be run a second time under our name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_OURS) or name.startswith(f"{_OURS}_"):
            return None
        loader: Any = self
        return ModuleSpec(name, loader) if importlib.util.find_spec(_TORCH + name.removeprefix(_OURS)) else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_TORCH + module.__name__.removeprefix(_OURS))


def install() -> None:
    # Importing one of these anew would rebind its name in its package, where a function may have that name too.
    for name, module in list(sys.modules.items()):
        if name.startswith(_TORCH) and not name.startswith(f"{_TORCH}_"):
            sys.modules[_OURS + name.removeprefix(_TORCH)] = module
    sys.meta_path.insert(0, _Aliases())
