"""Records the `emit` stage: each instruction's ops, and each tensor's place in the memory plan.

Watches `_Emitter._add_debug_handle` and `_tensor_spec_to_evalue`, and assumes that `self.node`
is the node being emitted. Watches `reinplace_pass`, and assumes that it replaces one call by one.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from executorch.exir import schema
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.capture import file_parts, program_files, targets
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.observation import Observation
from explorer.fx import marks, nodes
from explorer.record.program import Arena, Instruction, PlannedTensor, Program
from explorer.util import units


class EmitRecorder:
    """Listens to the emitter during one `to_executorch`."""

    def __init__(self, observation: Observation, hooks: Hooks) -> None:
        self._observation, self._record = observation, observation.record
        self._method = ""
        self._names: dict[str, str] = {}
        self._ops: dict[int, tuple[int, ...]] = {}
        self._written_back: dict[int, str] = {}
        self._planned: dict[int, PlannedTensor] = {}
        self._stored_state: dict[tuple[str, str], None] = {}
        self._unplanned: list[tuple[str, str]] = []
        self._stored: dict[file_parts.StoredKey, list[file_parts.Use]] = defaultdict(list)
        hooks.wrap(targets.REINPLACE, _keeping_marks)
        hooks.wrap(targets.BEGIN_METHOD, self._begin_method)
        hooks.wrap(targets.EMIT_INSTRUCTION, self._instruction)
        hooks.wrap(targets.EMIT_TENSOR, self._tensor)

    def _begin_method(self, call: UpstreamCall, name: str, program: Any) -> None:
        self._method = name
        specs = program.graph_signature.input_specs
        self._names = {spec.arg.name: spec.target for spec in specs if spec.target}
        call()

    def _instruction(self, call: UpstreamCall, index: int, target: Any, delegate: Any) -> Any:
        emitter = call.receiver
        sources = [emitter.node]
        if delegate is not None and not marks.op_ids(emitter.node):
            inside = nodes.walk(delegate.original_module.graph_module)
            sources = [node for _, node in inside if nodes.is_op(node)]
        # A branch is emitted into a chain of its own, so its indices are not yet final.
        found = marks.unique(op for node in sources for op in marks.op_ids(node))
        key = id(emitter.chain.instructions[index])
        if _is_write_back(emitter.node):
            written, value = emitter.node.args[:2]
            self._written_back[key] = name = self._names.get(written.name, written.name)
            found = self._on_the_writing_line(name, marks.writer_id(value))
        self._ops[key] = found
        return call()

    def _on_the_writing_line(self, name: str, op_id: int | None) -> tuple[int, ...]:
        """The op that computes a buffer's new value, if it is on the line that writes it.

        `state.copy_(value)` leaves no op, and the one that made `value` may be far from it.
        """
        if op_id is None:
            return ()
        site = self._record.site_of_write(self._method, name, op_id)
        return (op_id,) if site.frames == self._record.ops[op_id].site.frames else ()

    def _tensor(self, call: UpstreamCall, spec: Any) -> Any:
        value = call()
        if (node := getattr(call.receiver, "node", None)) is not None:
            self._place(node, spec, value.val)
        return value

    def _place(self, node: Node, spec: Any, tensor: Any) -> None:
        name = self._names.get(node.name, node.name)
        if spec.const:
            key = file_parts.stored_key(tensor)
            self._stored[key].append((name, _readers(node)))
        if tensor.allocation_info is None:
            if not spec.const and node.op == "placeholder":
                self._unplanned.append((name, "the caller provides its memory"))
            return
        if is_stored(tensor):
            self._stored_state[self._method, name] = None
        # A view shares its base's memory, so it is not planned separately.
        if id(spec) in self._planned or _is_view(spec):
            return
        op_id, example = _maker(node, spec)
        sizes = (size for size in getattr(example, "shape", ()) if not isinstance(size, int))
        symbols = {str(symbol) for size in sizes for symbol in size.node.expr.free_symbols}
        first, last = (step or 0 for step in spec.lifetime)
        self._planned[id(spec)] = PlannedTensor(
            method=self._method,
            name=name if op_id is None else self._record.ops[op_id].name,
            op_id=op_id,
            arena=tensor.allocation_info.memory_id,
            offset=tensor.allocation_info.memory_offset,
            bytes=spec.allocated_memory,
            first=first,
            last=last,
            shape=tuple(tensor.sizes),
            dtype=nodes.dtype_name(spec.dtype),
            example_bytes=nodes.byte_count(example) if symbols else None,
            symbols=tuple(sorted(symbols)),
        )

    def finish(self, config: Any) -> None:
        """Record the emitted program, and end `emit`. `config` is what it was emitted with."""
        detail = ""
        with observing(self._record, "emit", "The program's contents"):
            self._record.program = program = self._program(config)
            detail = f"{units.size(program.file_bytes)} on disk, {program.describe_arenas()}"
        self._observation.stages.end("emit", detail)

    def _program(self, config: Any) -> Program:
        manager = self._observation.artefacts.emitted
        every = manager.executorch_program.execution_plan
        own = [plan for plan in every if plan.name in manager.methods]
        backends = (partition.backend for partition in self._record.partitions)
        instructions = tuple(row for plan in own for row in self._instructions(plan))
        storage = file_parts.emitted_storage(manager, config)
        return Program(
            parts=file_parts.divide(storage, self._uses(), instructions),
            tensors=tuple(self._planned.values()),
            arenas=tuple(arena for plan in own for arena in _arenas(plan, config)),
            instructions=instructions,
            unplanned=(
                *self._unplanned,
                *program_files.unplanned(backends, has_constants=bool(self._stored)),
            ),
            methods=tuple(map(program_files.method, every)),
            stored_state=tuple(self._stored_state),
            unplanned_outputs=tuple(each for plan in own for each in unplanned_outputs(plan)),
        )

    def _uses(self) -> file_parts.Uses:
        """The model's name for each stored weight, and the ops that read it."""
        artefacts = self._observation.artefacts
        uses = dict(self._stored)
        uses.update((("named", key), [origin]) for key, origin in artefacts.weight_origins.items())
        # The initial value of a mutable buffer may be external too, and is not in `_stored`.
        for keys in artefacts.emitted._emitter_output.external_constant_map.values():
            for key in keys:
                uses.setdefault(("external", key), [])
        return uses

    def _instructions(self, plan: Any) -> Iterator[Instruction]:
        holder = {op_id: p.id for p in self._record.partitions for op_id in p.op_ids}
        for index, instruction in enumerate(plan.chains[0].instructions):
            name, kind = program_files.called(plan, instruction.instr_args)
            op_ids = self._ops.get(id(instruction), ())
            held = (holder[op_id] for op_id in op_ids if op_id in holder and kind == "delegate")
            written = self._written_back.get(id(instruction))
            yield Instruction(plan.name, index, name, op_ids, next(held, None), kind, written)


def is_stored(tensor: Any) -> bool:
    """Whether the `.pte` or a `.ptd` holds a serialised tensor's values, or its starting values."""
    return bool(tensor.data_buffer_idx) or file_parts.stored_key(tensor)[0] == "external"


def unplanned_outputs(plan: Any) -> Iterator[tuple[str, int]]:
    """The method and the position of each of a plan's outputs that has no memory of its own."""
    for position, at in enumerate(plan.outputs):
        value = plan.values[at].val
        is_computed = isinstance(value, schema.Tensor) and at not in plan.inputs
        if is_computed and not (value.allocation_info or is_stored(value) or 0 in value.sizes):
            yield plan.name, position


def _keeping_marks(call: UpstreamCall, program: Any) -> Any:
    """Run `reinplace_pass`, and put the op ids back on the nodes that it replaced."""
    before = [marks.op_ids(node) for node in program.graph.nodes]
    result = call()
    for node, op_ids in zip(result.graph.nodes, before, strict=True):
        if op_ids:
            marks.set_op_ids(node, op_ids)
    return result


def _is_write_back(node: Node) -> bool:
    is_copy = nodes.op_name(node.target) == "aten.copy_.default"
    return is_copy and node.all_input_nodes[0].op == "placeholder"


def _arenas(plan: Any, config: Any) -> Iterator[Arena]:
    planner = getattr(config, "memory_planning_pass", None)
    planner = planner.get(plan.name) if isinstance(planner, dict) else planner
    return program_files.arenas(plan, shares_state=getattr(planner, "share_mutable_buffers", False))


def _readers(placeholder: Node) -> tuple[int, ...]:
    """The ops that read a constant, inside a delegate too."""
    found = list(marks.served_op_ids(placeholder))
    for user in filter(nodes.is_delegate, placeholder.users):
        inside = nodes.lowered_module(user).original_module.graph.find_nodes(op="placeholder")
        found = [
            op for n in inside if n.name == placeholder.name for op in marks.served_op_ids(n)
        ] or found
    return marks.unique(found)


def _maker(node: Node, spec: Any) -> tuple[int | None, Any]:
    """The op that writes this tensor, and the tensor with its symbolic sizes."""
    specs = pytree.tree_leaves(node.meta.get("spec"))
    position = next((at for at, each in enumerate(specs) if each is spec), 0)
    if node.op == "placeholder":
        return None, node.meta.get("val")
    if nodes.is_delegate(node):
        results = pytree.tree_leaves(
            nodes.lowered_module(node).original_module.graph.output_node().args
        )
        maker = nodes.producer(results[position - len(specs)])
        return marks.op_id(maker), pytree.tree_leaves(node.meta.get("val"))[position]
    values = pytree.tree_leaves(node.meta.get("val"))
    return next(iter(marks.served_op_ids(node)), None), values[position] if values else None


def _is_view(spec: Any) -> bool:
    from executorch.exir.passes.replace_view_copy_with_view_pass import _ViewSpec

    return isinstance(spec, _ViewSpec)
