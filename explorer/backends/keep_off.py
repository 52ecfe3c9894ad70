"""Stops a partitioner from delegating an op, by showing it another op in that one's place.

`run.script()` pastes these functions word for word, so they use only torch and ExecuTorch.
"""

import copy
from typing import Any

from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.dialects._ops import ops as exir_ops
from torch.export import ExportedProgram
from torch.fx import Node


def name_and_number(op: str) -> tuple[str, tuple[int, ...]]:
    """Split `OP` or `OP#NUMBER` into the name, and the number as no argument or one."""
    name, _, number = op.partition("#")
    return name, (int(number),) if number else ()


def call_behind(sources: list[Any], op: str) -> str | None:
    """The name of the earliest call of `op` that a node was made from, going by its `from_node`."""
    for source in sources:
        if name := call_behind(source.from_node, op) or (source.target == op and source.name):
            return str(name)
    return None


def with_its_quantized_layer(node: Node) -> list[Node]:
    """The node; and if it is an int8 layer's activation, that layer too.

    Such a layer's output is quantised only after the activation, so it cannot be delegated alone.
    """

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
    """The nodes of the program's graph and of its control-flow branches."""
    graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
    return [node for graph in graphs for node in graph.nodes]


def chosen_nodes(program: ExportedProgram, op: str, number: int | None) -> set[Node]:
    """The nodes that are, or were decomposed from, each call of `op`; or call `number`, from 1."""
    calls: dict[Any, list[Node]] = {}
    for node in all_nodes(program):
        # PT2E gives its quantise and dequantise nodes the origin of the op before them.
        is_piece = node.op == "call_function" and "quantize_per_" not in str(node.target)
        origin = is_piece and call_behind(node.meta.get("from_node", []), op)
        # A call that is already hidden still counts, or the later ones would be renumbered.
        target = node.meta.get("hidden_target", node.target)
        if origin or op in (str(target), getattr(target, "__name__", "")):
            calls.setdefault(origin or node, []).append(node)
    wanted = list(calls.values()) if number is None else list(calls.values())[number - 1 : number]
    return {each for pieces in wanted for node in pieces for each in with_its_quantized_layer(node)}


def partition_without(partitioner: Any, program: Any, hidden: set[Node], shown_as: Any) -> Any:
    """Run the partitioner while the hidden nodes call `shown_as`, an op that it does not take."""
    targets = {node: node.target for node in hidden if "hidden_target" not in node.meta}
    for node, target in targets.items():
        node.meta["hidden_target"], node.target = target, shown_as
    try:
        return partitioner.partition(program)
    finally:
        for node, target in targets.items():
            node.target = target
            del node.meta["hidden_target"]


def keeping_on_cpu(partitioner: Any, op: str, number: int | None = None) -> Any:
    """A copy of the partitioner that does not delegate this op, alone or in a fused pattern."""

    def ops_to_not_decompose(program: ExportedProgram) -> Any:
        kept, check = partitioner.ops_to_not_decompose(program)
        hidden = {node.name for node in chosen_nodes(program, op, number)}
        return kept, lambda node: node.name not in hidden and (check is None or check(node))

    def partition(program: ExportedProgram) -> Any:
        # Each partitioner takes calls away, so later ones reuse the first one's choice.
        mark = f"keep_on_cpu:{op}#{number}"
        marked = {node for node in all_nodes(program) if mark in node.meta}
        hidden = marked or chosen_nodes(program, op, number)
        for node in hidden:
            node.meta[mark] = True
        return partition_without(partitioner, program, hidden, exir_ops.edge.aten.digamma.default)

    narrowed = copy.copy(partitioner)
    narrowed.ops_to_not_decompose, narrowed.partition = ops_to_not_decompose, partition
    return narrowed


def keep_off_aoti(partitioner: Any, ops: list[str], number: int | None = None) -> Any:
    """A copy of an `AotiPartitioner` that leaves these ops, decomposed, to ExecuTorch's kernels."""

    def ops_to_not_decompose(program: ExportedProgram) -> Any:
        kept, check = partitioner.ops_to_not_decompose(program)
        return [op for op in kept if str(op) not in ops], check

    def partition(program: ExportedProgram) -> Any:
        hidden = {node for op in ops for node in chosen_nodes(program, op, number)}
        # It takes every op but a call of another delegate.
        return partition_without(partitioner, program, hidden, executorch_call_delegate)

    narrowed = copy.copy(partitioner)
    narrowed.ops_to_not_decompose, narrowed.partition = ops_to_not_decompose, partition
    return narrowed
