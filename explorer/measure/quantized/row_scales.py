"""Rewrites a dynamically quantised graph to round as a backend with a scale for each row does.

With one scale for a tensor, an outlier rounds every other row away. The graph in eager is then
far from a program that is right, and closer to float than it.
"""

import operator
from collections.abc import Collection

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.fx import nodes, quantized
from explorer.fx.programs import detached


def with_row_scales(program: ExportedProgram, linears: Collection[Node]) -> ExportedProgram:
    """A copy in which each of these `linear` calls rounds its input row by row."""
    wanted = {node.name for node in linears if _has_one_dynamic_scale(node)}
    if not wanted:
        return program
    copy, ops = detached(program, graph=True), torch.ops.quantized_decomposed
    for linear in [node for node in copy.graph.nodes if node.name in wanted]:
        dequantize = linear.all_input_nodes[0]
        quantize = dequantize.all_input_nodes[0]
        x, _, _, least, most, dtype = quantize.args[:6]
        call = copy.graph.call_function
        with copy.graph.inserting_before(linear):
            chosen = call(ops.choose_qparams_per_token_asymmetric.default, (x, dtype))
            rounding = (
                *(call(operator.getitem, (chosen, at)) for at in (0, 1)),
                least,
                most,
                dtype,
            )
            integers = call(ops.quantize_per_token.default, (x, *rounding))
            floats = dequantize.meta["val"].dtype
            rounded = call(ops.dequantize_per_token.default, (integers, *rounding, floats))
        linear.replace_input_with(dequantize, rounded)
    copy.graph_module.recompile()
    return copy


def _has_one_dynamic_scale(node: Node) -> bool:
    if node.target != torch.ops.aten.linear.default:
        return False
    source = node.all_input_nodes[0]
    is_dynamic = nodes.op_name(source.target) == "quantized_decomposed.dequantize_per_tensor.tensor"
    return is_dynamic and quantized.is_dynamic(source)
