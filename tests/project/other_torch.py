"""Imports and uses safe_ops on a torch that has changed, in a forked process for each change.

It reads a list of changes as JSON, and writes what became of each. Only torch is imported before the forks.
"""

import contextlib
import copy
import gc
import importlib.machinery
import importlib.util
import io
import json
import os
import pkgutil
import re
import signal
import sys
import traceback
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.set_num_threads(1)  # OpenMP hangs in a child whose parent has started its threads

PACKAGE = Path(importlib.util.find_spec("safe_ops").origin).parent
SOURCES = {str(path): path.read_text() for path in PACKAGE.rglob("*.py")}
CODE = {path: compile(source, path, "exec") for path, source in SOURCES.items()}


def rename(words):
    """Torch keeps the names, and we ask for others. So it is as after a rename, which torch's own code follows."""
    for path, source in SOURCES.items():
        if any(word in source for word in words):
            CODE[path] = compile(re.sub(rf"\b({'|'.join(words)})\b", r"\1_as_it_was", source), path, "exec")


def delete(name):
    owner, _, attribute = name.rpartition(".")
    delattr(pkgutil.resolve_name(owner), attribute)
    for module in [module for module in sys.modules if f"{module}.".startswith(f"{name}.")]:
        sys.modules[module] = None  # which makes its import fail


def fault(name):
    """Makes this a torch that we have not seen, on which one thing that we assume may be untrue."""
    versions, load = str(PACKAGE / "_torch" / "versions.py"), importlib.machinery.ExtensionFileLoader.exec_module
    CODE[versions] = compile(SOURCES[versions] + "TESTED = ((2, 0),)", versions, "exec")

    def with_fault(loader, module):
        load(loader, module)
        if module.__name__ != "safe_ops._C":
            return
        make_hooks = module.make_hooks

        def faulty_hooks(route, recompute, *others):
            pack, unpack = make_hooks(route, recompute, *others)
            if name == "barrier":
                return lambda tensor: tensor.detach(), lambda tensor: tensor
            if name == "routing" and route:
                raise RuntimeError("the schema of relu_ has changed")
            if name == "recipes" and recompute:
                return pack, lambda packed: unpack(packed) + 1e-9
            return pack, unpack

        module.make_hooks = faulty_hooks
        if name == "barrier":
            module.settings_of = lambda hook: "trial"

    importlib.machinery.ExtensionFileLoader.exec_module = with_fault
    if name == "versions":
        multiply = torch.Tensor.mul_
        torch.Tensor.mul_ = lambda self, other: multiply(self.data, other)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Linear(32, 32))
        self.block = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.SiLU(), nn.Linear(32, 32))
        self.body[0].register_forward_hook(lambda module, inputs, output: output * 2)
        self.body[3].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))

    def forward(self, x):
        slope = torch.func.grad(lambda x: x.sin().sum())(x)
        return checkpoint(self.block, self.body(x), use_reentrant=False, preserve_rng_state=False) * slope


class Conflict(nn.Module):
    """It overwrites a saved tensor, which a hook may have kept too."""

    def __init__(self, inplace, hooked=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.SiLU(), nn.Linear(32, 32), nn.Sigmoid())
        self.inplace, self.kept = inplace, []
        if hooked:
            self.layers.register_forward_hook(lambda module, inputs, output: self.kept.append(output.detach()))

    def forward(self, x):
        hidden = self.layers(x)
        return (hidden.add_(1) if self.inplace else hidden + 1) * sum(self.kept, 1)


def made(kind, *arguments):
    torch.manual_seed(0)
    return kind(*arguments).double()


X = torch.linspace(-2, 3, 32 * 32, dtype=torch.float64).view(32, 32).square().sin()


def gradients(model, run=None):
    (model if run is None else run)(X).square().sum().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def outcome(expected, model, run=None):
    try:
        found = gradients(model, run)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return "stock's error"
    return "right" if torch.allclose(found, expected, rtol=1e-11, atol=1e-11) else "wrong"


def layers(library):
    return nn.Sequential(nn.Linear(32, 32), library.BatchNorm1d(32), library.ReLU(True), library.GroupNorm(2, 32))


EXPECTED = {
    "net": gradients(made(Net)),
    "conflict": gradients(made(Conflict, False)),
    "hooked": gradients(made(Conflict, False, True)),
    "layers": gradients(made(layers, nn)),
}


def train(safe_ops):
    native = safe_ops._native.loader.native
    rebuilds, spared = native.rebuilds(), made(Conflict, False)
    return {
        "net": outcome(EXPECTED["net"], copy.copy(safe_ops.convert(made(Net)))),
        "conflict": outcome(EXPECTED["conflict"], safe_ops.convert(made(Conflict, True))),
        "layers": outcome(EXPECTED["layers"], made(layers, safe_ops.nn)),
        "spared": outcome(
            EXPECTED["conflict"], spared, lambda x: safe_ops.functional.add_(spared.layers(x), X * 0 + 1)
        ),
        "rebuilt": native.rebuilds() > rebuilds,
    }


def hook(safe_ops):
    return outcome(EXPECTED["hooked"], safe_ops.convert(made(Conflict, True, True)))


def fallback(safe_ops):
    """As on a device with no kernels."""
    extension, cpu = safe_ops._native.loader.extension, torch.device("cpu")
    with contextlib.ExitStack() as undo:
        if extension:
            extension.set_backend(cpu, 0)
            undo.callback(extension.set_backend, cpu, next(iter(extension.cpu_backends().values())))
        return train(safe_ops)


def explain(safe_ops):
    with safe_ops.explain(quiet=True) as report:
        outcome(EXPECTED["conflict"], made(Conflict, True))
    return len(report)


def memory(safe_ops):
    with safe_ops.memory(quiet=True) as report:
        gradients(made(Conflict, False))
    return [bool(report.tensors), bool(safe_ops.summary(made(Conflict, False), X).measured)]


def compiled(safe_ops):
    with safe_ops.patch():  # a graph break, with other hooks that are pushed in a scope
        model = made(layers, nn)
        step = torch.compile(
            lambda x: checkpoint(torch.compiler.disable(model), x, use_reentrant=False), backend="eager"
        )
        found = [outcome(EXPECTED["layers"], model, step)]
    for inplace in (False, True):
        model = safe_ops.convert(made(Conflict, inplace))
        step = torch.compile(model, backend="aot_eager_decomp_partition", fullgraph=True)
        found.append(outcome(EXPECTED["conflict"], model, step))
    return found


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        return importlib.import_module("safe_ops._tools.cli").main(words), output.getvalue()


USES = {
    "train": train,
    "hook": hook,
    "fallback": fallback,
    "explain": explain,
    "memory": memory,
    "compile": compiled,
    "names": lambda safe_ops: [name for name in safe_ops.__all__ if getattr(safe_ops, name)],
    "loaded": lambda safe_ops: [name for name in sys.modules if re.match(r"safe_ops\._(tools|explain)", name)],
    "info": lambda safe_ops: command("info"),
    "bench": lambda safe_ops: command("bench", "--op", "bn_relu", "--shape", "2,2,2,2", "--peers", "--rounds", "2"),
}


def state():
    threads = len(sys._current_frames())
    return torch.get_rng_state().tolist(), torch.autograd._get_sequence_nr(), torch.is_grad_enabled(), threads


def attempt(change):
    os.environ["SAFE_OPS_NATIVE"] = change.get("mode", "required")
    for how in (rename, delete, fault):
        if how.__name__ in change:
            how(change[how.__name__])
    stock = importlib.machinery.SourceFileLoader.get_code
    importlib.machinery.SourceFileLoader.get_code = lambda self, name: CODE.get(self.path) or stock(self, name)
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        with torch.inference_mode(), torch.device("meta") if "fault" in change else contextlib.nullcontext():
            before = state()
            safe_ops = importlib.import_module("safe_ops")
            found = {"state is kept": state() == before}
        found |= {use: USES[use](safe_ops) for use in change["uses"]}
    return found | {"warnings": [str(each.message) for each in caught if each.category is RuntimeWarning]}


def main():
    changes = json.load(sys.stdin)
    importlib.import_module("torch._inductor.compile_fx")  # once, and not in each process that wants it
    gc.freeze()
    for change in changes:
        if not (child := os.fork()):
            signal.alarm(120)
            try:
                found = attempt(change)
            except BaseException:
                found = {"error": traceback.format_exc()}
            print(json.dumps(found), flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps({"error": f"the process ended with status {status}"}), flush=True)


if __name__ == "__main__":
    main()
