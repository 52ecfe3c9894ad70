"""Traces each kernel launch to the nodes of Inductor's graph, and those to edge ops.

Inductor's own `origins` hold more than a launch computes: what made a template's inputs, and for a
copy that prepares one input of a call, the call with all of its other inputs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch._inductor import utils
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from explorer.fx import marks, nodes
from explorer.record.graph import Op
from explorer.util import units

Ids = dict[Node, tuple[int, ...]]
_PRODUCTS = ("linear", "addmm", "mm", "bmm", "matmul")
_FUSED_NAMESPACES = ("mkldnn.", "mkl.", "onednn.")


def computes(node: Node) -> bool:
    """Whether the node does arithmetic, and does not only view or copy a tensor."""
    target = nodes.aten_target(node.target)
    return not getattr(target, "is_view", False) and not nodes.moves_data(node)


def of_call(extern: Any, members: list[Any]) -> list[Node]:
    """The nodes that a fallback, or a Triton kernel that was written by hand, computes."""
    own = extern.origin_node or getattr(extern, "fx_node", None)
    if isinstance(own, Node) and nodes.is_op(own):
        return [own, *of_generated(members[1:])]
    return of_generated(members)


def of_generated(members: list[Any]) -> list[Node]:
    """The nodes that a generated kernel computes. `members` are its scheduler nodes."""
    return list(dict.fromkeys(node for member in members for node in _of_member(member)))


def _of_member(member: Any) -> list[Node]:
    origins = [node for node in utils.aggregate_origins([member]) if node.op == "call_function"]
    if not origins:
        return []
    read = {dep.name for dep in member.read_writes.reads}
    makers = [getattr(V.graph.try_get_buffer(name), "origin_node", None) for name in read]
    pool = set(origins).difference(makers)
    # Nodes of one graph compare by their place in it.
    last = max(node for node in origins if node.graph is origins[0].graph)
    kept = _reached([last], lambda node: node.all_input_nodes, pool | {last})
    if len(makers) == 1 and makers[0] is not None:
        # What reads one buffer does not view or copy any other.
        following = _reached(makers[0].users, lambda node: node.users, kept)
        kept = {node for node in kept if not following or node in following or computes(node)}
    return [node for node in origins if node in kept and nodes.is_op(node)]


def _reached(
    starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], pool: set[Node]
) -> set[Node]:
    found: set[Node] = set()
    waiting = list(starts)
    while waiting:
        if (node := waiting.pop()) in pool and node not in found:
            found.add(node)
            waiting += neighbours(node)
    return found


def op_ids(graphs: Iterable[Graph], ops: Sequence[Op]) -> Ids:
    """The ids of the edge ops that each node stands for, among the partition's `ops`.

    A node that one of Inductor's passes made has no mark, and serves the ops that it feeds. One
    that replaces a pattern keeps only one op's mark, and is given the others here.
    """
    calls = [node for graph in graphs for node in graph.nodes if nodes.is_op(node)]
    ids = {node: marks.served_op_ids(node) for node in calls}
    homes = {op_id: node for node in calls if is_fusion(node) for op_id in ids[node]}
    present = {op_id for node in calls for op_id in marks.op_ids(node)}
    lost = [op for op in ops if op.id not in present and not op.constant]
    for op_id, home in _absorbed_by(lost, ops, homes).items():
        ids[home] = tuple(sorted({*ids[home], op_id}))
    return ids


def is_fusion(node: Node) -> bool:
    """Whether the node is a library's fused op, or a function that Inductor lowers to one."""
    name = nodes.op_name(node.target)
    is_pattern = getattr(node.target, "_inductor_lowering_function", False)
    return is_pattern or name.startswith(_FUSED_NAMESPACES) or "scaled_dot_product" in name


def _is_product(op: Op) -> bool:
    name = units.short_op(op.op)
    return name in _PRODUCTS or name.startswith("conv")


def _absorbed_by(lost: list[Op], ops: Sequence[Op], homes: dict[int, Node]) -> dict[int, Node]:
    """The fused node that absorbed each op that has no node of its own.

    A fused pattern starts at a matrix product or a convolution, and takes in the ops after it.
    """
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
