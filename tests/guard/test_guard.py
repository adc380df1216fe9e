"""guard(), and each trap that a watched tensor has to avoid."""

import gc
import inspect
import threading
import warnings
import weakref

import pytest
import torch
from support import CONFLICT, CPU, assert_same, growth, held_bytes, leaf, native, needs_gpu
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import OverwrittenParameterWarning, guard
from safe_ops._tools import measure


def saving(data):
    """A loss that saves `data` under the guard, and a function that gives the values which backward sees."""
    x = torch.zeros(data.shape, dtype=data.dtype, device=data.device, requires_grad=True)
    with guard():
        y = x * data
    return lambda: torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)[0]


WRITES = {
    "whole": lambda t: t.mul_(3),
    "one_element": lambda t: t[1].__setitem__(2, 9),
    "another_view": lambda t: t.T[1:].zero_(),
    "out": lambda t: torch.add(t, 1, out=t),
    "foreach": lambda t: torch._foreach_add_([t], 1),
    "another_dtype": lambda t: t.view(torch.int32).add_(1 << 23),
    "twice": lambda t: t.add_(1).add_(1),
    "resize": lambda t: t.resize_(100).fill_(1),
    "set": lambda t: t.set_(torch.ones_like(t)).add_(1),
    "unsqueeze": lambda t: t.unsqueeze_(0),
    "transpose_twice": lambda t: t.t_().t_(),
    "reshape_another_view": lambda t: t[0].unsqueeze_(0),
    "reshape_then_write": lambda t: t.t_().zero_(),
    "empty_index": lambda t: t.index_add_(0, torch.zeros(0, dtype=torch.long), t.new_ones(0, 4)).add_(1),
    "inference_mode": torch.inference_mode()(lambda t: t.zero_()),
}


@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t.T, lambda t: t[1:, 1::2], lambda t: t[1].expand(2, 4)],
    ids=["all", "T", "part", "expanded"],
)
@pytest.mark.parametrize("write", WRITES)
def test_a_saved_tensor_survives(write, view, anywhere):
    data = torch.randn(3, 4)
    expected, seen = view(data).clone(), saving(view(data))
    WRITES[write](data)
    assert_same(seen(), expected)
    assert_same(seen(), expected)


@pytest.mark.cuda
@needs_gpu
def test_a_write_on_another_stream():
    data = torch.randn(1 << 22, device="cuda")
    expected, seen, stream = data.clone(), saving(data), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        data.zero_()
    assert_same(seen(), expected)


def test_conjugate_views_keep_their_flag():
    data = torch.randn(5, dtype=torch.complex64)
    expected, seen = data.clone(), saving(data.conj())
    data.zero_()
    assert_same(seen(), expected)


def test_numpy_and_shared_memory_stay_where_they_are():
    array = torch.randn(6).numpy().copy()
    for data in (torch.from_numpy(array), torch.randn(6).share_memory_()):
        expected, address, seen = data.clone(), data.data_ptr(), saving(data)
        data.fill_(2)
        assert_same(seen(), expected)
        assert data.data_ptr() == address
    assert (array == 2).all()


def test_nothing_is_copied_without_a_conflict():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8), torch.nn.ReLU(True))
    optimizer = torch.optim.Adam(model.parameters())
    with growth(native.bytes_copied) as copied, guard():
        for _ in range(3):
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()
    assert copied() == 0


def test_one_copy_serves_every_saver_and_spans_only_what_they_saved():
    data = torch.randn(1000, 4)
    expected = data.clone()
    views = [lambda t: t[:10], lambda t: t[5:10].T, lambda t: t[990:]] * 50
    savers = [saving(view(data)) for view in views]
    with growth(native.bytes_copied) as copied:
        data.zero_()
    assert copied() == 2 * data[:10].nbytes
    assert_same([seen() for seen in savers], [view(expected) for view in views])


def test_a_column_is_copied_without_its_gaps():
    data = torch.randn(50, 100)
    expected, seen = data[:, 3].clone(), saving(data[:, 3])
    with growth(native.bytes_copied) as copied:
        data.zero_()
    assert copied() == expected.nbytes
    assert_same(seen(), expected)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_recurrent_layers_take_no_more_memory(name):
    step = measure.training_step(getattr(torch.nn, name)(64, 64), torch.randn(30, 32, 64))
    step()
    assert measure.peak_memory(guard()(step), CPU) <= 1.04 * measure.peak_memory(step, CPU)


def test_each_version_keeps_its_own_values():
    data, savers = torch.zeros(3), []
    for _ in range(4):
        savers.append(saving(data))
        data += 1
    assert [seen()[0] for seen in savers] == [0, 1, 2, 3]


def test_a_write_that_bumps_no_version_shows_through_as_on_stock():
    data = torch.zeros(3)
    seen = saving(data)
    data.data.add_(1)
    data.numpy()[0] = 5
    assert seen().tolist() == [5, 1, 1]


def test_rebinding_data_keeps_the_forward_values():
    data = torch.zeros(3)
    seen = saving(data)
    data.data = torch.ones(3)
    assert seen().tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "layer", [lambda: torch.nn.Conv1d(2, 2, 1), lambda: torch.nn.Linear(2, 2)], ids=["conv", "linear"]
)
def test_weights_that_are_streamed_through_one_buffer(layer):
    layers, x = [layer() for _ in range(3)], torch.randn(2, 2, 2, requires_grad=True)
    expected, staging, h = torch.autograd.grad(torch.nn.Sequential(*layers)(x).sum(), x), layer().weight.data, x
    with guard():
        for each in layers:
            own, each.weight.data = each.weight.data, staging.copy_(each.weight.data)
            h = each(h)
            each.weight.data = own
    torch.testing.assert_close(torch.autograd.grad(h.sum(), x), expected)


def test_a_tensor_that_is_rebound_and_then_written():
    data = torch.zeros(3)
    seen = saving(data)
    data.data = torch.ones(3)
    data += 1
    assert seen().tolist() == [0, 0, 0]


def test_a_tensor_that_comes_back_in_other_memory_after_its_own_was_freed():
    data = torch.randn(3)
    expected, seen = data.clone(), saving(data)
    data.untyped_storage().resize_(0)
    data.data = expected.clone()
    assert_same(seen(), expected)


def test_an_alias_with_a_version_counter_of_its_own():
    a, b = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    with guard():
        y = torch.kron(a, b)
    b.zero_()
    assert (torch.autograd.grad(y.sum(), a)[0] == 4).all()


@pytest.mark.parametrize("call", [torch.Tensor._lazy_clone, lambda t: t.resize_(100).fill_(1)], ids=["lazy", "resize"])
def test_memory_may_be_taken_over_in_inference_mode(call):
    data = torch.randn(5)
    expected, seen = data.clone(), saving(data)
    with torch.inference_mode():
        _result = call(data)
    assert_same(seen(), expected)


def test_rrelu_fills_its_buffer_after_saving_it():
    x = -torch.rand(50).add(1).requires_grad_()
    with guard():
        y = torch.nn.functional.rrelu(x, training=True)
        total = y.sin().sum()
    torch.testing.assert_close(torch.autograd.grad(total, x)[0], (y.cos() * y / x).detach())


def test_a_mutable_pointer_that_only_reads_costs_no_lasting_copy():
    data = torch.randn(1 << 14)
    expected, seen = data.clone(), saving(data)
    assert held_bytes(lambda: (data.data_ptr(), saving(torch.ones(1)))) < 1024
    data.zero_()
    assert_same(seen(), expected)


def test_an_unseen_write_that_bumps_the_version_raises():
    data = torch.zeros(3)
    array = data.numpy()
    seen = saving(data)
    array[0] = 1
    torch.autograd.graph.increment_version(data)
    with pytest.raises(RuntimeError, match=CONFLICT):
        seen()
    data.add_(1)  # a copy taken now would hold the wrong values
    with pytest.raises(RuntimeError, match=CONFLICT):
        seen()


@pytest.mark.parametrize("size", [64, 1 << 24])  # the large one comes back at its old address, as zeros
def test_a_storage_that_is_freed_and_refilled(size):
    data = torch.randn(size)
    expected, seen = data.clone(), saving(data)
    data.untyped_storage().resize_(0)
    data.untyped_storage().resize_(expected.nbytes)
    data.data.copy_(expected)  # as FSDP does
    assert torch.equal(seen(), expected)
    seen = saving(data)
    data.untyped_storage().resize_(0)
    data.untyped_storage().resize_(expected.nbytes)
    data.copy_(expected)
    with pytest.raises(RuntimeError, match=CONFLICT):
        seen()
    seen = saving(data)
    data.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        seen()


def test_a_tensor_saved_while_its_storage_is_freed_raises():
    data = torch.randn(64)
    data.untyped_storage().resize_(0)
    with guard():
        pack, unpack = safe_ops._torch.top_hooks()
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        unpack(pack(data))


@pytest.mark.parametrize("clone_first", [False, True])
def test_copy_on_write_keeps_working(clone_first):
    data = torch.randn(5)
    expected = data.clone()
    lazy = data._lazy_clone() if clone_first else None
    seen = saving(data)
    lazy = lazy if clone_first else data._lazy_clone()
    saving(data)  # a watch that ends at once must not take copy-on-write's callback with it
    data.zero_()
    assert_same((seen(), lazy), (expected, expected))


def test_two_threads_that_write_at_once():
    for _ in range(30):
        data = torch.ones(2, 1 << 18)
        seen, barrier = saving(data), threading.Barrier(2)
        writers = [threading.Thread(target=lambda h=half, b=barrier: (b.wait(), h.zero_())) for half in data]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        assert (seen() == 1).all() and (data == 0).all()


def test_a_guard_belongs_to_its_thread():
    results = {}

    def train(name, context):
        x = leaf(4)
        with context:
            loss = x.sigmoid().mul_(2).sum()
        try:
            results[name] = torch.autograd.grad(loss, x)
        except RuntimeError:
            results[name] = None

    with guard():
        for arguments in [("guarded", guard()), ("bare", torch.enable_grad())]:
            thread = threading.Thread(target=train, args=arguments)
            thread.start()
            thread.join()
    assert results["guarded"] and results["bare"] is None


def test_a_replay_cannot_spoil_the_copy():
    x = leaf(6)
    with guard():
        loss = checkpoint(lambda t: t.mul_(2).sin(), x + 0, use_reentrant=False).sum()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], 2 * (2 * x.detach()).cos())


def test_a_conflict_inside_a_checkpoint():
    x = leaf(6)
    with guard():
        loss = checkpoint(lambda t: t.sigmoid().mul_(2).sin(), x, use_reentrant=False).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad((2 * x.sigmoid()).sin().sum(), x))


def test_a_checkpoint_that_would_replay_with_new_weights_raises():
    layer = torch.nn.Linear(3, 3)
    with guard():
        loss = checkpoint(lambda t: layer(t).sin(), leaf(2, 3, dtype=torch.float32), use_reentrant=False).sum()
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match=CONFLICT):
        loss.backward()


def test_sparse_tensors_get_the_version_check():
    x, sparse = leaf(3, 3), torch.eye(3, dtype=torch.float64).to_sparse()
    with guard():
        loss = torch.sparse.mm(sparse, x).sum()
    assert (torch.autograd.grad(loss, x, retain_graph=True)[0] == 1).all()
    sparse.mul_(2)
    with pytest.raises(RuntimeError, match=CONFLICT):
        loss.backward()


@pytest.mark.parametrize("ours_outside", [False, True])
@pytest.mark.parametrize("keep", [lambda t: t, torch.Tensor.detach, torch.clone], ids=["same", "detach", "clone"])
def test_other_hooks_still_run_and_are_protected(keep, ours_outside):
    x, packed = leaf(4), []
    theirs = saved_tensors_hooks(lambda t: packed.append(t.shape) or keep(t), lambda t: t)
    outer, inner = (guard(), theirs) if ours_outside else (theirs, guard())
    with outer, inner:
        y = x.exp()
    y.mul_(2).sum().backward()
    assert packed == [(4,)]
    torch.testing.assert_close(x.grad, 2 * x.detach().exp())


def test_hooks_that_keep_a_view_get_the_version_check():
    with guard(), saved_tensors_hooks(lambda t: t.view(-1), lambda t: t.view(2, 2)):
        y = leaf(2, 2).exp()
    with pytest.raises(RuntimeError, match=CONFLICT):
        y.mul_(2).sum().backward()


def test_scopes_and_other_hooks_may_end_in_any_order():
    ours = guard()
    with saved_tensors_hooks(torch.clone, torch.clone):
        ours.__enter__()
    x = leaf(3)
    x.exp().mul_(2).sum().backward()
    with saved_tensors_hooks(torch.neg, torch.neg):
        ours.__exit__(None, None, None)
        assert safe_ops._torch.top_hooks() == (torch.neg, torch.neg)


def test_it_nests_decorates_and_steps_aside_for_torch_func():
    @guard()
    def function(x):
        with guard():
            assert_same(torch.func.grad(torch.sum)(x.detach()), torch.ones_like(x))
        return x.exp().mul_(2)

    assert torch.autograd.gradcheck(function, leaf(3))
    assert torch.autograd.gradgradcheck(function, leaf(3))


def overwrite_a_weight(**options):
    layer, x = torch.nn.Linear(3, 1), torch.ones(2, 3, requires_grad=True)
    expected = layer.weight.detach().clone().expand(2, 3)
    with guard(**options):
        loss = layer(x).sum()
    layer.weight.grad = torch.ones(1, 3)
    torch.optim.SGD([layer.weight], lr=1).step()
    loss.backward()
    assert_same(x.grad, expected)


def test_an_overwritten_parameter_warns_once_with_its_line(monkeypatch):
    monkeypatch.setattr(safe_ops._guard.parameters, "_reported", set())
    with pytest.warns(OverwrittenParameterWarning, match=r"lr=1\)\.step\(\).*detach\(\)") as caught:
        overwrite_a_weight()
        overwrite_a_weight()
    source, first = inspect.getsourcelines(overwrite_a_weight)
    line = first + next(index for index, text in enumerate(source) if ".step()" in text)
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]


def test_the_other_parameter_policies(monkeypatch):
    monkeypatch.setattr(safe_ops._guard.parameters, "_reported", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        overwrite_a_weight(parameters="allow")
    with pytest.raises(RuntimeError, match=CONFLICT):
        overwrite_a_weight(parameters="raise")
    with guard(parameters="raise"), pytest.raises(RuntimeError, match=CONFLICT):
        overwrite_a_weight()
    with pytest.raises(ValueError, match="'warn', 'raise' or 'allow'"):
        guard(parameters="ignore")


@pytest.mark.parametrize("backward", [False, True])
def test_memory_stays_flat_over_1000_steps(backward):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(True), torch.nn.Tanh())
    x = torch.randn(16, 8)

    def steps(count):
        for _ in range(count):
            loss = model(x).mul_(2).sum()
            if backward:
                loss.backward()

    gc.disable()  # reference counts alone must free it all
    try:
        with safe_ops.patch(), growth(native.bytes_copied) as copied:
            steps(1)
            assert held_bytes(lambda: steps(1000)) == 0
    finally:
        gc.enable()
    assert copied() >= 1000 * x.nbytes


def test_backward_frees_the_tensor_and_its_copy():
    x = leaf(1 << 14)

    def step():
        with guard():
            y = x.exp()
        loss, reference = y.mul_(2).sum(), weakref.ref(y)
        del y
        torch.autograd.grad(loss, x)
        assert reference() is None
        return loss

    assert held_bytes(step) < 1024
