"""Gives values to stock's CUDA operators, which compute nothing on the stand-in.

Each still runs, so it checks its arguments, takes its pointers and lays out its results as on a GPU. The CPU's kernel
then supplies the values, since the stand-in's memory is the host's.
"""

import contextlib
import functools
import numbers
import threading
import warnings
import zlib

import pytest
import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

CPU, Key = torch.device("cpu"), torch.DispatchKey
_CUDA = torch.DispatchKeySet(Key.CUDA)
_ABOVE = functools.reduce(
    torch.DispatchKeySet.add, [Key.AutogradFunctionality, Key.AutocastCPU], torch.DispatchKeySet(Key.ADInplaceOrView)
)
# These have one kernel for all devices, which goes on to the GPU's code with no operator between.
_SHARED = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
# These only manage memory, which the stand-in does itself.
_WORKING = {"empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to", "record_stream"}
_WORKING |= {"_local_scalar_dense", "_fused_sdp_choice"}
_inside = threading.local()


def _on_host(value):
    """The same memory as a tensor of the CPU's, reached without setting off the barrier."""
    if isinstance(value, torch.device | torch.Generator):
        return CPU if isinstance(value, torch.device) else None
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    size = value.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(torch._C._data_address(value), CPU, size)
    alias = torch.empty(0, dtype=value.dtype, device=CPU)
    alias.set_(storage, value.storage_offset() if value.numel() else 0, value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    torch._C._set_neg(alias, value.is_neg())
    return alias


def _widened(tensor):
    """A GPU computes in float32, and rounds only its results."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


@contextlib.contextmanager
def _drawing_for(op):
    """As on a GPU, the numbers follow from its generator's state, and two operators draw different ones."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(
            zlib.crc32(f"{op}{generator.initial_seed()} {generator.get_offset()}".encode())
        )
        yield


def _as_tensors(op, args):
    """A number that stood for a tensor reaches Python as a number. It must go on as a tensor that promotes alike."""
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    return [
        torch.tensor(value, dtype=torch.result_type(tensors[-1] if tensors else value, value), device=CPU)
        if isinstance(value, numbers.Number) and isinstance(parameter.type, torch.TensorType)
        else value
        for parameter, value in zip(op._schema.arguments, args, strict=False)
    ]


def _kernel(op, twin):
    stock = torch.library.get_kernel(op, "CUDA")
    parameters = op._schema.arguments
    is_written = {each.name for each in parameters if each.alias_info and each.alias_info.is_write}
    is_written |= {each.name for each in parameters if each.name.startswith("running_")}  # no schema says so
    # Stock's would size its result by values that were never computed.
    needs_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags) and not is_written
    needs_values = needs_values or op is torch.ops.aten.pow.Scalar  # it makes a tensor that Python cannot be given
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)

    def kernel(*args, **kwargs):
        tensors = _as_tensors(op, args)
        # What a stock kernel calls needs no values, except that the barrier makes its copies from in there.
        is_inside = getattr(_inside, "stock", False)
        if is_inside and not needs_values and op is not torch.ops.aten.copy_.default:
            return stock.call_boxed(_CUDA, *tensors, **kwargs)
        args = args if takes_numbers else tensors
        if not twin:
            pytest.skip(f"the stand-in cannot compute {op}")
        given = {**{each.name: value for each, value in zip(parameters, args, strict=False)}, **kwargs}
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE), _drawing_for(op):
            host = tree_map(_on_host, given)
            written = [name for name in given if name in is_written]
            host |= tree_map_only(torch.Tensor, torch.clone, {name: host[name] for name in written})
            if not needs_values:
                host = tree_map_only(torch.Tensor, _widened, host)
                host |= dict.fromkeys({"half_to_float"} & set(host), False)
            values = twin(*list(host.values())[: len(args)], **{name: host[name] for name in kwargs})
        if needs_values:
            return tree_map_only(torch.Tensor, torch.Tensor.cuda, values)
        _inside.stock = True
        try:
            result = stock.call_boxed(_CUDA, *tensors, **kwargs)
        finally:
            _inside.stock = is_inside
        targets, sources = [given[name] for name in written], [host[name] for name in written]
        if not any(each.alias_info for each in op._schema.returns):
            targets, sources = [*targets, result], [*sources, values]
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE):
            for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
                if isinstance(target, torch.Tensor) and source is not None and source.numel() == target.numel():
                    _on_host(target).copy_(source.reshape(target.shape))
        return result

    return kernel


@functools.cache
def _kernels():
    found = {}
    for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_SHARED}:
        space, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if space != "aten" or packet in _WORKING:
            continue
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if not op.is_view:
            on_cpu = any(map(op.has_kernel_for_dispatch_key, [Key.CPU, Key.CompositeExplicitAutograd]))
            on_cpu = on_cpu and packet != "log_sigmoid_backward"  # the CPU's reads a buffer that a GPU does not fill
            found[op] = _kernel(op, op if on_cpu else decomposition_table.get(op))
    return found


@contextlib.contextmanager
def computing():
    """Attention takes the path that is made of other operators, since the CPU has no twin of the GPU's."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, kernel in _kernels().items():
            library.impl(op, kernel, "CUDA")
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        library._destroy()
