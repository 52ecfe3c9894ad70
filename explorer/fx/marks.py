"""The ids that the explorer leaves on FX nodes. None of them reaches the `.pte`.

`meta["custom"]` is the one field that survives decomposition and Inductor's tracing. Nodes share
that dictionary, so it is replaced and never updated. One XNNPACK pass overwrites it on quantise
nodes, so op ids are also kept in a field of their own, which ExecuTorch's passes carry along.
"""

from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from explorer.fx import nodes

_ORIGIN = "explorer_origin"
_OPS = "explorer_ops"


def _set_custom(node: Node, key: str, value: Any) -> None:
    node.meta["custom"] = {**(node.meta.get("custom") or {}), key: value}


def annotations(node: Node) -> dict[str, Any]:
    """The plain data that others have put in a node's `custom`, as Arm's quantiser does."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items() if isinstance(key, str)}
        return value if isinstance(value, bool | int | str) else None

    custom = node.meta.get("custom") or {}
    return {key: plain(each) for key, each in custom.items() if key not in (_ORIGIN, _OPS)}


def origin(node: Node) -> int | None:
    """The id of the ATen call that this node came from."""
    found: int | None = (node.meta.get("custom") or {}).get(_ORIGIN)
    return found


def set_origin(node: Node, aten_id: int) -> None:
    """Mark a node as coming from this ATen call."""
    _set_custom(node, _ORIGIN, aten_id)


def op_ids(node: Node) -> tuple[int, ...]:
    """The ids of the edge ops that this node stands for: several, if a pass fused them."""
    if _OPS in node.meta:
        return tuple(node.meta[_OPS])
    return tuple((node.meta.get("custom") or {}).get(_OPS, ()))


def op_id(node: Node) -> int | None:
    """The first of the node's op ids, or None."""
    return next(iter(op_ids(node)), None)


def set_op_ids(node: Node, ids: Iterable[int]) -> None:
    """Mark a node as standing for these edge ops."""
    node.meta[_OPS] = tuple(ids)
    _set_custom(node, _OPS, list(node.meta[_OPS]))


def served_op_ids(node: Node) -> tuple[int, ...]:
    """The node's ops; for a constant or an inserted copy, the nearest ops that it feeds."""
    frontier = [node]
    while frontier:
        calls = (each for each in frontier if each.op == "call_function")
        if found := unique(op for each in calls for op in op_ids(each)):
            return found
        frontier = list(dict.fromkeys(user for each in frontier for user in each.users))
    return next((op_ids(source) for source in node.all_input_nodes if op_ids(source)), ())


def writer_id(value: Node) -> int | None:
    """The op that computes this value of a lowered graph, inside a delegate too."""
    call = nodes.producer(value)
    if not nodes.is_delegate(call):
        return op_id(call)
    results = nodes.lowered_module(call).original_module.graph.output_node().args[0]
    place: Any = 0 if call is value else value.args[1]
    # The delegate's own mutations come first, and are not among its results.
    return op_id(nodes.producer(results[place - len(call.meta["val"])]))


def unique(ids: Iterable[int]) -> tuple[int, ...]:
    """The ids in order, without repeats."""
    return tuple(dict.fromkeys(ids))
