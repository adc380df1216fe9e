"""Copies, pickles and replicas of models."""

import copy
import functools
import gc
import inspect
import io
import pickle
import pickletools
import weakref

import pytest
import torch
from support import node_names
from support.ways import Net, assert_agree, build, images, on_kernels, randomized, step
from torch.nn.utils.parametrizations import weight_norm

import safe_ops
from safe_ops._convert.forward import converted_forward

FUSED = "SafeBatchNormAddReluBackward"


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


DEEP = {"deepcopy": copy.deepcopy, "pickle": lambda model: pickle.loads(pickle.dumps(model)), "save": saved_and_loaded}
each_copy = pytest.mark.parametrize("duplicate", [copy.copy, *DEEP.values()], ids=["copy", *DEEP])


class Scaled(Net):
    scale = 1

    def forward(self, x):
        return super().forward(x) * self.scale


@each_copy
@pytest.mark.parametrize("way", ["modules", "converted", "patched"])
def test_a_copy_runs_on_its_own_attributes_and_outlives_the_original(duplicate, way):
    original, stock = build(way, Scaled), build("stock", Scaled)
    with on_kernels(way):
        twin, alive = duplicate(duplicate(original)), weakref.ref(original)
        twin.scale = stock.scale = 3
        del original
        actual = step(twin, images())
        assert way == "modules" or FUSED in node_names(twin(images()))
    assert alive() is None
    assert_agree(actual, step(stock, images()))


@pytest.mark.parametrize("duplicate", DEEP.values(), ids=DEEP)
@pytest.mark.parametrize("level", [False, "more"])
def test_a_deep_copy_shares_nothing_and_keeps_the_options(duplicate, level):
    original = safe_ops.convert(build("stock"), recompute=level, parameters="raise")
    twin = duplicate(original)
    step(twin, images())
    assert_agree(original.state_dict(), build("stock").state_dict())
    assert all(parameter.grad is None for parameter in original.parameters())
    assert converted_forward(twin).settings == converted_forward(original).settings


def doubled(module, x):
    return 2 * type(module).forward(module, x)


@pytest.mark.parametrize("duplicate", DEEP.values(), ids=DEEP)
@pytest.mark.parametrize("replaced", ["before", "after"])
def test_a_forward_replaced_on_the_instance_is_copied_too(duplicate, replaced):
    model = build("stock" if replaced == "before" else "converted")
    model.forward = functools.partial(doubled, model)
    twin = duplicate(safe_ops.convert(model) if replaced == "before" else model)
    stock = build("stock")
    assert_agree(step(twin, images()), step(stock, images(), functools.partial(doubled, stock)))
    assert model.stem[1].num_batches_tracked == 0


def test_a_parametrized_model_is_copied():
    def make():
        model = build("stock")
        weight_norm(model.stem[0])
        return model

    original = safe_ops.convert(make())
    twin = copy.deepcopy(original)
    del original
    assert_agree(step(twin, images()), step(make(), images()))


def test_a_model_is_freed_without_a_collection():
    gc.disable()
    try:
        model = copy.deepcopy(build("converted"))
        step(model, images())
        alive, forward = weakref.ref(model), model.forward
        del model
        assert alive() is None
    finally:
        gc.enable()
    with pytest.raises(ReferenceError, match="outlived the model"):
        forward(images())


def our_names(model):
    found = pickletools.genops(pickle.dumps(model, protocol=2))
    return {name for opcode, name, _ in found if opcode.name == "GLOBAL" and name.startswith("safe_ops")}


def test_what_a_pickle_names():
    """Old pickles must keep loading, so none of these names may change."""
    classes = ["BatchNorm2d", "Hardswish", "LeakyReLU", "ReLU", "ReLU6", "SiLU"]
    assert our_names(build("modules")) == {f"safe_ops.nn {name}" for name in classes}
    assert our_names(build("converted")) == {"safe_ops._forward restore"}
    holder = safe_ops.convert(torch.nn.ModuleList([torch.nn.ReLU()]))
    assert our_names(holder) == {"safe_ops._forward restore_leaves"}
    fused = safe_ops.nn.SyncBatchNorm.convert_sync_batchnorm(safe_ops.nn.BatchNormAct(3))
    assert our_names(fused) == {"safe_ops.nn SyncBatchNormAct"}


def with_leaves(kind):
    leaves = [torch.nn.SiLU(), pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(3), torch.nn.BatchNorm2d(3)]
    return torch.nn.Sequential(*leaves) if kind == "enclosed" else torch.nn.ModuleList([torch.nn.ModuleList(leaves)])


@pytest.mark.parametrize("kind", ["enclosed", "bare"])
def test_a_leaf_that_another_model_shares_pickles_as_stock(kind):
    model = with_leaves(kind)
    other = torch.nn.Sequential(*(module for module in model.modules() if not list(module.children())))
    before = pickle.dumps(other)
    safe_ops.convert(model)
    assert pickle.dumps(other) == before


@pytest.mark.parametrize("duplicate", DEEP.values(), ids=DEEP)
@pytest.mark.parametrize("kind", ["enclosed", "bare"])
def test_the_leaves_of_a_copied_model_stay_converted(kind, duplicate):
    def wrapped(model):
        return [(forward := converted_forward(module)) and forward.settings for module in model.modules()]

    model = safe_ops.convert(with_leaves(kind), recompute=False)
    twin = duplicate(duplicate(model))
    assert wrapped(twin) == wrapped(model) and any(wrapped(twin)[1:])
    assert b"safe_ops" not in pickle.dumps(safe_ops.revert(twin))


def test_the_first_releases_pickled_forward_still_loads():
    class Recorded:
        def __reduce__(self):
            return safe_ops._forward.restore, (model, True, "warn", None)

    model = build("stock")
    model.forward = Recorded()
    assert FUSED in node_names(pickle.loads(pickle.dumps(model))(images()))


@pytest.mark.parametrize("way", ["modules", "converted"])
def test_a_reverted_model_is_stock_to_the_last_attribute(way):
    model, stock = safe_ops.revert(copy.deepcopy(build(way))), build("stock")
    assert b"safe_ops" not in pickle.dumps(model)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_forward_keeps_its_signature_and_source():
    model, stock = build("converted"), build("stock")
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert inspect.getsource(model.forward) == inspect.getsource(stock.forward)


@pytest.mark.parametrize("way", ["modules", "converted", "patched"])
def test_data_parallels_replicas_use_their_own_parameters(way, monkeypatch):
    """Without GPUs, copies stand in for the broadcast."""

    def broadcast(tensors, devices, detach=False):
        return [[tensor.detach().clone() if detach else tensor * 2 for tensor in tensors] for _ in devices]

    replicate = torch.nn.parallel.replicate
    monkeypatch.setitem(replicate.__globals__, "_broadcast_coalesced_reshape", broadcast)
    results = []
    for each in ("stock", way):
        model = build(each)
        with on_kernels(each):
            replicas = replicate(model, [0, 1])
            results.append(step(model, images(), lambda x, replicas=replicas: replicas[0](x) + replicas[1](x * x)))
            assert each in ("stock", "modules") or FUSED in node_names(replicas[1](images()))
    assert_agree(results[1], results[0])
    assert results[1]["state.stem.1.num_batches_tracked"] == 0


def test_a_slice_of_a_converted_sequential():
    def make():
        return randomized(torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.ReLU(), torch.nn.BatchNorm2d(3)))

    assert_agree(step(safe_ops.convert(make())[:2], images()), step(make()[:2], images()))
