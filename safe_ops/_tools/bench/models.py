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
from .variants import VARIANTS

_CPU = torch.device("cpu")
_PIECE = 64 << 20


class Race:
    """The contenders for one model, checked and warmed up. The 16-bit dtypes run under autocast.

    With no optimizer, a step is forward and backward, and its peak leaves out the weights and their gradients. With
    one, the step includes it, and the peak is the whole footprint. The contenders then share one set of weights and
    one optimizer, or they would not all fit. Its learning rate must be 0, so that they compute the same loss.
    """

    def __init__(
        self,
        name: str,
        work: workloads.Workload,
        contenders: Sequence[str],
        device: torch.device = _CPU,
        dtype: torch.dtype = torch.float32,
        layout: str = "contiguous",
        training: bool = True,
    ) -> None:
        self.device, self._dtype, self._training = device, dtype, training
        real = torch.promote_types(dtype, torch.float32)
        self._work = work = work.placed(device, real, layout)
        self.trained = [weight for weight in work.model.train(training).parameters() if weight.requires_grad]
        self._optimizer = work.optimizer(self.trained) if work.optimizer else None
        self.case = f"{name} {'x'.join(map(str, work.shape))} {str(dtype).removeprefix('torch.')} {layout}"
        self.case += "" if training else " inference"
        try:
            torch.manual_seed(0)
            stock = reference = _results(self._forward(self._copy()))
        except Exception as error:
            raise ValueError(f"stock PyTorch fails on {self.case}: {workloads.advice(error)}") from error
        if dtype != real:
            torch.manual_seed(0)
            reference = _results(work.run(self._copy()))
        self._referee = race.Referee(self.case, stock, reference)
        self.steps: dict[str, measure.Step] = {}
        self._first_seconds: dict[str, float] = {}
        self._budgets: dict[str, int] = {}
        for name in contenders:
            if name != "inplace-abn" or race.suits_inplace_abn(dtype, layout):
                with self._referee.trying(name):
                    start = time.perf_counter()
                    self._enter(name, VARIANTS[name](self._copy()))
                    self._first_seconds[name] = time.perf_counter() - start
        self.resting = 0
        if self._optimizer:
            others = measure.tensors_in([self._optimizer.state, work.args, work.kwargs, [*work.model.buffers()]])
            self.resting = sum(tensor.nbytes for tensor in {*work.model.parameters(), *others})
        self.peaks = {name: self._peak(step) for name, step in self.steps.items()}

    def add_budgets(self, peaks: Mapping[str, int]) -> None:
        """Adds contenders that may reach those peaks. Each one's is the higher of its first step's and its second's.

        Call it once. A budget on the CPU counts whatever is allocated after it, so all the copies are made first.
        """
        models = {name: self._copy() for name in peaks}
        for weight in (weight for model in models.values() for weight in model.parameters()):
            if weight.requires_grad and not self._optimizer:
                weight.grad = torch.zeros_like(weight)
        for name, model in models.items():
            convert(model, budget=measure.held_by(model) + peaks[name] - self.resting)
            first = self._peak(functools.partial(self._enter, name, model))
            self.peaks[name], self._budgets[name] = max(first, self._peak(self.steps[name])), peaks[name]

    def _copy(self) -> nn.Module:
        shared = self._work.model.parameters() if self._optimizer else ()
        return copy.deepcopy(self._work.model, {id(weight): weight for weight in shared})

    def _peak(self, step: measure.Step) -> int:
        return self.resting + measure.peak_memory(step, self.device)

    def _forward(self, model: Callable[..., Any]) -> Any:
        autocast = torch.autocast(self.device.type, self._dtype, enabled=self._dtype.itemsize < 4)
        with autocast, torch.set_grad_enabled(self._training):
            return self._work.run(model)

    def _step(self, forward: Callable[[], Any]) -> None:
        if self._optimizer:
            forward().backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        else:
            measure.training_step(forward)()

    def _enter(self, name: str, model: Callable[..., Any]) -> None:
        """Takes a contender's first step, and admits it if the results of its forward pass are right."""

        def checked() -> Any:
            torch.manual_seed(0)
            output = self._forward(model)
            self._referee.check(name, _results(output))
            return output

        self._step(checked)
        self.steps[name] = functools.partial(self._step, functools.partial(self._forward, model))

    def run(self, rounds: int, allocator: str, most_rounds: int = 0) -> list[Result]:
        if allocator == "warm" and self.device.type == "cpu":
            # The heap grows for many steps as it fragments, and each new page would be a fault in someone's time.
            # Pieces fill its holes first, where one block would be added to its end for each model.
            pieces = 2 * (max(self.peaks.values()) - self.resting) // _PIECE + 1
            [torch.zeros(_PIECE, dtype=torch.uint8) for _ in range(pieces)]
        results = race.timed(self.case, self.steps, self.device, rounds, most_rounds)
        for result in results:
            result.peak_bytes, result.allocator = self.peaks[result.contender], allocator
            result.resting_bytes, result.budget_bytes = self.resting or None, self._budgets.get(result.contender)
            if "compile" in result.contender:
                result.compile_seconds = self._first_seconds[result.contender] - result.seconds
        return results


def _results(output: Any) -> list[Tensor]:
    return [tensor.detach() for tensor in measure.tensors_in(output) if tensor.is_floating_point()]
