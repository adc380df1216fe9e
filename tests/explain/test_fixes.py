"""The code that explain suggests, applied to the letter and run on stock PyTorch."""

import contextlib
import os
import random
import re
import textwrap
from pathlib import Path

import pytest
import torch
from support.cases import cases, load
from support.fixes import (
    edited,
    executed,
    has_code,
    needs_columns,
    run_edited,
    settings_changed,
    skip_unless_explain_compiles,
)

import safe_ops

pytestmark = needs_columns

PROGRAMS = int(os.environ.get("SAFE_OPS_PROGRAMS", "60"))
PRELUDE = """\
import dataclasses, types, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
N, lin, x, w = {steps}, nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
def checkpoint(function, *args):
    return function(*args) if {plain} else torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
def finish(*tensors):
    global result
    loss = sum((each.float() + index).sin().sum() for index, each in enumerate(tensors))
    gradients = torch.autograd.grad(loss + 0 * x.sum(), [x, w, lin.weight], materialize_grads=True)
    result = [*(each.detach().clone() for each in tensors), *gradients]
"""
FORMS = {
    title: (re.sub("^=>.*\n?", "", body, flags=re.M), re.findall("^=> (.*)", body, re.M))
    for form in re.split("^== ", Path(__file__).with_name("forms.txt").read_text(), flags=re.M)[1:]
    for title, body in [form.split("\n", 1)]
}


def program(body, in_function=True, steps=5, plain=False):
    body = f"def main():\n{textwrap.indent(body, '    ')}\nmain()\n" if in_function else body
    return PRELUDE.format(steps=steps, plain=plain) + body


def explained(source, path):
    path.write_text(source)
    with contextlib.suppress(RuntimeError), safe_ops.explain(quiet=True) as report:
        executed(source, path)
    return report


def as_it_ran(source):
    """With a copy of each saved tensor, every alias sees the writes, and backward sees none."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        return executed(source)["result"]


def after_fixes(source, report):
    with settings_changed(report):
        return executed(edited(source, report))["result"]


@pytest.mark.parametrize("in_function", [True, False], ids=["function", "script"])
@pytest.mark.parametrize("title", FORMS)
def test_a_form(title, in_function, tmp_path):
    text, pieces = FORMS[title]
    body, _, rewrite = text.partition("-- rewritten\n")
    report = explained(source := program(body, in_function), tmp_path / "program.py")
    assert report
    if pieces == ["words"]:
        assert edited(source, report) == edited(source, []) and not any(map(has_code, report)), str(report)
        return
    assert all(map(has_code, report)), str(report)
    expected = as_it_ran(program(rewrite or body, in_function, plain=True))
    torch.testing.assert_close(after_fixes(source, report), expected)
    if in_function:  # A script's variables may be read by whatever comes next, which rules out some edits.
        assert [piece for piece in pieces if piece not in str(report) and piece not in report[0].fix] == [], str(report)


@pytest.mark.parametrize("title", [title for title in FORMS if title.startswith("recurrence")])
def test_a_table_takes_linear_memory(title, tmp_path):
    def saved_bytes(steps):
        storages = set()
        source = edited(program(FORMS[title][0], steps=steps), report)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: storages.add(t.untyped_storage()) or t, lambda t: t):
            executed(source)
        return sum(storage.nbytes() for storage in storages)

    report = explained(program(FORMS[title][0]), tmp_path / "program.py")
    small, medium, large = map(saved_bytes, (8, 16, 24))
    assert large - medium == medium - small > 0


# These overwrite a parameter or a module's own buffer, write from outside PyTorch, or are compiled.
IN_WORDS = {
    *("batchnorm_eval_then_train_call", "ddp_buffer_sync_between_batchnorm_calls", "compiled_functional_relu_twice"),
    *("discriminator_step_before_generator_backward", "hidden_state_not_detached_across_steps"),
    *("fused_adam_step_before_generator_backward", "input_buffer_refilled_through_numpy"),
}


@cases("drop_in", "guard", "silent", "views", "compiled")
def test_a_case(path):
    if path.stem == "compiled_functional_relu_twice":
        skip_unless_explain_compiles()
    run = load(path).run
    with contextlib.suppress(RuntimeError), safe_ops.explain(quiet=True) as report:
        run(False)
    assert report and all(has_code(conflict) != (path.stem in IN_WORDS) for conflict in report), str(report)
    if path.stem not in IN_WORDS:
        torch.testing.assert_close(run_edited(path, report, "run", False), run(True))


def test_words_name_what_stands_in_the_way(tmp_path):
    (conflict,) = explained(program(FORMS["chunk whose base is used again"][0]), tmp_path / "program.py")
    assert "`y` shares this memory" in conflict.fix


def test_an_edit_in_another_file_names_it(tmp_path):
    (library := tmp_path / "library.py").write_text("def gate(h):\n    return h.sigmoid()\n")
    gate = executed(library.read_text(), library)["gate"]
    with safe_ops.explain(quiet=True) as report:
        y = alias = gate(torch.ones(2, requires_grad=True))
        y += 1
        alias.sum().backward()
    assert f"Change line 2 of {library} to `return h.sigmoid().clone()`." in report[0].fix


def test_a_program_with_no_source_gets_words():
    with safe_ops.explain(quiet=True) as report:
        executed(program(FORMS["sum"][0]))
    assert len(report) == 1 and not has_code(report[0]) and "clone()" in report[0].fix


def test_a_tensor_from_before_the_block_is_not_replaced():
    def step(state):
        loss = (state * weight).sum()
        state += 1
        loss.backward()

    def outside(states):
        with safe_ops.explain(quiet=True) as report:
            step(states.pop())
        return report

    weight, kept = torch.ones(2, requires_grad=True), torch.ones(2)
    assert "`loss = (state.clone() * weight).sum()`" in outside([kept[:]])[0].fix


def test_looking_at_variables_runs_none_of_the_programs_code_and_keeps_its_locals():
    class Counting(dict):
        calls = 0

        def __getitem__(self, key):
            Counting.calls += 1
            return super().__getitem__(key)

        y = property(lambda self: self["y"])

    def step(scale):
        arguments = locals()
        box = Counting(y=torch.ones(2, requires_grad=True).exp())
        box.y.mul_(scale)
        box["y"].sin().sum().backward()
        return arguments

    with safe_ops.explain(quiet=True) as report:
        assert step(2)["scale"] == 2
    assert len(report) == 1 and Counting.calls == 2


def random_body(seed):
    """Saves, aliases and writes in every order, some of them in loops and in functions."""
    choose = random.Random(seed).choice
    places = ["a", "b", "c", 'd["k"]', "s.v"]
    values = ["{q}.sigmoid()", "{q} * {r}", "lin({q})", "{q}.sin() + {r}", "{q}", "{q}[:]", "{q}.mul_(0.5)"]
    values += ["scaled({q})", "saving({q})", "{q} + scaled({r})", "{q}[0] * {r}", "act({q})", "{q}.flip(0).exp()"]
    writes = ["{p} += {q}.cos()", "{p} *= 0.5", "{p}[0] = {q}[1].tanh()", "{p}[1] *= {q}[2]", "{p}.tanh_()"]
    writes += ["{p}[2].zero_()", "scaled({p})", "{p}[0] = saving({q})[1]", "F.relu({p}, inplace=True)", "act({p})"]
    values += ["F.normalize({q})", "{q}.detach()", "{q}.mT.mT", "{q}.softmax(0).relu_()", "first([{q}, {r}])"]
    writes += ["{p}[[0, 1]] += 1", "{p}[{q} > 0] = 0", "kept.append({p})", "{p}.mul_(0.5).add_(1)", "{p} = scaled({p})"]
    lines = [
        "def scaled(h):\n    h *= 0.5\n    return h",
        "def saving(h):\n    return h.cos() * h",
        "first, kept = lambda tensors: tensors[0], []",
        'a, b, c, d, s, act = x * 1, x.tanh(), x + 1, {"k": x.exp()}, types.SimpleNamespace(v=x * 2), nn.ReLU(True)',
    ]
    indent = ""
    for _ in range(6):
        if choose(range(5)) == 0:
            lines.append(choose(["for _ in range(2):", "if N:"]))
            indent = "    "
        line = choose(["{p} = " + choose(values), choose(writes)])
        lines.append(indent + line.format(p=choose(places), q=choose(places), r=choose(places)))
        indent = choose([indent, ""])
    return "\n".join([*lines, f"finish({choose(places)}, {choose(places)}, {choose(places)}, *kept)\n"])


def test_random_programs(tmp_path):
    cured = in_words = 0
    for seed in range(PROGRAMS):
        source = program(random_body(seed), in_function=seed % 4 > 0)
        report = explained(source, tmp_path / f"program{seed}.py")
        coded = [conflict for conflict in report if has_code(conflict)]
        try:
            expected = as_it_ran(source)
            with settings_changed(report):  # No edit changes the results, even if others are left to the user.
                torch.testing.assert_close(as_it_ran(edited(source, report)), expected, equal_nan=True)
            if report and len(coded) == len(report):
                torch.testing.assert_close(after_fixes(source, report), expected, equal_nan=True)
                cured += 1
        except (AssertionError, RuntimeError) as error:
            pytest.fail(f"seed {seed}: {error}\n{source}\n{report}")
        in_words += len(coded) < len(report)
    assert cured > PROGRAMS / 3 and in_words < cured / 10


@pytest.mark.parametrize(("depth", "fix"), [(1, "x.sigmoid().clone()"), (12, "y = y + 1")], ids=["near", "far"])
def test_a_huge_object_rules_out_the_cheapest_fix_only_if_its_bulk_is_near(depth, fix, monkeypatch):
    monkeypatch.setattr("safe_ops._explain.namespaces._SEARCHED_OBJECTS", 5000)

    def program(x, session):
        y = x.sigmoid()
        y += 1
        return y, session

    session = [[] for _ in range(10000)]
    for _ in range(depth):
        session = [session]
    with safe_ops.explain(quiet=True) as report:
        program(torch.ones(3, requires_grad=True), session)[0].sum().backward()
    assert fix in report[0].fix
