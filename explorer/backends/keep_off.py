"""Plain ExecuTorch code, which is shown to the user to paste."""

import copy
from typing import Any

from executorch.exir.dialects._ops import ops as exir_ops
from torch.export import ExportedProgram
from torch.fx import Node


def call_behind(sources: list[Any], op: str) -> str | None:
    """The name of the earliest call of `op` that a node was made from, going by its `from_node`."""
    for source in sources:
        if name := call_behind(source.from_node, op) or (source.target == op and source.name):
            return str(name)
    return None


def with_its_quantized_layer(node: Node) -> list[Node]:
    """An int8 layer whose output is quantised only after its activation cannot do without it."""

    def any_is(nodes: Any, name: str) -> bool:
        return any(f".{name}_per_tensor.default" in str(each.target) for each in nodes)

    if not (any_is(node.users, "quantize") and len(node.all_input_nodes) == 1):
        return [node]
    [last] = node.all_input_nodes
    call = last.meta.get("torch_fn", last)
    layer = [each for each in node.graph.nodes if each.meta.get("torch_fn", each) == call]
    layer = [each for each in layer if each.op == "call_function" and each is not node]
    is_int8 = any(any_is(each.all_input_nodes, "dequantize") for each in layer)
    return [node, *layer] if is_int8 and not any_is([last], "dequantize") else [node]


def all_nodes(program: ExportedProgram) -> list[Node]:
    graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
    return [node for graph in graphs for node in graph.nodes]


def chosen_nodes(program: ExportedProgram, op: str, number: int | None) -> set[Node]:
    """Each call of `op`, or its pieces. With a `number`, only that call, counting from 1."""
    calls: dict[Any, list[Node]] = {}
    for node in all_nodes(program):
        # PT2E gives its quantise and dequantise nodes the origin of the op before them.
        is_piece = node.op == "call_function" and "quantize_per_" not in str(node.target)
        origin = is_piece and call_behind(node.meta.get("from_node", []), op)
        if origin or op in (str(node.target), getattr(node.target, "__name__", "")):
            calls.setdefault(origin or node, []).append(node)
    wanted = list(calls.values()) if number is None else list(calls.values())[number - 1 : number]
    return {each for pieces in wanted for node in pieces for each in with_its_quantized_layer(node)}


def keeping_on_cpu(partitioner: Any, op: str, number: int | None = None) -> Any:
    """The partitioner, blind to this op: it sees one that it takes neither alone nor fused."""

    def ops_to_not_decompose(program: ExportedProgram) -> Any:
        kept, check = partitioner.ops_to_not_decompose(program)
        hidden = {node.name for node in chosen_nodes(program, op, number)}
        return kept, lambda node: node.name not in hidden and (check is None or check(node))

    def partition(program: ExportedProgram) -> Any:
        # An earlier partitioner takes calls away, so its count is the one that holds.
        mark = f"keep_on_cpu:{op}#{number}"
        marked = [node for node in all_nodes(program) if mark in node.meta]
        targets = {node: node.target for node in marked or chosen_nodes(program, op, number)}
        try:
            for node in targets:
                node.meta[mark] = True
                node.target = exir_ops.edge.aten.digamma.default
            return partitioner.partition(program)
        finally:
            for node, target in targets.items():
                node.target = target

    narrowed = copy.copy(partitioner)
    narrowed.ops_to_not_decompose, narrowed.partition = ops_to_not_decompose, partition
    return narrowed
