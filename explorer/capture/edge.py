"""Numbers the edge graph's ops, which gives every later stage its identity."""

from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture import source
from explorer.fx import arguments, marks, nodes
from explorer.fx.programs import Programs, stored_tensors
from explorer.fx.traits import draws_numbers, estimate_flops, moves_data
from explorer.record.graph import Constant, Op
from explorer.record.run import Record


def record_ops(record: Record, programs: Programs) -> None:
    ops: list[Op] = []
    constants: list[Constant] = []
    for method, program in programs.items():
        stored = dict(stored_tensors(program))
        fixed = {node for node, (_, kind) in stored.items() if kind != "mutated buffer"}
        owners: dict[Any, int] = {}
        for branch, node in nodes.walk(program.graph_module):
            if node.op != "call_function":
                continue
            if _is_constant(node, fixed):
                fixed.add(node)
            if nodes.is_op(node):
                marks.set_op_ids(node, [len(ops)])
                owners.update((body.graph, len(ops)) for _, body in nodes.branches(node))
                parent = owners.get(node.graph)
                ops.append(_describe(record, len(ops), method, node, node in fixed, branch, parent))
        constants.extend(_describe_stored(method, program, *item) for item in stored.items())
    record.ops = tuple(ops)
    record.constants = tuple(constants)


def _describe_stored(
    method: str, program: ExportedProgram, node: Node, identity: tuple[str, str]
) -> Constant:
    name, kind = identity
    users = marks.unique(op for user in node.users for op in marks.op_ids(user))
    all_zero = None
    if kind == "mutated buffer":
        value: Any = program.state_dict.get(name, program.constants.get(name))
        all_zero = not bool(value.any()) if value.device.type != "meta" else None
    return Constant(
        method, name, kind, nodes.byte_count(node.meta.get("val")), users, None, all_zero
    )


def _is_constant(node: Node, fixed: set[Node]) -> bool:
    return all(each in fixed for each in node.all_input_nodes) and not draws_numbers(node)


def _describe(
    record: Record,
    number: int,
    method: str,
    node: Node,
    constant: bool,
    branch: str,
    parent: int | None,
) -> Op:
    origin = marks.origin(node)
    if origin is not None and origin >= len(record.aten):
        origin = None
    site = source.site_of(node) if origin is None else record.aten[origin].site
    name = nodes.op_name(node.target)
    sources = (nodes.producer(each) for each in node.all_input_nodes)
    copies = moves_data(node)
    shape, dtype = nodes.first_output(node)
    return Op(
        id=number,
        method=method,
        name=node.name,
        op=name,
        origin=origin,
        site=site,
        call=nodes.arguments_text(node, lambda each: each.name),
        inputs=marks.unique(op for s in sources if nodes.is_op(s) for op in marks.op_ids(s)),
        out_shape=shape,
        out_dtype=dtype,
        out_bytes=nodes.byte_count(node.meta.get("val")),
        in_bytes=sum(nodes.byte_count(each.meta.get("val")) for each in node.all_input_nodes),
        flops=0 if copies else estimate_flops(node),
        constant=constant,
        moves_data=copies,
        branch=branch or None,
        parent=parent,
        arguments=arguments.encode(node),
    )
