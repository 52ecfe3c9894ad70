"""What the exact rewrites of the edge graph share."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from explorer.backends.calls import Call
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


def readers(value: Node) -> list[Node]:
    """The nodes that read this value's memory. In the emitted program a view is not a copy."""
    views = (user for user in value.users if user.target == exir_ops.edge.aten.view_copy.default)
    return [*value.users, *(each for view in views for each in readers(view))]


class Rewrite(ExportPass):
    """Replaces each call that `fits` with what `replacement` builds."""

    def fits(self, node: Node) -> bool:
        raise NotImplementedError

    def replacement(self, node: Node) -> Node:
        raise NotImplementedError

    def add(self, node: Node, op: Any, *args: Any) -> Node:
        """A new call, which takes its place in the source from `node`."""
        new = node.graph.call_function(op, args)
        new.meta = dict(node.meta)
        return new

    def call(self, graph_module: GraphModule) -> PassResult:
        for module in graph_module.modules():
            if not isinstance(module, GraphModule):
                continue
            for node in list(module.graph.nodes):
                if node.op == "call_function" and self.fits(node):
                    with node.graph.inserting_before(node):
                        node.replace_all_uses_with(self.replacement(node))
                    node.graph.erase_node(node)
            module.graph.eliminate_dead_code()
        # This works out the new calls' shapes.
        return super().call(graph_module)


class RewriteFix(Fix):
    """It is on offer where its rewrite fits an op that is on the CPU."""

    rewrite: ClassVar[type[Rewrite]]

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        yield cls()

    def fits(self, node: Node, record: Record) -> bool:
        return self.rewrite().fits(node)

    def apply(self, recipe: Recipe) -> Recipe:
        passes = (*recipe.extra_passes, Call(self.rewrite, pasted=True))
        return dataclasses.replace(recipe, extra_passes=passes)
