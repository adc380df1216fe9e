"""A saved tensor of which backward reads only the shape is not kept."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import CPU, ROOT, assert_same, channels_last, growth, held_bytes, leaf, native, recipe_events
from support.rules import at_rank, padded, places, weights

import safe_ops
from safe_ops._tools import measure

SHAPE = (2, 4, 16, 24)


def frozen(x, *shape):
    return weights(x, *shape).requires_grad_(False)


def zeros(x):
    return x.new_zeros(x.shape)


def order(x):
    return torch.arange(x.numel(), device=x.device).flip(0)


def pooled(pool, rank, *arguments, **options):
    return lambda x: pool(at_rank(x, rank), *arguments, **options)


def fractional(rank):
    def call(x):
        x = at_rank(x, rank)
        pool = getattr(F, f"fractional_max_pool{rank}d")
        return pool(x, (1, 2, 2)[-rank:], (1, 5, 7)[-rank:], _random_samples=x.new_full((2, x.shape[1], rank), 0.3))

    return call


CALLS = {
    "convolution": lambda x: F.conv2d(x, frozen(x, 6, 2, 3, 3), weights(x, 6), groups=2),
    "convolution transposed": lambda x: F.conv_transpose2d(x, frozen(x, 4, 2, 3, 3), stride=2),
    "convolution 1d": lambda x: F.conv1d(x.flatten(2), frozen(x, 4, 4, 3), dilation=2),
    "convolution 3d": lambda x: F.conv3d(at_rank(x, 3), frozen(x, 2, 2, 1, 3, 3)),
    "grid_sampler_2d": lambda x: F.grid_sample(x, frozen(x, 2, 3, 3, 2), align_corners=False),
    "grid_sampler_3d": lambda x: F.grid_sample(at_rank(x, 3), frozen(x, 2, 2, 3, 3, 3), align_corners=False),
    **{
        name.format(rank): pooled(getattr(F, function.format(rank)), rank, size)
        for name, function, size in [
            ("_adaptive_avg_pool{}d", "adaptive_avg_pool{}d", 5),
            ("adaptive_max_pool{}d", "adaptive_max_pool{}d", 2),
            ("avg_pool{}d", "avg_pool{}d", 2),
            ("max_pool{}d_with_indices", "max_pool{}d", 2),
        ]
        for rank in (2, 3)
    },
    **{f"fractional_max_pool{rank}d": fractional(rank) for rank in (2, 3)},
    **{f"reflection_pad{rank}d": padded("reflect", rank) for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": padded("replicate", rank) for rank in (1, 2, 3)},
    "cummax": lambda x: x.cummax(1)[0],
    "cummin": lambda x: x.cummin(1)[0],
    "gather": lambda x: x.gather(2, places(x, 2, 4, 3, 24)),
    "masked_select": lambda x: x.masked_select(places(x, 24) > 1),
    "nll_loss_forward": lambda x: F.nll_loss(x.flatten(1), places(x, 2)),
    "nll_loss2d_forward": lambda x: F.nll_loss(x.contiguous(), places(x, 2, 16, 24)),
    "take": lambda x: x.take(places(x, 9)),
    "index_add": lambda x: zeros(x).index_add(1, places(x, 4), x),
    "index_add in place": lambda x: zeros(x).index_add_(1, places(x, 4), x),
    "index_copy": lambda x: zeros(x).index_copy(1, places(x, 4), x),
    "index_copy in place": lambda x: zeros(x).index_copy_(1, places(x, 4), x),
    "put": lambda x: zeros(x).put(order(x), x),
    "_fft_r2c": lambda x: torch.view_as_real(torch.fft.rfft(x)),
}


def fresh(x):
    return torch.empty_like(x).copy_(x)


def test_every_row_has_a_call():
    rows = re.findall(r'^    \{"(\w+)"', (ROOT / "csrc/intercept/unread.cpp").read_text(), re.MULTILINE)
    assert set(rows) - {"cudnn_grid_sampler"} == {name.split()[0] for name in CALLS}


@pytest.mark.parametrize("name", CALLS)
def test_the_input_is_not_kept(name):
    x = leaf(*SHAPE)
    stock = held_bytes(lambda: CALLS[name](fresh(x)).sum() + 1)
    with safe_ops.patch():
        assert held_bytes(lambda: CALLS[name](fresh(x)).sum() + 1) <= stock - x.nbytes


@pytest.mark.parametrize("arrange", [torch.clone, channels_last], ids=["contiguous", "channels_last"])
@pytest.mark.parametrize("name", CALLS)
def test_two_derivatives_are_stocks_though_backward_gets_nan(name, arrange, anywhere):
    x = arrange(leaf(*SHAPE).detach()).requires_grad_()

    def derivatives():
        y = CALLS[name](fresh(x))
        for node in [y.grad_fn, *(child for child, _ in y.grad_fn.next_functions if child)]:
            node.register_prehook(lambda _: None)  # an observed node gets NaN, where another gets any bits at all
        first = torch.autograd.grad(y.sin().sum(), x, create_graph=not name.startswith("grid_sampler"))[0]
        return first, first.stride(), torch.autograd.grad(first.square().sum(), x) if first.requires_grad else ()

    expected = derivatives()
    with safe_ops.patch(), recipe_events() as events:
        torch.testing.assert_close(derivatives(), expected, rtol=1e-12, atol=1e-12)
    assert events()["not read"] > 0


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.conv2d(x, weights(x, 4, 4, 3, 3)),
        lambda x: F.grid_sample(x, weights(x, 2, 3, 3, 2), align_corners=False),
        lambda x: (lambda index: index.gather(0, index) * x.sum())(places(x, 4096)),
    ],
    ids=["trained weight", "trained grid", "one tensor twice"],
)
def test_an_argument_that_some_gradient_reads_is_kept(call):
    with safe_ops.patch(), recipe_events() as events:
        call(fresh(leaf(*SHAPE)))
    assert events()["not read"] == 0


def test_a_write_to_it_costs_no_copy():
    x = leaf(*SHAPE)
    with safe_ops.patch(), growth(native.bytes_copied) as copied:
        y = fresh(x)
        loss = F.avg_pool2d(y, 2).sum()
        y.zero_()
    assert_same((torch.autograd.grad(loss, x)[0], copied()), (torch.full_like(x, 0.25), 0))


def test_backward_makes_no_second_tensor_beside_one_that_is_alive():
    x = leaf(*SHAPE)

    def step():
        y = fresh(x)
        loss = y.take(places(x, 9)).sum()
        y.data_ptr()
        torch.autograd.grad(loss, y)

    stock = measure.peak_memory(step, CPU)
    with safe_ops.patch():
        assert measure.peak_memory(step, CPU) <= stock


def test_whoever_looks_at_it_gets_its_values_or_else_nan():
    with safe_ops.patch():
        y = fresh(leaf(*SHAPE))
        node = F.avg_pool2d(y, 2).grad_fn
    assert_same(node._saved_self, y)
    del y
    assert node._saved_self.shape == SHAPE and node._saved_self.isnan().all()


def test_passes_that_are_to_be_differentiated_keep_no_blanks():
    x = leaf(*SHAPE)
    weight = frozen(x, 1, 4, 1, 1)

    def rows():
        y = F.conv2d(fresh(x), weight).square()
        return [torch.autograd.grad(y[i].sum(), x, create_graph=True)[0].sum() for i in (0, 1)]

    stock = held_bytes(rows)
    with safe_ops.patch():
        assert held_bytes(rows) <= stock - x.nbytes


def test_a_frozen_network_keeps_its_masks_alone():
    layers = [m for _ in range(6) for m in (torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.ReLU(inplace=True))]
    model, x = safe_ops.convert(torch.nn.Sequential(*layers).requires_grad_(False)), torch.randn(2, 8, 32, 32)
    assert held_bytes(lambda: model(x.requires_grad_()).sum()) == 6 * (x.numel() // 8 + 4) + 4
