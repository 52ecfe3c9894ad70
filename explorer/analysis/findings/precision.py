"""Findings about accuracy that is lost to quantised layers or to float16."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.findings.calibration import (
    BAD_CALIBRATION,
    at_layers,
    likewise,
    scale_findings,
)
from explorer.analysis.findings.finding import Finding, Remedy, Severity, remedy, rewrite_for
from explorer.analysis.index import Index, once_for_each_run
from explorer.analysis.quantization import (
    PlacedLayer,
    metric_name,
    metric_text,
    placed_layers,
    shortfall,
)
from explorer.record.graph import Suggestion
from explorer.record.quantization import Objection, Quantization, Recovery, worst_sqnr
from explorer.util import units

_IN_FLOAT32 = "or lower it without `force_fp16`"


def float16_loss(index: Index) -> Iterator[Finding]:
    record = index.record
    if (replay := record.replay) is None or replay.precision is None:
        return
    if replay.overflow:
        op = record.ops[replay.overflow.op_id]
        yield Finding(
            kind="float16_overflow",
            severity="warning",
            message=(
                f"{units.short_op(op.op)} at {op.site.describe()} overflows float16: it reaches "
                f"{units.number(replay.overflow.size)}, and the largest is 65,504. Simulated in "
                "eager, the outputs are then wrong."
            ),
            remedy=Remedy(f"Scale that value down before this line, {_IN_FLOAT32}."),
            op_ids=(op.id,),
            file=op.site.file,
            line=op.site.line,
        )
        return
    is_wrong = any(check.ok is False for check in replay.checks)
    known = [check.sqnr_db for check in replay.checks if check.sqnr_db is not None]
    if known or is_wrong:
        figure = f"has {units.decibels(min(known))} against eager" if known else "is wrong"
        beyond = ", which is more loss than rounding should cost" if known and is_wrong else ""
        yield Finding(
            kind="float16_loss",
            severity="warning" if is_wrong else "info",
            message=f"Simulated in float16, the worst output {figure}{beyond}.",
            remedy=Remedy(f"This is an estimate. Check it on a device, {_IN_FLOAT32}."),
        )


_LARGE_SHARE, _LARGE_BYTES = 0.1, 64_000
_BACKEND_LOSS_DB = 3.0
_NAMED = 3
_NO_SUBSET = (
    "No part of the model can be left in float to mend that. Try `int8_dynamic`, more bits, or "
    "quantisation-aware training."
)
_FOR_A_WEIGHT = {
    "embedding": "Quantise it first with torchao's `IntxWeightOnlyConfig`, and fuse it.",
    "addmm": "Write the layer as `nn.Linear`.",
    "mm": "Write the layer as `nn.Linear`.",
    "matmul": "Write the layer as `nn.Linear`.",
}


@once_for_each_run
def scheme_findings(index: Index) -> list[Finding]:
    objected: dict[Objection, list[PlacedLayer]] = defaultdict(list)
    for each in placed_layers(index):
        if each.layer.objection:
            objected[each.layer.objection].append(each)
    found = []
    for objection, layers in objected.items():
        lead = f"{layers[0]} is quantised in a way that the backend does not take"
        message = f"{lead}: {objection.why}.{likewise(len(layers) - 1)}"
        severity: Severity = "error" if index.record.failure else "warning"
        cure = remedy(index, objection.suggestion)
        found.append(at_layers("unsupported_scheme", severity, message, cure, layers))
    return found


def cause_of_failure(index: Index) -> Finding | None:
    """The finding that accounts for a failure after quantising, which no other fix would cure."""
    failure = index.record.failure
    if failure is None or failure.stage in ("export", "quantize"):
        return None
    unset = (each for each in scale_findings(index) if each.kind == "never_calibrated")
    causes = (each for each in (*unset, *scheme_findings(index)))
    return next((each for each in causes if failure.op_id in (None, *each.op_ids)), None)


def find(index: Index) -> Iterator[Finding]:
    if (found := index.record.quantization) is None:
        return
    yield from scheme_findings(index)
    yield from _left_in_float(index, found)
    yield from _lost_by_the_backend(index, found)
    if not any(f.kind in BAD_CALIBRATION and f.severity == "error" for f in scale_findings(index)):
        yield from _lossy(index, found)


def _lost_by_the_backend(index: Index, found: Quantization) -> Iterator[Finding]:
    in_eager, measured = worst_sqnr(found.simulated), worst_sqnr(found.measured)
    if in_eager is None or measured is None or index.record.failure:
        return
    # The two figures would be of different positions.
    if index.record.cut_outputs:
        return
    if in_eager - measured >= _BACKEND_LOSS_DB and shortfall(found, found.measured):
        yield Finding(
            kind="backend_loss",
            severity="error",
            message=(
                f"The program has {units.decibels(measured)} against float, where its quantised "
                f"graph has {units.decibels(in_eager)} in eager. The backend loses the difference."
            ),
            remedy=Remedy(
                "Pass a tight `tolerance`, to find the first op that departs from eager."
            ),
        )


def _lossy(index: Index, found: Quantization) -> Iterator[Finding]:
    layers = placed_layers(index)
    measured = [each for each in layers if each.layer.alone_sqnr_db is not None]
    ranked = sorted(measured, key=lambda each: each.layer.alone_sqnr_db or 0)[:_NAMED]
    now = worst_sqnr(found.simulated)
    if not ranked or now is None:
        return
    is_short = found.misses(found.conclusive) and found.misses(found.simulated)
    recoveries = list(found.recoveries)
    if not (is_short or recoveries):
        return
    figures = [f"{each}: {units.decibels(each.layer.alone_sqnr_db or 0)}" for each in ranked]
    is_partial = len(measured) < sum(each.layer.quantized for each in layers)
    among = f" of the {units.count(len(measured), 'layer')} measured" if is_partial else ""
    message = (
        f"{ranked[0]} loses most{among}. With it alone quantised the output has "
        f"{units.decibels(ranked[0].layer.alone_sqnr_db or 0)} against float, and with every "
        f"layer {units.decibels(now)}, both in eager."
    )
    evidence = "\n".join(("With one layer quantised at a time, in eager:", *figures))
    cure = _keep_float(index, recoveries.pop(0)) if recoveries else Remedy(_NO_SUBSET)
    severity: Severity = "error" if is_short else "info"
    yield at_layers("lossy_layers", severity, message, cure, ranked, evidence)
    for further in recoveries:
        message = f"More layers in float would raise it to {units.decibels(further.sqnr_db)}."
        yield at_layers("lossy_layers", "info", message, _keep_float(index, further), ranked)


def _keep_float(index: Index, recovery: Recovery) -> Remedy:
    layers, gives = units.count(recovery.layers, "layer"), units.decibels(recovery.sqnr_db)
    if recovery.metric is not None and (found := index.record.quantization):
        gives += f" and {metric_name(found)} of {metric_text(found, recovery.metric)}"
    by_hand = f"Leave {units.listing(list(recovery.modules), 8)} in float, for {gives} in eager."
    advice = f"The fix leaves {layers} in float, which gives {gives} in eager."
    return remedy(index, Suggestion(by_hand, recovery.fix, advice))


def _left_in_float(index: Index, found: Quantization) -> Iterator[Finding]:
    layers = placed_layers(index)
    if found.scheme and not any(each.layer.quantized for each in layers):
        kinds = sorted({units.short_op(each.op) for each in layers})
        has = f"Its weights are in {units.listing(kinds)}." if kinds else "It has no weight."
        yield Finding(
            kind="nothing_quantized",
            severity="warning",
            message=f"{found.scheme} quantised no layer of this model. {has}",
            remedy=Remedy("Choose another scheme. `8da4w` takes only `nn.Linear`."),
        )
        return
    # A layer that is called twice has its weight once.
    weights = {(e.layer.weight_name, e.layer.quantized): e for e in reversed(layers)}.values()
    total = sum(each.layer.weight_bytes for each in weights)
    alike: dict[tuple[str, str], list[PlacedLayer]] = defaultdict(list)
    for each in sorted(weights, key=lambda each: (-each.layer.weight_bytes, each.number)):
        if not each.layer.quantized and not each.layer.kept_float:
            alike[units.short_op(each.op), each.layer.reason].append(each)
    for (op, reason), members in alike.items():
        size = sum(each.layer.weight_bytes for each in members)
        if size >= max(_LARGE_BYTES, _LARGE_SHARE * total):
            others = f" and {units.count(len(members) - 1, 'other')}" if members[1:] else ""
            message = (
                f"{units.size(size)}, {units.percent(size / total)} of the weights, is left in "
                f"float: {members[0].layer.weight_name}{others}, read by {members[0]}. "
                f"{reason[0].upper()}{reason[1:]}."
            )
            by_hand = Remedy(_FOR_A_WEIGHT.get(op, "Use a scheme that takes this layer."))
            cure = rewrite_for(index, members[0].op_ids, least_share=0) or by_hand
            if op == "embedding":
                advice = "The fix stores it as int8, with a scale for each row."
                cure = remedy(index, Suggestion(by_hand.advice, "quantize_embeddings", advice))
            yield at_layers("float_weight", "warning", message, cure, members)
