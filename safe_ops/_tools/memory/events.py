"""The marks that lie among the allocator's events in a profile, so that all are in one order."""

from ..._torch import profiling

_PREFIX = "safe_ops::memory "

NODE = "node"  # autograd has made a node. The argument is its sequence number
ROLES = "roles"  # the tensors of modules and optimizers have been listed. The argument is the list's index
FREED = "freed"  # a storage from before the profile has gone. The argument is its index
BACKWARD, BACKWARD_ENDS = "backward", "done"
STEP = "step"  # a training step has ended
WHY = "why"  # from csrc/recompute/ref.cpp. The argument is an address, and a reason follows


def mark(what: str, argument: int = 0) -> None:
    profiling.mark(f"{_PREFIX}{what} {argument}")


def read(event: profiling.Event) -> tuple[str, int, str] | None:
    """(what, argument, any further words), if the event is a mark."""
    if event.device is not None or not event.within[-1].name.startswith(_PREFIX):
        return None
    what, argument, *rest = event.within[-1].name.removeprefix(_PREFIX).split(" ", 2)
    return what, int(argument), "".join(rest)
