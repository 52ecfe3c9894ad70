"""Lets the eager runs of a graph share its weights, where they would copy and dequantise them."""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import psutil
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg

from explorer.fx import buffers, nodes, quantized
from explorer.fx.programs import stored_tensors
from explorer.util.collector import WORTH_RELEASING, release_memory

# Torch builds these from other ops, so their schemas alone do not show that the result is new.
_NEW_RESULT = {
    "linear", "matmul", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
    "layer_norm", "group_norm", "rms_norm",
}  # fmt: skip
_RESHAPES = ("view", "view_copy", "reshape")
# The float weights that are kept may take this share of the free memory.
_MOST_MEMORY = 0.25


def only_read(graph: torch.fx.Graph) -> set[Node]:
    """The nodes whose values surely stay as they are, and are not returned."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if all(_effect(e.target) == "new" or (_may_alias(e) and e in found) for e in node.users):
            found.add(node)
    return found


def _may_alias(node: Node) -> bool:
    return _effect(node.target) == "alias"


@functools.cache
def _effect(target: Any) -> str:
    """Whether an op gives a `new` value, may give an `alias` of an argument, or is `unknown`."""
    op = nodes.aten_target(target)
    if op is operator.getitem:
        return "alias"
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return "unknown"
    name = op.name().partition("::")[2].partition(".")[0]
    # In training mode these update their statistics, and their schemas do not say so.
    if "batch_norm" in name or "instance_norm" in name:
        return "unknown"
    if name in _NEW_RESULT or name.startswith(("quantize_", "dequantize_", "choose_qparams")):
        return "new"
    is_plain = op.namespace == "aten" and not (op.is_view or op._can_decompose())
    return "new" if is_plain and not name.startswith("_unsafe") else "alias"


class _Kept:
    """Dequantised weights, each with the tensors that it came from, whose addresses are its key."""

    def __init__(self) -> None:
        self.weights: dict[Hashable, tuple[torch.Tensor, list[Any]]] = {}
        self.bytes, self.room = 0, _MOST_MEMORY * psutil.virtual_memory().available


_kept: contextvars.ContextVar[_Kept | None] = contextvars.ContextVar("kept", default=None)


@contextlib.contextmanager
def dequantized_once() -> Iterator[None]:
    """Keep the values that `dequantized` gives, until the block ends."""
    kept = _Kept()
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        if kept.bytes > WORTH_RELEASING:
            kept.weights.clear()
            release_memory()


def dequantized(program: ExportedProgram, state: Collection[str] = ()) -> dict[Node, torch.Tensor]:
    """The values of the nodes that dequantise a weight. Empty outside `dequantized_once`.

    `state` names the buffers that other methods write to. The values must not be changed.
    """
    if (kept := _kept.get()) is None:
        return {}
    conversions = [node for node in program.graph.nodes if quantized.role(node) == "dequantize"]
    unchanged = only_read(program.graph) if conversions else set()
    stored = {
        node: buffers.stored_value(program, name)
        for node, (name, kind) in stored_tensors(program)
        if node in unchanged and kind != "mutated buffer" and name not in state
    }

    def value(node: Node) -> Any:
        function: Any = node.target
        if node in stored:
            return stored[node]
        return function(*map_arg(node.args, value), **map_arg(node.kwargs, value))

    def key(node: Node, sources: list[Any]) -> Hashable | None:
        """Equal for one weight in the exported and the edge graph. None for any other value."""
        name = quantized.short_name(node) if nodes.is_op(node) else ""
        inner = name.startswith("access_subclass") and node.args[0] in stored
        if node in stored or (inner and node in unchanged):
            sources.append(tensor := value(node))
            return buffers.identity(tensor.data), tensor._version
        if node not in unchanged or not (name in _RESHAPES or quantized.role(node)):
            return None
        keys: dict[Node, Any] = {each: key(each, sources) for each in node.all_input_nodes}
        if not keys or None in keys.values():
            return None
        if name in _RESHAPES:
            return *keys.values(), nodes.first_output(node)
        return nodes.op_name(node.target), repr(map_arg((node.args, node.kwargs), keys.__getitem__))

    found = {}
    with torch.no_grad():
        for node in conversions:
            sources: list[Any] = []
            if (own := key(node, sources)) is None:
                continue
            size = nodes.byte_count(node.meta["val"])
            if own not in kept.weights and kept.bytes + size <= kept.room:
                if kept.bytes <= WORTH_RELEASING < kept.bytes + size:
                    # A run's memory peaks here, so what the stage before left behind goes first.
                    release_memory()
                kept.weights[own], kept.bytes = (value(node), sources), kept.bytes + size
            if own in kept.weights:
                found[node] = kept.weights[own][0]
    return found


def with_dequantized(module: GraphModule, weights: dict[Node, torch.Tensor]) -> GraphModule:
    """Make a program's `module()` read these values, in place of the nodes that compute them."""
    by_name = {node.name: value for node, value in weights.items()}
    for node in [each for each in module.graph.nodes if each.name in by_name]:
        setattr(module, name := f"_dequantized_{node.name}", by_name[node.name])
        node.op, node.target, node.args, node.kwargs = "get_attr", name, (), {}
    if by_name:
        module.recompile()
    return module
