"""Findings about time: what stays on the CPU, and what the delegates spend on moving data."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.causes import Cause, causes, work
from explorer.analysis.findings.finding import Cost, Costs, Finding, Severity
from explorer.analysis.index import Index
from explorer.record import units

# A cause is reported when it costs this share of the whole, or explains this many CPU ops.
_NOTABLE_SHARE, _COSTLY_SHARE, _MANY_OPS = 0.03, 0.10, 6
# On a model this quick, copies and single ops are lost in the cost of making the call.
_NEGLIGIBLE_MS, _NEGLIGIBLE_WORK = 0.02, 1000
_KINDS = {
    "constant_weight": "constant_weight",
    "constant_work": "constant_work",
    "decomposition": "fragmenting_decomposition",
    "cpu_op": "costly_cpu_op",
}
_FOLD = "The fix computes it once, at export time."
_Cure = tuple[str, str | None]


def find(index: Index) -> Iterator[Finding]:
    record, costs = index.record, Costs(index)
    if index.cpu_ops and not record.backends:
        heaviest = max(causes(index), key=lambda cause: costs.of(_ids(cause)).share)
        message = (
            "No delegate is used, so every op runs on portable kernels. The heaviest is "
            f"{units.short_op(heaviest.lead.op)} at {heaviest.lead.site.describe()}."
        )
        yield _finding(
            heaviest,
            "costly_cpu_op",
            "warning",
            message,
            ("The fix adds XNNPACK.", "add_backend:xnnpack"),
            costs.of(_ids(heaviest)),
        )
        return
    failed = record.failure and record.failure.op_id
    for cause in causes(index):
        cost = costs.of(_ids(cause))
        if failed not in _ids(cause) and (severity := _severity(cause, cost)):
            kind = _KINDS.get(cause.kind) or f"{cause.refusal.obstacle}_blocks_delegation"
            kind = "many_cpu_ops" if (kind, severity) == ("costly_cpu_op", "info") else kind
            yield _finding(cause, kind, severity, cause.message, _cure(index, cause), cost)
    yield from _data_only_partitions(index, costs)
    yield from _layout_conversions(index, costs)


def _ids(cause: Cause) -> tuple[int, ...]:
    return tuple(op.id for op in cause.ops)


def _finding(
    cause: Cause, kind: str, severity: Severity, message: str, cure: _Cure, cost: Cost
) -> Finding:
    site = cause.lead.site
    return Finding(
        kind, severity, message, cure[0], _ids(cause), site.file, site.line, cure[1], cost
    )


def _severity(cause: Cause, cost: Cost) -> Severity | None:
    if cause.kind == "constant_weight" or cause.refusal.obstacle == "limit":
        return "warning"
    if cause.kind in ("cpu_op", "constant_work"):
        noticeable = (
            sum(map(work, cause.ops)) >= _NEGLIGIBLE_WORK
            if cost.ms is None
            else cost.ms >= _NEGLIGIBLE_MS
        )
        costly = cost.share >= _COSTLY_SHARE and noticeable
    else:
        costly = cost.share >= _NOTABLE_SHARE
    many = sum(op.out_shape is not None for op in cause.ops) >= _MANY_OPS
    if costly or (many and cause.kind == "decomposition"):
        return "warning"
    return "info" if many else None


def _cure(index: Index, cause: Cause) -> _Cure:
    record, refusal, name = index.record, cause.refusal, units.short_op(cause.lead.op)
    if cause.kind == "constant_weight":
        return f"{_FOLD} The op can then be delegated.", "fold_constants"
    if cause.kind == "constant_work":
        return _FOLD, "fold_constants"
    if cause.kind == "decomposition" and "scaled_dot_product" in (
        index.origin_op(cause.lead) or ""
    ):
        advice = (
            "Most of these guard against rows that are masked whole. The fix uses an ordinary "
            "softmax, which gives NaN for such a row."
        )
        return advice, "simplify_attention"
    if "xnnpack" not in record.backends and not record.codegen:
        also = (
            " If your devices allow larger textures, raise `texture_limits`; or shorten the axis."
            * (refusal.obstacle == "limit")
        )
        return f"The fix offers what is left to XNNPACK.{also}", "add_backend:xnnpack"
    if refusal.obstacle == "dtype" and "is bfloat16" in refusal.detail:
        return "The fix lets XNNPACK take bfloat16.", "option:enable_bf16=true"
    if refusal.obstacle == "weight" and name in ("linear", "addmm", "mm"):
        return (
            "The fix lets XNNPACK take the weight as an input.",
            "option:force_non_static_weights_for_f32_linear=true",
        )
    by_obstacle = {
        "dtype": "Convert that value to float32 where it is made, if the model allows.",
        "weight": "Make the weight a parameter, or apply the part that varies to the input.",
        "argument": "Change the call on that line so that this check passes.",
        "limit": "Shorten that axis, or process it in pieces.",
        "option": "Remove the option that excludes it.",
    }
    return by_obstacle.get(
        refusal.obstacle,
        "Only a change to the model helps: write that line with ops that the backend takes.",
    ), None


def _data_only_partitions(index: Index, costs: Costs) -> Iterator[Finding]:
    record = index.record
    idle = [p for p in record.partitions if all(record.ops[op_id].moves_data for op_id in p.op_ids)]
    op_ids = tuple(op_id for partition in idle for op_id in partition.op_ids)
    timed = sum(index.partition_ms.get(partition.id, 0.0) for partition in idle)
    cost = costs.measured(timed) if index.total_ms > 0 else costs.of(op_ids)
    if (len(idle) < 2 and cost.share < _COSTLY_SHARE) or len(idle) == len(record.partitions):
        return
    site = record.ops[op_ids[0]].site
    message = (
        f"{len(idle)} of {len(record.partitions)} partitions only move data, such as {idle[0].id} "
        f"at {site.describe()}."
    )
    advice = (
        "They are views and copies cut off by CPU ops on each side; delegating those ops merges "
        "them."
    )
    severity: Severity = "warning" if cost.share >= _COSTLY_SHARE else "info"
    yield Finding(
        "data_only_partitions", severity, message, advice, op_ids, site.file, site.line, None, cost
    )


def _layout_conversions(index: Index, costs: Costs) -> Iterator[Finding]:
    """By measured time where the conversions were timed, otherwise by bytes against work."""
    record = index.record
    converted: dict[str, list[int]] = defaultdict(list)
    served: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for conversion in record.conversions:
        if conversion.kind == "layout" and conversion.op_ids:
            converted[conversion.partition].append(conversion.bytes)
            served[conversion.partition].add(conversion.op_ids)
    spent: dict[str | None, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for event in (e for profile in index.profiles for e in profile.events if e.kind == "kernel"):
        if event.converts_layout:
            spent[event.partition][0] += event.ms
        else:
            spent[event.partition][1] += event.ms
    if not spent:
        for partition in (p for p in record.partitions if p.id in converted):
            # A conversion reads and writes each element once.
            spent[partition.id] = [
                sum(converted[partition.id]) / 2,
                sum(record.ops[i].flops for i in partition.op_ids),
            ]
    wasteful = [name for name in converted if spent[name][0] > spent[name][1]]
    total = sum(spent[name][0] for name in wasteful)
    timed = any(event.kind == "kernel" for profile in index.profiles for event in profile.events)
    cost = (
        costs.measured(total)
        if timed and index.total_ms > 0
        else Cost(min(1.0, total / costs.all_work))
    )
    if (
        not wasteful
        or cost.share < _NOTABLE_SHARE
        or (cost.ms is not None and cost.ms < _NEGLIGIBLE_MS)
    ):
        return
    op_ids = tuple(sorted({op_id for name in wasteful for ids in served[name] for op_id in ids}))
    op, moved = record.ops[op_ids[0]], sum(sum(converted[name]) for name in wasteful)
    message = (
        "Layout conversions cost more than the ops that they serve in "
        f"{units.count(len(wasteful), 'partition')}: "
        f"{units.size(moved)} is copied around ops such as {units.short_op(op.op)} at "
        f"{op.site.describe()}."
    )
    advice = (
        "Each partition converts at its edges. Delegate the ops between them, or export with "
        "channels-last inputs."
    )
    yield Finding(
        "layout_conversions",
        "warning",
        message,
        advice,
        op_ids,
        op.site.file,
        op.site.line,
        None,
        cost,
    )
