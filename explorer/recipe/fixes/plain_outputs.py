"""`plain_outputs`: returns a flat tuple, in place of a structure that a program cannot store."""

import copy
import dataclasses
from collections.abc import Iterator

from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


def plain_outputs(program: ExportedProgram) -> ExportedProgram:
    """Return the outputs as one flat tuple, in the order in which the runtime gives them anyway."""
    result = copy.copy(program)
    result._module_call_graph = [copy.copy(each) for each in program.module_call_graph]
    root = result.module_call_graph[0]
    flat = pytree.tree_structure((0,) * root.signature.out_spec.num_leaves)
    root.signature = dataclasses.replace(root.signature, out_spec=flat)
    return result


class PlainOutputs(Fix):
    """Runs `plain_outputs`."""

    name = "plain_outputs"
    changes = ("exported graph",)
    exact = True

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """None: it is offered only once it has been tried on a failure."""
        return iter(())

    def apply(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, rewrites=(*recipe.rewrites, plain_outputs))
