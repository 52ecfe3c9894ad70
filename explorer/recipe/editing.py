"""Finds and edits the calls of an exported program, for the fixes that rewrite it."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node


def graph_modules(program: ExportedProgram) -> list[GraphModule]:
    """A program's graph module, and those of its branches."""
    return [each for each in program.graph_module.modules() if isinstance(each, GraphModule)]


def called_ops(program: ExportedProgram) -> set[Any]:
    """The ops that a program calls."""
    return {node.target for each in graph_modules(program) for node in each.graph.nodes}


def calls_of(program: ExportedProgram, ops: list[Any]) -> list[Node]:
    """A program's calls of these ops."""
    return [n for each in graph_modules(program) for n in each.graph.nodes if n.target in ops]


def tensor_arguments(call: Node) -> list[Node]:
    """The nodes that give a call its tensors."""
    return [each for each in call.all_input_nodes if torch.is_tensor(each.meta.get("val"))]


def insert_call(beside: Node, op: Any, *args: Any) -> Node:
    """Insert a call of `op` that has the source line of `beside`."""
    new = beside.graph.call_function(op, args)
    new.meta = {**beside.meta, "val": op(args[0].meta["val"], *args[1:])}
    return new


def retraced(program: ExportedProgram) -> ExportedProgram:
    """A program with no writes, and with its shapes and strides worked out again."""
    for module in graph_modules(program):
        module.recompile()
    result: ExportedProgram = program.run_decompositions({})
    return result


def without_views(program: ExportedProgram) -> ExportedProgram:
    """The program with a reshape for each view, since a new op's result may have other strides."""
    # With no writes left, it makes no difference whether a view copies.
    aten, result = torch.ops.aten, retraced(program)
    for node in calls_of(result, [aten.view.default, aten._unsafe_view.default]):
        node.target = aten.reshape.default
    for module in graph_modules(result):
        module.recompile()
    return result
