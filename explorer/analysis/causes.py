"""Groups the non-delegated ops by cause. Each op belongs to exactly one."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index, once_for_each_run
from explorer.record.graph import Op, Refusal
from explorer.util import units

Kind = Literal["constant_weight", "decomposition", "constant_work", "blocked", "cpu_op"]
# The more specific a refusal, the better it explains an op that several partitioners declined.
_SPECIFIC_FIRST = (
    "weight", "limit", "dtype", "argument", "whole", "option", "other", "group", "no_support",
)  # fmt: skip


@dataclass(frozen=True)
class Cause:
    """One reason that some ops are not delegated.

    Attributes:
        lead: The op whose line to look at.
        named: The op that the message starts with.
        evidence: The partitioner's own words and checks, or the decomposed ops not delegated.
    """

    kind: Kind
    message: str
    ops: list[Op]
    lead: Op
    refusal: Refusal
    named: Op
    evidence: str

    @property
    def op_ids(self) -> tuple[int, ...]:
        """The ids of the ops that this cause explains."""
        return tuple(op.id for op in self.ops)


def _most_specific_refusal(index: Index, op: Op) -> Refusal:
    return min(index.refusals_of[op.id], key=lambda each: _SPECIFIC_FIRST.index(each.obstacle))


@once_for_each_run
def causes(index: Index) -> list[Cause]:
    """The causes of all the run's non-delegated ops."""
    weight_makers, fragmented = _weight_makers(index), _fragmented_calls(index)
    groups: dict[tuple[Kind, object], list[Op]] = defaultdict(list)
    for op in index.cpu_ops:
        groups[_group(index, op, weight_makers, fragmented)].append(op)
    return [_cause(index, kind, members) for (kind, _), members in groups.items()]


def _group(
    index: Index, op: Op, weight_makers: dict[int, int], fragmented: set[int]
) -> tuple[Kind, object]:
    """The op's kind of cause, and what it shares with the others of the same cause."""
    refusal = _most_specific_refusal(index, op)
    if op.id in weight_makers:
        maker = index.record.ops[weight_makers[op.id]]
        return "constant_weight", (index.origin_op(maker), maker.site.file, maker.site.line)
    if op.origin in fragmented:
        return "decomposition", index.origin_op(op)
    if op.constant and not op.quantisation:
        return "constant_work", None
    if refusal.obstacle == "whole":
        return "blocked", (refusal.obstacle, index.origin_op(op))
    if refusal.obstacle == "dtype":
        return "blocked", (refusal.partitioner, op.out_dtype)
    if refusal.obstacle in ("weight", "limit", "argument"):
        return "blocked", (refusal.obstacle, op.op)
    return "cpu_op", op.op


def _fragmented_calls(index: Index) -> set[int]:
    calls = {op.origin for op in index.cpu_ops if op.origin is not None}
    return {call for call in calls if _is_fragmented(index, index.pieces_of[call])}


def _is_fragmented(index: Index, pieces: list[Op]) -> bool:
    """Whether a call's ops run in several places, with more than one of them not delegated."""
    if all(piece.constant for piece in pieces):
        return False  # Folding them is the better fix.
    declined = sum(piece.id not in index.partition_of for piece in pieces)
    return len(pieces) > 2 and declined > 1 and len({index.place(op.id) for op in pieces}) > 1


def _weight_makers(index: Index) -> dict[int, int]:
    """Maps each op declined for a foldable weight, and each op that computes that weight, to the
    op that finally produces the weight."""
    ops, found = index.record.ops, {}
    for op in index.cpu_ops:
        refusal = _most_specific_refusal(index, op)
        maker = refusal.cause_op_id
        if refusal.obstacle == "weight" and maker is not None and ops[maker].constant:
            found[op.id], waiting = maker, [maker]
            while waiting:
                if (current := waiting.pop()) not in found:
                    found[current] = maker
                    waiting += ops[current].inputs
    return found


def rough_work(op: Op) -> float:
    """An op's estimated cost, for ranking: its FLOPs plus the elements that it moves.

    The elements read are capped, since a gather reads few of its input's.
    """
    return op.flops + (op.out_bytes + min(op.in_bytes, max(op.out_bytes, 4 * op.flops))) / 4


def _cause(index: Index, kind: Kind, ops: list[Op]) -> Cause:
    def weight(op: Op) -> float:
        return index.op_ms.get(op.id, 0) if index.op_ms else rough_work(op)

    candidates = [op for op in ops if not op.constant] or ops
    lead = max(candidates, key=weight)
    named, subject = lead, lead.describe()
    refusal, evidence = _most_specific_refusal(index, lead), index.reason(lead.id) or ""
    if kind == "constant_weight":
        maker = index.record.ops[refusal.cause_op_id] if refusal.cause_op_id is not None else lead
        how = units.short_op(index.origin_op(maker) or maker.op)
        more = _likewise(len(candidates) - 1, "similar op")
        message = (
            f"{subject} is not delegated: its weight is computed at run time from constants "
            f"alone, by {how} at {maker.site.describe()}.{more}"
        )
        lead = maker if maker.site.file else lead
    elif kind == "decomposition":
        message = _fragmenting_message(index, ops, lead)
        if declined := _declined_whole(index, lead):
            message += f" {declined}"
        pieces = tally(op.op for op in ops if op.origin == lead.origin)
        evidence = f"In one call, these ops are not delegated: {pieces}."
    elif kind == "constant_work":
        message = (
            f"{subject} computes the same value on every call, from constants alone."
            f"{_likewise(len(ops) - 1, 'more op')}"
        )
    elif refusal.obstacle == "whole":
        subject = f"{units.short_op(index.origin_op(lead) or '')} at {lead.site.describe()}"
        message = (
            f"{subject} is not delegated. {_declined_whole(index, lead)} It was then decomposed, "
            f"and these parts are left: {tally(op.op for op in ops)}."
        )
    else:
        more = _likewise(len(ops) - 1, "similar op")
        message = f"{subject} is not delegated: {_meaning(index, refusal)}.{more}"
    return Cause(kind, message, ops, lead, refusal, named, evidence)


def _declined_whole(index: Index, op: Op) -> str:
    """A sentence on why a partitioner did not keep whole the call that this op comes from."""
    if op.origin is None or not (declines := index.record.aten[op.origin].declines):
        return ""
    decline = declines[0]
    lead = f"{_title(index, decline.partitioner)} takes this op, but declined the call"
    if decline.words:
        return f"{lead}: “{decline.words.rstrip('.')}”."
    return f"{lead} with {decline.values or 'these arguments'}."


def _title(index: Index, partitioner: str) -> str:
    label = index.record.labels.get(partitioner.partition("#")[0])
    return label.title if label else partitioner


def _likewise(number: int, noun: str) -> str:
    if not number:
        return ""
    return f" The same holds for {units.count(number, noun)}."


def _meaning(index: Index, refusal: Refusal) -> str:
    """A refusal in plain words, with no code."""
    backend = _title(index, refusal.partitioner)
    if refusal.kind == "unknown":
        return f"{backend} declined it, and the reason is not known"
    if refusal.obstacle == "no_support":
        return f"{backend} does not support it"
    if refusal.obstacle not in ("argument", "other"):
        return refusal.detail or f"{backend} says “{refusal.words}”"
    if refusal.values:
        return f"{backend} does not support it with {refusal.values}"
    if refusal.obstacle == "argument":
        return f"{backend} does not support it with these arguments"
    return f"{backend} says “{refusal.words}”" if refusal.words else f"{backend} declined it"


def _fragmenting_message(index: Index, ops: list[Op], lead: Op) -> str:
    calls = {op.origin for op in ops if op.origin is not None}
    pieces = (piece.id for call in calls for piece in index.pieces_of[call])
    partitions = {index.partition_of[each].id for each in pieces if each in index.partition_of}
    subject = f"{units.short_op(index.origin_op(lead) or '')} at {lead.site.describe()}"
    across = f" across its {len(calls)} calls" if len(calls) > 1 else ""
    return (
        f"{subject} is decomposed into smaller ops, and {len(ops):,} of them{across} are not "
        f"delegated. The others are spread over {units.count(len(partitions), 'partition')}."
    )
