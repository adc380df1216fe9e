"""Runs PyTorch's own samples of every differentiable operator, guarded and replayed. It prints the findings as JSON.

It is a program of its own, since importing the samples changes PyTorch's settings for good.
"""

import contextlib
import itertools
import json
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import safe_ops

from . import growth, native


def dense(values):
    return [t for t in tree_leaves(values) if isinstance(t, torch.Tensor) and t.layout == torch.strided]


def whole_storage(tensor):
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def own_copy(value):
    """With the same strides and offset, and a history if it has a gradient."""
    if not isinstance(value, torch.Tensor) or not dense([value]):
        return value
    whole = whole_storage(value).requires_grad_(value.requires_grad).clone()
    return whole.as_strided(value.shape, value.stride(), value.storage_offset())


def gradients(op, arguments, context, overwrite=False):
    input, args, kwargs = arguments = tree_map(own_copy, arguments)
    edge = torch.autograd.graph.get_gradient_edge
    sources = [edge(tensor) for tensor in dense(arguments) if tensor.requires_grad]
    torch.manual_seed(0)
    with context:
        results = dense(op(input, *args, **kwargs))
    outputs = [tensor for tensor in results if tensor.requires_grad]
    if not outputs or not sources:
        return None
    edges, seeds = [edge(tensor) for tensor in outputs], [torch.randn_like(tensor) for tensor in outputs]
    for tensor in dense(arguments) + results if overwrite else ():
        whole_storage(tensor).fill_(1)
    return torch.autograd.grad(edges, sources, seeds, allow_unused=True)


def written_bytes(op, arguments):
    """What an operator really does overwrite of the tensors that it saves: running statistics, or RReLU's noise."""
    if "batch_norm" in op.name or "instance_norm" in op.name:
        # InstanceNorm updates a repeat of them for each sample, and then the originals.
        sets = len(arguments[0]) + 1 if "instance_norm" in op.name else 1
        return sets * sum(t.nbytes for t in dense(arguments) if not t.requires_grad)
    return arguments[0].nbytes if "rrelu" in op.name else 0


def copies_needlessly(op, arguments):
    """Whether the operator sets off the barrier of an input that it only reads."""
    watches = []

    def call(*args, **kwargs):
        watches.extend(map(safe_ops._torch.top_hooks()[0], dense([args, kwargs])))
        return op(*args, **kwargs)

    with growth(native.bytes_copied) as copied:
        gradients(call, arguments, safe_ops.guard())
    return copied() > written_bytes(op, arguments)


def replayed(op):
    """The operator under patch(), with its inputs kept and its outputs saved, so that it is replayed if it can be."""

    def call(*args, **kwargs):
        savers = [tensor.sin() for tensor in dense([args, kwargs]) if tensor.requires_grad]
        results = dense(op(*args, **kwargs))
        return savers + [tensor * tensor for tensor in results if tensor.requires_grad], [t.detach() for t in results]

    return call


def findings(part, parts, limit):
    from torch.testing._internal.common_methods_invocations import op_db

    wrong, copying, compared = set(), set(), 0
    for op in op_db[part::parts]:
        if not op.supports_autograd or torch.float32 not in op.supported_backward_dtypes("cpu"):
            continue
        if op.name == "linalg.lstsq" and torch.__version__ < "2.11":
            continue  # stock's own results differ from call to call
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float32, requires_grad=True), limit):
            arguments = sample.input, sample.args, sample.kwargs
            expected = None
            with contextlib.suppress(RuntimeError):  # a few have no derivative for a random gradient, as complex eig
                expected = gradients(op, arguments, contextlib.nullcontext())
            if not expected:
                continue
            compared += 1
            try:
                actual = gradients(op, arguments, safe_ops.guard(), overwrite=True)
                torch.testing.assert_close(actual, expected, equal_nan=True)
                actual = gradients(replayed(op), arguments, safe_ops.patch(recompute="more"), overwrite=True)
                expected = gradients(replayed(op), arguments, safe_ops.patch(recompute=False))
                torch.testing.assert_close(actual, expected, equal_nan=True)
            except (AssertionError, RuntimeError) as error:
                wrong.add(f"{op.full_name}: {str(error)[:150]}")
            if copies_needlessly(op, arguments):
                copying.add(op.full_name)
    return {"compared": compared, "rebuilt": native.rebuilds(), "wrong": sorted(wrong), "copying": sorted(copying)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    native.set_smallest_tagged(0)
    native.set_verifying(True)
    print(json.dumps(findings(*map(int, sys.argv[1:]))))
