import importlib
import io
import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as TF
from support import (
    ACTIVATIONS,
    CONFLICT,
    HAS_TORCHSCRIPT,
    function_of,
    growth,
    leaf,
    native,
    node_names,
    state_and_gradients,
)
from torch import nn

from safe_ops import patch, unpatch


def is_patched():
    return leaf(2).relu().grad_fn.name() == "SafeReluBackward"


def attributes():
    apply = importlib.import_module("torch.nn.parallel.parallel_apply")
    owners = [torch, torch.Tensor, nn, TF, nn.ReLU, nn.BatchNorm2d, nn.Module, torch._C._autograd, apply]
    return {(id(owner), name): id(value) for owner in owners for name, value in vars(owner).items()}


@pytest.mark.parametrize(
    "call",
    [
        *(function_of(TF, name) for name in ACTIVATIONS),
        torch.relu,
        torch.relu_,
        torch.Tensor.relu_,
        nn.ReLU(inplace=True),
        nn.BatchNorm1d(3).double(),
        lambda x: TF.batch_norm(x, None, None, training=True),
        nn.GroupNorm(1, 3).double(),
        lambda x: torch.group_norm(x, 1),
        lambda x: TF.instance_norm(x[None]),
        lambda x: x.__iadd__(torch.ones_like(x)),
    ],
)
def test_calls_bound_before_the_patch_reach_our_ops(call):
    x, results = leaf(4, 3), []
    for patched in (True, False):
        patch() if patched else unpatch()
        y = call(x * 4)
        assert y.grad_fn.name().startswith("Safe") == patched
        results.append((y, torch.autograd.grad(y.sin().sum(), x)))
    torch.testing.assert_close(*results)


def test_it_reaches_timm():
    layer = pytest.importorskip("timm.layers").BatchNormAct2d(3).double()
    with patch():
        assert node_names(layer(leaf(2, 3, 4, 4)))[0] == "SafeBatchNormReluBackward"


def test_it_is_idempotent_and_fully_undone():
    before = attributes()
    patch()
    patch()
    with patch(recompute=False):
        assert is_patched()
    assert is_patched()
    unpatch()
    unpatch()
    assert not is_patched()
    with pytest.raises(KeyboardInterrupt), patch():
        raise KeyboardInterrupt
    assert not is_patched() and attributes() == before
    with pytest.raises(RuntimeError, match=CONFLICT):
        leaf(2).relu().add_(1).sum().backward()


def test_a_graph_stays_protected_after_unpatch():
    x = leaf(3)
    with patch():
        y = x.exp()
    y.zero_().add_(x).sum().backward()
    assert (x.grad == 1).all()


def test_importing_patches_nothing():
    code = """
import torch
def state():
    tables = [torch._C._dispatch_dump(op) for op in ("aten::relu", "aten::batch_norm", "aten::t_")]
    return tables, dict(vars(torch._C._autograd)), dict(vars(torch.nn.functional)), torch.nn.ReLU.forward
before = state()
import safe_ops
assert state() == before and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_models_stay_ordinary():
    x = torch.randn(4, 3)
    with patch():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True)).eval()
        expected = model(x)
        assert type(model[1]) is torch.nn.modules.batchnorm.BatchNorm1d
        copies = [pickle.loads(pickle.dumps(model)), torch.fx.symbolic_trace(model)]
        if HAS_TORCHSCRIPT:
            saved = io.BytesIO(torch.jit.script(model).save_to_buffer())
            copies += [torch.jit.load(saved), torch.jit.trace(model, x)]
        for other in copies:
            torch.testing.assert_close(other(x), expected)
        gradient = torch.func.grad(lambda t: model(t).sum())(x)
        assert is_patched()
    torch.testing.assert_close(gradient, torch.func.grad(lambda t: model(t).sum())(x))


def test_it_covers_data_parallels_threads_and_no_others():
    # parallel_apply itself needs a GPU, so this makes a thread the way it does.
    seen = []
    with patch():
        for module in (importlib.import_module("torch.nn.parallel.parallel_apply").threading, threading):
            thread = module.Thread(target=lambda: seen.append(is_patched()))
            thread.start()
            thread.join()
    assert seen == [True, False]


class Block(nn.Module):
    def __init__(self, inplace):
        super().__init__()
        self.linear, self.norm, self.skip = nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Identity()
        self.relu, self.inplace = nn.ReLU(inplace), inplace

    def forward(self, x):
        y = self.norm(self.relu(self.linear(x)))
        if self.inplace:
            y += self.skip(x)
            return self.relu(y.flatten(1)).view_as(y)
        return self.relu((y + self.skip(x)).flatten(1)).view_as(y)


def run_hooked(inplace, hook):
    torch.manual_seed(0)
    model, x, seen = nn.Sequential(Block(inplace), Block(inplace), nn.ReLU(inplace)).double(), leaf(5, 3, 4), {}
    for name, module in model.named_modules():
        calls = seen[name] = []
        module.register_full_backward_hook(lambda m, dx, dy, calls=calls: calls.append((dx, dy)) or hook(m, dx))
    model(x).square().sum().backward()
    return seen, x.grad, state_and_gradients(model)


@pytest.mark.parametrize(
    "hook",
    [lambda module, dx: None, lambda module, dx: (dx[0].clamp(min=0),) if isinstance(module, nn.ReLU) else None],
    ids=["observing", "guided"],
)
def test_in_place_ops_beside_full_backward_hooks(hook):
    with pytest.raises(RuntimeError, match="BackwardHookFunction"):
        run_hooked(True, hook)
    expected = run_hooked(False, hook)
    with patch(), growth(native.kernel_calls) as calls:
        torch.testing.assert_close(run_hooked(True, hook), expected)
    assert calls() > 0


@pytest.mark.parametrize("make", [lambda: leaf(4), lambda: leaf(4)[1:], lambda: leaf(4).chunk(2)[0]])
@pytest.mark.parametrize("hooked", [False, True])
def test_leaves_keep_stocks_error(make, hooked):
    relu, x = nn.ReLU(inplace=True), make()
    before = x.detach().clone()
    if hooked:
        relu.register_full_backward_hook(lambda *_: None)
    with patch(), pytest.raises(RuntimeError, match=r"leaf Variable|is a view and is being modified"):
        relu(x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("add", [torch.add, torch.Tensor.add_])
@pytest.mark.parametrize("alpha", [1 + 0j, True])
def test_an_alpha_of_the_wrong_type_gets_stocks_error(add, alpha):
    with patch(), pytest.raises(RuntimeError, match="alpha"):
        add(leaf(2048).exp().relu(), leaf(2048), alpha=alpha)
