"""A write through DLPack, which nothing sees, never reaches a rebuilt tensor."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, consume, growth, held_bytes, leaf, native

import safe_ops

INGREDIENTS = {
    "input": lambda: torch.randn(32, 32, dtype=torch.float64),
    "view_of_an_input": lambda: torch.randn(1024, dtype=torch.float64).view(32, 32),
    "activation": lambda: leaf(32, 32).cumsum(0),
    "view_of_an_activation": lambda: leaf(1024).cumsum(0).view(32, 32),
    "parameter": lambda: torch.nn.Parameter(leaf(32, 32)),
}
BASE = torch.nn.Parameter(leaf(4, 32, 32))
OPS = {
    "self": lambda x: x.repeat(1, 4),
    "operand": lambda x: BASE + x,
    "in_a_list": lambda x: torch.cat([BASE.flatten(0, 1), x]),
    "by_way_of_a_view": lambda x: x[None].repeat(4, 1, 1),
}


def export(x):
    return torch.from_dlpack(x.detach() if x.requires_grad else x)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("ingredient", INGREDIENTS)
def test_with_no_export_it_is_rebuilt(ingredient, op):
    with safe_ops.patch():
        x = INGREDIENTS[ingredient]()
        y = OPS[op](x)
        # A second view of a tensor with no history looks like an export.
        assert_same(consume(y)(), (y.detach(), int((ingredient, op) != ("view_of_an_input", "by_way_of_a_view"))))


# The steps: export, op, save, another save, write, drop the alias.
@pytest.mark.parametrize("order", ["eowds", "eosaw", "oewds", "oesaw", "oseaw", "oseawda", "osewda"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("ingredient", INGREDIENTS)
def test_the_consumer_sees_what_it_read(ingredient, op, order):
    with safe_ops.patch():
        x = INGREDIENTS[ingredient]()
        for step in order:
            if step == "e":
                alias = export(x)
            elif step == "o":
                y = OPS[op](x)
                expected = y.detach().clone()
            elif step == "s":
                unpack = consume(y)
            elif step == "a":
                leaf(2).sin()
            elif step == "w":
                alias.fill_(3)
            else:
                del alias
    assert_same(unpack()[0], expected)


def test_our_norms_input_may_be_exported_after_it_was_kept():
    x = leaf(8, 4)
    expected = torch.autograd.grad(F.batch_norm(x, None, None, training=True).sin().sum(), x)
    with safe_ops.patch():
        hidden = x + 0
        y = F.batch_norm(hidden, None, None, training=True)
        alias = export(hidden)
        loss = y.sin().sum()
    alias.fill_(3)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize("ingredient", INGREDIENTS)
def test_an_export_that_has_ended_costs_no_lasting_copy(ingredient):
    with safe_ops.patch():
        x = INGREDIENTS[ingredient]()
        _unpack = consume(x.repeat(1, 4))
        assert held_bytes(lambda: (export(x).sum().item(), leaf(2).sin())) < x.nbytes / 8


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("aged", [True, False])
def test_a_state_dict_is_no_export_until_it_is_exported(aged, trained):
    layer, x = torch.nn.Linear(64, 64).requires_grad_(trained), torch.randn(2, 64, requires_grad=True)

    def rebuilds():
        with safe_ops.patch(), torch.autocast("cpu"):
            loss = layer(x).sum()
        with growth(native.rebuilds) as rebuilt:
            loss.backward()
        return rebuilt()

    for _ in range(2):
        state = layer.state_dict()
        if aged:
            gc.collect(1)
        assert rebuilds() == 1
    alias = torch.from_dlpack(state["weight"])
    assert rebuilds() == 0
    del alias
    assert rebuilds() == 1
