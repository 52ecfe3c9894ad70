"""`products_as_linear`: writes a product with a stored matrix as `linear`, for quantisers."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.fx import marks
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record
from explorer.util import units


def factors(node: Node) -> tuple[Any, Any, Any] | None:
    """The input, the matrix and the bias of a product that `linear` can compute."""
    aten = torch.ops.aten
    if node.target in (aten.mm.default, aten.matmul.default):
        x, matrix, bias = (*node.args, None)
    elif node.target == aten.addmm.default and not node.kwargs:
        bias, x, matrix = node.args
    else:
        return None
    found: Any = (x, matrix, bias)
    shape = found[1].meta["val"].shape
    fits = len(shape) == 2 and (bias is None or found[2].meta["val"].shape == shape[1:])
    return found if fits and node.meta["val"].is_floating_point() else None


def untransposed(matrix: Any) -> Any:
    """The graph input of which `matrix` is the transpose, or None."""
    aten = torch.ops.aten
    swaps = matrix.target in (aten.t.default, aten.numpy_T.default, aten.mT.default)
    if matrix.target in (aten.transpose.int, aten.permute.default):
        axes = matrix.args[1:] if matrix.target == aten.transpose.int else matrix.args[1]
        swaps = axes[0] % 2 != axes[1] % 2 and (
            matrix.target == aten.transpose.int or axes[0] % 2 == 1
        )
    return matrix.args[0] if swaps and matrix.args[0].op == "placeholder" else None


def products_as_linear(program: ExportedProgram) -> ExportedProgram:
    """Write each `mm`, `addmm` and `matmul` with a stored matrix as `linear`.

    A parameter that only such products read is stored transposed.
    """
    signature, graph = program.graph_signature, program.graph
    products = {node: found for node in graph.nodes if (found := factors(node))}
    flipped = set()
    for stored in graph.find_nodes(op="placeholder"):
        reads = [products.get(user, (stored, None, None)) for user in stored.users]
        is_only_a_matrix = reads and all(m is stored and x is not stored for x, m, _ in reads)
        if (name := signature.inputs_to_parameters.get(stored.name)) and is_only_a_matrix:
            old = program.state_dict[name]
            new = torch.nn.Parameter(old.detach().t().contiguous(), old.requires_grad)
            program.state_dict[name] = new
            stored.meta["val"] = stored.meta["val"].fake_mode.from_tensor(new, static_shapes=True)
            flipped.add(stored)
    for node, (x, matrix, bias) in products.items():
        weight = matrix if matrix in flipped else untransposed(matrix)
        if weight and weight.name not in signature.user_inputs:
            node.target, node.args = torch.ops.aten.linear.default, (x, weight, bias)
    program.graph_module.recompile()
    return program


class ProductsAsLinear(Fix):
    """Runs `products_as_linear` on the exported graph, before a PT2E quantiser sees it."""

    name = "products_as_linear"
    exact = True
    changes = ("exported graph",)
    advice = "The fix writes the matrix product as `linear`, and stores its weight to match."

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """Not offered with torchao, which looks at modules and not at the graph."""
        if not (recipe.quantizing and recipe.quantizing.config) and record.inputs:
            yield cls()

    def fits(self, node: Node, record: Record) -> bool:
        """Whether this edge op comes from a matrix product with a parameter."""
        origin = marks.origin(node)
        exported_op = None if origin is None else units.short_op(record.aten[origin].op)
        if exported_op not in ("mm", "addmm", "matmul"):
            return False
        if units.short_op(node.target.__name__) not in ("mm", "addmm"):  # type: ignore[union-attr]
            return False
        matrix = node.all_input_nodes[-1]
        if "permute" in matrix.name:
            matrix = matrix.all_input_nodes[0]
        return matrix.op == "placeholder" and matrix.name.startswith("p_")

    def works_on(self, record: Record) -> set[int]:
        """Every op of a quantised run, since a delegated product may be left in float too."""
        if record.quantization:
            return {op.id for op in record.ops}
        return super().works_on(record)

    def apply(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, rewrites=(*recipe.rewrites, products_as_linear))
