"""Findings about bytes, in memory and on disk."""

from collections.abc import Iterator

from explorer.analysis import memory
from explorer.analysis.findings.finding import Finding, Remedy
from explorer.analysis.index import Index
from explorer.util import units

_INFLATION, _LARGE_ARENA = 8, 2**20
_DUPLICATED_SHARE = 0.02


def inflated_arenas(index: Index) -> Iterator[Finding]:
    record = index.record
    for peak in memory.peaks(index):
        needed = sum(t.bytes if t.example_bytes is None else t.example_bytes for t in peak.live)
        dynamic = [tensor for tensor in peak.live if tensor.symbols]
        if peak.arena.bytes < max(_LARGE_ARENA, _INFLATION * needed) or not dynamic:
            continue
        bounds = [
            f"axis {axis.index} of `{name}` (bound {axis.bound}, example {axis.example})"
            for name, axis in memory.bounding_axes(record, peak.arena.method, dynamic)
        ]
        op_ids = tuple(dict.fromkeys(t.op_id for t in dynamic if t.op_id is not None))
        makers = [
            f"{units.short_op(record.ops[i].op)} at {record.ops[i].site.describe()}" for i in op_ids
        ]
        site = index.first_site(op_ids)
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
            remedy=Remedy(
                "Lower `max` in the axis's `Dim` to the largest size that you will really pass."
            ),
            op_ids=op_ids,
            file=site.file,
            line=site.line,
        )


def duplicated_weights(index: Index) -> Iterator[Finding]:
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
    largest, site = copies[0], index.first_site(op_ids)
    message = (
        f"{units.size(wasted)} of the {units.size(program.file_bytes)} file is weights stored "
        f"twice: {largest.names[0]} in {largest.section} repeats {program.duplicate_of(largest)}"
    )
    yield Finding(
        kind="duplicated_weights",
        severity="warning",
        message=f"{message}, for {units.listing(readers)}." if readers else f"{message}.",
        remedy=Remedy(
            "A weight that a delegate and a CPU op both read is stored for each. Keep both ops on "
            "one side, or quantise it."
        ),
        op_ids=op_ids,
        file=site.file,
        line=site.line,
    )
