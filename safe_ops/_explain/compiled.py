"""Conflicts that only `torch.compile` meets.

Each graph goes to the program's own back end, which may refuse it, and is run once on copies, to see which tensors
its backward pass keeps. The program itself then runs the graph an operator at a time, under the lines that were traced.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from .. import _torch
from .._compile import conflicts, graphs
from .._guard import scope
from .._torch import backward, compiler, patches
from .._torch import explain as private
from . import advice, hooks, origin
from .ledger import Ledger
from .report import Site
from .saved import Saved, Write, storage_of

_KEPT = "is kept for backward by a compiled graph, and was overwritten. Stock PyTorch raises, but only when compiled."
_TRACED = (
    "was overwritten after it was saved. Backward does not read it here, but torch.compile traces the backward pass of "
    "all that a graph returns, and raises."
)


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, graph: fx.Graph) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        with origin.traced_at(conflicts.place_of(node), compiler.module_of(node), _name_of(node)):
            return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "__name__", None) != private.CHECKPOINTS:
            return super().call_function(target, args, kwargs)
        # Run eagerly, the compiler's operator would draw new random numbers in backward.
        block, *inputs = args
        return checkpoint(lambda *inputs: _Replay(block, block.graph).run(*inputs), *inputs, use_reentrant=False)


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _kept_by(compiled: Callable[..., Any], inputs: Sequence[Any]) -> list[int]:
    """Which of its inputs and outputs, counted in that order, a compiled graph saves in a node of its own."""
    saved: list[Tensor] = []
    devices = {each.device for each in inputs if isinstance(each, Tensor) and each.is_cuda}
    with private.unobserved(), torch.enable_grad(), torch.random.fork_rng(list(devices)):
        copies = [compiler.copy_as_input(each) if isinstance(each, Tensor) else each for each in inputs]
        _torch.push_hooks(lambda tensor: saved.append(tensor.detach()), lambda packed: packed)
        try:
            ends = [*copies, *compiled(*copies)]
        except Exception:  # as when it was made for inputs that share memory
            return []
        finally:
            _torch.pop_hooks()
        nodes = backward.nodes_behind([end for end in ends if isinstance(end, Tensor)])
        if not any(node.name() == private.COMPILED_NODE for node in nodes):
            return []
        storages = {storage_of(tensor) for tensor in saved} - {None}
        return [index for index, end in enumerate(ends) if isinstance(end, Tensor) and storage_of(end) in storages]


class _Examined:
    def __init__(self, module: fx.GraphModule, compile_graph: Callable[[], Any], wishes: graphs.Wishes | None) -> None:
        self._module, self._graph, self._wishes = module, fx.Graph(), wishes
        self._graph.output(self._graph.graph_copy(module.graph, {}))  # the back end may change the original
        self._has_transform = any(_name_of(node) == private.DISABLES_HOOKS for node in self._graph.nodes)
        self._kept: list[int] | None = None
        self._refused_at: tuple[str, int] | None = None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Error detected in |safe_ops: the write at")
                self._compiled = compile_graph()
        except Exception as error:
            if graphs.CONFLICT not in str(error):
                raise
            self._kept, self._refused_at = [], conflicts.find_write(module)

    def run(self, *inputs: Any) -> Any:
        if not hooks.ledgers() and not self._refused_at:
            return self._compiled(*inputs)
        if self._kept is None:
            needed = any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
            needed = needed and torch.is_grad_enabled() and _torch.hooks_enabled() and not self._has_transform
            self._kept = _kept_by(self._compiled, inputs) if needed else []
        ledgers, replay = hooks.ledgers(), _Replay(self._module, self._graph).run
        with contextlib.ExitStack() as stack:
            saves = [stack.enter_context(ledger.collecting()) for ledger in ledgers]
            if self._has_transform:
                stack.enter_context(hooks.aside())
            outputs = self._wishes.run_guarded(replay, *inputs) if self._wishes else replay(*inputs)
        for ledger, saved in zip(ledgers, saves, strict=True):
            if self._refused_at:
                self._report_refusal(ledger, saved)
            elif self._kept and not hooks.under_others():
                self._shadow(ledger, inputs, outputs)
        return outputs

    def _report_refusal(self, ledger: Ledger, saves: list[Saved]) -> None:
        outdated = [saved for saved in saves if saved.is_outdated() and saved.last_write]
        for saved in outdated:
            ledger.report_compiled(saved, saved.origin.traced_op or "an operator", _TRACED)
        if not outdated:
            with origin.traced_at(self._refused_at, None, None):
                write = Write("an operator", "self", False, origin.Origin())
            source = Site("a compiled graph")
            ledger.add("compiled", None, source, write, _TRACED, advice.out_of_place(write), None)

    def _shadow(self, ledger: Ledger, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """The compiled graph's one node would read all that it keeps, as soon as any output gets a gradient."""
        ends = [*inputs, *outputs]
        kept = [ledger.save(ends[index]) for index in self._kept or ()]

        def read(_gradients: object) -> None:
            for saved in kept:
                if saved.is_outdated() and not saved.reported:
                    saved.reported = True
                    ledger.report_compiled(saved, "a compiled graph", _KEPT)

        with ledger.working():
            before, after = ({each.grad_fn for each in side if isinstance(each, Tensor)} for side in (inputs, outputs))
            for node in after - before:
                if node is not None:
                    node.register_prehook(read)


@functools.cache
def _shims() -> patches.Shims:
    """The compiler's own lists of callbacks will not do, since `torch.compiler.reset` empties them."""
    place = compiler.resolve(patches.COMPILATION)
    stock = getattr(*place)

    @contextlib.contextmanager
    def compilation(*args: Any, **kwargs: Any) -> Iterator[None]:
        with hooks.shims_lifted(), hooks.aside(), stock(*args, **kwargs):
            yield

    return patches.Shims({place: compilation})


@contextlib.contextmanager
def examined() -> Iterator[None]:
    if not (private.COMPILES_UNDER_MODES and _torch.is_on("compile")):
        with torch.compiler.set_stance("force_eager"):
            yield
        return
    scope.meet_compiler()
    holder, token = object(), graphs.examiner.set(lambda *arguments: _Examined(*arguments).run)
    try:
        _shims().hold(holder)
        yield
    finally:
        _shims().drop(holder)
        graphs.examiner.reset(token)
