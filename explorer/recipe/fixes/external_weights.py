"""`external_weights`: moves the weights that delegates hold to the `.ptd` file too."""

import dataclasses
from collections.abc import Iterator

from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule

from explorer.backends.calls import Call, evaluate
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class TagDelegateWeights(ExportPass):
    """Tags each weight, so that a delegate stores it in the file that `external_constants` writes.

    `delegate_external_constants_pass_unlifted` sets the same tag, but only before quantising.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        """Tag every placeholder. A delegate reads the tag of those that are constants."""
        tag = {"delegate_constant_tag": "_default_external_constant"}
        for node in graph_module.graph.find_nodes(op="placeholder"):
            node.meta["custom"] = {**node.meta.get("custom", {}), **tag}
        return PassResult(graph_module, True)


class ExternalWeights(Fix):
    """Runs `TagDelegateWeights` on the edge graph, and sets `external_constants`."""

    name = "external_weights"
    exact = True
    changes = ("edge graph", "emit")
    # After folding, which makes new constants.
    order = 2

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """Offered where `external_constants` is set, and a delegate could follow it."""
        able = {backend.name for backend in recipe.backends if backend.reads_weight_tags}
        holders = {each.id for each in record.partitions if each.backend in able}
        is_asked = getattr(evaluate(recipe.emit_config()), "external_constants", None) is True
        if is_asked and any(each.partition in holders for each in record.constants):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(
            recipe,
            extra_passes=(*recipe.extra_passes, Call(TagDelegateWeights, pasted=True)),
            emit_settings=recipe.emit_settings | {"external_constants": True},
        )
