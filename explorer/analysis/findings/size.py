"""Findings about bytes, in memory and on disk."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis import memory
from explorer.analysis.findings.finding import (
    FOLD_CONSTANTS,
    STORE_ONCE,
    Advice,
    Finding,
    Severity,
    advice_for,
    at_op,
    rewrite_for,
)
from explorer.analysis.index import Index
from explorer.record.program import PTE
from explorer.util import units

_MOST_OF_THE_BYTES, _LARGE_SHARE, _LARGE_BYTES = 0.4, 0.05, 2**20
# Where no more than this share of a constant is read, folding would shrink the file.
_CORNER = 0.25
_INFLATION = 8
_DUPLICATED_SHARE = 0.02
_EXTERNAL_WEIGHTS = "external_weights"
_FOR_TWO_READERS = (
    "A weight that both a delegate and a non-delegated op read is stored once for each. Delegate "
    "both ops or neither, or store the weight in fewer bits."
)


def large_constants(index: Index) -> Iterator[Finding]:
    """Constants that are much of the file, or of which only a small part is read."""
    record = index.record
    if record.program is None:
        return
    total = record.program.file_bytes
    whole = "file" if all(part.file == PTE for part in record.program.parts) else "in all files"
    stored: dict[str, int] = defaultdict(int)
    for part in record.program.parts:
        stored.update({name: max(stored[name], part.bytes) for name in part.names})
    reported: set[str] = set()
    for constant in (each for each in record.constants if each.op_ids and each.name in stored):
        # A delegate may store it in a narrower dtype.
        size = min(constant.bytes, stored[constant.name])
        if size < max(_LARGE_BYTES, _LARGE_SHARE * total):
            continue
        readers = [record.ops[op_id] for op_id in constant.op_ids]
        read = sum(op.out_bytes for op in readers)
        lead = f"{constant.name} is {units.size(size)} of the {units.size(total)} {whole}"
        about = functools.partial(
            at_op, readers[0], op_ids=constant.op_ids, byte_share=size / total
        )
        if all(op.is_constant_work for op in readers) and read <= _CORNER * constant.bytes:
            message = f"{lead}, and {readers[0].describe()} reads only {units.size(read)} of it."
            advice = advice_for(index, FOLD_CONSTANTS)
            yield about("corner_of_a_constant", "warning", message, advice)
        elif size >= _MOST_OF_THE_BYTES * total and not (
            record.quantization or constant.in_integers
        ):
            advice = Advice(
                "Quantise it, or make it smaller."
                if constant.kind == "parameter" or record.is_bare
                else "Compute it in the model, or store it in a narrower dtype."
            )
            message = f"{lead}. It is read by {readers[0].describe()}."
            # Several methods may read one weight.
            if constant.name not in reported:
                reported.add(constant.name)
                yield about("large_weight", "info", message, advice)


def weights_left_inside(index: Index) -> Iterator[Finding]:
    """Weights that stay in the `.pte` in spite of `external_constants`."""
    record = index.record
    if record.program is None or _EXTERNAL_WEIGHTS not in record.scripts:
        return
    inside = {name for part in record.program.parts if part.file == PTE for name in part.names}
    left = [e for e in record.constants if e.partition and e.op_ids and e.name in inside]
    if not left:
        return
    largest = max(left, key=lambda each: each.bytes)
    reader = record.ops[largest.op_ids[-1]]
    size = sum(each.bytes for each in left)
    message = (
        "`external_constants` moves only the constants that no delegate holds, so "
        f"{units.size(size)} of weights stay in the .pte. The largest "
        f"is {largest.name}, for {reader.describe()}."
    )
    advice = Advice(
        "The fix tags the delegates' weights for the same .ptd file.", _EXTERNAL_WEIGHTS
    )
    share = size / record.program.file_bytes
    yield at_op(
        reader, "weights_left_inside", "warning", message, advice, largest.op_ids, byte_share=share
    )


def large_tensors(index: Index) -> Iterator[Finding]:
    """A static tensor that is much of its arena. `inflated_arenas` covers dynamic ones."""
    for peak in memory.peaks(index):
        tensor = max(peak.live, key=lambda each: each.bytes, default=None)
        if tensor is None or tensor.op_id is None or tensor.symbols:
            continue
        if tensor.bytes >= max(_LARGE_BYTES, _MOST_OF_THE_BYTES * peak.arena.bytes):
            op = index.record.ops[tensor.op_id]
            message = (
                f"{op.describe()} produces {units.tensor(tensor.dtype, tensor.shape)}, which is "
                f"{units.size(tensor.bytes)} of the {units.size(peak.arena.bytes)} arena."
            )
            readers = [each.id for each in index.record.ops if op.id in each.inputs]
            advice = rewrite_for(index, [op.id, *readers], least_share=0) or Advice(
                "The tensor is in the arena because it passes between a delegate and a "
                "non-delegated op, or is an output. Make it smaller, or have one delegate both "
                "produce and read it."
            )
            severity: Severity = "warning" if advice.fix else "info"
            share = tensor.bytes / _footprint(index)
            yield at_op(op, "large_tensor", severity, message, advice, (op.id,), byte_share=share)


def _footprint(index: Index) -> int:
    """The files and the arenas. An arena matters only as far as it adds to the weights."""
    program = index.record.program
    assert program is not None
    return program.file_bytes + program.arena_bytes


def inflated_arenas(index: Index) -> Iterator[Finding]:
    """Arenas that a dynamic axis's bound makes far larger than the example needs."""
    record = index.record
    for peak in memory.peaks(index):
        needed = sum(t.bytes if t.example_bytes is None else t.example_bytes for t in peak.live)
        dynamic = [tensor for tensor in peak.live if tensor.symbols]
        if peak.arena.bytes < max(_LARGE_BYTES, _INFLATION * needed) or not dynamic:
            continue
        bounds = [
            f"axis {axis.index} of `{name}` (bound {axis.bound}, example {axis.example})"
            for name, axis in memory.bounding_axes(record, peak.arena.method, dynamic)
        ]
        op_ids = tuple(dict.fromkeys(t.op_id for t in dynamic if t.op_id is not None))
        makers = list(dict.fromkeys(record.ops[op_id].describe() for op_id in op_ids))
        site = index.first_site(op_ids)
        advice = "Lower `max` in the axis's `Dim` to the largest size that you will really pass."
        if record.chosen and not record.is_bare and peak.arena.method == "encode":
            advice += " For an encoder-decoder by name, `length` sets it."
        yield Finding(
            kind="dynamic_arena",
            severity="warning",
            message=(
                f"The arena is {peak.arena.bytes:,} B, where the example needs about "
                f"{units.size(needed)}: memory is planned for the bound of "
                f"{units.listing(bounds) or 'a size that depends on data'}. It is filled by "
                f"{units.listing(makers, 3) or 'the inputs'}, up to "
                f"{units.size(dynamic[0].bytes)} each."
            ),
            advice=Advice(advice),
            op_ids=op_ids,
            file=site.file,
            line=site.line,
            byte_share=(peak.arena.bytes - needed) / _footprint(index),
        )


def duplicated_weights(index: Index) -> Iterator[Finding]:
    """Weights that the file stores more than once."""
    if not (program := index.record.program):
        return
    copies = sorted((p for p in program.parts if p.same_as is not None), key=lambda p: -p.bytes)
    wasted = sum(part.bytes for part in copies)
    if not wasted or wasted < _DUPLICATED_SHARE * program.file_bytes:
        return
    repeated = {part.same_as for part in copies}
    firsts = [part for at, part in enumerate(program.parts) if at in repeated]
    op_ids = tuple(dict.fromkeys(op_id for part in (*copies, *firsts) for op_id in part.op_ids))
    readers = list(dict.fromkeys(units.short_op(index.record.ops[op_id].op) for op_id in op_ids))
    cure = index.record.cures.get(STORE_ONCE)
    largest, site = copies[0], index.first_site(op_ids)
    message = (
        f"{units.size(wasted)} of the {units.size(program.file_bytes)} file is weights stored "
        f"twice: {largest.names[0]} in {largest.section} repeats {program.duplicate_of(largest)}"
    )
    yield Finding(
        kind="duplicated_weights",
        severity="warning",
        message=f"{message}, for {units.listing(readers)}." if readers else f"{message}.",
        advice=Advice(cure.advice, STORE_ONCE) if cure else Advice(_FOR_TWO_READERS),
        op_ids=op_ids,
        file=site.file,
        line=site.line,
        byte_share=wasted / program.file_bytes,
    )
