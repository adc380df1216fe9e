"""The barrier leaves a storage as it found it. Before torch 2.13 it dresses the storage as a copy-on-write one."""

import io
import threading

import pytest
import torch
from support import assert_same, growth, held_bytes, leaf, native

import safe_ops

SIZE = 1 << 16


def is_dressed(tensor):
    return torch._C._is_cow_tensor(tensor)


def test_a_write_keeps_the_address_and_costs_one_copy():
    x = leaf(SIZE)
    y = x.clone()
    address = y.data_ptr()
    with safe_ops.guard(), growth(native.bytes_copied) as copied:
        z = y.sin()
        assert copied() == 0
        y.detach().zero_().add_(1)
    assert (y.data_ptr(), copied()) == (address, y.nbytes)
    assert_same(torch.autograd.grad(z.sum(), x)[0], x.detach().cos())


def test_a_raw_pointer_sets_it_off_too():
    y = leaf(SIZE).clone()
    with safe_ops.guard(), growth(native.bytes_copied) as copied:
        _saver = y.sin()
        assert y.data_ptr() == y.data_ptr() and copied() == y.nbytes


def test_nothing_is_left_on_a_parameter_once_the_graph_has_gone():
    layer = torch.nn.Linear(64, 64)
    with safe_ops.patch():
        layer(leaf(512, 64, dtype=torch.float32)).sum().backward()
    assert not is_dressed(layer.weight)
    assert layer.weight.untyped_storage().resize_(4).nbytes() == 4


def test_a_tagged_tensor_is_freed_at_once():
    x = leaf(SIZE)
    with safe_ops.patch(), growth(lambda: native.recipe_counts()["made"]) as made:
        assert held_bytes(lambda: x.neg().numel()) < 1024
    assert made() == 1


def test_memory_that_a_resize_gives_up_is_freed_while_the_graph_lives():
    """As FSDP frees each layer's weights after its forward pass."""
    x = leaf(SIZE)

    def step():
        outputs = []
        for _ in range(200):
            weight = torch.ones_like(x)
            outputs.append((x * weight).sum())
            weight.untyped_storage().resize_(0)
        return outputs

    with safe_ops.guard():
        assert held_bytes(step) < 2 * x.nbytes


def loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


OWNERS = {
    "loaded": loaded,
    "shared": torch.Tensor.share_memory_,
    "numpy": lambda t: torch.from_numpy(t.numpy()),
    "lazy": torch._lazy_clone,
}


WRITES = {
    "in_place": torch.Tensor.zero_,
    "with_a_rule": lambda t: t.mul_(3),
    "out": lambda t: torch.neg(t, out=t),
    "foreach": lambda t: torch._foreach_neg_([t]),
    "ours": safe_ops.functional.relu_,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("kind", OWNERS)
def test_memory_with_another_owner_stays_what_it_is(kind, write):
    original = torch.randn(SIZE, dtype=torch.float64)
    data = OWNERS[kind](original)
    x, expected = leaf(SIZE), original.clone()
    with safe_ops.guard(), growth(native.bytes_copied) as copied:
        y = x * data
    assert copied() == (data.nbytes if kind == "lazy" else 0)
    assert (data.is_shared(), is_dressed(data)) == (kind == "shared", kind == "lazy")
    write(data)
    assert_same(torch.autograd.grad(y.sum(), x)[0], expected)
    assert_same(original, expected if kind in ("lazy", "loaded") else data)


def test_a_storage_that_borrows_the_allocator_gets_memory_of_its_own():
    y = leaf(SIZE).clone()
    with safe_ops.guard():
        _saver, other = y.sin(), y.untyped_storage().new()
        assert other.resize_(y.nbytes).data_ptr() != y.data_ptr()


def test_threads_that_write_parts_of_one_saved_tensor():
    x, start = leaf(4, SIZE), threading.Barrier(4)

    def write(part):
        start.wait()
        part.zero_()

    for _ in range(50):
        y = x.clone()
        with safe_ops.guard():
            z = y.sin()
        threads = [threading.Thread(target=write, args=(part,)) for part in y.detach()]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
        assert not y.any()
        assert_same(torch.autograd.grad(z.sum(), x)[0], x.detach().cos())
