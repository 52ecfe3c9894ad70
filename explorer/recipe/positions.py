"""Which axis of a language model's hidden states holds the positions, and which the batch.

Shapes cannot tell: `[7, 1, width]` is seven positions of a sequence-first model, or one step for a
batch of seven. But tokens see one another along the positions, and never along the batch. So each
axis of the embedded tokens is followed through the edge graph, to an op that mixes values along it.
`run.script()` holds these definitions word for word.
"""

import math
from typing import Any, NamedTuple

from torch.fx import Node
from torch.utils import _pytree as pytree


class Place(NamedTuple):
    """Where a followed axis lies in a tensor. A view may have merged it with others.

    Attributes:
        step: How far apart two of its neighbours are along `dim`.
    """

    dim: int
    step: int
    length: int


def name_of(node: Node) -> str:
    """`linear`, for `aten.linear.default`."""
    parts = getattr(node.target, "__name__", "").split(".")
    return parts[-2] if len(parts) > 1 else parts[0]


def sizes_of(node: Node) -> list[int]:
    """The shape of its first result in the example. Reading a hint adds no guard."""
    first = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    return [s if isinstance(s, int) else s.node.hint or 0 for s in getattr(first, "shape", ())]


def positions_axis(hidden: Node, vocabulary: int) -> int | None:
    """0 or 1; or None where the graph does not show it, or there is only one position."""
    graph, shown, reached = hidden.graph, set(), set()
    for tokens in (each for each in graph.nodes if name_of(each) == "embedding"):
        if sizes_of(tokens.all_input_nodes[0])[0] != vocabulary:
            continue
        for dim, length in enumerate(sizes_of(tokens)[:-1]):
            places, is_mixed = (
                followed(tokens, Place(dim, 1, length)) if length > 1 else ({}, False)
            )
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


def followed(start: Node, place: Place) -> tuple[dict[Node, Place], bool]:
    """The axis's place in each value that has it, and whether any op mixes values along it."""
    places, is_mixed = {start: place}, False
    for node in start.graph.nodes:
        for source in (each for each in node.all_input_nodes if each in places):
            is_mixed = is_mixed or mixes(node, source, places[source].dim)
            if node not in places and (found := moved(node, source, places[source])):
                places[node] = found
    return places, is_mixed


def is_attention(node: Node) -> bool:
    return "scaled_dot_product" in name_of(node) or "sdpa" in name_of(node)


def mixes(node: Node, source: Node, dim: int) -> bool:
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


def moved(node: Node, source: Node, place: Place) -> Place | None:
    """The axis's place in an op's result, given its place in an operand."""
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
    # These put the tokens among earlier ones, or take those again.
    resizes = ("cat", "index_put", "slice_scatter", "slice_copy", "constant_pad_nd", "convolution")
    return Place(at, 1, after[at]) if name in resizes and length == before[dim] else None
