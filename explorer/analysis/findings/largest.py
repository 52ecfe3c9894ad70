"""Findings about the largest cost in time, in the file and in the arena, wherever it runs."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis import memory
from explorer.analysis.causes import rough_work
from explorer.analysis.findings.finding import (
    FOLD_CONSTANTS,
    Cost,
    Costs,
    Finding,
    Remedy,
    Severity,
    remedy,
    rewrite_for,
)
from explorer.analysis.index import Index
from explorer.record.graph import Op
from explorer.record.measurements import Event
from explorer.util import units

_MOST_OF_THE_TIME, _NOTABLE_SHARE, _SHORTEST_MS = 0.3, 0.03, 1.0
_MOST_OF_THE_BYTES, _LARGE_SHARE, _LARGE_BYTES = 0.4, 0.05, 2**20
_CORNER = 0.25


def _at(
    op: Op, kind: str, severity: Severity, message: str, cure: Remedy, ids: tuple[int, ...]
) -> Finding:
    return Finding(
        kind=kind,
        severity=severity,
        message=message,
        remedy=cure,
        op_ids=ids,
        file=op.site.file,
        line=op.site.line,
        named_op_id=op.id,
    )


def _name(op: Op) -> str:
    return f"{units.short_op(op.op)} at {op.site.describe()}"


def _delegated_kernels(index: Index) -> Iterator[tuple[Op, Event]]:
    """Each with its main op. Other rules have the CPU's ops, and AOTInductor's kernels."""
    for event in index.finest_events if not index.record.codegen else ():
        if event.kind == "kernel":
            yield max((index.record.ops[op_id] for op_id in event.op_ids), key=rough_work), event


def _summed(index: Index, kernels: list[tuple[Op, Event]]) -> tuple[Op, tuple[int, ...], Cost]:
    slowest, _ = max(kernels, key=lambda kernel: kernel[1].ms)
    op_ids = tuple(dict.fromkeys(op_id for _, event in kernels for op_id in event.op_ids))
    if index.by_label:
        return slowest, op_ids, Costs(index).of_ops(op_ids)
    return slowest, op_ids, Costs(index).measured(sum(event.ms for _, event in kernels))


def delegated_constant_work(index: Index) -> Iterator[Finding]:
    if kernels := [(op, e) for op, e in _delegated_kernels(index) if _is_constant_work(op)]:
        op, op_ids, cost = _summed(index, kernels)
        if cost.share >= _NOTABLE_SHARE:
            message = f"{_name(op)} is delegated, and computes the same value on every call."
            cure = remedy(index, FOLD_CONSTANTS)
            found = _at(op, "constant_work", "warning", message, cure, op_ids)
            yield dataclasses.replace(found, cost=cost)


def _is_constant_work(op: Op) -> bool:
    return op.constant and not op.converts


def delegated_time(index: Index) -> Iterator[Finding]:
    """The kind of op, at one line, whose kernels take longest."""
    by_line = defaultdict(list)
    for op, event in _delegated_kernels(index):
        if not _is_constant_work(op):
            by_line[op.op, op.site.frames[-1:]].append((op, event))
    kernels = max(by_line.values(), key=lambda own: sum(e.ms for _, e in own), default=[])
    if not kernels:
        return
    op, op_ids, cost = _summed(index, kernels)
    if cost.share >= _MOST_OF_THE_TIME and (cost.ms or 0) >= _SHORTEST_MS:
        count = len({each.id for each, _ in kernels})
        calls = f", over its {count} calls" if count > 1 else ""
        message = f"{_name(op)} is delegated, and is where much of the time goes{calls}."
        cure = rewrite_for(index, op_ids) or _to_do_less(index, op)
        found = _at(op, "costly_delegated_op", "info", message, cure, op_ids)
        yield dataclasses.replace(found, cost=cost)


def _to_do_less(index: Index, op: Op) -> Remedy:
    if any(each.cuts_outputs and op.id in each.op_ids for each in index.record.cures.values()):
        return Remedy("Fewer positions, or fewer bits for its weight, make it quicker.")
    has_weight = any(op.id in each.op_ids for each in index.record.constants)
    if has_weight and "quantize" not in index.record.stages:
        return Remedy("Quantising it, or giving it a smaller input, is what is left.")
    return Remedy("Only a smaller input or a smaller layer makes it quicker.")


def file_bytes(index: Index) -> Iterator[Finding]:
    record = index.record
    if record.program is None:
        return
    total = record.program.file_bytes
    stored: dict[str, int] = defaultdict(int)
    for part in record.program.parts:
        stored.update({name: max(stored[name], part.bytes) for name in part.names})
    for constant in (each for each in record.constants if each.op_ids and each.name in stored):
        # A delegate may store it in a narrower dtype.
        size = min(constant.bytes, stored[constant.name])
        if size < max(_LARGE_BYTES, _LARGE_SHARE * total):
            continue
        readers = [record.ops[op_id] for op_id in constant.op_ids]
        read = sum(op.out_bytes for op in readers)
        lead = f"{constant.name} is {units.size(size)} of the {units.size(total)} file"
        if all(map(_is_constant_work, readers)) and read <= _CORNER * constant.bytes:
            message = f"{lead}, and {_name(readers[0])} reads only {units.size(read)} of it."
            cure = remedy(index, FOLD_CONSTANTS)
            yield _at(readers[0], "corner_of_a_constant", "warning", message, cure, constant.op_ids)
        elif size >= _MOST_OF_THE_BYTES * total and not record.quantization:
            cure = Remedy(
                "Quantise it, or make it smaller."
                if constant.kind == "parameter" or record.is_bare
                else "Compute it in the model, or store it in a narrower dtype."
            )
            message = f"{lead}. It is read by {_name(readers[0])}."
            yield _at(readers[0], "large_weight", "info", message, cure, constant.op_ids)


def arena_bytes(index: Index) -> Iterator[Finding]:
    """Another rule has a tensor that is large for its dynamic bound."""
    for peak in memory.peaks(index):
        tensor = max(peak.live, key=lambda each: each.bytes, default=None)
        if tensor is None or tensor.op_id is None or tensor.symbols:
            continue
        if tensor.bytes >= max(_LARGE_BYTES, _MOST_OF_THE_BYTES * peak.arena.bytes):
            op = index.record.ops[tensor.op_id]
            message = (
                f"{_name(op)} makes {units.tensor(tensor.dtype, tensor.shape)}, which is "
                f"{units.size(tensor.bytes)} of the {units.size(peak.arena.bytes)} arena."
            )
            readers = [each.id for each in index.record.ops if op.id in each.inputs]
            cure = rewrite_for(index, [op.id, *readers], least_share=0) or Remedy(
                "It is planned because it passes between a delegate and the CPU, or is an output. "
                "Make it smaller, or have one delegate make it and read it."
            )
            yield _at(
                op, "large_tensor", "warning" if cure.fix else "info", message, cure, (op.id,)
            )
