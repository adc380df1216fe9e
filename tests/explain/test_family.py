"""explain() on the in-place errors other than a plain version conflict."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import leaf
from support.cases import cases, load
from support.fixes import GIVES_CODE, has_code, run_edited, skip_unless_explain_compiles
from support.sparing import Reverse
from torch import nn

import safe_ops

pytestmark = pytest.mark.filterwarnings("ignore")

# For each case, its kind, and pieces of the line that the tensor came from, of the writing line and of the fix.
EXPECTED = {
    "dtensor_weight_stepped_by_foreach": (("silent", "version"), "x @ weight", "_foreach_add_", "Call this backward()"),
    "expanded_running_matrix_updated": ("overlap", ".expand(2, 3, 3)", ".lerp_(", "Put .clone() after the call"),
    "frozen_embeddings_leaf_then_image_rows": ("leaf", "requires_grad_()", "== 0] =", "`rows = rows.clone()`"),
    "jacobian_through_training_batchnorm": ("transform", "nn.BatchNorm1d(", "jacrev", "track_running_stats=False"),
    "no_grad_view_filled_with_learned_values": ("view", "share =", "x[i] =", "`x = x.clone()`"),
    "norm_backward_reuses_shared_gradient": ("gradient", "h + Scale.apply", "grad.mul_(", "out of place"),
    "position_table_cached_in_inference_mode": ("inference", "self.table =", "* self.table", "torch.no_grad()"),
    "selective_checkpoint_cached_product_added_to": ("cached", "self.base(x)", "out +=", "`out = out + "),
    "sharded_layer_view_output_added_to": ("dropped_hook", "self.mix(", "out += x", "`out = out + x`"),
}


@pytest.fixture(autouse=True)
def _no_process_group_is_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def explained(program, *args):
    with contextlib.suppress(RuntimeError), safe_ops.explain(quiet=True) as report:
        program(*args)
    return report


def is_right(program):
    """Whether it gives what its rewrite gives."""
    results = []
    try:
        for rewritten in (False, True):
            torch.manual_seed(0)
            results.append(program(rewritten))
        torch.testing.assert_close(*results)
    except (RuntimeError, AssertionError):
        return False
    return True


def check(program, kind, source, writing, fix):
    """The rewrite follows the fix that is named. A fix that is given as code is also applied as it stands."""
    with safe_ops.explain(quiet=True) as report:
        program(True)
    assert not report, str(report)
    (conflict,) = report = explained(program, False)
    assert conflict.kind in kind and not conflict.handled, str(report)
    assert source in conflict.saved.source and writing in conflict.written.source, str(report)
    assert conflict.cause.split(". ")[0][:40] in str(report), str(report)
    assert fix in conflict.fix or not GIVES_CODE, str(report)
    if has_code(conflict):
        file = Path(program.__code__.co_filename)
        assert is_right(lambda by_hand: program(True) if by_hand else run_edited(file, report, program.__name__, False))
    assert not is_right(program)
    with safe_ops.patch(parameters="raise"):
        assert ("patch()" in conflict.fix) == is_right(program), str(report)


@cases("diagnose")
def test_a_case(path):
    check(load(path).run, *EXPECTED[path.stem])


def parameter_clamped(rewritten):
    layer = nn.Linear(2, 2)
    with torch.no_grad() if rewritten else contextlib.nullcontext():
        layer.weight.clamp_(0, 1)


def leaf_into_inplace_layer(rewritten):
    x = torch.ones(2, requires_grad=True)
    return nn.Sequential(nn.ReLU(not rewritten))(x)


def chunk_scaled(rewritten):
    x = leaf(4)
    first, _ = (x * 1).chunk(2)
    if rewritten:
        first = first * 2
    else:
        first *= 2
    return torch.autograd.grad(first.sum(), x)


def chunk_used_after_its_base(rewritten):
    y = leaf(4) * 1
    first = y.chunk(2)[0]
    first = first.clone() if rewritten else first
    y.mul_(2)
    first.sin()


def reversed_then_activated(rewritten):
    x = leaf(4)
    y = Reverse.apply(x * 1)
    return torch.autograd.grad((y.relu() if rewritten else y.relu_()).sum(), x)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


def leaf_dirtied_by_a_function(rewritten):
    x = torch.ones(2, requires_grad=True)
    Doubled.apply(x.clone() if rewritten else x)


def inference_buffer_updated(rewritten):
    with torch.no_grad() if rewritten else torch.inference_mode():
        total = torch.zeros(2)
    total += 1


def shifted_onto_itself(rewritten):
    queue = torch.arange(5.0)
    queue[1:] = queue[:-1].clone() if rewritten else queue[:-1]


def written_through_out(rewritten):
    result = torch.empty(2).double()
    torch.mul(leaf(2), 2) if rewritten else torch.mul(leaf(2), 2, out=result)


def filled_under_vmap(rewritten):
    def function(row):
        total = row.new_zeros(3) if rewritten else torch.zeros(3)
        total += row
        return total

    return torch.vmap(function)(torch.ones(2, 3))


def overwritten_inside_grad(rewritten):
    def function(x):
        y = x.sigmoid()
        y = y.add(1) if rewritten else y.add_(1)
        return y.sum()

    return torch.func.grad(function)(torch.ones(3))


def sparse_scaled(rewritten):
    x, graph = leaf(2, 2), torch.eye(2).double().to_sparse()
    loss = torch.sparse.mm(graph, x).sum()
    graph.mul(2) if rewritten else graph.mul_(2)
    return torch.autograd.grad(loss, x)


def sparse_values_scaled(rewritten):
    x, values = leaf(2, 2), torch.ones(2).double()
    loss = torch.sparse.mm(torch.sparse_coo_tensor([[0, 1], [0, 1]], values), x).sum()
    (values.clone() if rewritten else values).mul_(2)
    return torch.autograd.grad(loss, x)


def hooked_view_activated(rewritten):
    y, seen = (leaf(2, 2) * 1).flatten(), []
    y.register_hook(seen.append)
    (y[1:].relu() if rewritten else y[1:].relu_()).sum().backward()
    return seen


def shared_gradient_scaled_by_a_hook(rewritten):
    x = leaf(3)
    a, b = x.sin(), x.cos()
    b.register_hook(lambda gradient: gradient * 2 if rewritten else gradient.mul_(2))
    return torch.autograd.grad((a + b).square().sum(), x)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, reuse):
        ctx.reuse = reuse
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient if ctx.reuse else gradient.clone()
        gradient.numpy()[...] *= 2
        return gradient, None


def shared_gradient_scaled_by_a_kernel(rewritten):
    x = leaf(3)
    h = x.sin()
    return torch.autograd.grad((h + Kernel.apply(h, not rewritten)).square().sum(), x)


def expanded_gradient_scaled(rewritten):
    y = leaf(3).sin()
    y.register_hook(lambda gradient: gradient * 2 if rewritten else gradient.mul_(2))
    y.sum().backward()


def view_detached(rewritten):
    row = (leaf(2, 2) * 1)[0]
    row.detach() if rewritten else row.detach_()


def counts_averaged(rewritten):
    counts = torch.arange(3)
    counts.div(2) if rewritten else counts.div_(2)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


def unused_output_overwritten(rewritten, wrap=compiled):
    def function(x):
        score = x.sigmoid()
        score = score.mul(2) if rewritten else score.mul_(2)
        return x.sin(), score

    x = leaf(3)
    return torch.autograd.grad(wrap(function)(x)[0].sum(), x)


def input_overwritten_after_a_graph(rewritten, wrap=compiled):
    x = leaf(64)
    h = x * 1
    y = wrap(lambda h: (h + 1).sin().exp())(h)
    h = h.add(y) if rewritten else h.add_(y)
    return torch.autograd.grad(h.sum(), x)


PROGRAMS = {
    parameter_clamped: ("leaf", "nn.Linear(2, 2)", "clamp_", "torch.no_grad()"),
    leaf_into_inplace_layer: ("leaf", "x = torch.ones", "nn.ReLU", "inplace=False on Sequential.0 (ReLU)"),
    chunk_scaled: ("view", ".chunk(2)", "first *= 2", "`first = first * 2`"),
    chunk_used_after_its_base: ("view", ".chunk(2)", "y.mul_(2)", "clone() it before the write"),
    reversed_then_activated: ("view", "view_as", "relu_()", "`y = y.clone()`"),
    leaf_dirtied_by_a_function: ("leaf", "x = torch.ones", "Doubled.apply", "clone()"),
    inference_buffer_updated: ("inference", "torch.zeros(2)", "total += 1", "torch.no_grad()"),
    shifted_onto_itself: ("overlap", "arange", "queue[1:] =", "else queue[:-1].clone()`"),
    written_through_out: ("refused", "torch.empty", "out=result", "else torch.mul(leaf(2), 2)`"),
    filled_under_vmap: ("transform", "torch.zeros(3)", "total += row", "new_zeros()"),
    overwritten_inside_grad: ("transform", "sigmoid", "add_(1)", "else y.add(1)`"),
    sparse_scaled: ("version", "sparse.mm", "mul_(2)", "mm(graph.clone(), x)"),
    sparse_values_scaled: (("silent", "version"), "sparse.mm", "mul_(2)", "clone()"),
    hooked_view_activated: ("dropped_hook", "register_hook", "relu_()", "`y = y.clone()`"),
    shared_gradient_scaled_by_a_hook: ("gradient", "a + b", "gradient.mul_", "out of place"),
    shared_gradient_scaled_by_a_kernel: ("gradient", "h + Kernel", "def backward", "clone()"),
    expanded_gradient_scaled: ("overlap", "", "gradient.mul_", "out of place"),
    counts_averaged: ("refused", "arange", "div_(2)", "div() in place of div_()"),
    view_detached: ("refused", "row =", "detach_()", "out of place"),
    unused_output_overwritten: ("compiled", "x.sigmoid()", "mul_(2)", "mul() in place of mul_()"),
    input_overwritten_after_a_graph: ("compiled", "y = wrap(", "add_(y)", "else h.add(y)`"),
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program(program):
    if PROGRAMS[program][0] == "compiled":
        skip_unless_explain_compiles()
    check(program, *PROGRAMS[program])


@pytest.mark.parametrize("program", [unused_output_overwritten, input_overwritten_after_a_graph])
def test_what_only_compilation_meets_is_no_conflict_otherwise(program):
    for wrap in (lambda function: function), lambda function: torch.compile(function, backend="eager"):
        torch.compiler.reset()
        with safe_ops.explain(quiet=True) as report:
            program(False, wrap)
        assert not report and report.checked


def test_an_eager_conflict_in_compiled_code_has_its_own_lines_and_is_listed_once():
    skip_unless_explain_compiles()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.relu = nn.ReLU(True)

        def forward(self, x):
            y = x.tanh()
            return self.relu(y)

    (conflict,) = explained(lambda: compiled(Net())(leaf(3)).sum().backward())
    assert (conflict.kind, conflict.saved.source) == ("version", "y = x.tanh()")
    assert "inplace=False on relu (ReLU)" in conflict.fix


def test_an_error_is_reported_once_and_still_raised_however_it_is_wrapped():
    with pytest.raises(SystemExit), safe_ops.explain(quiet=True) as outer, safe_ops.explain(quiet=True) as inner:
        try:
            leaf_dirtied_by_a_function(False)
        except RuntimeError:
            raise SystemExit(1) from None
    assert [(c.kind, c.count) for c in (*outer, *inner)] == [("leaf", 1), ("leaf", 1)]
    assert not explained(lambda: torch.ones(2) + torch.ones(3))
    assert not explained(nn.BCEWithLogitsLoss(), leaf(3), torch.ones(3, dtype=torch.long))


def test_a_tensor_from_before_the_block_is_named_by_its_module():
    model = nn.Module()
    model.register_buffer("running", torch.zeros(1).expand(2))
    model.forward = lambda: model.running.add_(1)
    assert "Module.running" in str(explained(model))
