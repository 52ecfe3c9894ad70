"""Records the inputs and ATen calls of exported programs, and marks each call with its id.

The mark survives decomposition, and so links each edge op to the call that it came from.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.capture import source
from explorer.fx import buffers, marks, nodes, quantized
from explorer.fx.programs import Programs, user_inputs
from explorer.record.graph import AtenCall, Axis, Input
from explorer.record.run import Record

_TRAINING_FLAGS = ("train", "training")


def _calls(programs: Programs) -> Iterator[tuple[str, Node]]:
    for method, program in programs.items():
        yield from ((method, n) for _, n in nodes.walk(program.graph_module) if nodes.is_op(n))


def aten_ids(programs: Programs) -> dict[Node, int]:
    """The id of each ATen call's node. Ids count through the methods in order."""
    return {node: number for number, (_, node) in enumerate(_calls(programs))}


def record_export(record: Record, programs: Programs) -> None:
    """Put the programs' ATen calls, their source text and their inputs in the record."""
    from executorch.exir.tracer import _default_decomposition_table

    table = _default_decomposition_table()
    calls = list(_calls(programs))
    record.aten = tuple(
        AtenCall(
            number,
            method,
            nodes.op_name(node.target),
            source.site_of(quantized.host(node)),
            *nodes.first_output(node),
            core=torch.Tag.core in getattr(node.target, "tags", ()),
            decomposable=isinstance(node.target, torch._ops.OpOverload) and node.target in table,
            training=_in_training_mode(node),
            writes=_written(programs[method], node),
        )
        for number, (method, node) in enumerate(calls)
    )
    source.keep_sources(record.sources, (node for _, node in calls))
    record.inputs = tuple(each for item in programs.items() for each in _inputs(*item))


def _written(program: ExportedProgram, call: Node) -> str | None:
    if (placeholder := buffers.written_by(call)) is None:
        return None
    return str(program.graph_signature.inputs_to_buffers.get(placeholder.name, placeholder.name))


def mark_origins(programs: Programs) -> None:
    """Mark each ATen call's node with its id."""
    for node, number in aten_ids(programs).items():
        marks.set_origin(node, number)


@contextlib.contextmanager
def origins_marked(programs: Programs) -> Iterator[None]:
    """Mark each ATen call with its id during the block, then restore the user's graphs."""
    before = [(node, node.meta.get("custom")) for _, node in _calls(programs)]
    try:
        mark_origins(programs)
        yield
    finally:
        for node, custom in before:
            if custom is None:
                node.meta.pop("custom", None)
            else:
                node.meta["custom"] = custom


def _inputs(method: str, program: ExportedProgram) -> Iterator[Input]:
    placeholders = user_inputs(program)
    examples = pytree.tree_leaves(program.example_inputs)
    first_names: dict[int, str] = {}
    for position, node in enumerate(placeholders):
        described = _describe_input(method, position, node)
        if len(examples) == len(placeholders) and isinstance(examples[position], torch.Tensor):
            first = first_names.setdefault(id(examples[position]), node.name)
            described = dataclasses.replace(
                described, same_as=None if first == node.name else first
            )
        yield described


def _describe_input(method: str, position: int, node: Node) -> Input:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return Input(method, position, node.name, None, f"{type(value).__name__} {value}")
    axes = tuple(
        _describe_axis(index, size)
        for index, size in enumerate(value.shape)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    )
    shape, dtype = nodes.shape_of(value.shape), nodes.dtype_name(value.dtype)
    return Input(method, position, node.name, shape, dtype, nodes.dim_order(value), axes)


def _describe_axis(index: int, size: Any) -> Axis:
    def finite(limit: Any) -> int | None:
        return int(limit) if limit.is_Integer and limit < 2**63 else None

    limits = size.node.shape_env.bound_sympy(size.node.expr)
    planned = nodes.bounded_size(size)
    bound = planned if 0 < planned < 2**63 else None
    example = nodes.example_size(size)
    return Axis(index, str(size), example, finite(limits.lower), finite(limits.upper), bound)


def _in_training_mode(node: Node) -> bool:
    """Whether this is a dropout that drops, or a batch norm that updates its statistics."""
    given = nodes.arguments_by_name(node)
    if not any(given.get(flag) is True for flag in _TRAINING_FLAGS):
        return False
    return bool(given.get("p") or given.get("dropout") or given.get("running_mean"))
