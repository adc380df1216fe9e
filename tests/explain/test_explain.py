"""explain(): what it finds, whom it blames and what it advises."""

import contextlib
import gc
import random
import threading
import weakref

import pytest
import torch
from support import CONFLICT, held_bytes, leaf
from support.cases import cases, load
from support.fixes import GIVES_CODE
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops

# For each case, what stock does, the op that saved, and pieces of the saving line, the writing line and the fix.
EXPECTED = {
    "batchnorm_eval_then_train_call": ("silent", "native_batch_norm", "m.eval()(", "m.train()(", "running statistics"),
    "ddp_buffer_sync_between_batchnorm_calls": ("version", "native_batch_norm", "critic(fake)", "old.copy_", "clone()"),
    "gather_then_inplace_relu_on_view": ("version", "gather", "objects.gather", "m.head(", "inplace=False"),
    "relu_then_dropout_inplace": ("version", "relu", "loss = m(", "loss = m(", "False on Sequential.2 (Dropout)"),
    "relu_then_masked_row_assign": ("version", "relu", "m.stem(", "points[rows] =", "points = points.clone()"),
    "relu_then_position_add": ("version", "relu", "m.stem(", "features += code", "features = features + code"),
    "shortcut_conv_then_inplace_relu": ("version", "convolution", "m.shortcut(x)", "m.branch(x)", "inplace=False"),
    "tanh_then_inplace_relu": ("version", "tanh", "loss = m(", "loss = m(", "False on Sequential.2 (ReLU)"),
    "backward_hook_then_inplace_relu": ("hook", "a full backward hook", "loss = m(", "loss = m(", "inplace=False"),
    "backward_hook_then_residual_add": ("hook", "a full backward hook", "m.norm(", "y += skip", "y = y + skip"),
    "bmm_operand_entry_zeroed": ("version", "bmm", "scores = torch.bmm", "values[:, 2, 1] = 0", "values.clone()"),
    "checkpoint_opens_with_inplace_leaky_relu": ("version", "checkpoint", "checkpoint(", "checkpoint(", "LeakyReLU"),
    "conv_input_then_residual_add": ("version", "convolution", "m.local(", "tokens += context", "tokens + context"),
    "discriminator_step_before_generator_backward": ("version", "addmm", "-m.disc(fake)", ".step()", "Call this"),
    "hidden_state_not_detached_across_steps": ("version", "addmm", "m(window, hidden)", ".step()", "hidden state"),
    "index_tensor_advanced_in_loop": ("version", "embedding", "m(position)", "position += 1", "position + 1"),
    "sigmoid_then_box_decode": ("version", "sigmoid", ".sigmoid()", "boxes[:, :2] =", "boxes = boxes.clone()"),
    "spectral_norm_vectors_updated_twice": ("version", "dot", "u.dot(", "out=left", "`left = F.normalize("),
    "stateful_rnn_state_copy": ("version", "addmm", "outputs, last =", "carried.copy_", "clone()"),
    "fused_adam_step_before_generator_backward": ("silent", "addmm", "-m.disc(fake)", ".step()", "Call this"),
    "input_buffer_refilled_through_numpy": ("silent", "addmm", "torch.from_numpy", None, "NumPy"),
    "sigmoid_output_written_through_data": ("silent", "sigmoid", ".sigmoid()", "chance.data.clamp_", ".data"),
}


def explained(function, *args):
    with safe_ops.explain(quiet=True) as report:
        function(*args)
    return report


def overwrite_sigmoid():
    x = leaf(3)
    y = x.sigmoid()
    y.mul_(2)
    y.sum().backward()


@cases("drop_in", "guard", "silent")
def test_names_both_lines_of_a_case_and_clears_its_rewrite(path):
    kind, op, saving, writing, fix = EXPECTED[path.stem]
    case, lines = load(path), path.read_text().splitlines()
    assert list(explained(case.run, True)) == []
    conflict = explained(case.run, False)[0]
    assert (conflict.kind, conflict.saved.op, conflict.handled) == (kind, op, False)
    assert fix in conflict.fix or not GIVES_CODE
    for site, piece in (conflict.saved, saving), (conflict.written, writing):
        if piece is None:
            assert site is None
        else:
            assert (site.file, site.source) == (str(path), lines[site.line - 1].strip())
            assert piece in site.source


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gate = nn.Linear(4, 4), nn.Sigmoid()

    def forward(self, x):
        y = self.gate(self.linear(x))
        y += x * 2 + 1
        return y


def test_one_run_lists_all_and_merges_repeats(capsys):
    model = nn.Sequential(Block(), Block(), nn.Tanh(), nn.ReLU(True), nn.Tanh(), nn.ReLU(True))
    with safe_ops.explain() as report:
        for _ in range(3):
            model(torch.randn(2, 4)).sum().backward()
    assert [(c.saved.module, c.written.module, c.count) for c in report] == [
        ("Sequential.4 (Tanh)", "Sequential.5 (ReLU)", 3),
        ("Sequential.2 (Tanh)", "Sequential.3 (ReLU)", 3),
        ("Sequential.1.gate (Sigmoid)", "Sequential.1 (Block)", 6),
    ]
    assert (report[2].shape, report[2].dtype, report[2].written.op) == ((2, 4), "float32", "add_")
    printed = capsys.readouterr().err
    assert printed == f"{report}\n"
    for piece in "3 in-place conflicts", "float32, [2, 4]", f".py:{report[2].written.line}: y +=":
        assert piece in printed
    assert "y + (x * 2 + 1)" in printed or not GIVES_CODE


def test_reports_when_the_block_raises_and_undoes_everything(capsys):
    def state():
        graph = torch.autograd.graph
        forward = nn.modules._functions.BackwardHookFunction.forward
        modes = torch._C._len_torch_dispatch_stack()
        return graph.saved_tensors_hooks.__enter__, graph.disable_saved_tensors_hooks, forward, modes

    before = state()
    with pytest.raises(KeyError), safe_ops.explain():
        overwrite_sigmoid()
        raise KeyError
    assert "y.mul_(2)" in capsys.readouterr().err
    assert state() == before
    with pytest.raises(RuntimeError, match=CONFLICT):
        overwrite_sigmoid()


def test_says_when_it_checked_nothing():
    assert "checked nothing" in str(explained(lambda: leaf(3).exp().add_(1)))
    assert "no in-place conflict in 1 saved tensor" in str(explained(lambda: leaf(3).exp().sum().backward()))


def test_nests():
    with safe_ops.explain(quiet=True) as outer:
        inner = explained(overwrite_sigmoid)
        overwrite_sigmoid()
    assert ([c.count for c in inner], [c.count for c in outer]) == ([1], [2])


def random_program(seed):
    """Runs views, writes and differentiable ops, and gives the gradient."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    x = leaf(3, 3)
    pool = [x * 1]
    steps = [
        *(lambda a, b: a.sigmoid(), lambda a, b: a * b, lambda a, b: a + b, lambda a, b: a @ b, lambda a, b: a.t()),
        *(lambda a, b: a.clone(), lambda a, b: a.sin(), lambda a, b: a.relu_(), lambda a, b: a.add_(1)),
        lambda a, b: (a[1].mul_(2), a)[1],
        lambda a, b: a.unsqueeze_(0).squeeze_(0),
    ]
    for _ in range(5):
        pool.append(choose(steps)(choose(pool), choose(pool)))
    return torch.autograd.grad((pool[-1] + choose(pool)).sum(), x)[0]


def test_finds_a_conflict_exactly_when_stock_raises():
    raised = 0
    for seed in range(200):
        with safe_ops.explain(quiet=True) as report:
            gradient = random_program(seed)
        if report:
            assert all(c.kind == "version" and c.written for c in report), seed
            with pytest.raises(RuntimeError, match=CONFLICT):
                random_program(seed)
            raised += 1
        else:
            torch.testing.assert_close(gradient, random_program(seed))
    assert 20 < raised < 180


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_step_before_backward_is_judged_as_stock_would(options):
    def program():
        model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1))
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        model(torch.randn(1, 2, 3)).sum().backward()
        loss = model(torch.randn(1, 2, 3)).sum()
        optimizer.step()
        loss.backward()

    try:
        program()
        kind = "silent"
    except RuntimeError:
        kind = "version"
    (conflict,) = explained(program)
    assert (conflict.kind, conflict.parameter, conflict.count) == (kind, True, 2)
    assert conflict.written.source == "optimizer.step()"


def test_blames_the_write_that_mattered():
    with safe_ops.explain(quiet=True) as report:
        y, z = leaf(4).exp(), leaf(4) * 1
        y.data.add_(1)
        y.mul_(2)
        y.div_(2)
        loss = y.sum() + z[:2].sin().sum()
        z.data[2:].zero_()
        z.data[:2].neg_()
        z.data.add_(1)
        loss.backward()
    assert {c.saved.op: (c.kind, c.written.op) for c in report} == {
        "exp": ("version", "mul_"),
        "sin": ("silent", "neg_"),
    }


def test_rebinding_data_shows_through_as_on_stock():
    def program():
        weight, x = nn.Parameter(torch.ones(2)), leaf(2, dtype=torch.float32)
        loss = (weight * x).sum()
        weight.data = weight.data * 3
        loss.backward()
        assert x.grad.tolist() == [3, 3]

    program()
    (conflict,) = explained(program)
    assert (conflict.kind, conflict.parameter, conflict.written) == ("silent", True, None)


def test_a_write_from_another_thread_is_found_but_not_placed():
    with safe_ops.explain(quiet=True) as report:
        y = leaf(3).exp()
        thread = threading.Thread(target=y.detach().zero_)
        thread.start()
        thread.join()
        y.sum().backward()
    assert [(c.kind, c.written) for c in report] == [("version", None)]


def test_custom_functions_sparse_tensors_and_views():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, dy):
            return 3 * ctx.saved_tensors[0] ** 2 * dy

    x = leaf(2, 2)
    with safe_ops.explain(quiet=True) as report:
        y, sparse, z = x * 1, torch.eye(2).double().to_sparse(), leaf(4) * 1
        loss = Cube.apply(y).sum() + torch.sparse.mm(sparse, leaf(2, 2)).sum()
        y.zero_()
        sparse.mul_(2)
        z[:2].exp_()
        z.neg_()
        (loss + z.sum()).backward()
    savers = {c.written.op: c.saved.op for c in report}
    assert savers.keys() == {"zero_", "mul_", "neg_"}
    assert savers["zero_"] == "Cube"
    assert savers["neg_"] in ("exp", "an in-place operator on a view")
    torch.testing.assert_close(x.grad, 3 * x.detach() ** 2)


def test_sees_inside_a_checkpoint():
    def segment(x):
        y = x.sigmoid()
        y *= 2
        return y.sin()

    def gradient(function):
        x = torch.ones(3, requires_grad=True)
        return torch.autograd.grad(checkpoint(function, x, use_reentrant=False).sum(), x)[0]

    assert not torch.allclose(gradient(segment), gradient(lambda x: (x.sigmoid() * 2).sin()))  # stock is wrong
    (conflict,) = explained(gradient, segment)
    assert (conflict.kind, conflict.saved.op, conflict.written.source) == ("silent", "sigmoid", "y *= 2")


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize(("pack", "found"), [(torch.detach, 1), (torch.clone, 0), (torch.Tensor.bfloat16, 0)])
def test_other_hooks_matter_only_if_they_keep_the_tensor_itself(pack, found, ours_first):
    packed = []
    theirs = torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(0) or pack(t), lambda t: t.double())
    ours = safe_ops.explain(quiet=True)
    with contextlib.ExitStack() as stack:
        entered = [stack.enter_context(context) for context in ([ours, theirs] if ours_first else [theirs, ours])]
        overwrite_sigmoid()
    assert len(entered[0 if ours_first else 1]) == found
    assert len(packed) == 1


def test_a_backward_hook_still_runs_after_a_forbidden_write():
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.ReLU(True), nn.Linear(3, 3)), []
    for layer in model[1:]:
        layer.register_full_backward_hook(lambda layer, inputs, outputs: seen.append(outputs[0]))
    with safe_ops.explain(quiet=True) as report:
        y = model(torch.randn(2, 3))
        y[0] = 0
        y.sum().backward()
    assert [(c.kind, c.saved.module, c.written.op, "patch" in c.fix) for c in report] == [
        ("hook", "Sequential.1 (ReLU)", "relu_", True),
        ("hook", "Sequential.2 (Linear)", "fill_", True),
    ]
    assert len(seen) == 2 and seen[0].tolist() == [[0, 0, 0], [1, 1, 1]]


@pytest.mark.filterwarnings("ignore::safe_ops.OverwrittenParameterWarning")
@pytest.mark.parametrize("way", ["patch inside", "patch outside", "import swap"])
@cases("drop_in", "guard", "silent")
def test_calls_handled_what_safe_ops_really_handles(path, way):
    case = load(path)
    expected = case.run(True)
    if way == "import swap":
        case.nn, case.F = safe_ops.nn, safe_ops.functional
    inside, outside = (
        safe_ops.patch if way == f"patch {at}" else contextlib.nullcontext for at in ("inside", "outside")
    )
    with outside(), safe_ops.explain(quiet=True) as report, inside():
        case.run(False)
    try:
        with outside(), inside():
            torch.testing.assert_close(case.run(False), expected)
        works = True
    except (RuntimeError, AssertionError):
        works = False
    assert report
    assert all(c.handled for c in report) == (works and not any(c.parameter for c in report))


def test_a_converted_model_is_handled_and_the_code_around_it_is_not():
    model = safe_ops.convert(nn.Sequential(Block(), Block()))
    with safe_ops.explain(quiet=True) as report:
        model(torch.randn(2, 4)).exp().add_(1).sum().backward()
    assert [(c.saved.op, c.handled) for c in report] == [("exp", False), ("sigmoid", True)]


def test_a_safe_write_that_backward_never_reaches_spares_nothing():
    def program():
        x = leaf(3) * 1
        loss = x.sin().sum()
        safe_ops.functional.relu_(x)
        loss.backward()

    with pytest.raises(RuntimeError, match=CONFLICT):
        program()
    assert [c.handled for c in explained(program)] == [False]


@pytest.mark.parametrize("backward", [False, True])
def test_copies_go_with_the_graph(backward):
    def steps():
        for _ in range(3):
            y = model(x).mul_(2)
            if backward:
                y.sum().backward(inputs=[x])
                x.grad = None

    model, x = nn.Sequential(nn.Tanh(), nn.Tanh()), leaf(1000)
    gc.collect()
    gc.disable()
    try:
        with safe_ops.explain(quiet=True) as report:
            assert held_bytes(steps) == 0
    finally:
        gc.enable()
    assert len(report) == backward
    reference, model = weakref.ref(model), None
    assert reference() is None


def test_a_tensor_saved_many_times_is_copied_once():
    weight, x = leaf(100, 100), leaf(100)
    with safe_ops.explain(quiet=True):
        held = held_bytes(lambda: [weight @ x for _ in range(20)])
    assert weight.nbytes < held < 2 * weight.nbytes
