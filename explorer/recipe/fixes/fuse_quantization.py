"""`fuse_quantization`: fuses non-delegated quantised ops, and loads their kernels."""

import dataclasses
from collections.abc import Iterator

from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule

from explorer.backends.calls import Call
from explorer.recipe.fixes.fix import Fix, undelegated_ops
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class DropPaddingIndex(ExportPass):
    """Drops each embedding's `padding_idx`, which matters only in training and stops fusion."""

    def call(self, graph_module: GraphModule) -> PassResult:
        """Keep only an embedding's table and indices."""
        embedding = exir_ops.edge.aten.embedding.default
        for module in graph_module.modules():
            if isinstance(module, GraphModule):
                for node in module.graph.find_nodes(op="call_function", target=embedding):
                    node.args, node.kwargs = node.args[:2], {}
                module.recompile()
        return PassResult(graph_module, True)


class FuseQuantization(Fix):
    """Sets `do_quant_fusion_and_const_prop`, and imports ExecuTorch's quantised kernels."""

    name = "fuse_quantization"
    changes = ("edge graph", "emit")
    # The fused kernels compute what the quantised graph already does.
    exact = True

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        is_on = "do_quant_fusion_and_const_prop" in recipe.emit_settings
        if not is_on and any(op.quantisation for op in undelegated_ops(record)):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        passes = (*recipe.extra_passes, Call(DropPaddingIndex, pasted=True))
        return dataclasses.replace(recipe.fusing_quantization(), extra_passes=passes)
