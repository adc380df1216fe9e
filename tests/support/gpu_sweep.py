"""Finds the CUDA operators that set off the barrier of a tensor that they only read. It prints the findings as JSON.

It runs the calls in gpu_samples.py, and as many of PyTorch's own samples of each operator as its argument says.
"""

import contextlib
import functools
import itertools
import json
import sys
import warnings

import standin
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import safe_ops

from . import channels_last, growth, native
from .gpu_samples import SAMPLES
from .op_samples import dense, written_bytes


class Culprits(TorchDispatchMode):
    """Names the ATen operators that copy. It hides some paths through PyTorch, so it only explains a finding."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with growth(native.bytes_copied) as copied:
            result = operator(*args, **(kwargs or {}))
        self.names.update([str(operator)] * bool(copied()))
        return result


def forward_and_backward(function, args, kwargs):
    """The inputs and the gradients are watched, and so is all that the graph has saved, since it is retained."""
    inputs = dense([args, kwargs])
    with safe_ops.guard():
        watch = safe_ops._torch.top_hooks()[0]
        watches = [*map(watch, inputs)]
        outputs = [tensor for tensor in dense(function(*args, **kwargs)) if tensor.requires_grad]
        seeds = [*map(torch.ones_like, outputs)]
        watches += map(watch, seeds)
    sources = [tensor for tensor in inputs if tensor.requires_grad]
    if outputs and sources:
        torch.autograd.grad(outputs, sources, seeds, retain_graph=True, allow_unused=True)


def own_calls():
    for name, make in SAMPLES.items():
        with contextlib.suppress(AttributeError):  # this torch lacks the operator
            function, *args = make()
            yield name, function, args, {}, 0


def in_place(op, input, *args, **kwargs):
    return op.inplace_variant(input.clone(), *args, **kwargs)


def pytorchs_calls(limit):
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        supported = op.supported_dtypes("cuda")
        for dtype in [each for each in (torch.float32, torch.bfloat16) if each in supported] or [*supported][:1]:
            differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
            for sample in itertools.islice(op.sample_inputs("cuda", dtype, requires_grad=differentiable), limit):
                x = sample.input
                variants = [(op, x)]
                if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                    if op.inplace_variant and not sample.broadcasts_input:
                        variants.append((functools.partial(in_place, op), x))
                    variants += [(op, channels_last(x.detach()).requires_grad_(x.requires_grad))] if x.ndim > 3 else []
                for function, input in variants:
                    written = written_bytes(op, (input, sample.args, sample.kwargs))
                    yield op.full_name, function, [input, *sample.args], sample.kwargs, written


def findings(calls):
    ran, failed, copying = 0, {}, {}
    for name, function, args, kwargs, written in calls:
        versions = [(tensor, tensor._version) for tensor in dense([args, kwargs])]
        with growth(native.bytes_copied) as copied:
            try:
                forward_and_backward(function, args, kwargs)
                ran += 1
            except Exception as error:  # what it has copied until then still counts
                failed[name] = str(error).partition("\n")[0]
        written += sum(tensor.untyped_storage().nbytes() for tensor, before in versions if tensor._version != before)
        if copied() > written:
            with Culprits() as culprits, contextlib.suppress(Exception):
                forward_and_backward(function, args, kwargs)
            copying[name] = sorted({*copying.get(name, ()), *culprits.names})
    return {"ran": ran, "failed": failed, "copying": copying}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.backends.cudnn.benchmark = True  # it then takes mutable pointers while it tries its algorithms
    if standin.IS_THE_GPU:
        torch.backends.cuda.enable_cudnn_sdp(False)
        standin.controls().most_blocks = standin.NO_BLOCKS  # the kernels that PyTorch compiles at run time
    # Stock PyTorch may abort if Python ends just after a backward pass on a GPU: autograd's thread, still freeing what
    # the pass held, is stopped as it asks for the GIL.
    torch.autograd.set_multithreading_enabled(False)
    limit = int(sys.argv[1])
    print(json.dumps({"own": findings(own_calls()), "pytorchs": findings(pytorchs_calls(limit) if limit else ())}))
