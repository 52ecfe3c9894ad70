"""Spares two of XNNPACK's passes from exporting their patterns for a graph that cannot match.

That export is a third of the first lowering in a process. It assumes that each pass asks for its
patterns in a function whose `graph_module` is the graph to search.
"""

import sys
from collections.abc import Callable
from typing import Any

from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa

from explorer.capture.hooks import Hooks
from explorer.fx import nodes

# Where each pass gets its patterns, and ops that are in all of them. A test holds that.
NEEDED_OPS = {
    (bilinear_2d, "get_graphs_dict"): {"aten.upsample_bilinear2d.vec"},
    (sdpa, "get_graphs"): {"aten.bmm.default", "aten._softmax.default", "aten.any.dim"},
}


def export_only_where_needed(hooks: Hooks) -> None:
    """Give each of these passes no patterns for a graph that lacks an op that they all hold."""
    for (module, name), needed in NEEDED_OPS.items():
        hooks.set(module, name, _none_without(needed, getattr(module, name)))


def _none_without(needed: set[str], get_patterns: Callable[[], Any]) -> Callable[[], Any]:
    def patterns() -> Any:
        searched = sys._getframe(1).f_locals.get("graph_module")
        if searched is None or needed <= {nodes.op_name(n.target) for n in searched.graph.nodes}:
            return get_patterns()
        return {}

    return patterns
