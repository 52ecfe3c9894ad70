"""What became of each ATen call, and on whose say."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.graph import AtenCall, Decision, Op

# Edge renames these without changing what they do.
_RENAMED = {
    "_to_dim_order_copy": "_to_copy",
    "_clone_dim_order": "clone",
    "_empty_dim_order": "empty",
}


@dataclass(frozen=True)
class Decomposition:
    call: AtenCall
    decision: Decision
    decided_by: str | None
    pieces: list[Op]
    note: str | None
    # Further hops, for an AOTI backend: its own table and passes, then Inductor.
    by_backend: list[str]
    by_inductor: list[str]


def same_op(before: str, after: str) -> bool:
    """Whether the edge op is the ATen op, but for functional or copying form."""
    first, second = units.short_op(before), units.short_op(after)
    second = _RENAMED.get(second, second)
    return first.removesuffix("_copy").rstrip("_") == second.removesuffix("_copy").rstrip("_")


def decompositions(index: Index) -> Iterator[Decomposition]:
    record = index.record
    if not record.ops and record.stage("decompose").status != "ok":
        return
    hops: list[dict[int, list[tuple[str, str]]]] = [defaultdict(list), defaultdict(list)]
    for codegen in record.codegen:
        for hop, graph in zip(hops, (codegen.backend_graph, codegen.post_grad), strict=True):
            for node in graph:
                for op_id in node.op_ids:
                    hop[op_id].append((node.name, node.op))
    for call in record.aten:
        pieces = index.pieces_of[call.id]
        by_backend, by_inductor = (
            [name for _, name in dict.fromkeys(n for op in pieces for n in hop[op.id])]
            for hop in hops
        )
        decision, decided_by = _decide(call, pieces)
        note = call.not_kept_because if decision == "decomposed" else None
        yield Decomposition(call, decision, decided_by, pieces, note, by_backend, by_inductor)


def _decide(call: AtenCall, pieces: list[Op]) -> tuple[Decision, str | None]:
    if not pieces:
        return "removed", None
    whole = [op for op in pieces if same_op(call.op, op.op)]
    # A call that is kept may still gain a copy or a cast beside it.
    if not whole or (len(pieces) > 1 and not (call.kept_by and whole[0].op == call.op)):
        return "decomposed", "the default table" if call.decomposable else "export"
    if call.kept_by and not call.core and not call.not_kept_because:
        return "kept", ", ".join(call.kept_by)
    if call.core or whole[0].op == call.op:
        return ("core", "Core ATen") if call.core else ("unchanged", None)
    return "decomposed", "the default table" if call.decomposable else "export"


def tally(ops: Iterable[str]) -> str:
    """`view_copy x3, bmm`."""
    counts = Counter(map(units.short_op, ops))
    return ", ".join(name if count == 1 else f"{name} ×{count}" for name, count in counts.items())
