"""What is added to a quantised run once it has been lowered: names, and backends' objections."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from explorer.backends.base import Backend
from explorer.record.quantization import Layer
from explorer.record.run import Record


def conclude(record: Record, backends: Sequence[Backend]) -> None:
    if (found := record.quantization) is None:
        return
    _rename(record, found.weight_names)
    troubled = _troubled_calls(record)

    def with_objection(layer: Layer) -> Layer:
        # A quantised embedding is meant for the CPU.
        is_embedding = "embedding" in record.aten[layer.aten_ids[0]].op
        if not layer.quantized or is_embedding or troubled.isdisjoint(layer.aten_ids):
            return layer
        objections = (backend.object_to(layer) for backend in backends)
        return dataclasses.replace(layer, objection=next(filter(None, objections), None))

    layers = tuple(map(with_objection, found.layers))
    record.quantization = dataclasses.replace(found, layers=layers)


def _troubled_calls(record: Record) -> set[int | None]:
    """The ATen calls that no partitioner took whole, or at which the run failed."""
    held: dict[str, set[int]] = defaultdict(set)
    for partition in record.partitions:
        held[partition.id].update(partition.op_ids)
    op_ids = {refusal.op_id for refusal in record.refusals}.difference(*held.values())
    if (failure := record.failure) and failure.op_id is not None:
        op_ids.add(failure.op_id)
    if failure and failure.stage == "preprocess":
        op_ids |= held[failure.partition or ""]
    return {op.origin for op in record.ops if op.id in op_ids}


def _rename(record: Record, names: dict[str, str]) -> None:
    record.constants = tuple(
        dataclasses.replace(each, name=names.get(each.name, each.name)) for each in record.constants
    )
    record.codegen = tuple(
        dataclasses.replace(
            each,
            weights=tuple(
                dataclasses.replace(w, source=names.get(w.source, w.source)) for w in each.weights
            ),
        )
        for each in record.codegen
    )
    if record.program:
        parts = tuple(
            dataclasses.replace(part, names=tuple(names.get(name, name) for name in part.names))
            for part in record.program.parts
        )
        record.program = dataclasses.replace(record.program, parts=parts)
