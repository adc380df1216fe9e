"""A model with its inputs and its loss, from a name on the command line."""

import importlib
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch import profiling
from .. import measure

_IMAGES = (16, 3, 224, 224)
_FORMS = "a torch.nn.Module, (model, inputs) or (model, inputs, loss)"


class Workload(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[[Any], Tensor] | None = None
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None  # which needs a loss

    @property
    def shape(self) -> Sequence[int]:
        """That of the first input. A list of tensors, as a detector takes, counts as their stack."""
        first = next(iter([*self.args, *self.kwargs.values()]), None)
        shape = next((tuple(tensor.shape) for tensor in measure.tensors_in([self.args, self.kwargs])), ())
        return (len(first), *shape) if isinstance(first, list) else shape

    def placed(self, device: torch.device, dtype: torch.dtype, layout: str) -> "Workload":
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if layout == "channels_last" else {}

        def place(tensor: Tensor) -> Tensor:
            tensor = tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
            return tensor.contiguous(memory_format=formats[tensor.dim()]) if tensor.dim() in formats else tensor

        model: Any = self.model.to(device, dtype)
        if formats:
            model.to(memory_format=formats.get(len(self.shape), torch.channels_last))
        args, kwargs = profiling.pytree.tree_map_only(Tensor, place, (self.args, self.kwargs))
        return self._replace(model=model, args=args, kwargs=kwargs)

    def run(self, model: Callable[..., Any]) -> Any:
        """`model` is what some contender has made of this one."""
        output = model(*self.args, **self.kwargs)
        if self.loss is None or not torch.is_grad_enabled():
            return output
        if not isinstance(loss := self.loss(output), Tensor):
            raise TypeError(f"the loss function returned a {type(loss).__name__}, not a tensor")
        return loss


def _made_by(name: str) -> Any:
    if ":" in name:
        try:
            factory = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot find {name}: {error}") from None
        try:
            inspect.signature(factory).bind()
        except TypeError as error:
            raise ValueError(f"{name} must be callable with no arguments: {error}") from None
        except ValueError:  # it has no signature to read
            pass
        return factory()
    for library, create in (("torchvision.models", "get_model"), ("timm", "create_model")):
        if importlib.util.find_spec(library.partition(".")[0]):
            module = importlib.import_module(library)
            if name in module.list_models():
                return getattr(module, create)(name)
    raise ValueError(
        f"no model {name!r} in torchvision or timm (if installed); for your own, give package.module:factory"
    )


def load(name: str, shape: Sequence[int] | None) -> Workload:
    """By a torchvision or timm name, with random weights, or as `package.module:factory`."""
    torch.manual_seed(0)
    made = _made_by(name)
    if isinstance(made, nn.Module):
        return Workload(made, (torch.randn(*shape or _IMAGES),), {})
    if not (isinstance(made, tuple) and len(made) in (2, 3) and isinstance(made[0], nn.Module)):
        raise ValueError(f"{name} returned a {type(made).__name__}, not {_FORMS}")
    model, inputs, loss = made[0], made[1], made[2] if len(made) == 3 else None
    if shape:
        raise ValueError(f"{name} returns its own inputs, so --shape does not apply")
    if loss is not None and not callable(loss):
        raise ValueError(f"the loss that {name} returns must be a function of the model's output")
    if isinstance(inputs, Mapping):
        return Workload(model, (), dict(inputs), loss)
    return Workload(model, inputs if isinstance(inputs, tuple) else (inputs,), {}, loss)


def advice(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    return (
        f"{type(error).__name__}: {reason}\nGive another --shape, or a package.module:factory that returns "
        "(model, inputs) or (model, inputs, loss)."
    )
