"""Findings about accuracy that is lost to quantised layers or to float16."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.findings.calibration import (
    BAD_CALIBRATION,
    at_layers,
    likewise,
    scale_findings,
    why_it_loses,
)
from explorer.analysis.findings.finding import (
    LAST_LOGITS,
    Advice,
    Finding,
    Severity,
    advice_for,
    rewrite_for,
)
from explorer.analysis.index import Index, once_for_each_run
from explorer.analysis.quantization import (
    SQNR,
    PlacedLayer,
    kl_clause,
    metric_name,
    metric_text,
    placed_layers,
    shortfall,
    sqnr_clause,
    what_passes,
)
from explorer.record.graph import Suggestion
from explorer.record.quantization import (
    BACKEND_LOSS_DB,
    Objection,
    Quantization,
    Recovery,
    worst_logits,
    worst_sqnr,
)
from explorer.util import units

_IN_FLOAT32 = Suggestion("Have the backend compute in float32.")
_LARGE_SHARE, _LARGE_BYTES = 0.1, 64_000
_NAMED = 3
_FOR_A_WEIGHT = {
    "embedding": "Quantise it first with torchao's `IntxWeightOnlyConfig`, and fuse it.",
    "addmm": "Write the layer as `nn.Linear`.",
    "mm": "Write the layer as `nn.Linear`.",
    "matmul": "Write the layer as `nn.Linear`.",
}


def float16_loss(index: Index) -> Iterator[Finding]:
    """The overflow or the loss of accuracy in float16, as simulated in eager."""
    record = index.record
    if (replay := record.replay) is None or replay.precision is None:
        return
    in_float32 = advice_for(index, replay.in_float32 or _IN_FLOAT32)

    def otherwise(lead: str) -> Advice:
        return Advice(f"{lead} {in_float32.text}", in_float32.fix)

    if replay.overflow:
        op = record.ops[replay.overflow.op_id]
        yield Finding(
            kind="float16_overflow",
            severity="warning",
            message=(
                f"{op.describe()} overflows float16: it reaches "
                f"{units.number(replay.overflow.size)}, and float16 ends at 65,504. Simulated in "
                "eager, the outputs are then wrong."
            ),
            advice=otherwise("Scale that value down before this line, or give up float16."),
            op_ids=(op.id,),
            file=op.site.file,
            line=op.site.line,
            ranks_first=True,
        )
        return
    is_wrong = any(each.ok is False for each in replay.checks)
    known = [each.sqnr_db for each in replay.checks if each.sqnr_db is not None]
    if known or is_wrong:
        figure = "is wrong"
        if known:
            figure = f"has a {SQNR} of {units.decibels(min(known))} against eager; higher is better"
        check = "This is an estimate. Check it on a device."
        beyond = ". That is more loss than rounding explains" if known and is_wrong else ""
        yield Finding(
            kind="float16_loss",
            severity="warning" if is_wrong else "info",
            message=f"Simulated in float16, the worst output {figure}{beyond}.",
            advice=otherwise(f"{check} Or give up float16.") if is_wrong else Advice(check),
            ranks_first=True,
        )


@once_for_each_run
def scheme_findings(index: Index) -> list[Finding]:
    """Layers that are quantised in a way that the backend does not support."""
    objected: dict[Objection, list[PlacedLayer]] = defaultdict(list)
    for each in placed_layers(index):
        if each.layer.objection:
            objected[each.layer.objection].append(each)
    found = []
    for objection, layers in objected.items():
        lead = f"{layers[0]} is quantised in a way that the backend does not support"
        message = f"{lead}: {objection.why}.{likewise(len(layers) - 1)}"
        severity: Severity = "error" if index.record.failure else "warning"
        advice = advice_for(index, objection.suggestion)
        found.append(at_layers("unsupported_scheme", severity, message, advice, layers))
    return found


def cause_of_failure(index: Index) -> Finding | None:
    """The finding about quantisation that explains a later failure, if there is one."""
    failure = index.record.failure
    if failure is None or failure.stage in ("export", "quantize"):
        return None
    unset = (each for each in scale_findings(index) if each.kind == "never_calibrated")
    causes = (each for each in (*unset, *scheme_findings(index)))
    return next((each for each in causes if failure.op_id in (None, *each.op_ids)), None)


def layer_findings(index: Index) -> Iterator[Finding]:
    """Layers that are unsupported, left in float or lossy, and accuracy that the backend loses."""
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
    # The two figures would cover different positions. Not every saved run has `cut_outputs`.
    if LAST_LOGITS in index.record.fixes:
        return
    if _ran_further_steps(found):
        return
    if in_eager - measured >= BACKEND_LOSS_DB and shortfall(found, found.measured):
        yield Finding(
            kind="backend_loss",
            severity="error",
            message=(
                f"In the program, {sqnr_clause(measured, found.min_sqnr_db)}. In eager the "
                f"quantised graph's is {units.decibels(in_eager)}, so the drop comes from the "
                "backend."
            ),
            advice=Advice(
                "Pass a tight `tolerance`, to find the first op that differs from eager."
            ),
        )


def _ran_further_steps(found: Quantization) -> bool:
    """Whether the program was scored on a language model's steps, which eager was not."""
    return [each.tokens for each in found.simulated] != [each.tokens for each in found.measured]


def _lossy(index: Index, found: Quantization) -> Iterator[Finding]:
    layers = placed_layers(index)
    measured = [each for each in layers if each.layer.alone_sqnr_db is not None]
    ranked = sorted(measured, key=lambda each: each.layer.alone_sqnr_db or 0)[:_NAMED]
    now = worst_sqnr(found.simulated)
    if not ranked or now is None:
        return
    is_short = found.misses(found.conclusive) and found.misses(found.simulated)
    # A language model's steps are run only on the program, so no layers were tried on them.
    in_steps = found.misses_kl(found.measured) and not is_short and _ran_further_steps(found)
    is_short, recoveries = is_short or in_steps, [] if in_steps else list(found.recoveries)
    if not (is_short or recoveries):
        return
    figures = [f"{each}: {units.decibels(each.layer.alone_sqnr_db or 0)}" for each in ranked]
    is_partial = len(measured) < sum(each.layer.quantized for each in layers)
    among = f" of the {units.count(len(measured), 'layer')} measured" if is_partial else ""
    message = (
        f"{ranked[0]} loses the most accuracy{among}. In eager, the {SQNR} against the float model "
        f"is {units.decibels(ranked[0].layer.alone_sqnr_db or 0)} with only that layer quantised, "
        f"and {units.decibels(now)} with every layer; {what_passes(found.min_sqnr_db)}."
    )
    if logits := worst_logits(found.measured if in_steps else found.simulated):
        message += f" With every layer, {kl_clause(logits, found.max_kl)}."
    message += why_it_loses(index, ranked[0].layer)
    evidence = "\n".join(("SQNR with one layer quantised at a time, in eager:", *figures))
    advice = (
        _keep_float(index, recoveries.pop(0))
        if recoveries
        else _without_a_recovery(index, in_steps=bool(in_steps))
    )
    severity: Severity = "error" if is_short else "info"
    yield at_layers("lossy_layers", severity, message, advice, ranked, evidence)
    for further in recoveries:
        message = f"More layers in float would raise the SQNR to {units.decibels(further.sqnr_db)}."
        yield at_layers("lossy_layers", "info", message, _keep_float(index, further), ranked)


def _without_a_recovery(index: Index, *, in_steps: bool) -> Advice:
    record = index.record
    offered = [
        e for name in record.backends if name in record.labels for e in record.labels[name].schemes
    ]
    own = record.quantization.scheme if record.quantization else None
    finer = [f"`{each}`" for each in offered if each.startswith("int8_") and each != own][:1]
    if in_steps:
        instead = "".join(f", or use {each}" for each in finer)
        untried = "That was not tried on the steps."
        return Advice(f"Leave these layers in float with `keep_float`{instead}. {untried}")
    ways = ", ".join((*finer, "more bits", "or quantisation-aware training"))
    return Advice(f"Leaving some layers in float does not recover the accuracy. Try {ways}.")


def _keep_float(index: Index, recovery: Recovery) -> Advice:
    layers = units.count(recovery.layers, "layer")
    gives = f"an SQNR of {units.decibels(recovery.sqnr_db)}"
    if recovery.kl is not None:
        gives = f"a KL divergence of {units.number(recovery.kl)} and {gives}"
    if recovery.metric is not None and (found := index.record.quantization):
        gives += f" and {metric_name(found)} of {metric_text(found, recovery.metric)}"
    # Quantising afresh calibrates new ranges where float meets int8, so the figure can be missed.
    estimate = f"A simulation estimates {gives}."
    by_hand = f"Leave {units.listing(list(recovery.modules), 8)} in float. {estimate}"
    text = f"The fix leaves {layers} in float. {estimate}"
    if any(label.is_npu for label in index.record.labels.values()):
        by_hand, text = (f"{each} Those layers then leave the NPU." for each in (by_hand, text))
    return advice_for(index, Suggestion(by_hand, recovery.fix, text))


def _left_in_float(index: Index, found: Quantization) -> Iterator[Finding]:
    layers = placed_layers(index)
    if found.scheme and not any(each.layer.quantized for each in layers):
        kinds = sorted({units.short_op(each.op) for each in layers})
        has = f"Its weights are in {units.listing(kinds)}." if kinds else "It has no weight."
        yield Finding(
            kind="nothing_quantized",
            severity="warning",
            message=f"{found.scheme} quantised no layer of this model. {has}",
            advice=Advice("Choose another scheme. `8da4w` quantises only `nn.Linear`."),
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
            by_hand = Advice(_FOR_A_WEIGHT.get(op, "Use a scheme that quantises this layer."))
            advice = rewrite_for(index, members[0].op_ids, least_share=0) or by_hand
            if op == "embedding":
                text = "The fix stores it as int8, with a scale for each row."
                advice = advice_for(index, Suggestion(by_hand.text, "quantize_embeddings", text))
            yield at_layers("float_weight", "warning", message, advice, members)
