"""Speeds up two steps of ExecuTorch 1.5 whose time grows with the graph times its partitions.

ExecuTorch 1.6 has rewritten both, and these shortcuts then find nothing to do.
"""

import threading
import types
import weakref
from typing import Any

from torch.fx import Graph, GraphModule, Node

from explorer.capture import targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.targets import Target

SORT = Target("torch.fx.passes.tools_common", "legalize_graph", ("gm",))
CAN_MERGE = Target(
    "executorch.exir.backend.canonical_partitioners.group_partitioner",
    "GroupBasedPartitioner._can_merge_partitions",
)


def sort_in_place(hooks: Hooks) -> None:
    """The whole graph is sorted into a new copy for each partition that is cut out of it.

    Only the first is a copy, which nothing else holds. Later ones move its nodes.
    """
    from executorch.exir import lowered_backend_module as upstream

    if getattr(upstream, SORT.attribute, None) is not (sort := SORT.function()):
        return
    thread, own = threading.get_ident(), weakref.WeakSet[Graph]()

    def sorted_graph(module: GraphModule) -> GraphModule:
        if module.graph in own and threading.get_ident() == thread:
            _arrange(module.graph, _order_of(sort, module.graph))
            module.recompile()
        else:
            own.add(sort(module).graph)
        return module

    def cut(call: UpstreamCall) -> Any:
        with Hooks() as inside:
            inside.set(upstream, SORT.attribute, sorted_graph)
            return call()

    hooks.wrap(targets.CUT_PARTITION, cut)


def _order_of(sort: Any, graph: Graph) -> list[Node]:
    """The order in which torch's sort would copy the nodes."""
    thread, copy, order = threading.get_ident(), Graph.node_copy, list[Node]()

    def noted(new: Graph, node: Node, *rest: Any, **named: Any) -> Node:
        if threading.get_ident() != thread:
            return copy(new, node, *rest, **named)
        order.append(node)
        new._len += 1  # The sort takes a shorter graph for a cycle.
        return node

    with Hooks() as inside:
        inside.set(Graph, "node_copy", noted)
        sort(types.SimpleNamespace(graph=graph))
    return order


def _arrange(graph: Graph, order: list[Node]) -> None:
    """Leave a graph as its copy in this order would be. Later cuts go by its users and names."""
    graph._graph_namespace = names = type(graph._graph_namespace)()
    for node in order:
        graph._root.prepend(node)
        names.create_name(node.name, node)
        node.users.clear()
        for source in node.all_input_nodes:
            source.users[node] = None


def find_cycles_by_sets(hooks: Hooks) -> None:
    """Before each merge, every node downstream of two partitions is looked up in them, one by one.

    The search is given only those that are in them.
    """
    can_merge = CAN_MERGE.function()
    if can_merge.__code__.co_varnames[:4] != ("self", "p1", "p2", "partitions_by_id"):
        return

    def narrowed(partitioner: Any, first: int, second: int, partitions: Any) -> Any:
        viewer = partitioner.dependency_viewer
        own = {*partitions[first].nodes, *partitions[second].nodes}
        partitioner.dependency_viewer = types.SimpleNamespace(
            downstreams_of=lambda node: own & viewer.downstreams_of(node)
        )
        try:
            return can_merge(partitioner, first, second, partitions)
        finally:
            partitioner.dependency_viewer = viewer

    hooks.set(CAN_MERGE.owner(), CAN_MERGE.attribute, narrowed)
