"""Findings about time: ops that are not delegated, and costly work inside the delegates."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis.causes import Cause, causes, rough_work
from explorer.analysis.findings.finding import (
    FOLD_CONSTANTS,
    STORE_ONCE,
    Advice,
    Cost,
    Costs,
    Finding,
    Severity,
    advice_for,
    at_op,
    backend_on_offer,
    rewrite_for,
)
from explorer.analysis.findings.precision import scheme_findings
from explorer.analysis.findings.state import copied_caches, reads_of_whole_caches
from explorer.analysis.index import Index
from explorer.record.experiments import FIXED_SIZES
from explorer.record.graph import Op, Suggestion
from explorer.record.measurements import Event
from explorer.record.passes import Conversion
from explorer.util import units

# A cause is reported when it costs this share of the whole, or explains this many ops.
_NOTABLE_SHARE, _COSTLY_SHARE, _MANY_OPS = 0.03, 0.10, 6
# What costs less is at most a note.
_LEAST_SHARE = 0.01
# On a model this quick, copies and single ops are lost in the cost of making the call.
_NEGLIGIBLE_MS, _NEGLIGIBLE_WORK = 0.02, 1000
# A delegated line is named when it takes this share of the time, and at least this long.
_MOST_OF_THE_TIME, _SHORTEST_MS = 0.3, 1.0
_MOST_IN_A_FILE = 3
_KINDS = {
    "constant_weight": "constant_weight",
    "constant_work": "constant_work",
    "decomposition": "fragmenting_decomposition",
    "cpu_op": "costly_cpu_op",
}
_SIMPLIFY_ATTENTION = Suggestion(
    by_hand="Write the attention as two matrix products and a softmax.",
    fix="simplify_attention",
    advice=(
        "Most of these ops only handle fully masked rows. The fix finds those rows from the mask "
        "instead."
    ),
)
_ON_INTEGERS = (
    "The backend does not support integers or booleans here. Indices and positions must stay "
    "integers; compute them outside the model if they cost too much."
)
_OTHER_OPS = "Write that line with ops that the backend supports."
_BY_OBSTACLE = {
    "whole": "Change the call on that line, so that the backend takes it whole.",
    "dtype": "Convert that value to float32 where it is made, if the model allows.",
    "weight": "Make the weight a parameter, or apply the part that varies to the input.",
    "argument": "Change the call on that line, so that the backend supports it.",
    "limit": "Shorten that axis, or process it in pieces.",
    "option": "Remove the option that excludes it.",
}


@dataclass
class _Spent:
    """What a partition spends, in milliseconds or else in rough work."""

    converting: float = 0.0
    computing: float = 0.0


def non_delegated_ops(index: Index) -> Iterator[Finding]:
    """The causes of non-delegated ops that are costly, numerous or have a fix."""
    record, costs = index.record, Costs(index)
    if index.cpu_ops and not record.backends:
        yield _no_delegate(index, costs)
        return
    # A bare `.pte` gives no FLOP counts, so only a measured cost means anything.
    if record.is_bare and not index.total_ms:
        return
    failed_op = record.failure.op_id if record.failure else None
    explained = {op_id for finding in scheme_findings(index) for op_id in finding.op_ids}
    explained.update(reads_of_whole_caches(index))
    explained.update(op_id for cache in copied_caches(index) for op_id in cache.op_ids)
    explained.update(_meant_for_kernels(index))
    if {"fuse_quantization", "quantize_embeddings"} & set(record.fixes) or _has_fused_table(index):
        # These ops are fused or folded after tagging.
        explained.update(op.id for op in record.ops if op.converts and op.constant)
    # The user asked for these ops not to be delegated.
    asked = (each for each in record.refusals if each.obstacle == "option")
    if any(fix.startswith("keep_on_cpu:") for fix in record.fixes):
        explained.update(each.op_id for each in asked)
    if STORE_ONCE in record.fixes:
        explained.update(
            op.id
            for op in record.ops
            if (op.op, index.origin_op(op)) == ("aten.mm.default", "aten.linear.default")
        )
    for cause in (each for each in causes(index) if not explained.issuperset(each.op_ids)):
        cost = costs.of_ops(cause.op_ids)
        severity = _severity(cause, cost, has_fix=bool(rewrite_for(index, cause.op_ids)))
        if record.is_bare and not severity and cost.share >= _NOTABLE_SHARE:
            severity = "info" if (cost.ms or 0) >= _NEGLIGIBLE_MS else None
        if is_off_an_npu := _is_off_an_npu(index, cause):
            severity = None if all(op.converts for op in cause.ops) else "warning"
        if failed_op not in cause.op_ids and severity:
            shown, advice = _tried(index, cause) or ("", _advice(index, cause))
            yield Finding(
                kind="off_the_npu" if is_off_an_npu else _kind(cause, severity),
                severity=severity,
                message=f"{cause.message} {shown}".strip(),
                advice=advice,
                op_ids=cause.op_ids,
                file=cause.lead.site.file,
                line=cause.lead.site.line,
                cost=cost,
                named_op_id=cause.named.id,
                evidence=cause.evidence,
            )


def _is_off_an_npu(index: Index, cause: Cause) -> bool:
    label = index.record.labels.get(cause.refusal.partitioner.partition("#")[0])
    return bool(label and label.is_npu)


def _meant_for_kernels(index: Index) -> set[int]:
    """ExecuTorch's own attention, cache and embedding ops, unless a backend nearly took them."""
    record = index.record
    nearly = {each.op_id for each in record.refusals if each.obstacle in ("argument", "limit")}
    return {
        op.id
        for op in record.ops
        for name in (op.op, index.origin_op(op) or "")
        if name.startswith(("llama.", "quantized_decomposed.embedding_")) and op.id not in nearly
    }


def _has_fused_table(index: Index) -> bool:
    rows = index.record.program.instructions if index.record.program else ()
    return any(row.name.startswith("quantized_decomposed::embedding_") for row in rows)


def _no_delegate(index: Index, costs: Costs) -> Finding:
    heaviest = max(causes(index), key=lambda cause: costs.of_ops(cause.op_ids).share)
    advice = Advice("Give the lowering a partitioner.")
    if offer := backend_on_offer(index):
        fix, title = offer
        advice = Advice(f"The fix adds {title}.", fix)
    lead, op_ids = heaviest.lead, heaviest.op_ids
    message = (
        "No delegate is used, so every op runs on ExecuTorch's own kernels. The heaviest is "
        f"{lead.describe()}."
    )
    cost = None if index.record.is_bare and not index.total_ms else costs.of_ops(op_ids)
    return at_op(lead, "costly_cpu_op", "warning", message, advice, op_ids, cost)


def _kind(cause: Cause, severity: Severity) -> str:
    if cause.kind == "cpu_op" and severity == "info" and len(cause.ops) >= _MANY_OPS:
        return "many_cpu_ops"
    obstacle = "argument" if cause.refusal.obstacle == "whole" else cause.refusal.obstacle
    return _KINDS.get(cause.kind) or f"{obstacle}_blocks_delegation"


def _severity(cause: Cause, cost: Cost, *, has_fix: bool) -> Severity | None:
    worth_a_warning: Severity = "warning" if cost.share >= _LEAST_SHARE else "info"
    if cause.kind == "constant_weight" or cause.refusal.obstacle == "limit":
        return worth_a_warning
    many = sum(op.out_shape is not None for op in cause.ops) >= _MANY_OPS
    if _is_costly(cause, cost) or (many and cause.kind == "decomposition"):
        return worth_a_warning
    return "info" if many or has_fix else None


def _is_costly(cause: Cause, cost: Cost) -> bool:
    if cause.kind not in ("cpu_op", "constant_work"):
        return cost.share >= _NOTABLE_SHARE
    if cost.share < _COSTLY_SHARE:
        return False
    if cost.ms is None:
        return sum(map(rough_work, cause.ops)) >= _NEGLIGIBLE_WORK
    return cost.ms >= _NEGLIGIBLE_MS


def _tried(index: Index, cause: Cause) -> tuple[str, Advice] | None:
    """What the changes that were tried on a cause's op showed, and the advice that follows."""
    tries = [each for each in index.record.delegation_tries if each.op_id in cause.op_ids]
    if not tries:
        return None
    if suggestion := tries[-1].suggestion:
        return tries[-1].shown, advice_for(index, suggestion)
    if slower := next((each for each in tries if each.outcome == "no quicker"), None):
        return "", Advice(f"Leave it so: `{slower.change}` has it delegated, but no quicker.")
    # The usual advice on a dtype or a dynamic size is among what was tried.
    is_spent = cause.refusal.obstacle == "dtype" and _is_about_floats(index, cause)
    is_spent = is_spent or any(each.change == FIXED_SIZES for each in tries)
    advice = Advice(_OTHER_OPS) if is_spent else _advice(index, cause)
    return "", Advice(f"No change that was tried has it delegated. {advice.text}", advice.fix)


def _advice(index: Index, cause: Cause) -> Advice:
    if index.record.is_bare:
        return Advice("Explore the original model to get the reason, the line and any fix.")
    if cause.kind == "constant_weight":
        text = "The fix computes the weight once, at export time. The op can then be delegated."
        return advice_for(index, dataclasses.replace(FOLD_CONSTANTS, advice=text))
    if cause.kind == "constant_work":
        return advice_for(index, FOLD_CONSTANTS)
    if cause.kind == "decomposition" and "scaled_dot_product" in (
        index.origin_op(cause.lead) or ""
    ):
        return advice_for(index, _SIMPLIFY_ATTENTION)
    if rewrite := rewrite_for(index, cause.op_ids):
        return rewrite
    suggestion = cause.refusal.suggestion
    if offer := backend_on_offer(index):
        fix, title = offer
        text = f"The fix offers the non-delegated ops to {title}."
        return Advice(f"{text} {suggestion.by_hand}" if suggestion else text, fix)
    if suggestion:
        return advice_for(index, suggestion)
    if cause.kind == "decomposition" and index.record.aten[cause.lead.origin or 0].declines:
        return Advice(_BY_OBSTACLE["whole"])
    if cause.refusal.obstacle == "dtype" and not _is_about_floats(index, cause):
        return Advice(_ON_INTEGERS)
    return Advice(_BY_OBSTACLE.get(cause.refusal.obstacle, _OTHER_OPS))


def _is_about_floats(index: Index, cause: Cause) -> bool:
    source = cause.refusal.cause_op_id
    ops = [cause.lead, *([] if source is None else [index.record.ops[source]])]
    return all("float" in (op.out_dtype or "") for op in ops)


def data_only_partitions(index: Index) -> Iterator[Finding]:
    """Partitions that hold nothing but views and copies."""
    record, costs = index.record, Costs(index)
    idle = [p for p in record.partitions if all(record.ops[op_id].moves_data for op_id in p.op_ids)]
    op_ids = tuple(op_id for partition in idle for op_id in partition.op_ids)
    if index.total_ms > 0:
        cost = costs.measured(lambda own: sum(own.partition_ms.get(p.id, 0.0) for p in idle))
    else:
        cost = costs.of_ops(op_ids)
    if (len(idle) < 2 and cost.share < _COSTLY_SHARE) or len(idle) == len(record.partitions):
        return
    site = record.ops[op_ids[0]].site
    yield Finding(
        kind="data_only_partitions",
        severity="warning" if cost.share >= _COSTLY_SHARE else "info",
        message=(
            f"{len(idle)} of {len(record.partitions)} partitions only move data, such as "
            f"{idle[0].id} at {site.describe()}."
        ),
        advice=Advice(
            "These partitions hold views and copies between non-delegated ops. Delegating those "
            "ops would merge them with their neighbours."
        ),
        op_ids=op_ids,
        file=site.file,
        line=site.line,
        cost=cost,
    )


def layout_conversions(index: Index) -> Iterator[Finding]:
    """Partitions whose layout conversions cost more than their ops.

    The cost is the measured time where the conversions were timed, and otherwise an estimate.
    """
    record, costs = index.record, Costs(index)
    conversions: dict[str, list[Conversion]] = defaultdict(list)
    for conversion in record.conversions:
        if conversion.kind == "layout" and conversion.op_ids:
            conversions[conversion.partition].append(conversion)
    timed = _time_spent(index)
    spent = timed or _work_spent(index, conversions)
    wasteful = [
        name
        for name, each in spent.items()
        if name in conversions and each.converting > each.computing
    ]

    def converting(by_partition: dict[str, _Spent]) -> float:
        return sum(by_partition[name].converting for name in wasteful)

    if timed and index.total_ms > 0:
        cost = costs.measured(lambda own: converting(_time_spent(own)))
    else:
        cost = costs.estimated(converting(spent))
    is_negligible = cost.ms is not None and cost.ms < _NEGLIGIBLE_MS
    if not wasteful or cost.share < _NOTABLE_SHARE or is_negligible:
        return
    copies = [conversion for name in wasteful for conversion in conversions[name]]
    op_ids = tuple(sorted({op_id for conversion in copies for op_id in conversion.op_ids}))
    op, moved = record.ops[op_ids[0]], units.size(sum(each.bytes for each in copies))
    yield Finding(
        kind="layout_conversions",
        severity="warning",
        message=(
            "Layout conversions cost more than the ops that they serve in "
            f"{units.count(len(wasteful), 'partition')}: {moved} is copied around ops such as "
            f"{op.describe()}."
        ),
        advice=Advice(
            "Each partition converts the layout of its inputs and outputs. Delegate the ops "
            "between the partitions, or export with channels-last inputs."
        ),
        op_ids=op_ids,
        file=op.site.file,
        line=op.site.line,
        cost=cost,
    )


def _time_spent(index: Index) -> dict[str, _Spent]:
    spent: dict[str, _Spent] = defaultdict(_Spent)
    for event in (e for profile in index.profiles for e in profile.events if e.kind == "kernel"):
        if event.converts_layout:
            spent[event.partition or ""].converting += event.ms
        elif event.op_ids:
            spent[event.partition or ""].computing += event.ms
    return spent


def _work_spent(index: Index, conversions: dict[str, list[Conversion]]) -> dict[str, _Spent]:
    return {
        partition.id: _Spent(
            # A conversion reads and writes each four-byte element once.
            converting=sum(each.bytes for each in conversions[partition.id]) / 2,
            computing=sum(index.record.ops[op_id].flops for op_id in partition.op_ids),
        )
        for partition in index.record.partitions
        if partition.id in conversions
    }


def _delegated_kernels(index: Index) -> Iterator[tuple[Op, Event]]:
    """Each timed kernel in a delegate, with its main op. AOTInductor's have their own rules."""
    for event in index.finest_events if not index.record.codegen else ():
        if event.kind == "kernel":
            yield max((index.record.ops[op_id] for op_id in event.op_ids), key=rough_work), event


def _summed(index: Index, kernels: list[tuple[Op, Event]]) -> tuple[Op, tuple[int, ...], Cost]:
    slowest, _ = max(kernels, key=lambda kernel: kernel[1].ms)
    op_ids = tuple(dict.fromkeys(op_id for _, event in kernels for op_id in event.op_ids))
    return slowest, op_ids, Costs(index).of_ops(op_ids)


def delegated_constant_work(index: Index) -> Iterator[Finding]:
    """Delegated ops that compute the same value on every call, at a measured cost."""
    if kernels := [(op, e) for op, e in _delegated_kernels(index) if op.is_constant_work]:
        op, op_ids, cost = _summed(index, kernels)
        if cost.share >= _NOTABLE_SHARE:
            message = f"{op.describe()} is delegated, but computes the same value on every call."
            advice = advice_for(index, FOLD_CONSTANTS)
            yield at_op(op, "constant_work", "warning", message, advice, op_ids, cost)


def delegated_time(index: Index) -> Iterator[Finding]:
    """The delegated op and source line whose kernels take longest, if that is much of the time.

    A bare `.pte` has no lines to browse, so its next costliest kinds of op are named too.
    """
    by_line = defaultdict(list)
    for op, event in _delegated_kernels(index):
        if not op.is_constant_work:
            by_line[op.op, op.site.frames[-1:]].append((op, event))
    ranked = sorted(by_line.values(), key=lambda own: -sum(e.ms for _, e in own))
    is_bare = index.record.is_bare
    for kernels in ranked[: _MOST_IN_A_FILE if is_bare else 1]:
        op, op_ids, cost = _summed(index, kernels)
        is_most = cost.share >= _MOST_OF_THE_TIME and (cost.ms or 0) >= _SHORTEST_MS
        is_notable = cost.share >= _NOTABLE_SHARE and (cost.ms or 0) >= _NEGLIGIBLE_MS
        if is_most or (is_bare and is_notable):
            count = len({each.id for each, _ in kernels})
            calls = f", over its {count} calls" if count > 1 else ""
            how_much = "much" if is_most else units.percent(cost.share)
            message = f"{op.describe()} is delegated, and takes {how_much} of the time{calls}."
            advice = rewrite_for(index, op_ids) or _to_do_less(index, op)
            yield at_op(op, "costly_delegated_op", "info", message, advice, op_ids, cost)


def _to_do_less(index: Index, op: Op) -> Advice:
    if any(each.cuts_outputs and op.id in each.op_ids for each in index.record.cures.values()):
        return Advice("Run it on fewer positions, or quantise its weight to fewer bits.")
    weights = [each for each in index.record.constants if op.id in each.op_ids]
    is_quantized = "quantize" in index.record.stages or any(each.in_integers for each in weights)
    if weights and not is_quantized:
        return Advice("To make it faster, quantise it or give it a smaller input.")
    return Advice("Only a smaller input or a smaller layer makes it quicker.")
