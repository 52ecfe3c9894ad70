"""Numbers the edge graph's ops, which gives every later stage its identity."""

import dataclasses
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture import source
from explorer.capture.adapter import Adapters
from explorer.fx import arguments, marks, nodes
from explorer.fx.programs import Programs, stored_tensors, user_inputs
from explorer.fx.traits import draws_numbers, estimate_flops, moves_data
from explorer.record.graph import Constant, Op, Partition, Site
from explorer.record.run import Gap, Record


def record_ops(record: Record, programs: Programs, adapters: Adapters) -> None:
    numbering = _Numbering(record, adapters)
    for method, program in programs.items():
        numbering.add(method, program)
    record.ops = tuple(numbering.ops)
    record.constants = tuple(numbering.constants)


def mark_copies(record: Record, programs: Programs) -> None:
    """Give its ids to a graph that was copied before its original was numbered."""
    for method, program in programs.items():
        calls = [node for _, node in nodes.walk(program.graph_module) if nodes.is_op(node)]
        ops = [op for op in record.ops if op.method == method]
        same = [nodes.op_name(node.target) for node in calls] == [op.op for op in ops]
        if same and not any(map(marks.op_ids, calls)):
            for node, op in zip(calls, ops, strict=True):
                marks.set_op_ids(node, [op.id])


class _Numbering:
    def __init__(self, record: Record, adapters: Adapters) -> None:
        self._record, self._adapters = record, adapters
        self.ops: list[Op] = []
        self.constants: list[Constant] = []

    def add(self, method: str, program: ExportedProgram, delegate: Node | None = None) -> None:
        """`delegate` is the call that runs this program, if it was lowered before the export."""
        stored = dict(stored_tensors(program))
        fixed = {node for node, (_, kind) in stored.items() if kind != "mutated buffer"}
        owners: dict[Any, int] = {}
        for branch, node in nodes.walk(program.graph_module):
            if nodes.is_delegate(node):
                self._add_delegate(method, node)
                continue
            if node.op == "call_function" and _is_constant(node, fixed):
                fixed.add(node)
            if nodes.is_op(node):
                number, parent = len(self.ops), owners.get(node.graph)
                marks.set_op_ids(node, [number])
                owners.update((body.graph, number) for _, body in nodes.branches(node))
                op = _describe(number, method, node, node in fixed, branch, parent)
                self.ops.append(self._placed(op, node, delegate))
        self.constants.extend(_describe_stored(method, program, *item) for item in stored.items())

    def _placed(self, op: Op, node: Node, delegate: Node | None) -> Op:
        origin = marks.origin(delegate or node)
        if origin is not None and origin >= len(self._record.aten):
            origin = None
        if origin is None or delegate:
            source.keep_sources(self._record.sources, [node])
            return dataclasses.replace(op, origin=origin, site=source.site_of(node))
        return dataclasses.replace(op, origin=origin, site=self._record.aten[origin].site)

    def _add_delegate(self, method: str, call: Node) -> None:
        """Its ops are the run's, in a partition that no partitioner of this run made."""
        record, lowered = self._record, nodes.lowered_module(call)
        first_op, first_constant = len(self.ops), len(self.constants)
        self.add(method, lowered.original_module, call)
        if not (op_ids := tuple(range(first_op, len(self.ops)))):
            return
        marks.set_op_ids(call, op_ids)
        backend = self._adapters.for_backend_class(lowered.backend_id)
        backend.add_to(record)
        earlier = sum(each.backend == backend.name for each in record.partitions)
        held = self.constants[first_constant:]
        inputs = user_inputs(lowered.original_module)
        partition = Partition(
            id=f"{backend.name}-{earlier}",
            method=method,
            backend=backend.name,
            backend_class=lowered.backend_id,
            tag="",
            op_ids=op_ids,
            input_bytes=sum(nodes.byte_count(node.meta.get("val")) for node in inputs),
            output_bytes=nodes.byte_count(call.meta.get("val")),
            constant_bytes=sum(each.bytes for each in held),
            precision=backend.precision(lowered.compile_specs),
        )
        record.partitions += (partition,)
        self.constants[first_constant:] = [
            dataclasses.replace(each, partition=partition.id) for each in held
        ]
        what = f"The preprocess of {partition.id}"
        record.note_gap(Gap("preprocess", what, "it was lowered before this program was made."))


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
    number: int,
    method: str,
    node: Node,
    constant: bool,
    branch: str,
    parent: int | None,
) -> Op:
    name = nodes.op_name(node.target)
    sources = (nodes.producer(each) for each in node.all_input_nodes)
    copies = moves_data(node)
    shape, dtype = nodes.first_output(node)
    return Op(
        id=number,
        method=method,
        name=node.name,
        op=name,
        origin=None,
        site=Site(),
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
