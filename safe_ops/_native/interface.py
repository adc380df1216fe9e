"""What the rest of the package may ask of the extension, in types. The fallback provides `Native` too."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .._torch import Hooks


class AnyLoan(Protocol):
    """One tensor's passage through someone else's saved-tensor hooks."""

    def lend(self, tensor: Tensor, /) -> Tensor:
        """What to give to their pack hook."""

    def redeem(self, returned: Tensor, /) -> Tensor:
        """Turns what their unpack hook returned into the values that were lent, or raises."""

    def begin_replay(self) -> None:
        """Lets a checkpoint's replay use a parameter or buffer that it has just written again."""


class Snapshot(Protocol):
    def in_place_of(self, tensor: Tensor, /) -> Tensor | None:
        """What `tensor` was, if it is this snapshot's and a write that stock refuses has changed it."""


class NativeBudget(Protocol):
    """See csrc/recompute/budget.h."""

    def impose(self) -> None: ...

    def include(self, tensors: list[Tensor], /) -> None: ...


class Operand(Protocol):
    """See csrc/recompute/operand.h."""

    def get(self) -> Tensor: ...


class DeferredSize(Protocol):
    def note_read(self) -> None: ...


class Native(Protocol):
    """Each op returns None where it has no way to do the work. `kind`, `a` and `b` are an `Activation`."""

    def activate(self, input: Tensor, kind: str, a: float, b: float, inplace: bool, /) -> Tensor | None: ...

    def add(self, input: Tensor, other: Tensor, alpha: float, kind: str, inplace: bool, /) -> Tensor | None: ...

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        residual: Tensor | None,
        kind: str,
        a: float,
        b: float,
        inplace: bool,
        exchange: object,
        /,
    ) -> Tensor | None: ...

    def make_hooks(
        self,
        route: bool,
        recompute: bool,
        more: bool,
        budget: bool,
        converted: bool,
        settings: object,
        on_parameter: Callable[[str, bool], None],
        /,
    ) -> Hooks:
        """The guard's saved-tensor hooks. `on_parameter` hears of a write to a parameter: where, and if it was read."""

    def make_delegate(
        self, unpack_hook: Callable[[Any], Tensor], route: bool, unlock: bool, replay: bool, /
    ) -> Callable[[Any], Tensor]:
        """A delegate's unpack hook, which tells the ops what they may do under it. See csrc/saved/scope.h."""

    def is_intercepted(self) -> bool:
        """Whether something traces or transforms this thread's operators, so that stock's have to do the work."""

    def as_if_intercepted(self, intercepted: bool, function: Callable[[Any], Tensor], argument: Any, /) -> Tensor:
        """Calls `function`, for which `intercepted` takes the place of the dispatch modes that are active now."""

    def hook_stack(self) -> list[Hooks]:
        """This thread's saved-tensor hooks, outermost first."""

    def set_hook_stack(self, stack: list[Hooks], /) -> None: ...

    def thread_waker(self, refresh: Callable[[], None], /) -> Callable[[], None]:
        """A function for other threads, which makes this one call `refresh` before it next relies on its hooks."""

    def settings_of(self, pack_hook: object, /) -> Any:
        """The settings that were given to `make_hooks`, or None for someone else's hook."""

    def set_write_locator(self, locator: Callable[[], str | None], /) -> None:
        """`locator` gives the place of a write to a parameter, or None if no copy is to be kept."""

    @property
    def Loan(self) -> Callable[[], AnyLoan]: ...

    def backend_name(self, device: torch.device, /) -> str | None: ...

    def cpu_backends(self) -> dict[str, int]:
        """The address of each back end that this processor can run, fastest first."""

    # Counters for the whole process.
    def kernel_calls(self) -> int: ...

    def bytes_copied(self) -> int: ...

    def rebuilds(self) -> int: ...


class Extension(Native, Protocol):
    """What only the extension has."""

    __file__: str

    def __hash__(self) -> int: ...

    def activations(self) -> dict[str, int]:
        """The C++ table: each kind, with its number of parameters."""

    def group_norm(
        self, input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *activation: Any
    ) -> Tensor | None: ...

    def instance_norm(self, input: Tensor, /, *arguments: Any) -> Tensor | None:
        """Takes those of `batch_norm`, up to `b`."""

    def cross_entropy(
        self, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float, /
    ) -> Tensor | None: ...

    def cross_entropy_gradient(
        self, input: Tensor, target: Tensor, weight: Tensor | None, ignored: int, dy: Tensor, /
    ) -> Tensor | None: ...

    def cuda_backend(self, driver: str, device: int, kernel: Callable[[str], bytes | None], /) -> int:
        """The address of a new back end, which launches through the library `driver` what `kernel` gives for a name."""

    def set_backend(self, device: torch.device, address: int, /) -> None:
        """An address of 0 leaves the device with no kernels."""

    def on_first_use(self, device_type: str, prepare: Callable[[torch.device], bool], /) -> None:
        """Every op on such a device calls `prepare` first, until it has returned True."""

    def before_each_family(self, device_type: str, may_run: Callable[..., bool | None] | None, /) -> None:
        """An op first gives `may_run` its device, dtype, family and form. See csrc/launch/families.h."""

    def is_routing(self) -> bool:
        """Whether this thread is under `patch` or in a converted model, as its innermost hooks tell."""

    def recipe_counts(self) -> dict[str, int]:
        """What has become of this process's recipes. See csrc/recompute/counts.h."""

    def bytes_held(self, device: torch.device, /) -> tuple[int, int]:
        """What backward holds on a device, each storage counted once: parameters, and all the rest."""

    def Budget(self, size: int | None, /) -> NativeBudget: ...

    def budget_totals(self) -> dict[str, float]:
        """What this process's budgets have done, and the latest one's limit."""

    # These are for deferred tensors. See csrc/recompute/deferral.h.
    def Operand(self, tensor: Tensor, /) -> Operand: ...

    def DeferredSize(self, elements: int, /) -> DeferredSize: ...

    def is_deferred_size(self, elements: int, /) -> bool: ...

    def is_too_large(self, device: torch.device, size: int, /) -> bool: ...

    def is_ordinary(self, tensor: Tensor, /) -> bool: ...

    def room_on(self, device: torch.device, needed: list[Tensor], /) -> int:
        """The bytes that the budget could make room for, while those tensors stay."""

    def directly(self, function: Callable[[], Any], /) -> Any:
        """Calls it with operators going straight to their kernels, past autograd, autocast and modes."""

    def forbid_pointers(self, deferred: Tensor, /) -> None: ...

    def set_layout(self, deferred: Tensor, like: Tensor, /) -> None: ...

    def count_tile(self) -> None: ...

    def count_whole(self) -> None: ...

    def judge(
        self,
        on_gpu: bool,
        size: int,
        elements: int,
        newly_kept: int,
        added: tuple[float, float],
        total: tuple[float, float],
        may_be_shared: bool,
        /,
    ) -> str:
        """The policy's verdict. Work is given as bytes moved and flops. See csrc/recompute/policy.h."""

    def rules(self) -> dict[str, str]:
        """Each operator whose output gets a recipe, with the name of its row in csrc/recompute/rules.cpp."""

    # These five return what was set before.
    def set_deferring(self, on: bool, /) -> bool: ...

    def set_smallest_deferred(self, size: int, /) -> int: ...

    def set_verifying(self, on: bool, /) -> bool: ...

    def set_marking(self, on: bool, /) -> bool: ...

    def packed_and_unpacked(self, tensor: Tensor, kernel: int, /) -> Tensor: ...
    def bytes_moved(self) -> int: ...
    def gpu_speeds(self) -> tuple[float, float]: ...
    def set_smallest_tagged(self, size: int, /) -> int: ...
    def set_smallest_launched(self, size: int, /) -> int: ...
    def set_smallest_fused(self, elements: int, /) -> int: ...

    def saved_tensors(self, stock_getter: Callable[[Any], Any], ctx: object, /) -> tuple[Tensor | None, ...]:
        """`ctx.saved_tensors`, with the objects that were saved."""

    def references(self, value: object, /) -> tuple[int, int, int]:
        """How many references Python has to a value, how many unknown tensors share its storage, and its version."""

    def note_held(self, tensor: Tensor, version: int, /) -> None:
        """A hook kept the tensor, and overwrote that version of it too."""

    def any_watched(self, values: list[object], /) -> bool:
        """Whether one of them is a tensor whose barrier is up."""

    def while_reading(self, values: list[object], function: Callable[[], Any], /) -> Any:
        """Calls `function`, which may take mutable pointers to the tensors among `values` but must not write them."""

    def shares_storage(self, a: object, b: object, /) -> bool: ...

    def add_holder(self, tensor: object, detached: bool, /) -> None: ...

    def snapshot(self, tensor: Tensor, /) -> Snapshot | None: ...
