"""What each ATen call became in the edge graph, and who decided that."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from explorer.analysis.index import Index, once_for_each_run
from explorer.record.codegen import InductorNode
from explorer.record.graph import AtenCall, Decision, Op
from explorer.util import units

# Edge renames these without changing what they do.
_RENAMED = {
    "_to_dim_order_copy": "_to_copy",
    "_clone_dim_order": "clone",
    "_empty_dim_order": "empty",
}


class Decomposition(Struct, frozen=True, kw_only=True):
    """What became of one ATen call.

    Attributes:
        pieces: The edge ops that it became.
        note: Why it was not kept whole, where a partitioner asked for that.
        by_backend: For an AOTI backend, its ops after the backend's own table and passes.
        by_inductor: Its ops after Inductor's decompositions as well.
    """

    call: AtenCall
    decision: Decision
    decided_by: str | None
    pieces: list[Op]
    note: str | None
    by_backend: list[str]
    by_inductor: list[str]


@functools.lru_cache(maxsize=4096)
def _same_op(before: str, after: str) -> bool:
    """Whether the edge op is the ATen op, or its functional or `_copy` form."""
    first, second = units.short_op(before), units.short_op(after)
    second = _RENAMED.get(second, second)
    return first.removesuffix("_copy").rstrip("_") == second.removesuffix("_copy").rstrip("_")


@once_for_each_run
def decompositions(index: Index) -> list[Decomposition]:
    """What became of each ATen call. It is empty until the edge graph exists."""
    return list(_decompositions(index))


def _decompositions(index: Index) -> Iterator[Decomposition]:
    record = index.record
    if not record.ops and record.stage("decompose").status != "ok":
        return
    in_backend = _nodes_by_op(node for each in record.codegen for node in each.backend_graph)
    in_inductor = _nodes_by_op(node for each in record.codegen for node in each.post_grad)
    for call in record.aten:
        pieces = index.pieces_of[call.id]
        decision, decided_by = _decide(call, pieces)
        yield Decomposition(
            call=call,
            decision=decision,
            decided_by=decided_by,
            pieces=pieces,
            note=call.not_kept_because if decision == "decomposed" else None,
            by_backend=_lowered_to(pieces, in_backend),
            by_inductor=_lowered_to(pieces, in_inductor),
        )


def _nodes_by_op(nodes: Iterable[InductorNode]) -> dict[int, list[InductorNode]]:
    found = defaultdict(list)
    for node in nodes:
        for op_id in node.op_ids:
            found[op_id].append(node)
    return found


def _lowered_to(pieces: list[Op], nodes_by_op: dict[int, list[InductorNode]]) -> list[str]:
    """The op of each node that these pieces became. A node that several share counts once."""
    if not nodes_by_op:
        return []
    nodes = (node for piece in pieces for node in nodes_by_op.get(piece.id, ()))
    return [op for _, op in dict.fromkeys((node.name, node.op) for node in nodes)]


def _decide(call: AtenCall, pieces: list[Op]) -> tuple[Decision, str | None]:
    """What became of a call, and who decided that."""
    if not pieces:
        return "removed", None
    whole = next((op for op in pieces if _same_op(call.op, op.op)), None)
    # A call that is kept may still gain a copy or a cast beside it.
    if whole and (len(pieces) == 1 or (call.kept_by and whole.op == call.op)):
        if call.core:
            return "core", "Core ATen"
        if call.kept_by and not call.not_kept_because:
            return "kept", ", ".join(call.kept_by)
        if whole.op == call.op:
            return "unchanged", None
    return "decomposed", "the default table" if call.decomposable else "export"


def tally(ops: Iterable[str]) -> str:
    """These ops' names with their counts, such as `view_copy x3, bmm`."""
    return _tally(tuple(ops))


@functools.lru_cache(maxsize=1024)
def _tally(ops: tuple[str, ...]) -> str:
    counts = Counter(map(units.short_op, ops))
    return ", ".join(name if count == 1 else f"{name} ×{count}" for name, count in counts.items())
