"""The private interface of `torch.compile`'s tracer and partitioner. Each of these imports it."""

import contextlib
import importlib
import pkgutil
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .features import lookup


def resolve(place: tuple[str, str, str]) -> tuple[object, str]:
    module, owner, name = place
    return pkgutil.resolve_name(f"{module}.{owner}"), name


def graph_being_traced() -> object:
    return importlib.import_module("torch._dynamo.symbolic_convert").InstructionTranslator.current_tx().output


def partitioner_settings() -> Any:
    return importlib.import_module("torch._functorch.config")


def partitioner_operators() -> Any:
    """Its `is_recomputable(node)` and `is_view(node)` say what the partitioner makes of a node by default."""
    return importlib.import_module("torch._functorch.partitioners").get_default_op_list()


def bytes_of(nodes: Iterable[torch.fx.Node]) -> int:
    """As the partitioner counts them."""
    return sum(map(importlib.import_module("torch._functorch.partitioners")._size_of, nodes))


def cached_apart(tag: str) -> contextlib.AbstractContextManager[Any]:
    """The caches on disk keep what is compiled meanwhile apart from what is compiled without this tag."""
    config: Any = importlib.import_module("torch.compiler.config")
    return config.patch(cache_key_tag=config.cache_key_tag + tag)


@contextlib.contextmanager
def fake_inputs(graph: torch.fx.GraphModule) -> Iterator[list[Any]]:
    """Arguments for a traced graph that hold no data and have no history, and may be overwritten."""

    def renewed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.detach().requires_grad_(value.requires_grad).clone()

    examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    mode_of = lookup("torch._subclasses.fake_tensor:maybe_get_fake_mode")
    mode = next(filter(None, map(mode_of, examples)))  # the tracer's, which is not the back end's
    with mode, torch.set_grad_enabled(torch.is_grad_enabled()):
        yield [renewed(value) for value in examples]


def saved_by(node: object) -> Iterator[Tensor]:
    """What an autograd node has saved, unpacked."""
    for name in dir(node):
        found = getattr(node, name) if name.startswith("_saved_") else None
        yield from (each for each in (found if isinstance(found, tuple) else [found]) if isinstance(each, Tensor))


def module_of(node: torch.fx.Node) -> tuple[str, str] | None:
    """The path and the class of the innermost module that was being called when a node was traced."""
    for path, kind in reversed(node.meta.get("nn_module_stack", {}).values()):
        names = re.findall(r"\w+", path)[2:]  # it begins as L['self'] does
        return ".".join(name for name in names if name != "_modules"), getattr(kind, "__name__", str(kind))
    return None


def copy_as_input(tensor: Tensor) -> Tensor:
    """With the strides that a compiled graph was made for, and a history of its own, so that it may be written."""
    original = tensor.detach().requires_grad_(tensor.requires_grad)
    is_plain = type(original) is Tensor and original.layout == torch.strided and not original.is_nested
    return torch._prims_common.clone_preserve_strides(original) if is_plain else original.clone()


def inductor(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    """What `torch.compile` does with a graph by default."""
    return importlib.import_module("torch._inductor.compile_fx").compile_fx(graph, inputs, config_patches=options)


def lift_limit_on_graphs() -> None:
    """After a few graphs for one function, the compiler would run it uncompiled."""
    config: Any = importlib.import_module("torch._dynamo.config")
    config.recompile_limit = config.accumulated_recompile_limit
