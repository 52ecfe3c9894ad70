"""The edge ops that each node of Inductor's graph stands for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch.fx import Graph, Node

from explorer.fx import marks, nodes
from explorer.record.graph import Op
from explorer.util import units

Ids = dict[Node, tuple[int, ...]]
_PRODUCTS = ("linear", "addmm", "mm", "bmm", "matmul")
_FUSED_NAMESPACES = ("mkldnn.", "mkl.", "onednn.")


def op_ids(graphs: Iterable[Graph], ops: Sequence[Op]) -> Ids:
    """`ops` are the partition's.

    A node that one of Inductor's passes made has no mark, and serves the ops that it feeds. One
    that replaces a pattern keeps only one op's mark, and is given the others here.
    """
    calls = [node for graph in graphs for node in graph.nodes if nodes.is_op(node)]
    ids = {node: marks.served_op_ids(node) for node in calls}
    homes = {op_id: node for node in calls if is_fusion(node) for op_id in ids[node]}
    present = {op_id for node in calls for op_id in marks.op_ids(node)}
    lost = [op for op in ops if op.id not in present and not op.constant]
    for op_id, home in _homes_of_lost(lost, ops, homes).items():
        ids[home] = tuple(sorted({*ids[home], op_id}))
    return ids


def is_fusion(node: Node) -> bool:
    """A library's fused op, or a function that Inductor lowers to one."""
    name = nodes.op_name(node.target)
    is_pattern = getattr(node.target, "_inductor_lowering_function", False)
    return is_pattern or name.startswith(_FUSED_NAMESPACES) or "scaled_dot_product" in name


def _is_product(op: Op) -> bool:
    name = units.short_op(op.op)
    return name in _PRODUCTS or name.startswith("conv")


def _homes_of_lost(lost: list[Op], ops: Sequence[Op], homes: dict[int, Node]) -> dict[int, Node]:
    """A pattern starts at a product, and takes in the ops that follow it."""
    anchored = {op.id: homes[op.id] for op in ops if op.id in homes and _is_product(op)}
    found: dict[int, Node] = {}
    waiting: list[int] = []
    for op in lost:
        if _is_product(op) or not set(op.inputs).isdisjoint(waiting):
            waiting.append(op.id)
        elif home := next((anchored[each] for each in op.inputs if each in anchored), None):
            found[op.id] = anchored[op.id] = home
    readers = defaultdict(list)
    for op in ops:
        for source in op.inputs:
            readers[source].append(op.id)
    later = {op_id: node for op_id, node in homes.items() if op_id not in anchored}
    for op_id in reversed(waiting):
        if home := next((later[each] for each in readers[op_id] if each in later), None):
            found[op_id] = later[op_id] = home
    return found
