"""Replacing attributes of PyTorch for a while."""

import threading


class Shims:
    """Replacements that are in place while any thread holds them. In other threads they must act as the originals."""

    def __init__(self, replacements: dict[tuple[object, str], object]) -> None:
        self._replacements = replacements
        self._originals: dict[tuple[object, str], object] = {}
        self._users = 0
        self._lock = threading.RLock()

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for place, replacement in self._replacements.items():
                    self._originals[place] = getattr(*place)
                    setattr(*place, replacement)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                for place, original in self._originals.items():
                    setattr(*place, original)
