"""`last_logits`: runs a language model's head on the last position alone."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import Graph, GraphModule, Node

from explorer.backends.calls import Call
from explorer.fx.nodes import example_size
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.positions import name_of, positions_axis
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


def activation_of(node: Node) -> Node:
    return node.all_input_nodes[1 if name_of(node) == "addmm" else 0]


def is_over_vocabulary(product: Node) -> bool:
    """Whether it scores every row of one of the graph's embeddings."""
    tables = (n.all_input_nodes[0] for n in product.graph.nodes if name_of(n) == "embedding")
    width = product.meta["val"].shape[-1]
    is_wide = isinstance(width, int) and width >= 1000
    return is_wide and any(table.meta["val"].shape[0] == width for table in tables)


def path_to_logits(logits: Node) -> list[Node]:
    """The calls from the hidden states to an output, if they are a head's. The last comes first."""
    value = logits.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.dim() != 3 or len(logits.users) != 1:
        return []
    # It may be the new value of a buffer or an input, which needs every position.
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
    name = name_of(node)
    if name == "view_copy":
        return str(node.meta["val"].shape[-1]) == str(source.meta["val"].shape[-1])
    if name in ("add", "mul", "div"):
        others = (each.meta["val"] for each in node.all_input_nodes[1:])
        return all(isinstance(each, torch.Tensor) and each.dim() <= 1 for each in others)
    return "quantize" in name or name in ("tanh", "alias_copy", "_to_copy", "_to_dim_order_copy")


def heads(graph: Graph) -> list[tuple[list[Node], int]]:
    """The path to each output of logits whose positions are known, and the axis that has them."""
    paths = filter(None, map(path_to_logits, graph.output_node().all_input_nodes))
    found = (
        (path, positions_axis(activation_of(path[-1]), path[0].meta["val"].shape[-1]))
        for path in paths
    )
    return [(path, axis) for path, axis in found if axis is not None]


class LastLogits(ExportPass):
    """Cuts each output of logits to its last position. The axis stays, with a length of 1."""

    def call(self, graph_module: GraphModule) -> PassResult:
        graph, aten = graph_module.graph, exir_ops.edge.aten
        for path, axis in heads(graph):
            first = path[-1]
            hidden = activation_of(first)
            # A scale that is chosen at run time is then chosen for that position alone.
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
        # This works out the new shapes.
        return super().call(graph_module)


def cut_like(logits: Any, returned: Any) -> Any:
    """The last position of an output, if that is all that the program's node gives."""
    value = returned.meta.get("val") if isinstance(returned, Node) else None
    if not (isinstance(value, torch.Tensor) and isinstance(logits, torch.Tensor)):
        return logits
    if not value.dim() == logits.dim() == 3:
        return logits
    first, second = (slice(-1 if str(size) == "1" else 0, None) for size in value.shape[:2])
    return logits[first, second]


class LastLogitsFix(Fix):
    name = "last_logits"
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

    def apply(self, recipe: Recipe) -> Recipe:
        passes = (*recipe.extra_passes, Call(LastLogits, pasted=True))
        return dataclasses.replace(recipe, extra_passes=passes)
