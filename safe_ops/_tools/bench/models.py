"""A training step, or inference, of whole models."""

import copy
import importlib
import importlib.util
import pkgutil
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import measure
from . import race
from .race import Result
from .variants import VARIANTS, entrants


def load(name: str) -> nn.Module:
    """A model with random weights, by its torchvision or timm name, or as `package.module:factory`."""
    if ":" in name:
        try:
            factory = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot find {name}: {error}") from None
        model = factory()
        if not isinstance(model, nn.Module):
            raise ValueError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module")
        return model
    for library, create in (("torchvision.models", "get_model"), ("timm", "create_model")):
        if importlib.util.find_spec(library.partition(".")[0]):
            module = importlib.import_module(library)
            if name in module.list_models():
                return getattr(module, create)(name)
    raise ValueError(
        f"no model {name!r} in torchvision or timm (if installed); for your own, give package.module:factory"
    )


class Race:
    """The contenders for one model, checked and warmed up. The 16-bit dtypes run under autocast.

    `given` is a model and its input, in place of those that the name and the shape would make. `only` names the
    contenders, in place of all that the peers would bring.
    """

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
        layout: str,
        peers: Sequence[str],
        training: bool = True,
        given: tuple[nn.Module, Tensor] | None = None,
        only: Sequence[str] = (),
    ) -> None:
        self.device, self._dtype, self._training = device, dtype, training
        self.case = f"{name} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')} {layout}"
        self.case += "" if training else " inference"
        torch.manual_seed(0)
        real = torch.promote_types(dtype, torch.float32)
        model: Any = (given[0] if given else load(name)).to(device, real).train(training)
        x = given[1].to(device) if given else torch.randn(*shape, device=device, dtype=real)
        if layout == "channels_last":
            memory_format = torch.channels_last_3d if len(shape) == 5 else torch.channels_last
            model, x = model.to(memory_format=memory_format), x.contiguous(memory_format=memory_format)
        names = list(only) or entrants(peers, training)
        if not race.suits_inplace_abn(dtype, layout):
            names = [name for name in names if name != "inplace-abn"]
        stock = self._outputs(self._cast(copy.deepcopy(model)), x)
        reference = stock if dtype == real else self._outputs(copy.deepcopy(model), x)
        referee = race.Referee(self.case, stock, reference)
        self.steps, self._first_seconds = {}, {}
        for name in names:
            with referee.trying(name):
                start = time.perf_counter()
                variant = self._cast(VARIANTS[name](copy.deepcopy(model)))
                referee.check(name, self._outputs(variant, x))
                step = measure.training_step(variant, x)
                step()  # allocates the gradients
                self.steps[name], self._first_seconds[name] = step, time.perf_counter() - start
        self.peaks = {name: measure.peak_memory(step, device) for name, step in self.steps.items()}

    def _cast(self, model: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        def call(x: Tensor) -> Any:
            autocast = torch.autocast(self.device.type, self._dtype, enabled=self._dtype.itemsize < 4)
            with autocast, torch.set_grad_enabled(self._training):
                return model(x)

        return call

    @staticmethod
    def _outputs(model: Callable[[Tensor], Any], x: Tensor) -> list[Tensor]:
        torch.manual_seed(0)
        return [output.detach() for output in measure.tensors_in(model(x)) if output.is_floating_point()]

    def run(self, rounds: int, allocator: str) -> list[Result]:
        results = race.timed(self.case, self.steps, self.device, rounds)
        for result in results:
            result.peak_bytes, result.allocator = self.peaks[result.contender], allocator
            if "compile" in result.contender:
                result.compile_seconds = self._first_seconds[result.contender] - result.seconds
        return results
