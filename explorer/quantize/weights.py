"""Finds, for each quantised weight, the float one that it was made from, and its name."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from explorer.capture.source import site_of
from explorer.fx import nodes, quantized
from explorer.fx.programs import detached, stored_tensors

# How export names the tensors inside a tensor subclass.
_INSIDE_A_SUBCLASS = re.compile(r"parametrizations\.(\w+)\.original\d+$")


@dataclass(frozen=True)
class FloatWeight:
    """The float tensor behind a quantised weight, and its name in the model if it has one."""

    value: torch.Tensor
    name: str | None


class _QuantizingNothing(Quantizer):
    def annotate(self, model: GraphModule) -> GraphModule:
        return model

    def validate(self, model: GraphModule) -> None:
        pass


def float_weights(program: ExportedProgram, in_float: ExportedProgram) -> dict[Node, FloatWeight]:
    """The float weight behind each dequantise node of a stored weight.

    The two programs' weights are paired in order, among those with the same op, position and shape.
    """
    module = detached(in_float, graph=True).module()
    if _batch_norms(program.graph.nodes) < _batch_norms(module.graph.nodes):
        # This folds the batch norms, as it did for the quantised graph.
        module = prepare_pt2e(module, _QuantizingNothing())
    stored = (node for node in module.graph.nodes if node.op == "get_attr")
    theirs = _operands(module.graph, quantized.constants(module.graph, stored))

    def value(node: Node) -> Any:
        target: Any = node.target
        if node.op == "get_attr":
            return operator.attrgetter(target)(module).detach()
        return target(*map_arg(node.args, value), **map_arg(node.kwargs, value))

    found = {}
    for use, ours in _operands(program.graph, quantized.constants_of(program)).items():
        if len(theirs[use]) != len(ours):
            continue
        for node, original in zip(ours, theirs[use], strict=True):
            if quantized.role(node) == "dequantize":
                name = str(original.target) if original.op == "get_attr" else None
                found[node] = FloatWeight(value(original), name)
    return found


def _batch_norms(graph: Iterable[Node]) -> int:
    return sum(nodes.is_op(node) and "batch_norm" in quantized.short_name(node) for node in graph)


def _operands(graph: Graph, fixed: set[Node]) -> dict[Any, list[Node]]:
    """The constant tensors that ops read, by the op, the argument's place and the shape."""
    found = defaultdict(list)
    for node in quantized.live(graph):
        if not nodes.is_op(node) or quantized.is_plumbing(node):
            continue
        for at, operand in enumerate(node.args):
            is_fixed = isinstance(operand, Node) and operand in fixed
            shape, _ = nodes.first_output(operand) if is_fixed else (None, None)  # type: ignore[arg-type]
            if shape:
                found[quantized.short_name(node), at, shape].append(operand)
    return found  # type: ignore[return-value]


def weight_name(program_names: dict[Node, str], source: Node, known: FloatWeight | None) -> str:
    """What the float model calls the weight that this dequantise or stored tensor gives."""
    if known and known.name:
        return known.name
    stored = source
    while stored.all_input_nodes:
        stored = stored.all_input_nodes[0]
    name = program_names.get(stored, stored.name)
    if not name.startswith("_frozen_param"):
        return _INSIDE_A_SUBCLASS.sub(r"\1", name)
    reader = quantized.host(source)
    argument = nodes.argument_names(reader).get(source, "weight")
    return ".".join(filter(None, (site_of(reader).module, argument)))


def stored_names(program: ExportedProgram) -> dict[Node, str]:
    """The name of the parameter, buffer or constant behind each placeholder."""
    return {node: name for node, (name, _) in stored_tensors(program)}


def better_names(program: ExportedProgram, known: dict[Node, FloatWeight]) -> dict[str, str]:
    """Readable names, such as `fc.weight.scale`, for the tensors that `convert_pt2e` numbered."""
    names, found = stored_names(program), {}
    for node in program.graph.nodes:
        if quantized.role(node) == "dequantize" and node.all_input_nodes[0] in names:
            weight = weight_name(names, node, known.get(node))
            parts = nodes.argument_names(node)
            for source in filter(names.__contains__, node.all_input_nodes):
                part = "" if source is node.all_input_nodes[0] else f".{parts[source].rstrip('s')}"
                found[names[source]] = weight + part
    return found


def edge_names(program: ExportedProgram) -> dict[str, str]:
    """Readable names for the tensors that decomposition takes out of each tensor subclass."""
    found = {}
    for name, tensor in program.state_dict.items():
        if hasattr(tensor, "__tensor_flatten__"):
            module, dot, own = name.rpartition(".")
            for at, part in enumerate(tensor.__tensor_flatten__()[0]):
                stored = f"{module}{dot}parametrizations.{own}.original{at}"
                found[stored] = f"{name}.{part}" if at else name
    return found
