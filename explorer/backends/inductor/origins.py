"""Which of Inductor's graph nodes a launch really computes.

Inductor's own `origins` hold more: what made a template's inputs, and for a copy that prepares one
input of a call, the call with all of its other inputs.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch._inductor import utils
from torch._inductor.virtualized import V
from torch.fx import Node

from explorer.fx import nodes


def computes(node: Node) -> bool:
    target = nodes.aten_target(node.target)
    return not getattr(target, "is_view", False) and not nodes.moves_data(node)


def of_call(extern: Any, members: list[Any]) -> list[Node]:
    """For a fallback, or a Triton kernel that was written by hand."""
    own = extern.origin_node or getattr(extern, "fx_node", None)
    if isinstance(own, Node) and nodes.is_op(own):
        return [own, *of_generated(members[1:])]
    return of_generated(members)


def of_generated(members: list[Any]) -> list[Node]:
    """`members` are the launch's scheduler nodes, which each write one buffer."""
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
