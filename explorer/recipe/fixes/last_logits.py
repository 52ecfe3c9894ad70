"""`last_logits`: runs a language model's head on the last position alone."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from explorer.backends.calls import Call
from explorer.fx.nodes import example_size
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class Place(NamedTuple):
    """Where an axis of the tokens lies in a tensor. A view may have merged it with others.

    Attributes:
        dim: The tensor's dimension that holds the axis.
        step: The distance along `dim` between two neighbours on the axis.
        length: The axis's length.
    """

    dim: int
    step: int
    length: int


def name_of(node: Node) -> str:
    """An op's short name, such as `linear` for `aten.linear.default`."""
    parts = getattr(node.target, "__name__", "").split(".")
    return parts[-2] if len(parts) > 1 else parts[0]


def sizes_of(node: Node) -> list[int]:
    """The shape of a node's first result on the example input. Reading a hint adds no guard."""
    first = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    return [s if isinstance(s, int) else s.node.hint or 0 for s in getattr(first, "shape", ())]


def positions_axis(hidden: Node, vocabulary: int) -> int | None:
    """The axis of the hidden states that holds the positions: 0 or 1.

    Shapes cannot tell: `[7, 1, width]` is seven positions of a sequence-first model, or one step
    for a batch of seven. But tokens see one another along the positions, and never along the batch.
    So each axis of the embedded tokens is followed to an op that mixes values along it.

    Returns None where the graph does not show the axis, or there is only one position.
    """
    graph, shown, reached = hidden.graph, set(), set()
    for tokens in (each for each in graph.nodes if name_of(each) == "embedding"):
        if sizes_of(tokens.all_input_nodes[0])[0] != vocabulary:
            continue
        for dim, length in enumerate(sizes_of(tokens)[:-1]):
            if length <= 1:
                continue
            places, is_mixed = follow_axis(tokens, Place(dim, 1, length))
            for axis in (0, 1):
                if places.get(hidden) == (axis, 1, sizes_of(hidden)[axis]):
                    reached.add(axis)
                    shown.update([axis] if is_mixed else [])
    if shown:
        return shown.pop() if len(shown) == 1 else None
    # With no state and no op that could mix tokens, a row of them can only be one sequence.
    has_context = len(graph.output_node().all_input_nodes) > 1 or any(
        name_of(each) in ("bmm", "cumsum", "convolution", "cat") or is_attention(each)
        for each in graph.nodes
    )
    return 1 if reached == {1} and sizes_of(hidden)[0] == 1 and not has_context else None


def follow_axis(start: Node, place: Place) -> tuple[dict[Node, Place], bool]:
    """An axis's place in each value that has it, and whether any op mixes values along it."""
    places, is_mixed = {start: place}, False
    for node in start.graph.nodes:
        for source in (each for each in node.all_input_nodes if each in places):
            is_mixed = is_mixed or mixes_along(node, source, places[source].dim)
            if node not in places and (found := place_in_result(node, source, places[source])):
                places[node] = found
    return places, is_mixed


def is_attention(node: Node) -> bool:
    """Whether this is an attention op, torch's or ExecuTorch's custom one."""
    return "scaled_dot_product" in name_of(node) or "sdpa" in name_of(node)


def mixes_along(node: Node, source: Node, dim: int) -> bool:
    """Whether this op sums, scans or attends along that dimension of one of its operands."""
    name, rank = name_of(node), len(sizes_of(source))
    args: Any = node.args
    if name == "cumsum":
        return bool(args[1] % rank == dim)
    if name == "convolution":
        return source is args[0] and dim > 1
    if name == "bmm":
        return dim == 2 or (dim == 1 and source is args[1])
    if is_attention(node):
        # ExecuTorch's custom op has its positions before its heads.
        return source in args[1:3] and dim == (1 if "sdpa" in name else rank - 2)
    return False


def place_in_result(node: Node, source: Node, place: Place) -> Place | None:
    """An axis's place in an op's result, given its place in the operand `source`."""
    name, before, after = name_of(node), sizes_of(source), sizes_of(node)
    args: Any = node.args
    dim, step, length = place
    if name == "permute_copy":
        return Place([each % len(before) for each in args[1]].index(dim), step, length)
    if name == "select_copy":
        dropped = args[1] % len(before)
        return None if dropped == dim else Place(dim - (dropped < dim), step, length)
    if name in ("view_copy", "squeeze_copy", "unsqueeze_copy"):
        stride = step * math.prod(before[dim + 1 :])
        for at, size in enumerate(after):
            inner = math.prod(after[at + 1 :])
            if inner and stride % inner == 0 and (inner * size) % (stride * length or 1) == 0:
                return Place(at, stride // inner, length)
        return None
    # Any other op keeps its operands' dimensions, counted from the last as in broadcasting.
    at = dim + len(after) - len(before)
    if at < 0 or len(after) < len(before):
        return None
    if after[at] == before[dim]:
        return Place(at, step, length)
    # These ops resize the axis, as when tokens join a cache or are read back from one.
    resizes = ("cat", "index_put", "slice_scatter", "slice_copy", "constant_pad_nd", "convolution")
    return Place(at, 1, after[at]) if name in resizes and length == before[dim] else None


def activation_of(node: Node) -> Node:
    """An op's main input: its first tensor, or for `addmm` the one after the bias."""
    return node.all_input_nodes[1 if name_of(node) == "addmm" else 0]


def is_over_vocabulary(product: Node) -> bool:
    """Whether a matrix product gives one score for each row of one of the graph's embeddings."""
    tables = (n.all_input_nodes[0] for n in product.graph.nodes if name_of(n) == "embedding")
    width = product.meta["val"].shape[-1]
    is_wide = isinstance(width, int) and width >= 1000
    return is_wide and any(table.meta["val"].shape[0] == width for table in tables)


def path_to_logits(logits: Node) -> list[Node]:
    """The calls of a language model's head, from this output back to the hidden states.

    The list is empty if the output does not come from such a head.
    """
    value = logits.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.dim() != 3 or len(logits.users) != 1:
        return []
    # An output of an input's or buffer's shape may be its new value, which needs every position.
    held = (each.meta.get("val") for each in logits.graph.find_nodes(op="placeholder"))
    if any(str(getattr(each, "shape", "")) == str(value.shape) for each in held):
        return []
    path, node, has_product = [], logits, False
    while node.op == "call_function" and node.all_input_nodes:
        name, source = name_of(node), activation_of(node)
        if name in ("linear", "mm", "addmm") and not has_product and is_over_vocabulary(node):
            has_product = True
        elif not keeps_positions_apart(node, source):
            return []
        path.append(node)
        node, hidden = source, source.meta["val"]
        if has_product and hidden.dim() == 3 and "quantize" not in name_of(node):
            return path if str(hidden.shape[:2]) == str(value.shape[:2]) else []
        if any(each not in path and "qparams" not in name_of(each) for each in node.users):
            return []
    return []


def keeps_positions_apart(node: Node, source: Node) -> bool:
    """Whether this op computes each position from the same position of `source` alone."""
    name = name_of(node)
    if name == "view_copy":
        return str(node.meta["val"].shape[-1]) == str(source.meta["val"].shape[-1])
    if name in ("add", "mul", "div"):
        others = (each.meta["val"] for each in node.all_input_nodes[1:])
        return all(isinstance(each, torch.Tensor) and each.dim() <= 1 for each in others)
    return "quantize" in name or name in ("tanh", "alias_copy", "_to_copy", "_to_dim_order_copy")


def heads(graph: Graph) -> list[tuple[list[Node], int]]:
    """For each output of logits, its `path_to_logits` and any known axis of positions."""
    paths = filter(None, map(path_to_logits, graph.output_node().all_input_nodes))
    found = (
        (path, positions_axis(activation_of(path[-1]), path[0].meta["val"].shape[-1]))
        for path in paths
    )
    known = ((path, axis) for path, axis in found if axis is not None)
    # A dynamic size is not an `int`, and comparing it would fix it.
    lengths = ((each, activation_of(each[0][-1]).meta["val"].shape[each[1]]) for each in known)
    return [each for each, length in lengths if not (isinstance(length, int) and length == 1)]


class LastLogits(ExportPass):
    """Cuts each output of logits to its last position. The axis stays, with a length of 1."""

    def call(self, graph_module: GraphModule) -> PassResult:
        """Slice the hidden states before each head, and correct the head's views."""
        graph, aten = graph_module.graph, exir_ops.edge.aten
        if not (found := list(heads(graph))):
            return PassResult(graph_module, False)
        for path, axis in found:
            first = path[-1]
            hidden = activation_of(first)
            # Dynamic quantisation must choose its scale from the last position too.
            scales = (
                each.all_input_nodes[0]
                for each in first.all_input_nodes
                if name_of(each) == "getitem"
            )
            with graph.inserting_after(hidden):
                last = graph.call_function(aten.slice_copy.Tensor, (hidden, axis, -1))
            last.meta = dict(first.meta)
            for reader in {first, *scales} & hidden.users.keys():
                reader.replace_input_with(hidden, last)
            for view in (each for each in path if name_of(each) == "view_copy"):
                shape = view.meta["val"].shape
                leading = [-1, *[1] * (len(shape) - 2)]
                view.update_arg(1, [*(leading if axis else reversed(leading)), shape[-1]])
        graph.eliminate_dead_code()
        # Retracing works out the new shapes.
        return super().call(graph_module)


class LastLogitsFix(Fix):
    """Runs `LastLogits` on the edge graph, so that the program returns one position."""

    name = "last_logits"
    exact = False
    changes = ("edge graph", "outputs")
    advice = "The fix computes the last position alone, so that the output has one position."

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        yield cls()

    def works_on(self, record: Record) -> set[int]:
        products = ("aten.linear.default", "aten.mm.default", "aten.addmm.default")
        return {op.id for op in record.ops if op.op in products}

    def fits(self, node: Node, record: Record) -> bool:
        return is_over_vocabulary(node) and any(node in path for path, _ in heads(node.graph))

    def advice_for(self, node: Node) -> str:
        path, axis = next(each for each in heads(node.graph) if node in each[0])
        length = example_size(path[0].meta["val"].shape[axis])
        return (
            f"Axis {axis} of the output holds the positions, {length} in the example. The fix "
            "computes the last alone, so that this axis has a length of 1."
        )

    def cut_output(self, output: Any, returned: Any) -> Any:
        value = returned.meta.get("val") if isinstance(returned, Node) else None
        if not (isinstance(value, torch.Tensor) and isinstance(output, torch.Tensor)):
            return output
        if not value.dim() == output.dim() == 3:
            return output
        first, second = (slice(-1 if str(size) == "1" else 0, None) for size in value.shape[:2])
        return output[first, second]

    def apply(self, recipe: Recipe) -> Recipe:
        passes = (*recipe.extra_passes, Call(LastLogits, pasted=True))
        return dataclasses.replace(recipe, extra_passes=passes)
