"""What the emitter wrote: each instruction's ops, and each tensor's place in the memory plan.

Watches `_Emitter._add_debug_handle` and `_tensor_spec_to_evalue`, and assumes that `self.node`
is the node being emitted.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from executorch.exir import schema
from executorch.exir.emit import _emitter
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.capture import file_parts, marks, nodes
from explorer.capture.hooks import Hooks, observing
from explorer.capture.lowering import Lowering
from explorer.record import units
from explorer.record.program import Arena, Instruction, PlannedTensor, Program

_Original = Callable[..., Any]


class EmitRecorder:
    def __init__(self, lowering: Lowering, hooks: Hooks) -> None:
        self._lowering, self._record = lowering, lowering.record
        self._method = ""
        self._names: dict[str, str] = {}
        self._ops: dict[int, tuple[int, ...]] = {}
        self._planned: dict[int, PlannedTensor] = {}
        self._unplanned: list[tuple[str, str]] = []
        self._stored: file_parts.Stored = defaultdict(list)
        hooks.wrap(_emitter._TopLevelEmitter, "__init__", self._begin_method)
        hooks.wrap(_emitter._Emitter, "_add_debug_handle", self._instruction)
        hooks.wrap(_emitter._Emitter, "_tensor_spec_to_evalue", self._tensor)

    def _begin_method(self, original: _Original, emitter: Any, *args: Any, **kwargs: Any) -> None:
        original(emitter, *args, **kwargs)
        self._method = emitter.name
        specs = emitter.exported_program.graph_signature.input_specs
        self._names = {spec.arg.name: spec.target for spec in specs if spec.target}

    def _instruction(
        self, original: _Original, emitter: Any, index: int, target: Any, lowered_module: Any = None
    ) -> Any:
        with observing(self._record, "emit", "The ops behind each instruction"):
            sources = [emitter.node]
            if lowered_module is not None:
                inside = nodes.walk(lowered_module.original_module.graph_module)
                sources = [node for _, node in inside if nodes.is_op(node)]
            # A branch is emitted into a chain of its own, so its indices are not yet final.
            found = marks.unique(op for node in sources for op in marks.op_ids(node))
            self._ops[id(emitter.chain.instructions[index])] = found
        return original(emitter, index, target, lowered_module)

    def _tensor(self, original: _Original, emitter: Any, spec: Any, *a: Any, **k: Any) -> Any:
        value = original(emitter, spec, *a, **k)
        with observing(self._record, "emit", "A tensor's place in the plan"):
            self._place(getattr(emitter, "node", None), spec, value.val)
        return value

    def _place(self, node: Node | None, spec: Any, tensor: Any) -> None:
        if node is None:
            return
        name = self._names.get(node.name, node.name)
        if spec.const:
            key = file_parts.stored_key(tensor)
            self._stored[key].append((name, _readers(node)))
        if tensor.allocation_info is None:
            if not spec.const and node.op == "placeholder":
                self._unplanned.append((name, "the caller provides its memory"))
            return
        op_id, example = _maker(node, spec)
        sizes = getattr(example, "shape", ())
        symbols = {
            str(s)
            for size in sizes
            if not isinstance(size, int)
            for s in size.node.expr.free_symbols
        }
        first, last = (step or 0 for step in spec.lifetime)
        self._planned.setdefault(
            id(spec),
            PlannedTensor(
                self._method,
                name if op_id is None else self._record.ops[op_id].name,
                op_id,
                tensor.allocation_info.memory_id,
                tensor.allocation_info.memory_offset,
                spec.allocated_memory,
                first,
                last,
                tuple(tensor.sizes),
                nodes.dtype_name(spec.dtype),
                nodes.byte_count(example) if symbols else None,
                tuple(sorted(symbols)),
            ),
        )

    def finish(self) -> None:
        manager, record = self._lowering.emitted, self._record
        with observing(record, "emit", "The program's contents"):
            plans = [
                p for p in manager.executorch_program.execution_plan if p.name in manager.methods
            ]
            instructions = tuple(row for plan in plans for row in self._instructions(plan))
            arenas = tuple(
                Arena(plan.name, number, size)
                for plan in plans
                for number, size in enumerate(plan.non_const_buffer_sizes)
                if number
            )
            parts = file_parts.of(self._lowering, self._stored, instructions)
            unplanned = (*self._unplanned, *self._left_out())
            record.program = Program(
                parts, tuple(self._planned.values()), arenas, instructions, unplanned
            )
        program = record.program
        sizes = (
            program
            and f"{units.size(program.file_bytes)} on disk, {units.size(program.arena_bytes)} arena"
        )
        self._lowering.end("emit", sizes or "")

    def _instructions(self, plan: Any) -> Iterator[Instruction]:
        owner = {op_id: p.id for p in self._record.partitions for op_id in p.op_ids}
        for index, instruction in enumerate(plan.chains[0].instructions):
            call, op_ids, partition = (
                instruction.instr_args,
                self._ops.get(id(instruction), ()),
                None,
            )
            kind: Any = "other"
            if isinstance(call, schema.KernelCall):
                kind = "kernel"
                kernel = plan.operators[call.op_index]
                name = f"{kernel.name}.{kernel.overload}" if kernel.overload else kernel.name
            elif isinstance(call, schema.DelegateCall):
                name, kind = plan.delegates[call.delegate_index].id, "delegate"
                partition = next((owner[op_id] for op_id in op_ids if op_id in owner), None)
            else:
                name = type(call).__name__
            yield Instruction(plan.name, index, name, op_ids, partition, kind)

    def _left_out(self) -> Iterator[tuple[str, str]]:
        if self._stored:
            yield "constants", "they are read in place from the file"
        for backend in dict.fromkeys(partition.backend for partition in self._record.partitions):
            yield f"{backend}'s tensors and packed weights", "a delegate allocates its own memory"
        yield "kernel scratch space", "it comes from the runtime's temporary allocator"


def _delegate_program(call: Node) -> Any:
    holder: Any = call.args[0]
    return getattr(call.graph.owning_module, holder.target).original_module


def _readers(placeholder: Node) -> tuple[int, ...]:
    """The ops that read a constant, inside a delegate too."""
    found = list(marks.served_op_ids(placeholder))
    for user in filter(nodes.is_delegate, placeholder.users):
        inside = _delegate_program(user).graph.find_nodes(op="placeholder")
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
        results = pytree.tree_leaves(_delegate_program(node).graph.output_node().args)
        maker = nodes.producer(results[position - len(specs)])
        return marks.op_id(maker), pytree.tree_leaves(node.meta.get("val"))[position]
    values = pytree.tree_leaves(node.meta.get("val"))
    return next(iter(marks.served_op_ids(node)), None), values[position] if values else None
