"""SyncBatchNorm with no process group, and converting to it and back."""

import pickle

import pytest
import torch
from support.ways import assert_agree, build, images, on_kernels, randomized, step

import safe_ops
from safe_ops import nn

synchronize = nn.SyncBatchNorm.convert_sync_batchnorm


def test_with_no_group_it_is_batch_norm():
    model, stock = synchronize(build("stock")), build("stock")
    for training in (True, False):
        with on_kernels("modules"):
            assert_agree(step(model.train(training), images()), step(stock.train(training), images()))


@pytest.mark.parametrize(("shape", "message"), [((3,), "at least 2D input"), ((2, 0), "channels should be non-zero")])
def test_bad_shapes(shape, message):
    for library in (torch.nn, nn):
        with pytest.raises(ValueError, match=message):
            library.SyncBatchNorm(3)(torch.ones(shape))


def test_layers_keep_their_state_hooks_and_mode():
    model, group, calls = build("stock").eval(), object(), []
    parameters, norm = list(model.parameters()), model.stem[1]
    norm.register_forward_hook(lambda *_: calls.append(1))
    assert synchronize(model, group) is model
    model(images())
    assert (type(model.stem[1]), norm.process_group, norm.training, calls) == (nn.SyncBatchNorm, group, False, [1])
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))


def test_convert_and_revert_swap_it():
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(build("stock"))
    assert type(safe_ops.convert(model).stem[1]) is nn.SyncBatchNorm
    assert type(safe_ops.revert(model).stem[1]) is torch.nn.SyncBatchNorm
    assert_agree(step(model, images()), step(build("stock"), images()))


def test_revert_gives_timms_class_and_keeps_its_activation():
    layers = pytest.importorskip("timm.layers")
    model, stock = (randomized(torch.nn.Sequential(layers.BatchNormAct2d(3))) for _ in range(2))
    safe_ops.revert(synchronize(safe_ops.convert(model)))
    assert type(model[0]) is layers.SyncBatchNormAct
    assert_agree(step(model, images()), step(stock, images()))


class Doubling(torch.nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def parametrized():
    return torch.nn.utils.parametrize.register_parametrization(torch.nn.BatchNorm2d(3), "weight", torch.nn.Softplus())


@pytest.mark.parametrize("make", [lambda: Doubling(3), parametrized, torch.nn.LazyBatchNorm2d])
def test_a_layer_that_would_lose_something_is_refused(make):
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), make())
    with pytest.raises(TypeError, match=r"cannot synchronize 1 \("):
        synchronize(model)
    assert type(model[0]) is torch.nn.BatchNorm2d


def test_subclasses_that_lose_nothing():
    class Preset(torch.nn.BatchNorm2d):
        def __init__(self):
            super().__init__(3, eps=1e-3)

    class Mine(nn.SyncBatchNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    model = synchronize(torch.nn.Sequential(Preset(), Mine(3)))
    assert ([type(layer) for layer in model], model[0].eps) == ([nn.SyncBatchNorm, Mine], 1e-3)


@pytest.fixture(params=["torch", "timm"])
def converter(request):
    library = torch.nn.SyncBatchNorm if request.param == "torch" else pytest.importorskip("timm.layers")
    return library.convert_sync_batchnorm


def norms_of(model):
    return [layer for layer in model.modules() if hasattr(layer, "running_mean")]


@pytest.mark.parametrize("way", ["modules", "converted"])
def test_other_converters_leave_the_norms_ours(converter, way):
    model, group = build(way), object()
    with on_kernels(way):
        assert converter(model, group) is model
        assert_agree(step(model, images()), step(build("stock"), images()))
    assert [(type(norm), norm.process_group) for norm in norms_of(model)] == [(nn.SyncBatchNorm, group)] * 3


def test_other_converters_are_heard_below_a_container_and_in_a_copy(converter):
    model = torch.nn.Sequential(torch.nn.ModuleDict({"norms": torch.nn.ModuleList([torch.nn.BatchNorm2d(3)])}))
    model = converter(pickle.loads(pickle.dumps(safe_ops.convert(model))))
    assert type(model[0]["norms"][0]) is nn.SyncBatchNorm


def test_other_models_and_layers_that_the_user_assigns_stay_torchs(converter):
    converted, fused = build("converted"), torch.nn.Sequential(nn.BatchNormAct(3))
    with safe_ops.patch():
        converted.stem[1], fused[0] = torch.nn.SyncBatchNorm(4), torch.nn.SyncBatchNorm(3)
    with safe_ops.patch():
        others = [*norms_of(converter(build("stock"))), *norms_of(converter(safe_ops.revert(build("converted"))))]
    assert {type(norm) for norm in (converted.stem[1], fused[0], *others)} == {torch.nn.SyncBatchNorm}


def test_timms_converter_leaves_its_layer_fused():
    layers = pytest.importorskip("timm.layers")
    model, stock = (randomized(torch.nn.Sequential(layers.BatchNormAct2d(3))) for _ in range(2))
    layers.convert_sync_batchnorm(safe_ops.convert(model))
    assert type(model[0]) is nn.TimmSyncBatchNormAct
    assert_agree(step(model, images()), step(stock, images()))
    assert model(images()).grad_fn.name() == "SafeBatchNormReluBackward"


ACTIVATED = {
    "plain": lambda: nn.BatchNormAct(3, activation="leaky_relu", negative_slope=0.3),
    "stateless": lambda: nn.BatchNormAct(3, affine=False, track_running_stats=False),
    "synchronized": lambda: synchronize(nn.BatchNormAct(3, activation="silu")),
    "timm": lambda: synchronize(pytest.importorskip("timm.layers").BatchNormAct2d(3)),
}


@pytest.mark.parametrize("make", ACTIVATED.values(), ids=ACTIVATED)
def test_other_converters_keep_an_activation(converter, make):
    (model, before), group = (randomized(torch.nn.Sequential(make())) for _ in range(2)), object()
    converter(model, group)
    assert isinstance(model[0], nn.SyncBatchNorm) and model[0].process_group is group
    assert_agree(step(model, images()), step(before, images()))


@pytest.mark.parametrize("make", ACTIVATED.values(), ids=ACTIVATED)
def test_other_converters_raise_where_no_parent_could_keep_an_activation(converter, make):
    norm = torch.nn.BatchNorm2d(3)
    norm.inner = make()
    for model in (make(), torch.nn.Sequential(norm)):
        with pytest.raises(TypeError, match="'s convert_sync_batchnorm would drop the activation"):
            converter(model)


def test_other_converters_raise_for_an_activated_subclass_with_its_own_forward(converter):
    class Mine(nn.BatchNormAct):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match="cannot synchronize"):
        converter(torch.nn.Sequential(Mine(3)))
