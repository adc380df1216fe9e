"""BatchNorm's state, errors, memory and conflicts."""

import pytest
import torch
import torch.nn.functional as TF
from support import (
    assert_same,
    growth,
    held_bytes,
    leaf,
    native,
    node_names,
    state_and_gradients,
)

from safe_ops import functional as F
from safe_ops import nn


def drop_buffers(module):
    module.running_mean = module.running_var = None


@pytest.mark.parametrize(
    ("options", "edit"),
    [
        ({}, None),
        ({"momentum": None}, None),
        ({"momentum": -0.5}, None),
        ({"momentum": 1}, None),
        ({"affine": False}, None),
        ({"track_running_stats": False}, None),
        ({"momentum": None}, lambda m: setattr(m, "num_batches_tracked", None)),
        ({}, lambda m: setattr(m, "track_running_stats", False)),
        ({}, lambda m: setattr(m, "bias", None)),
        ({}, lambda m: setattr(m, "weight", None)),
        ({}, lambda m: m.requires_grad_(False)),
        ({}, drop_buffers),
    ],
)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("BatchNorm1d", (5, 3)),
        ("BatchNorm1d", (2, 3, 4)),
        ("BatchNorm2d", (2, 3, 4, 2)),
        ("BatchNorm3d", (2, 3, 2, 2, 3)),
    ],
)
def test_modules_follow_stock_through_training_and_eval(name, shape, options, edit):
    results, batches = [], [leaf(*shape) for _ in range(3)]
    for library in (nn, torch.nn):
        module = getattr(library, name)(3, dtype=torch.float64, **options)
        if edit:
            edit(module)
        outputs = [module.train(index < 2)(x) for index, x in enumerate(batches)]
        assert all(y.grad_fn.name().startswith("Safe") == (library is nn) for y in outputs)
        sum(y.sin().sum() for y in outputs).backward()
        results.append((outputs, state_and_gradients(module), [x.grad for x in batches]))
        for x in batches:
            x.grad = None
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("half_state", [False, True])
def test_dtypes_follow_stock(device, dtype, half_state):
    x, results = leaf(8, 3, 5, dtype=dtype, device=device), []
    for library in (nn, torch.nn):
        module = library.BatchNorm1d(3, device=device, dtype=dtype if half_state else None)
        y = module(x)
        gradients = torch.autograd.grad(y, (x, module.weight), x.detach().cos())
        results.append((y, gradients, module.state_dict()))
    tolerance = 8 * torch.finfo(dtype).eps  # both sides round, and stock rounds its saved statistics as well
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_strided_running_statistics_are_updated_in_place():
    x, strided, dense = torch.randn(5, 3), torch.ones(3, 2).T, torch.ones(2, 3)
    F.batch_norm(x, *strided, training=True)
    TF.batch_norm(x, *dense, training=True)
    torch.testing.assert_close(strided, dense)
    torch.testing.assert_close(F.batch_norm(x, *strided), TF.batch_norm(x, *dense))


def test_only_the_number_of_weights_is_checked():
    x, weight = leaf(4, 3, 2), leaf(1, 3, 1, 1)
    flat = weight.detach().flatten().requires_grad_()
    F.batch_norm(x, None, None, weight, training=True).exp().sum().backward()
    TF.batch_norm(x, None, None, flat, training=True).exp().sum().backward()
    torch.testing.assert_close(weight.grad, flat.grad.view(1, 3, 1, 1))


def test_running_statistics_keep_their_version_and_update_in_inference_mode():
    module = nn.BatchNorm1d(3)
    before = module.running_mean._version
    with torch.inference_mode():
        module(torch.ones(4, 3))
    assert module.running_mean._version == before
    torch.testing.assert_close(module.running_mean, torch.full((3,), 0.1))


def test_an_empty_batch():
    module = nn.BatchNorm2d(3)
    module(torch.empty(0, 3, 2, 2)).sum().backward()
    assert module.weight.grad.tolist() == module.running_mean.tolist() == [0, 0, 0]


GOOD = {"input": torch.ones(4, 3), "weight": torch.ones(3), "training": True}


@pytest.mark.parametrize(
    "change",
    [
        {"input": torch.ones(3)},
        {"input": torch.ones(1, 3)},
        {"input": torch.ones(4, 4)},
        {"input": torch.ones(4, 3).long()},
        {"input": torch.ones(4, 3).double()},
        {"weight": torch.ones(2)},
        {"weight": torch.ones(3).half()},
        {"eps": 0},
        {"eps": -1.0, "training": False},
        {"momentum": None},
        {"running_var": None},
        {"running_mean": None, "running_var": None, "training": False},
        {"running_var": torch.ones(3, requires_grad=True)},
    ],
    ids=lambda change: "-".join(change),
)
@pytest.mark.usefixtures("either_path")
def test_bad_calls_raise_what_stock_does_and_change_nothing(change):
    if "eps" in change and torch.__version__ < "2.10":
        pytest.skip("this torch takes any eps")
    mean = torch.zeros(3)
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError)) as stock:
        TF.batch_norm(**{"running_mean": torch.zeros(3), "running_var": torch.ones(3), **GOOD, **change})
    for function in (F.batch_norm, F.batch_norm_act):
        with pytest.raises(stock.type) as ours:
            function(**{"running_mean": mean, "running_var": torch.ones(3), **GOOD, **change})
        assert str(ours.value) == str(stock.value)
    assert (mean == 0).all()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"residual": torch.ones(5, 3)}, RuntimeError),
        ({"residual": [1.0]}, TypeError),
        ({"activation": "tanh"}, ValueError),
    ],
)
def test_bad_fused_arguments_change_nothing(options, error):
    mean = torch.zeros(3)
    with pytest.raises(error):
        F.batch_norm_act(running_mean=mean, running_var=torch.ones(3), **GOOD, **options)
    assert (mean == 0).all()


def test_the_wrong_rank():
    with pytest.raises(ValueError, match=r"expected 4D input \(got 3D input\)"):
        nn.BatchNorm2d(3)(torch.ones(2, 3, 4))
    with pytest.raises(ValueError, match="at least 2D"):
        nn.BatchNormAct(3)(torch.ones(3))


def test_a_residual_may_broadcast():
    x, skip = leaf(4, 3, 5), leaf(3, 1)
    ours = F.batch_norm_act(x, None, None, training=True, residual=skip)
    stock = (TF.batch_norm(x, None, None, training=True) + skip).relu()
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.square().sum(), (x, skip))) for y in (ours, stock)])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("activation", ["relu", "silu", None])
@pytest.mark.parametrize("victim", ["input", "residual", "output", "weight", "bias", "running_mean", "running_var"])
def test_a_later_write_does_no_harm(device, victim, activation, training):
    source, results = leaf(2, 6, 3, 4, device=device), []
    for overwrite in (False, True):
        module = nn.BatchNormAct(3, activation=activation, device=device, dtype=torch.float64).train(training)
        x, skip = source[0] * 2, source[1] * 3
        y = module(x, skip)
        total = (y * torch.arange(4, device=device)).sum()
        if overwrite:
            with torch.no_grad():
                {"input": x, "residual": skip, "output": y, **module.state_dict(keep_vars=True)}[victim][1:].fill_(7)
        results.append(torch.autograd.grad(total, (source, module.weight, module.bias)))
    assert_same(*results)


def test_the_input_may_change_shape_in_place():
    x = leaf(6, 3)
    hidden = x.clone()
    y = F.batch_norm(hidden, None, None, training=True)
    hidden.t_().unsqueeze_(0)
    stock = TF.batch_norm(x, None, None, training=True)
    torch.testing.assert_close(*[torch.autograd.grad(out.exp().sum(), x) for out in (y, stock)])


BYTES = 64 * 16 * 256 * 4


def test_training_keeps_no_output_and_copies_nothing():
    x, module = leaf(64, 16, 256, dtype=torch.float32), nn.BatchNormAct(16)
    with growth(native.bytes_copied) as copied:
        assert held_bytes(lambda: module(x).grad_fn) < 1024
    assert copied() == 0


def test_frozen_batch_norm_keeps_only_the_mask():
    x, module = leaf(64, 16, 256, dtype=torch.float32), nn.BatchNormAct(16).eval().requires_grad_(False)
    assert BYTES // 32 <= held_bytes(lambda: module(x * 2).grad_fn) < BYTES // 32 + 1024


@pytest.mark.parametrize(
    ("training", "frozen", "grad", "reused"),
    [(True, False, True, False), (False, False, True, False), (False, True, True, True), (True, False, False, True)],
)
def test_inplace_reuses_the_input_when_backward_does_not_need_it(device, training, frozen, grad, reused):
    source, results = leaf(5, 3, 9, device=device), []
    for inplace in (False, True):
        module = nn.BatchNormAct(3, inplace=inplace, device=device, dtype=torch.float64)
        module.train(training).requires_grad_(not frozen)
        with torch.set_grad_enabled(grad):
            x = source * 2
            y = module(x)
        assert (y is x) == (inplace and reused)
        results.append((y, torch.autograd.grad(y.square().sum(), source) if grad else ()))
    assert_same(*results)


def test_an_in_place_add_and_relu_share_the_batch_norms_backward_kernel():
    x = leaf(6, 3)
    y = F.relu_(F.add_(F.batch_norm(x, None, None, training=True), x))
    with growth(native.kernel_calls) as calls:
        y.sum().backward()
    assert calls() == 1
    assert {f"SafeBatchNorm{ops}Backward" for ops in ("", "Add", "AddRelu")} < set(node_names(y))


@pytest.mark.parametrize("look", ["hook", "second_user", "edge", "data", "retain_grad"])
def test_nodes_stay_apart_when_the_value_between_is_seen(look):
    x, results = leaf(6, 3), []
    for library in (F, TF):
        seen, y = [], library.batch_norm(x, None, None, training=True)
        if look == "hook":
            y.register_hook(seen.append)
        if look == "data":
            y.data.neg_()
        if look == "retain_grad":
            y.retain_grad()
        extra = (y * 3).sum() if look == "second_user" else 0
        targets = [x, torch.autograd.graph.get_gradient_edge(y)] if look == "edge" else [x]
        gradients = torch.autograd.grad(library.relu_(y).exp().sum() + extra, targets)
        results.append((gradients, seen, y.grad if look == "retain_grad" else None))
    torch.testing.assert_close(*results)


def test_torch_refuses_to_drop_a_fused_activation():
    with pytest.raises(TypeError, match="drop the activation"):
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNormAct(3))


def test_one_sample_whose_strides_are_nearly_channels_last(device):
    """Stock's own gradient is wrong here, on the CPU."""
    x, dy = leaf(2, 4, 1, 1, device=device).transpose(0, -1), leaf(1, 4, 1, 2, device=device).detach()
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    outputs = F.batch_norm(x, None, None, training=True, eps=0.1), (x - mean) / (variance + 0.1).sqrt()
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in outputs))
