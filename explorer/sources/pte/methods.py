"""Turns each method of a file into ops: its kernel calls, and the nodes inside its delegates."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any

from executorch.exir import schema

from explorer.backends import registry
from explorer.backends.blobs import Blob, BlobNode, BlobTensor
from explorer.capture import file_parts, program_files
from explorer.capture.hooks import observing
from explorer.capture.program_files import Extent, ProgramFile
from explorer.record.graph import Constant, Op, Partition, Refusal, Site
from explorer.record.passes import DelegateNode, Sheet
from explorer.record.program import Instruction, PlannedTensor
from explorer.record.run import Record
from explorer.sources.pte.memory import Values
from explorer.sources.pte.signature import Signature
from explorer.util import units

_VIEW = "executorch_prim::et_view.default"
_NO_REASON = "a .pte does not say why an op was not delegated"
_KEY_LENGTH = 8


@dataclasses.dataclass
class Weight:
    """A constant, with the ops that read it."""

    name: str
    bytes: int
    in_integers: bool
    op_ids: list[int] = dataclasses.field(default_factory=list)


class Contents:
    """The methods of a `.pte`. Constructing it puts their ops and partitions in the record.

    Attributes:
        weights: The stored tensors, including those that delegates read from named data.
        state: The planned tensors that keep their values from call to call.
        stored_state: The method and the name of each of those that has a stored starting value.
        dtypes: The dtypes of the program's tensors, inside delegates too.
    """

    def __init__(self, record: Record, file: ProgramFile) -> None:
        self._record, self._file = record, file
        self._ops: list[Op] = []
        self._partitions: list[Partition] = []
        self._nodes: list[DelegateNode] = []
        self._sheets: list[Sheet] = []
        self._counts: Counter[str] = Counter()
        self.signatures = {plan.name: Signature(plan) for plan in file.program.execution_plan}
        self.instructions: list[Instruction] = []
        self.tensors: list[PlannedTensor] = []
        self.state: list[PlannedTensor] = []
        self.stored_state: list[tuple[str, str]] = []
        self.weights: dict[file_parts.StoredKey, Weight] = {}
        self.dtypes: set[str] = set()
        self.is_quantized = False
        for plan in file.program.execution_plan:
            self._read(plan)
        self._complete_record()

    def _read(self, plan: Any) -> None:
        values = Values(plan, self.signatures[plan.name].names)
        for tensor in filter(None, map(values.tensor, range(len(plan.values)))):
            self.dtypes.add(program_files.dtype_of(tensor))
            self._note_weight(tensor, None)
        for step, instruction in enumerate(plan.chains[0].instructions):
            call, first = instruction.instr_args, len(self._ops)
            (name, kind), partition = program_files.called(plan, call), None
            if kind == "kernel":
                self._kernel(plan.name, step, name, call, values)
            elif kind == "delegate":
                partition = self._delegate(plan, step, call, values)
            elif isinstance(call, schema.MoveCall):
                values.read(call.move_from, len(plan.chains[0].instructions))
            op_ids = tuple(range(first, len(self._ops)))
            self.instructions.append(Instruction(plan.name, step, name, op_ids, partition, kind))
        values.finish()
        self.tensors += values.planned
        self.state += (values.planned[at] for at in sorted(values.state))
        self.stored_state += ((plan.name, name) for name in values.stored_state)

    def _kernel(self, method: str, step: int, name: str, call: Any, values: Values) -> None:
        """Add the op of a kernel call, whose last argument is its result and repeats its `out`."""
        op_id, op = len(self._ops), name.replace("::", ".")
        writes, in_place = values.members(call.args[-1:]), units.short_op(op).endswith("_")
        reads = [e for e in values.members(call.args[:-1]) if in_place or e not in writes]
        sources = [values.read(each, step) for each in reads]
        read, made = (list(filter(None, map(values.tensor, each))) for each in (reads, writes))
        for tensor in read:
            self._note_weight(tensor, op_id)
        self._add_op(
            method, step, op, sources, list(map(_described, read)), list(map(_described, made))
        )
        if name == _VIEW:
            values.view(writes[0], reads[0], op_id)
        else:
            for each in writes:
                values.write(each, self._ops[op_id].name, step, op_id, in_place=in_place)

    def _delegate(self, plan: Any, step: int, call: Any, values: Values) -> str:
        """Add a delegate call's partition and ops. Returns the partition's id."""
        delegate, first = plan.delegates[call.delegate_index], len(self._ops)
        backend = registry.for_backend_class(delegate.id)
        backend.add_to(self._record)
        name = f"{backend.name}-{self._counts[backend.name]}"
        self._counts[backend.name] += 1
        data, blob = self._file.blob(delegate), None
        with observing(self._record, "preprocess", f"What is inside {name}"):
            blob = backend.read_blob(
                data.read if isinstance(data, Extent) else lambda at, size: data[at : at + size]
            )
        faults_of = blob and blob.faults
        is_known = blob is not None and bool(blob.nodes)
        blob = blob if blob and is_known else _opaque(delegate.id, call, values)
        self._blob(plan.name, step, blob, call, values)
        op_ids = tuple(range(first, len(self._ops)))
        if is_known:
            self._describe(name, blob, op_ids)
        with observing(self._record, "preprocess", f"The known faults of {name}"):
            self._record.delegate_faults += tuple(
                dataclasses.replace(e, partition=name, op_ids=tuple(op_ids[at] for at in e.op_ids))
                for e in (faults_of(len(call.args)) if faults_of else ())
            )
        written = {each for node in blob.nodes for each in node.writes}
        ends = {at: each.bytes for at, each in blob.tensors.items() if each.argument is not None}
        partition = Partition(
            id=name,
            method=plan.name,
            backend=backend.name,
            backend_class=delegate.id,
            tag="",
            op_ids=op_ids,
            input_bytes=sum(size for at, size in ends.items() if at not in written),
            output_bytes=sum(size for at, size in ends.items() if at in written),
            constant_bytes=sum(e.bytes for e in blob.tensors.values() if e.key is not None),
            precision=backend.precision(delegate.compile_specs),
        )
        self._partitions.append(partition)
        return name

    def _blob(self, method: str, step: int, blob: Blob, call: Any, values: Values) -> None:
        tensors, written = blob.tensors, {each for node in blob.nodes for each in node.writes}
        outside = {at: call.args[t.argument] for at, t in tensors.items() if t.argument is not None}
        writers = {at: values.read(v, step) for at, v in outside.items() if at not in written}
        for node in blob.nodes:
            op_id = len(self._ops)
            read, made = ([tensors[at] for at in each] for each in (node.reads, node.writes))
            self._add_op(method, step, node.op, map(writers.get, node.reads), read, made)
            for at in node.reads:
                if key := tensors[at].key:
                    name = f"{_text(tensors[at])} {key[:_KEY_LENGTH]}"
                    weight = self.weights.setdefault(
                        ("named", key), Weight(name, tensors[at].bytes, tensors[at].is_quantized)
                    )
                    weight.op_ids.append(op_id)
                elif at in outside and (tensor := values.tensor(outside[at])):
                    self._note_weight(tensor, op_id)
            for at in node.writes:
                writers[at] = op_id
                if at in outside:
                    values.write(outside[at], self._ops[op_id].name, step, op_id, in_place=False)
        self.dtypes.update(each.dtype for each in tensors.values())
        self.is_quantized |= any(each.is_quantized for each in tensors.values())

    def _describe(self, partition: str, blob: Blob, op_ids: tuple[int, ...]) -> None:
        def texts(ids: Iterable[int]) -> str:
            return "; ".join(_text(blob.tensors[at]) for at in ids)

        self._nodes += (
            DelegateNode(partition, node.kind, (op_id,))
            for node, op_id in zip(blob.nodes, op_ids, strict=True)
        )
        rows = tuple(
            (at, node.kind, texts(node.reads), texts(node.writes))
            for at, node in enumerate(blob.nodes)
        )
        note, columns = (
            "The nodes in each delegate's blob, in order.",
            ("#", "node", "reads", "writes"),
        )
        each_op = tuple((op_id,) for op_id in op_ids)
        self._sheets.append(Sheet("Inside the delegates", note, partition, columns, rows, each_op))

    def _add_op(
        self,
        method: str,
        step: int,
        op: str,
        sources: Iterable[int | None],
        read: list[BlobTensor],
        made: list[BlobTensor],
    ) -> None:
        op_id = len(self._ops)
        added = Op(
            id=op_id,
            method=method,
            name=f"{units.short_op(op)}_{op_id}",
            op=op,
            origin=None,
            site=Site(instruction=step),
            call=", ".join(map(_text, read)),
            inputs=tuple(dict.fromkeys(each for each in sources if each is not None)),
            out_shape=made[0].shape if made else None,
            out_dtype=made[0].dtype if made else None,
            out_bytes=sum(each.bytes for each in made),
            in_bytes=sum(each.bytes for each in read),
        )
        self._ops.append(added)
        self.is_quantized |= added.quantisation is not None

    def _note_weight(self, tensor: Any, op_id: int | None) -> None:
        key = file_parts.stored_key(tensor)
        if key[0] != "external" and not tensor.data_buffer_idx:
            return
        known = tensor.extra_tensor_info and tensor.extra_tensor_info.fully_qualified_name
        name = known or f"{program_files.value_text(tensor)} #{key[1]}"
        is_narrow = program_files.dtype_of(tensor) in ("int8", "uint8")
        size = program_files.byte_count(tensor)
        weight = self.weights.setdefault(key, Weight(name, size, is_narrow))
        weight.op_ids += [] if op_id is None else [op_id]

    def _complete_record(self) -> None:
        record = self._record
        record.ops, record.partitions = tuple(self._ops), tuple(self._partitions)
        record.delegate_nodes, record.sheets = tuple(self._nodes), tuple(self._sheets)
        record.inputs = tuple(e for each in self.signatures.values() for e in each.inputs())
        record.refusals = tuple(
            Refusal(row.op_ids[0], "the lowering", "unknown", detail=_NO_REASON)
            for row in self.instructions
            if row.kind == "kernel"
        )
        holders = {op_id: each.id for each in self._partitions for op_id in each.op_ids}
        read = (w for (kind, _), w in self.weights.items() if w.op_ids and kind != "mutable")
        record.constants = (
            *(
                Constant(
                    self._ops[each.op_ids[0]].method,
                    each.name,
                    "constant",
                    each.bytes,
                    tuple(each.op_ids),
                    holders.get(each.op_ids[0]),
                    in_integers=each.in_integers,
                )
                for each in read
            ),
            *(Constant(t.method, t.name, "mutated buffer", t.bytes, ()) for t in self.state),
        )


def _described(tensor: Any, argument: int | None = None) -> BlobTensor:
    dtype, size = program_files.dtype_of(tensor), program_files.byte_count(tensor)
    return BlobTensor(dtype, tuple(tensor.sizes), size, argument=argument)


def _text(tensor: BlobTensor) -> str:
    return units.tensor(tensor.dtype, tensor.shape)


def _opaque(backend_id: str, call: Any, values: Values) -> Blob:
    """One node for a delegate that cannot be read.

    The file does not say where its inputs end. The emitter makes its outputs last, so they are the
    run of consecutive values at the end that nothing has made yet.
    """
    held = enumerate(map(values.tensor, call.args))
    tensors = {at: _described(tensor, at) for at, tensor in held if tensor}
    writes = tuple(
        at
        for at in tensors
        if call.args[-1] - call.args[at] == len(call.args) - 1 - at
        and not values.is_made(call.args[at])
    )
    reads = tuple(at for at in tensors if at not in writes)
    return Blob([BlobNode(backend_id, backend_id, reads, writes)], tensors)
