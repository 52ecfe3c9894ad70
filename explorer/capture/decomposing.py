"""Records the `decompose` stage: which ATen ops were kept whole, and the edge graph's ops.

Each edge op gets its id here, by which every later stage refers to it.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture import delegating, source, targets
from explorer.capture.adapter import Adapters
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.keeping import KeepRecorder
from explorer.capture.observation import Edge, Observation
from explorer.fx import arguments, buffers, marks, nodes
from explorer.fx.programs import Programs, all_detached, stored_tensors, user_inputs
from explorer.record.graph import Constant, Op, Partition, Site
from explorer.record.run import Gap, Record
from explorer.util import units


def watch_requests(
    hooks: Hooks, observation: Observation, adapters: Adapters, passed: Mapping[str, Any]
) -> None:
    """Record which ops the partitioners and the compile config keep from being decomposed.

    `passed` has the arguments of the call to `to_edge` or `to_edge_transform_and_lower`.
    """
    record = observation.record
    given = passed.get("partitioner") or []
    lists: Sequence[Sequence[Any]] = list(given.values()) if isinstance(given, dict) else [given]
    keeping = KeepRecorder(record, getattr(passed.get("compile_config"), "preserve_ops", []))

    def decompose(call: UpstreamCall) -> Any:
        watched: set[int] = set()
        with Hooks(record, "decompose") as inner:
            for partitioners in lists:
                for turn, each in enumerate(partitioners):
                    if id(each) not in watched:
                        watched.add(id(each))
                        earlier = partitioners[:turn]
                        listener = delegating.listener_for(record, adapters, each, earlier, turn)
                        keeping.watch(inner, listener, turn)
            manager = call()
        observation.keep(requests=tuple(keeping.requests))
        keeping.record_answers()
        observation.driver.before_transform(observation, Edge.in_manager(manager))
        return manager

    keeping.record_answers()
    if any(lists):
        hooks.wrap(targets.DECOMPOSE_FOR_PARTITIONERS, decompose)


def close(
    observation: Observation, given: Edge, adapters: Adapters, *, about_to_change: bool = False
) -> None:
    """Number these edge programs' ops and end `decompose`, unless an earlier call already has.

    `about_to_change` says that upstream's next step edits the graph in place.
    """
    record = observation.record
    if observation.artefacts.edge:
        _mark_copies(record, given.programs)
        return
    observation.passes.flush()
    with observing(record, "decompose", "The edge graph"):
        _record_ops(record, given.programs, adapters)
    kept = all_detached(given.programs, graph=about_to_change)
    observation.keep(edge=dataclasses.replace(given, programs=kept))
    calls, ops = units.count(len(record.aten), "ATen call"), units.count(len(record.ops), "op")
    observation.stages.end("decompose", f"{calls} became {ops}")


def _record_ops(record: Record, programs: Programs, adapters: Adapters) -> None:
    numbering = _Numbering(record, adapters, programs)
    for method, program in programs.items():
        numbering.add(method, program)
    record.ops = tuple(numbering.ops)
    record.constants = tuple(numbering.constants)


def _states(programs: Programs) -> dict[Hashable, int]:
    """A number for each distinct buffer that some method writes to."""
    written = (
        buffers.identity(buffers.stored_value(program, name))
        for program in programs.values()
        for name in buffers.new_values(program)
    )
    return {tensor: number for number, tensor in enumerate(dict.fromkeys(written))}


def _mark_copies(record: Record, programs: Programs) -> None:
    """Put the op ids on a graph that was copied before its original was numbered."""
    for method, program in programs.items():
        calls = [node for _, node in nodes.walk(program.graph_module) if nodes.is_op(node)]
        ops = [op for op in record.ops if op.method == method]
        same = [nodes.op_name(node.target) for node in calls] == [op.op for op in ops]
        if same and not any(map(marks.op_ids, calls)):
            for node, op in zip(calls, ops, strict=True):
                marks.set_op_ids(node, [op.id])


class _Numbering:
    """Gives each op of the edge programs an id, and describes the ops and the constants."""

    def __init__(self, record: Record, adapters: Adapters, programs: Programs) -> None:
        self._record, self._adapters, self._states = record, adapters, _states(programs)
        self._written_elsewhere = buffers.written_elsewhere(programs)
        self.ops: list[Op] = []
        self.constants: list[Constant] = []

    def add(self, method: str, program: ExportedProgram, delegate: Node | None = None) -> None:
        """Number one program. `delegate` is its call, if it was lowered before the export."""
        stored = dict(stored_tensors(program))
        shared = self._written_elsewhere[method]
        fixed = {
            node
            for node, (name, kind) in stored.items()
            if kind != "mutated buffer" and name not in shared
        }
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
        new_values = buffers.new_values(program)
        for node, (name, kind) in stored.items():
            users = marks.unique(op for user in node.users for op in marks.op_ids(user))
            constant = Constant(method, name, kind, nodes.byte_count(node.meta.get("val")), users)
            value = buffers.stored_value(program, name)
            state = self._states.get(buffers.identity(value))
            constant = dataclasses.replace(constant, state=state)
            if name in new_values:
                constant = self._as_written(constant, value, new_values[name])
            self.constants.append(constant)

    def _as_written(self, constant: Constant, start: Any, new_value: Node) -> Constant:
        def is_from_a_write(node: Node) -> bool:
            origin = self.ops[marks.op_ids(node)[0]].origin
            return origin is not None and self._record.aten[origin].writes == constant.name

        updates = buffers.updates_behind(new_value, is_from_a_write)
        return dataclasses.replace(
            constant,
            all_zero=not bool(start.any()) if start.device.type != "meta" else None,
            written_by=marks.op_id(nodes.producer(new_value)),
            updates=marks.unique(op_id for node in updates for op_id in marks.op_ids(node)),
        )

    def _placed(self, op: Op, node: Node, delegate: Node | None) -> Op:
        origin = marks.origin(delegate or node)
        if origin is not None and origin >= len(self._record.aten):
            origin = None
        if origin is None or delegate:
            source.keep_sources(self._record.sources, [node])
            return dataclasses.replace(op, origin=origin, site=source.site_of(node))
        return dataclasses.replace(op, origin=origin, site=self._record.aten[origin].site)

    def _add_delegate(self, method: str, call: Node) -> None:
        """Record a delegate that was lowered before the export, as a partition with its ops."""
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
        why = "that delegate was lowered before this program was made."
        record.note_gap(Gap("preprocess", what, why))


def _is_constant(node: Node, fixed: set[Node]) -> bool:
    return all(each in fixed for each in node.all_input_nodes) and not nodes.draws_numbers(node)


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
    copies = nodes.moves_data(node)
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
        flops=0 if copies else nodes.estimate_flops(node),
        constant=constant,
        moves_data=copies,
        branch=branch or None,
        parent=parent,
        arguments=arguments.encode(node),
    )
