"""Findings about bytes, in memory and on disk."""

from collections.abc import Iterator

from explorer.analysis import memory
from explorer.analysis.findings.finding import Finding
from explorer.analysis.index import Index
from explorer.record import units

_INFLATION, _LARGE_ARENA = 8, 2**20
_DUPLICATED_SHARE = 0.02


def find(index: Index) -> Iterator[Finding]:
    yield from _inflated_arenas(index)
    yield from _duplicated_weights(index)


def _inflated_arenas(index: Index) -> Iterator[Finding]:
    record = index.record
    for peak in memory.peaks(record.program):
        needed = sum(t.bytes if t.example_bytes is None else t.example_bytes for t in peak.live)
        dynamic = [tensor for tensor in peak.live if tensor.symbols]
        if peak.arena.bytes < max(_LARGE_ARENA, _INFLATION * needed) or not dynamic:
            continue
        symbols = {symbol for tensor in dynamic for symbol in tensor.symbols}
        bounds = [
            f"axis {axis.index} of `{each.name}` (bound {axis.bound}, example {axis.example})"
            for each in record.inputs
            for axis in each.axes
            if each.method == peak.arena.method and axis.symbol in symbols
        ]
        op_ids = tuple(dict.fromkeys(t.op_id for t in dynamic if t.op_id is not None))
        makers = [
            f"{units.short_op(record.ops[i].op)} at {record.ops[i].site.describe()}" for i in op_ids
        ]
        message = (
            f"The arena is {peak.arena.bytes:,} B, where the example needs about "
            f"{units.size(needed)}: memory is "
            f"planned for the bound of {units.listing(bounds) or 'a size that depends on data'}. "
            f"It is filled by {units.listing(makers, 3) or 'the inputs'}, up to "
            f"{units.size(dynamic[0].bytes)} each."
        )
        advice = "Lower `max` in the axis's `Dim` to the largest size that you will really pass."
        site = index.first_site(op_ids)
        yield Finding(
            "dynamic_arena",
            "warning",
            message,
            advice,
            op_ids,
            site.file,
            site.line,
        )


def _duplicated_weights(index: Index) -> Iterator[Finding]:
    program = index.record.program
    copies = sorted(
        (p for p in (program.parts if program else ()) if p.same_as is not None),
        key=lambda p: -p.bytes,
    )
    wasted = sum(part.bytes for part in copies)
    if not program or not wasted or wasted < _DUPLICATED_SHARE * program.file_bytes:
        return
    repeated = {part.same_as for part in copies}
    firsts = [part for at, part in enumerate(program.parts) if at in repeated]
    op_ids = tuple(dict.fromkeys(op_id for part in (*copies, *firsts) for op_id in part.op_ids))
    readers = dict.fromkeys(units.short_op(index.record.ops[op_id].op) for op_id in op_ids)
    site = index.first_site(op_ids)
    message = (
        f"{units.size(wasted)} of the {units.size(program.file_bytes)} file is weights stored "
        "twice: "
        f"{copies[0].names[0]} in {copies[0].section} repeats {program.duplicate_of(copies[0])}"
        + (f", for {units.listing(list(readers))}." if readers else ".")
    )
    advice = (
        "A weight that a delegate and a CPU op both read is stored for each. Keep both ops on "
        "one side, or quantise it."
    )
    yield Finding(
        "duplicated_weights",
        "warning",
        message,
        advice,
        op_ids,
        site.file,
        site.line,
    )
