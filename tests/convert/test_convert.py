import contextlib
import copy
import gc
import inspect
import weakref

import pytest
import torch
import torch.utils.checkpoint
from support import assert_same, growth, leaf, native, node_names, state_and_gradients
from support.networks import Awkward, double_conv
from torch import nn

import safe_ops
from safe_ops import convert, revert, summary
from safe_ops._guard import scope


def small():
    return nn.Sequential(double_conv(3, 4), nn.Conv2d(4, 2, 1)).double()


def assert_same_step(converted, stock, x):
    results = []
    for model in (converted, stock):
        model.zero_grad()
        y = model(x)
        y.square().sum().backward()
        results.append((y, state_and_gradients(model)))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def test_the_model_keeps_its_identity():
    model = Awkward().double()
    stock, parameters, optimizer = copy.deepcopy(model), list(model.parameters()), torch.optim.SGD(model.parameters())
    assert convert(model) is model and type(model) is Awkward
    assert list(map(type, model.modules())) == list(map(type, stock.modules())) and repr(model) == repr(stock)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert model.state_dict()._metadata == stock.state_dict()._metadata
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert_same_step(model, stock, leaf(3, 4, 9))
    optimizer.step()
    assert not torch.equal(model.convs[0].weight, stock.convs[0].weight)


def test_fx_folds_a_converted_models_batch_norms():
    from torch.fx.experimental.optimization import fuse

    folded, expected = fuse(convert(small()).eval()), fuse(small().eval())
    assert folded.code == expected.code and not any(isinstance(m, nn.BatchNorm2d) for m in folded.modules())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_stock_layers_run_on_our_kernels_in_every_mode(mode, anywhere):
    model = convert(Awkward().eval())
    with mode(), torch.profiler.profile() as profile:
        model(torch.randn(3, 4, 9))
    names = {event.name for event in profile.events()}
    assert "safe_ops::batch_norm_act" in names and "aten::native_batch_norm" not in names


def test_an_in_place_first_layer_spares_an_op_outside_the_model(anywhere):
    x, model = leaf(5), convert(nn.Sequential(nn.ReLU(inplace=True)))
    for saver in (torch.tanh, torch.neg):
        y = saver(x)
        loss = y.sin().sum() + model(y).sum()
        expected = torch.autograd.grad(saver(x).sin().sum() + saver(x).relu().sum(), x)
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
    with growth(native.bytes_copied) as copied:
        model(x * 2)
    assert copied() == 0


def test_both_ways_through_data_dependent_control_flow(anywhere):
    device, counts = torch.empty(0).device, set()
    with torch.device("cpu"):  # a GPU draws other numbers, which might all go one way
        stock, inputs = Awkward().double().to(device), [leaf(3, 4, 9) for _ in range(12)]
    model = convert(copy.deepcopy(stock))
    for x in inputs:
        before = int(model.norms[2].num_batches_tracked)
        assert_same_step(model, stock, x.to(device))
        counts.add(int(model.norms[2].num_batches_tracked) - before)
    assert counts == {1, 2}


def test_converting_twice_and_reverting():
    stock = small()
    model = convert(convert(copy.deepcopy(stock)), recompute=False)
    assert_same_step(model, stock, leaf(2, 3, 5, 5))
    assert revert(model) is model
    assert [(type(m), set(vars(m))) for m in model.modules()] == [(type(m), set(vars(m))) for m in stock.modules()]
    with growth(native.kernel_calls) as calls:
        assert_same_step(model, stock, leaf(2, 3, 5, 5))
    assert calls() == 0


def test_a_sequential_fuses_its_forward_passes(anywhere):
    model = convert(small())
    with growth(native.kernel_calls) as calls:
        y = model(leaf(2, 3, 5, 5))
    assert calls() == node_names(y).count("SafeBatchNormReluBackward") == 2


def test_an_unedited_torchvision_block_reaches_our_residual_op():
    block = convert(pytest.importorskip("torchvision.models.resnet").BasicBlock(4, 4).double())
    with torch.profiler.profile() as profile:
        y = block(leaf(2, 4, 5, 5))
    assert [event.name for event in profile.events()].count("safe_ops::add_") == 1
    assert y.grad_fn.name() == "SafeBatchNormAddReluBackward"


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "tensor", "global"])
@pytest.mark.parametrize("target", ["0.1", "0.2"])
def test_hooks_see_stocks_values(target, kind, anywhere):
    stock, x, results = small(), leaf(2, 3, 5, 5), []
    for model in (convert(copy.deepcopy(stock)), stock):
        seen, module = [], model.get_submodule(target)

        def record(module, inputs, output=None, seen=seen):
            seen.append((inputs[0] if output is None else output).clone())
            if kind == "tensor":
                output.register_hook(seen.append)

        register = {
            "forward_pre": module.register_forward_pre_hook,
            "global": nn.modules.module.register_module_forward_hook,
        }
        with register.get(kind, module.register_forward_hook)(record):
            model(x).square().sum().backward()
        results.append(seen)
    assert results[0]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.eval(),
        lambda m: m[0][1].eval().requires_grad_(False),
        lambda m: m[0].requires_grad_(False),
        lambda m: m.to(memory_format=torch.channels_last),
        lambda m: m.float().double(),
        lambda m: m[0].__setitem__(2, nn.Tanh()),
        lambda m: m[0].__setitem__(1, nn.BatchNorm2d(4).double()),
        lambda m: m[0].__delitem__(2),
        lambda m: m.append(nn.ReLU(inplace=True)),
    ],
)
def test_edits_after_conversion(edit):
    stock = small()
    model = convert(copy.deepcopy(stock))
    edit(model), edit(stock)
    assert_same_step(model, stock, leaf(2, 3, 5, 5))


def test_a_hook_may_be_removed_before_a_checkpoint_replays():
    stock, x = small(), leaf(2, 3, 5, 5)
    model = convert(copy.deepcopy(stock))
    with model[0][2].register_forward_hook(lambda *_: None):
        y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    torch.testing.assert_close(*[torch.autograd.grad(out.square().sum(), x) for out in (y, stock(x))])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_summary_of_a_model_that_deepcopy_refuses(capsys):
    summary(nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)), nn.LazyBatchNorm1d()), torch.randn(4, 3))
    assert "x memory" in capsys.readouterr().out


class Shifted(nn.BatchNorm1d):
    def forward(self, input):
        return super().forward(input) - 1


def test_unknown_subclasses_are_left_alone():
    stock = nn.Sequential(nn.Linear(3, 3), Shifted(3), nn.ReLU()).double()
    model = convert(copy.deepcopy(stock))
    assert type(model[1]) is Shifted
    assert_same_step(model, stock, leaf(5, 3))


class Conflicted(nn.Linear):
    def forward(self, input):
        y = super().forward(input).sigmoid()
        y[:, 0] = 0
        return y


def test_the_guard_surrounds_forward_however_it_is_reached():
    root, holder, x = convert(Conflicted(3, 3)), convert(nn.ModuleDict({"a": Conflicted(3, 3)})), torch.ones(2, 3)
    for call in (root, root.forward, holder.a):
        call(x).sum().backward()
    assert root.weight.grad[0].tolist() == [0, 0, 0] and holder.a.weight.grad[1:].all()


def test_an_exception_in_forward_leaves_no_scope():
    with pytest.raises(RuntimeError, match="channels"):
        convert(small())(leaf(2, 9, 5, 5))
    assert leaf(2).relu().grad_fn.name() == "ReluBackward0"


def test_a_converted_model_is_freed_without_the_garbage_collector():
    model = convert(small())
    model(leaf(2, 3, 5, 5))
    gc.disable()
    try:
        reference = weakref.ref(model[0][0].weight)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_bad_arguments_change_nothing():
    with pytest.raises(TypeError, match="Module"):
        convert(small().state_dict())
    model = small()
    with pytest.raises(ValueError, match="parameters"):
        convert(model, parameters="no")
    assert type(model[0][1]) is nn.BatchNorm2d


def test_stock_and_converted_copies_converge_together():
    stock = nn.Sequential(nn.Conv1d(1, 4, 3), Awkward(), nn.Flatten(), nn.Linear(24, 3)).double()
    x = torch.randn(48, 1, 8, dtype=torch.float64)
    labels, curves = x[:, 0, :3].argmax(1), []
    for model in (convert(copy.deepcopy(stock)), stock):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.8), []
        for _ in range(60):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0][-1] < curves[0][0] / 10
    torch.testing.assert_close(*curves, rtol=1e-6, atol=0)


def test_summary_says_what_was_done_and_why(capsys):
    model = nn.Sequential(double_conv(3, 4), nn.Flatten(2), Shifted(4))
    model[0][4].register_forward_hook(lambda *_: None)
    summary(model)
    assert "not converted" in capsys.readouterr().out and type(model[0][1]) is nn.BatchNorm2d
    summary(convert(model))
    text = capsys.readouterr().out
    assert "2 x BatchNorm2d (0.1, 0.4)" in text and "1 x BatchNorm2d + ReLU (0.1)" in text
    assert "Shifted: an unknown subclass" in text and "so that hooks see the value between (0.4)" in text


@pytest.mark.parametrize("context", [contextlib.nullcontext, safe_ops.patch])
def test_summary_measures_without_changing_anything(capsys, context):
    model, x = convert(nn.Sequential(nn.ReLU(True), small(), nn.Dropout())), torch.randn(2, 3, 9, 9).double()
    before = copy.deepcopy((state_and_gradients(model), x)), torch.get_rng_state()
    with context():
        summary(model, x)
    assert "x memory" in capsys.readouterr().out
    assert_same(((state_and_gradients(model), x), torch.get_rng_state()), before)


@pytest.mark.parametrize("context", [contextlib.nullcontext, safe_ops.patch])
def test_summary_of_a_model_that_stock_cannot_train(capsys, context):
    with context():
        summary(Conflicted(3, 3), torch.ones(2, 3))
    text = capsys.readouterr().out
    assert "Stock PyTorch fails" in text and "peak memory" in text


class Facade(nn.Sequential):
    def train(self, trainer=None, **options):
        return "a training loop, on a new model"


class Frozen(nn.Sequential):
    def train(self, flag=True):
        return super().train(False)


@pytest.mark.filterwarnings("error")
def test_converting_the_front_of_a_trainer_warns():
    convert(Frozen(nn.ReLU()))
    with pytest.warns(UserWarning, match=r"Facade.train\(\) starts a trainer.*patch"):
        convert(Facade(nn.ReLU()))


each_entry = pytest.mark.parametrize("name", ["convert", "patch"])


def level_taken(name, value):
    class Probe(nn.Module):
        def forward(self):
            return scope.current().recompute

    if name == "convert":
        return convert(Probe(), recompute=value)()
    with safe_ops.patch(recompute=value):
        return Probe()()


@each_entry
@pytest.mark.parametrize("value", [0.3, 1.0, 0.0, 2, -1, 20 * 2**30, None, ["more"]], ids=str)
def test_a_value_that_is_no_level_warns_at_the_callers_line(name, value):
    with pytest.warns(UserWarning, match=f"True, False or 'more', but got .*taken as {bool(value)}") as caught:
        assert level_taken(name, value) is bool(value)
    assert [warning.filename for warning in caught] == [__file__]


@each_entry
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [True, False, "more", 0, 1, torch.tensor(True).numpy()[()]], ids=repr)
def test_a_level_or_a_flag_is_taken_in_silence(name, value):
    assert level_taken(name, value) == value
