"""Where stock's operators differ between a GPU and the CPU, and the check."""

import functools
import itertools
import subprocess
import sys

import pytest
import standin
import torch
import torch.nn.functional as TF
from support import DTYPES, ROOT, growth, name_of, native

import safe_ops
from safe_ops._tools import cli

pytestmark = pytest.mark.cuda

ARRANGEMENTS = {
    "contiguous": lambda new: new(4, 8, 5, 6),
    "channels_last": lambda new: new(4, 5, 6, 8).permute(0, 3, 1, 2),
    "channels_last_3d": lambda new: new(4, 3, 5, 6, 8).permute(0, 4, 1, 2, 3),
    "sequence": lambda new: new(4, 10, 8).transpose(1, 2),
    "channels_first": lambda new: new(8, 4, 10).transpose(0, 1),
    "channels_between": lambda new: new(4, 5, 8, 6).transpose(1, 2),
    "transposed_planes": lambda new: new(4, 8, 6, 5).transpose(2, 3),
    "transposed_matrix": lambda new: new(8, 12).T,
    "sliced": lambda new: new(4, 16, 5, 6)[:, ::2],
    "sliced_channels_last": lambda new: new(4, 5, 6, 16).permute(0, 3, 1, 2)[:, :8],
    "expanded": lambda new: new(1, 8, 5, 6).expand(4, -1, -1, -1),
    "one_pixel": lambda new: new(4, 1, 1, 8).permute(0, 3, 1, 2),
    "one_image": lambda new: new(1, 5, 6, 8).permute(0, 3, 1, 2),
}


def by_channel(dtype, trained=False):
    return torch.ones(8, dtype=dtype, device="cuda", requires_grad=trained)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_the_output_has_stocks_strides(dtype, arrangement):
    x = ARRANGEMENTS[arrangement](lambda *shape: torch.ones(shape, dtype=dtype, device="cuda")).requires_grad_()
    real = torch.promote_types(dtype, torch.float32)
    for training, affine, cudnn in itertools.product([False, True], repeat=3):
        state = [by_channel(real), by_channel(real), *(by_channel(real, True) if affine else None for _ in range(2))]
        with torch.backends.cudnn.flags(enabled=cudnn):
            stock, ours = (library.batch_norm(x, *state, training) for library in (TF, safe_ops.functional))
        assert ours.grad_fn.name().startswith("Safe")
        assert ours.stride() == stock.stride(), (training, affine, cudnn)


def strides_and_dtype(y, x):
    """Those of the output, and of the input's gradient for two layouts of the output's."""
    seeds = torch.ones_like(x, dtype=y.dtype), y.new_ones(x.shape)
    gradients = [torch.autograd.grad(y, x, seed, retain_graph=True)[0] for seed in seeds]
    # The strides that stock's gradient has in dimensions of size 1 differ between versions, and place no element.
    return y.stride(), y.dtype, [gradient.squeeze().stride() for gradient in gradients]


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("autocast", [False, True])
def test_groups_and_instances_have_stocks_strides_and_dtypes(autocast, dtype, arrangement):
    x = ARRANGEMENTS[arrangement](lambda *shape: torch.ones(shape, dtype=dtype, device="cuda")).requires_grad_()
    weight = by_channel(torch.float32 if autocast else dtype, True)
    calls = [lambda library: library.group_norm(x, 2, weight)]
    calls += [lambda library: library.instance_norm(x, weight=weight)] * (x[0, 0].numel() > 1)
    for call in calls:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            stock, ours = call(TF), call(safe_ops.functional)
            with safe_ops.patch():
                routed = call(TF)
        for result in (ours, routed):
            assert result.grad_fn.name().startswith(("SafeGroupNorm", "SafeInstanceNorm"))
            actual, expected = strides_and_dtype(result, x), strides_and_dtype(stock, x)
            assert actual == expected


NEWER_TORCH = """
import torch, torch.nn.functional as TF, safe_ops

# The layouts of a torch whose GroupNorm keeps channels_last on a GPU, and whose InstanceNorm calls that if it can.
def like(x):
    return torch.empty_like(x, memory_format=torch._prims_common.suggest_memory_format(x))

def instance_norm(x, weight, bias, mean, *others):
    return TF.group_norm(x, x.size(1), weight, bias) if mean is None else TF.batch_norm(x.contiguous(), mean, others[0])

library = torch.library.Library("aten", "IMPL")
library.impl("native_group_norm", lambda x, *_: (like(x), x.new_empty(0), x.new_empty(0)), "CUDA")
library.impl("native_group_norm_backward", lambda dy, x, *_: (like(x), None, None), "CUDA")
library.impl("instance_norm", instance_norm, "CompositeImplicitAutograd")

for device in ("cuda", "cpu"):
    for shape in [(4, 8, 5, 6), (4, 8, 3, 5, 6)]:
        running = [torch.ones(8, device=device) for _ in range(2)]
        for order in (1, -1):
            x = torch.randn(shape).movedim(1, order).contiguous().movedim(order, 1).to(device).requires_grad_()
            for name, call in {
                "groups": lambda library: library.group_norm(x, 2),
                "instances": lambda library: library.instance_norm(x),
                "frozen": lambda library: library.instance_norm(x, *running, use_input_stats=False),
            }.items():
                with safe_ops.patch():
                    routed = call(TF)
                results = [call(TF), call(safe_ops.functional), routed]
                gradients = [torch.autograd.grad(y, x, torch.ones(shape, device=device))[0] for y in results]
                stays_last = order == -1 and name != "frozen"
                expected = x if stays_last else x.contiguous()
                assert {each.stride() for each in results + gradients} == {expected.stride()}
                assert {"Safe" in y.grad_fn.name() for y in results[1:]} == {not (stays_last and x.is_cuda)}
                if device == "cpu":
                    torch.testing.assert_close(results[1:] + gradients[1:], results[:1] * 2 + gradients[:1] * 2)
"""


def test_groups_and_instances_keep_channels_last_where_stocks_do():
    """Stock is asked only once, so this takes a process of its own."""
    result = subprocess.run([sys.executable, "-c", NEWER_TORCH], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("arrangement", ["sequence", "channels_first", "channels_between", "transposed_matrix"])
def test_values_are_right_in_any_order_of_dimensions(arrangement):
    x = ARRANGEMENTS[arrangement](lambda *shape: torch.randn(shape, dtype=torch.float64)).requires_grad_()
    dy = torch.randn_like(x)
    expected = TF.batch_norm(x, None, None, training=True)
    with standin.set_to(most_blocks=0):
        on_gpu = x.detach().cuda().requires_grad_()
        y = safe_ops.functional.batch_norm(on_gpu, None, None, training=True)
        (dx,) = torch.autograd.grad(y, on_gpu, dy.cuda())
    assert y.stride() == x.stride()
    torch.testing.assert_close([y.cpu(), dx.cpu()], [expected, *torch.autograd.grad(expected, x, dy)])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=name_of)
def test_parameters_and_statistics_may_differ_in_dtype(half, training):
    x = torch.ones(4, 8, 5, 5, dtype=half, device="cuda", requires_grad=True)
    for parameters, statistics in [(half, torch.float32), (half, half), (torch.float32, torch.float32)]:
        state = [
            by_channel(statistics),
            by_channel(statistics),
            by_channel(parameters, True),
            by_channel(parameters, True),
        ]
        expected = TF.batch_norm(x, *state, training)
        with safe_ops.patch():
            y = TF.batch_norm(x, *state, training)
        assert y.grad_fn.name().startswith("Safe") and y.dtype == expected.dtype
        assert [each.dtype for each in torch.autograd.grad(y, [x, *state[2:]], y)] == [half, parameters, parameters]


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=["foreach", "fused"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW], ids=["SGD", "AdamW"])
def test_an_optimizers_step_sets_off_the_barrier(kind, options):
    weight = torch.nn.Parameter(torch.ones(64, device="cuda"))
    optimizer, weight.grad = kind([weight], lr=0.1, **options), torch.ones_like(weight)
    with safe_ops.guard(parameters="allow"):
        y = weight.sin()
    with growth(native.bytes_copied) as copied:
        optimizer.step()
    y.sum().backward()
    assert copied() == weight.nbytes


@pytest.fixture
def stocks_arithmetic():
    """Has the CPU do the few stock ops that `check` needs, since the stand-in's do nothing."""

    def on_cpu(function):
        return lambda x, *others: function(x.cpu(), *(o.cpu() if torch.is_tensor(o) else o for o in others))

    def copy(x, source, non_blocking=False):
        """All but the last step is on the CPU. That is a memcpy, which the stand-in does carry out."""
        if source.is_cuda:
            source = stock_copy(torch.empty_like(source, device="cpu"), source)
        return stock_copy(x, torch.empty_like(x, device="cpu").copy_(source))

    library = torch.library.Library("aten", "IMPL")
    if standin.IS_THE_GPU:
        kernel = torch.library.get_kernel("aten::copy_", "CUDA")
        stock_copy = functools.partial(kernel.call_boxed, torch.DispatchKeySet(torch.DispatchKey.CUDA))
        library.impl("copy_", copy, "CUDA")
        library.impl("mul.Tensor", lambda x, other: on_cpu(torch.mul)(x, other).to(x.device), "CUDA")
        library.impl("mul_.Tensor", lambda x, other: x.copy_(on_cpu(torch.mul)(x, other)), "CUDA")
        library.impl("fill_.Scalar", lambda x, value: x.copy_(torch.full(x.shape, value, dtype=x.dtype)), "CUDA")
    yield
    library._destroy()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_the_check_passes(stocks_arithmetic, capsys):
    with standin.set_to(most_blocks=0, checks_addresses=1), growth(native.kernel_calls) as calls:
        assert cli.main(["check", "--device", f"cuda:{torch.cuda.device_count() - 1}"]) == 0
    assert "checks passed with the cuda kernels" in capsys.readouterr().out and calls() > 100
