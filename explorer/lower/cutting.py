"""Speeds up two steps of ExecuTorch 1.5 whose time grows with the graph times its partitions.

ExecuTorch 1.6 has rewritten both, and these shortcuts then find nothing to do.
"""

import sys
import threading
import types
from typing import Any

from explorer.capture import targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.targets import Target

FLATTEN = Target("torch.utils._pytree", "tree_iter")
CAN_MERGE = Target(
    "executorch.exir.backend.canonical_partitioners.group_partitioner",
    "GroupBasedPartitioner._can_merge_partitions",
)


def copy_nodes_unchecked(hooks: Hooks) -> None:
    """The whole graph is copied for each partition that is cut out of it.

    Half of that is torch's search for arguments to warn of, which it made when each node was new.
    """
    thread, flatten = threading.get_ident(), FLATTEN.function()

    def leaves(*args: Any, **kwargs: Any) -> Any:
        is_for_a_copy = sys._getframe(2).f_code.co_name == "node_copy"
        return () if is_for_a_copy and threading.get_ident() == thread else flatten(*args, **kwargs)

    def cut(call: UpstreamCall) -> Any:
        with Hooks() as inside:
            inside.set(FLATTEN.owner(), FLATTEN.attribute, leaves)
            return call()

    hooks.wrap(targets.CUT_PARTITION, cut)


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
