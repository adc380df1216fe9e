"""A training step, or inference, of whole models."""

import copy
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._convert import convert
from .. import measure
from . import race, workloads
from .race import Result
from .variants import VARIANTS, entrants


class Race:
    """The contenders for one model, checked and warmed up. The 16-bit dtypes run under autocast.

    `given` is a model and its input, in place of those that the name and the shape would make. `only` names the
    contenders, in place of all that the peers would bring.
    """

    def __init__(
        self,
        name: str,
        shape: Sequence[int] | None,
        device: torch.device,
        dtype: torch.dtype,
        layout: str,
        peers: Sequence[str],
        training: bool = True,
        given: tuple[nn.Module, Tensor] | None = None,
        only: Sequence[str] = (),
    ) -> None:
        self.device, self._dtype, self._training = device, dtype, training
        torch.manual_seed(0)
        real = torch.promote_types(dtype, torch.float32)
        work = workloads.Workload(given[0], (given[1],), {}) if given else workloads.load(name, shape)
        self._work = work = work.placed(device, real, layout)
        model = work.model.train(training)
        self.case = f"{name} {'x'.join(map(str, work.shape))} {str(dtype).removeprefix('torch.')} {layout}"
        self.case += "" if training else " inference"
        names = list(only) or entrants(peers, training)
        if not race.suits_inplace_abn(dtype, layout):
            names = [name for name in names if name != "inplace-abn"]
        try:
            stock = self._outputs(self._cast(copy.deepcopy(model)))
        except Exception as error:
            raise ValueError(f"stock PyTorch fails on {self.case}: {workloads.advice(error)}") from error
        reference = stock if dtype == real else self._outputs(functools.partial(work.run, copy.deepcopy(model)))
        referee = self._referee = race.Referee(self.case, stock, reference)
        self.steps, self._first_seconds = {}, {}
        for name in names:
            with referee.trying(name):
                start = time.perf_counter()
                variant = self._cast(VARIANTS[name](copy.deepcopy(model)))
                referee.check(name, self._outputs(variant))
                step = measure.training_step(variant)
                step()  # allocates the gradients
                self.steps[name], self._first_seconds[name] = step, time.perf_counter() - start
        self.peaks = {name: measure.peak_memory(step, device) for name, step in self.steps.items()}

    def add_budgets(self, rooms: Mapping[str, int]) -> None:
        """Each contender's step may take that many bytes. Its peak is the higher of its first step's and its second's.

        Call it once. A budget on the CPU counts whatever is allocated after it, so all the copies are made first.
        """
        models = {name: copy.deepcopy(self._work.model) for name in rooms}
        for weight in (weight for model in models.values() for weight in model.parameters() if weight.requires_grad):
            weight.grad = torch.zeros_like(weight)
        for name, model in models.items():
            variant = self._cast(convert(model, budget=measure.held_by(model) + rooms[name]))
            step = self.steps[name] = measure.training_step(variant)
            self.peaks[name] = max(measure.peak_memory(step, self.device) for _ in range(2))
            self._referee.check(name, self._outputs(variant))

    def _cast(self, model: Callable[..., Any]) -> Callable[[], Any]:
        def call() -> Any:
            autocast = torch.autocast(self.device.type, self._dtype, enabled=self._dtype.itemsize < 4)
            with autocast, torch.set_grad_enabled(self._training):
                return self._work.run(model)

        return call

    @staticmethod
    def _outputs(forward: Callable[[], Any]) -> list[Tensor]:
        torch.manual_seed(0)
        return [output.detach() for output in measure.tensors_in(forward()) if output.is_floating_point()]

    def run(self, rounds: int, allocator: str, most_rounds: int = 0) -> list[Result]:
        if allocator == "warm" and self.device.type == "cpu":
            # The heap grows for many steps as it fragments, and each new page would be a fault in someone's time.
            torch.zeros(2 * max(self.peaks.values()), dtype=torch.uint8)
        results = race.timed(self.case, self.steps, self.device, rounds, most_rounds)
        for result in results:
            result.peak_bytes, result.allocator = self.peaks[result.contender], allocator
            if "compile" in result.contender:
                result.compile_seconds = self._first_seconds[result.contender] - result.seconds
        return results
