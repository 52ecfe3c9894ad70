"""Sorts the ops left on the CPU into causes. Each op belongs to exactly one."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.graph import Op, Refusal

Kind = Literal["constant_weight", "decomposition", "constant_work", "blocked", "cpu_op"]
# The more specific a refusal, the better it explains an op that several partitioners declined.
_SPECIFIC_FIRST = ("weight", "limit", "dtype", "argument", "option", "other", "group", "no_support")


@dataclass(frozen=True)
class Cause:
    """`lead` is the op whose line the user should look at."""

    kind: Kind
    message: str
    ops: list[Op]
    lead: Op
    refusal: Refusal


def telling_refusal(index: Index, op: Op) -> Refusal:
    return min(index.refusals_of[op.id], key=lambda each: _SPECIFIC_FIRST.index(each.obstacle))


def causes(index: Index) -> list[Cause]:
    ops = index.record.ops
    feeds_weight = _weight_makers(index)
    groups: dict[tuple[Kind, object], list[Op]] = defaultdict(list)
    for op in index.cpu_ops:
        refusal = telling_refusal(index, op)
        pieces = [] if op.origin is None else index.pieces_of[op.origin]
        if op.id in feeds_weight:
            maker = ops[feeds_weight[op.id]]
            groups[
                "constant_weight", (index.origin_op(maker), maker.site.file, maker.site.line)
            ].append(op)
        elif (
            len(pieces) > 2
            and len({index.place(piece.id) for piece in pieces}) > 1
            and _declined(index, pieces) > 1
        ):
            groups["decomposition", index.origin_op(op)].append(op)
        elif op.constant and "quantize" not in op.op:
            groups["constant_work", None].append(op)
        elif refusal.obstacle == "dtype":
            groups["blocked", (refusal.partitioner, op.out_dtype)].append(op)
        elif refusal.obstacle in ("weight", "limit", "argument"):
            groups["blocked", (refusal.obstacle, op.op)].append(op)
        else:
            groups["cpu_op", op.op].append(op)
    return [_cause(index, kind, members) for (kind, _), members in groups.items()]


def _declined(index: Index, pieces: list[Op]) -> int:
    return sum(piece.id not in index.partition_of for piece in pieces)


def _weight_makers(index: Index) -> dict[int, int]:
    """Each op declined for a foldable weight, and each op behind that weight, to its last maker."""
    ops, found = index.record.ops, {}
    for op in index.cpu_ops:
        refusal = telling_refusal(index, op)
        maker = refusal.cause_op_id
        if refusal.obstacle == "weight" and maker is not None and ops[maker].constant:
            found[op.id], waiting = maker, [maker]
            while waiting:
                if (current := waiting.pop()) not in found:
                    found[current] = maker
                    waiting += ops[current].inputs
    return found


def work(op: Op) -> float:
    """A rough size for ranking: operations, plus elements moved (few, for a gather)."""
    return op.flops + (op.out_bytes + min(op.in_bytes, max(op.out_bytes, 4 * op.flops))) / 4


def _cause(index: Index, kind: Kind, ops: list[Op]) -> Cause:
    candidates = [op for op in ops if not op.constant] or ops
    lead = max(candidates, key=lambda op: index.op_ms.get(op.id, 0) if index.op_ms else work(op))
    refusal, name, where = (
        telling_refusal(index, lead),
        units.short_op(lead.op),
        lead.site.describe(),
    )
    others = len(ops) - 1
    if kind == "constant_weight":
        maker = index.record.ops[refusal.cause_op_id] if refusal.cause_op_id is not None else lead
        how = units.short_op(index.origin_op(maker) or maker.op)
        more = f" So do {len(candidates) - 1} more like it." if len(candidates) > 1 else ""
        message = (
            f"{name} at {where} stays on the CPU: its weight is computed at run time from "
            "constants "
            f"alone, by {how} at {maker.site.describe()}.{more}"
        )
        lead = maker if maker.site.file else lead
    elif kind == "decomposition":
        calls = units.count(len({op.origin for op in ops}), "call")
        pieces = tally(op.op for op in ops if op.origin == lead.origin)
        split = {
            index.partition_of[p.id].id
            for o in ops
            for p in index.pieces_of[o.origin or 0]
            if p.id in index.partition_of
        }
        message = (
            f"{units.short_op(index.origin_op(lead) or '')} at {where} is decomposed, and its "
            f"{calls} "
            f"leave{'s' * (calls == '1 call')} {units.count(len(ops), 'op')} on the CPU between "
            f"{units.count(len(split), 'partition')}: {pieces} each."
        )
    elif kind == "constant_work":
        message = (
            f"{units.count(len(ops), 'op')} on the CPU compute the same values on every call, from "
            f"constants alone, such as {name} at {where}."
        )
    else:
        alike = "" if not others else f", with {units.count(others, 'more op')} like it"
        message = f"{name} at {where} stays on the CPU{alike}: {index.reason(lead.id)}."
    return Cause(kind, message, ops, lead, refusal)
