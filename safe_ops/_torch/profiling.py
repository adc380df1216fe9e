"""What the measuring tools use of the profiler's and autograd's private interface."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .features import lookup

_EventType = lookup("torch:_C._profiler._EventType")
pytree = lookup("torch.utils._pytree:")
BACKWARD_STEP = "autograd::engine::evaluate_function: "
OUT_OF_MEMORY = "[OutOfMemory]"  # the name of the span that marks a failed allocation


class Span(NamedTuple):
    name: str
    sequence: int  # that of the node which the operator records or would, or of the node that is running. Or -1


class Event(NamedTuple):
    """An allocation, a release (with a negative size), or with no device the start of a span."""

    time: int
    within: tuple[Span, ...]  # outermost first, and ending in its own if it has one
    device: torch.device | None = None
    address: int = 0
    size: int = 0
    total: int | None = None  # what a GPU's allocator holds afterwards. Autograd's threads free some memory unseen


@contextlib.contextmanager
def allocator_profile() -> Iterator[torch.profiler.profile]:
    """It sees every device's allocator."""
    if torch.autograd._profiler_enabled():
        raise RuntimeError("safe_ops measures memory with PyTorch's profiler, which is running already")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Profiler clears events")
        profile.start()
    try:
        yield profile
    finally:
        profile.stop()


def events(profile: Any) -> list[Event]:
    """Those of a finished profile, in order."""
    found = []
    pending: list[tuple[Any, tuple[Span, ...]]] = [
        (root, ()) for root in reversed(profile.profiler.kineto_results.experimental_event_tree())
    ]
    while pending:
        event, within = pending.pop()
        if event.tag == _EventType.Allocation:
            fields = event.extra_fields
            total = None if fields.device.type == "cpu" else fields.total_allocated
            found.append(Event(event.start_time_ns, within, fields.device, fields.ptr, fields.alloc_size, total))
        elif event.tag == _EventType.TorchOp:
            within = (*within, Span(event.name, event.extra_fields.sequence_number))
            found.append(Event(event.start_time_ns, within))
        elif event.name == OUT_OF_MEMORY:
            found.append(Event(event.start_time_ns, (*within, Span(OUT_OF_MEMORY, -1))))
        pending += [(child, within) for child in reversed(event.children)]
    return sorted(found, key=lambda event: event.time)


def mark(name: str) -> None:
    """An empty span, which goes through no dispatcher."""
    with torch._C._profiler._RecordFunctionFast(name):
        pass


def address_of(tensor: Tensor) -> int:
    """Of its storage's first byte. Unlike `data_ptr`, this is no mutable access."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def latest_sequence() -> int:
    """That of the node which this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def own_tensors(module: torch.nn.Module) -> list[Any]:
    """Its parameters and buffers, whatever it has overridden, and even if its constructor has not run yet."""
    tables = (vars(module).get(name) for name in ("_parameters", "_buffers"))
    return [tensor for table in tables if table is not None for tensor in table.values() if tensor is not None]


def runs_compiled_code(frame: FrameType) -> bool:
    """That file also has the wrapper that turns the compiler off, which every checkpoint runs in."""
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename.endswith(os.path.join("_dynamo", "eval_frame.py"))


def is_sharded(module: torch.nn.Module) -> bool:
    """Or in some other way cannot run without the other processes."""
    if isinstance(module, torch.nn.SyncBatchNorm):
        return torch.distributed.is_available() and torch.distributed.is_initialized()
    return any(kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__)


def is_compiled(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or vars(module).get("_compiled_call_impl") is not None
