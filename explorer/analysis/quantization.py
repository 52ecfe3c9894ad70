"""A quantised model's layers as edge ops, and its accuracy in words."""

import math
from dataclasses import dataclass

from explorer.analysis.index import Index, once_for_each_run
from explorer.record.graph import Op, Site
from explorer.record.quantization import (
    ENOUGH_TOKENS,
    LOST_DB,
    TOP1,
    Accuracy,
    Layer,
    Quantization,
    worst_logits,
    worst_metric,
    worst_sqnr,
)
from explorer.util import units

SQNR = "signal-to-quantisation-noise ratio (SQNR)"
_UNFIT = {
    "calibration": "also calibrated the model",
    "maybe_calibration": "may have calibrated the model",
    "placeholder": "is a placeholder",
}


@dataclass(frozen=True)
class PlacedLayer:
    """A layer, with its position among the run's, its op's name and site, and its edge ops."""

    layer: Layer
    number: int
    op: str
    site: Site
    op_ids: tuple[int, ...]

    def __str__(self) -> str:
        name = units.short_op(self.op).rstrip("_")
        inside = f" in {self.site.module}" if self.site.module and self.site.file else ""
        return f"{name} at {self.site.describe()}{inside}"


@once_for_each_run
def placed_layers(index: Index) -> list[PlacedLayer]:
    """The run's layers, each with its source line and its edge ops."""
    record, found = index.record, []
    for number, layer in enumerate(record.quantization.layers if record.quantization else ()):
        call = record.aten[layer.aten_ids[0]]
        op_ids = tuple(op.id for each in layer.aten_ids for op in index.pieces_of[each])
        found.append(PlacedLayer(layer, number, call.op, call.site, op_ids))
    return found


@once_for_each_run
def precisions(index: Index) -> list[str | None]:
    """What each op computes in, such as `int8` or `int8 x int4`, for an input and a weight."""
    record = index.record
    if record.quantization is None and any(op.quantisation for op in record.ops):
        return [None] * len(record.ops)  # The run was saved before layers were recorded.
    found = [_in_its_partition(index, op) for op in record.ops]
    for placed in placed_layers(index):
        layer, ops = placed.layer, [record.ops[op_id] for op_id in placed.op_ids]
        if layer.quantized and _fused(index, ops):
            dtypes = dict.fromkeys(filter(None, (layer.activation_dtype, layer.weight_dtype)))
            for op in (each for each in ops if not each.converts):
                found[op.id] = " x ".join(dtypes)
    return found


def _fused(index: Index, ops: list[Op]) -> bool:
    """Whether one delegate holds these ops with their dequantise ops, and so computes in integers.

    Inductor does not: it computes in float between the conversions.
    """
    if not index.tagging_is_known:
        return True
    read = {source for op in ops for source in op.inputs}
    needed = (
        op for op in ops if not op.converts or (op.quantisation == "dequantize" and op.id in read)
    )
    holders = {index.partition_of.get(op.id) for op in needed}
    compiled = {codegen.partition for codegen in index.record.codegen}
    return len(holders) == 1 and all(each and each.id not in compiled for each in holders)


def _in_its_partition(index: Index, op: Op) -> str | None:
    ops, partition = index.record.ops, index.partition_of.get(op.id)
    sources = [ops[each] for each in op.inputs]
    # A view or a pool between two quantised layers passes their integers on.
    if op.id in _passing_on(index) and _fused(index, [op, *sources]):
        return ops[sources[0].inputs[0]].out_dtype
    if partition and partition.precision and "float" in (op.out_dtype or ""):
        return op.out_dtype if op.id in partition.in_float32 else partition.precision
    return op.out_dtype


@once_for_each_run
def _passing_on(index: Index) -> set[int]:
    """The ops outside any layer that sit between a dequantise op and a quantise op."""
    ops = index.record.ops
    in_layers = {op_id for each in placed_layers(index) for op_id in each.op_ids}
    rounded = {op.inputs[0] for op in ops if op.quantisation == "quantize" and op.inputs}
    return {
        op.id
        for op in map(ops.__getitem__, rounded - in_layers)
        if len(op.inputs) == 1
        and ops[op.inputs[0]].quantisation == "dequantize"
        and ops[op.inputs[0]].inputs
    }


def shortfall(found: Quantization, outputs: tuple[Accuracy, ...]) -> str | None:
    """How these outputs miss the required accuracy, in words; None if they do not."""
    if found.misses_metric(outputs):
        figure, least = (
            metric_text(found, each) for each in (worst_metric(outputs), found.min_metric)
        )
        return f"{metric_name(found)} is {figure}, where {least} is needed"
    if found.misses_kl(outputs) and (logits := worst_logits(outputs)):
        return kl_clause(logits, found.max_kl)
    if found.min_sqnr_db is None:
        return None
    known = [each for each in found.judged_by_sqnr(outputs) if each.sqnr_db is not None]
    if found.misses_sqnr(outputs):
        worst = min(known, key=lambda each: each.sqnr_db or 0)
        which = f" of {_name(worst, outputs)}" if len(outputs) > 1 else ""
        return sqnr_clause(worst.sqnr_db or 0, found.min_sqnr_db, which)
    if (lost := found.lost_channel(outputs)) and lost.worst_channel:
        axis, at = lost.worst_channel
        sqnr, least_db = lost.worst_channel_sqnr_db or 0, min(LOST_DB, found.min_sqnr_db)
        channel = f"channel {at} on axis {axis} of {_name(lost, outputs)}"
        return f"{channel} is lost: {sqnr_clause(sqnr, least_db, ' of that channel')}"
    return None


def sqnr_clause(sqnr_db: float, least_db: float | None, whose: str = "") -> str:
    """An SQNR as a reader first meets it: spelled out, with which way is better and what passes.

    Args:
        whose: Words such as ` of output 1`, where it is not the model's as a whole.
    """
    figure = units.decibels(sqnr_db)
    return f"the {SQNR}{whose} against the float model is {figure}; {what_passes(least_db)}"


def kl_clause(logits: Accuracy, max_kl: float | None) -> str:
    """A KL divergence as a reader first meets it, with which way is better and what passes."""
    figure = (
        f"{units.number(logits.kl or 0)} nats a token, over {units.count(logits.tokens, 'token')}"
    )
    return f"the KL divergence from the float model is {figure}; {what_kl_passes(max_kl)}"


def what_kl_passes(max_kl: float | None) -> str:
    """How to read a KL divergence, such as `lower is better, and at most 0.5 passes`."""
    return "lower is better" + ("" if max_kl is None else f", and at most {max_kl:g} passes")


def figures_in_words(found: Quantization) -> list[str]:
    """A clause for each figure that the accuracy is judged by, and for each other score."""
    clauses = [kl_clause(logits, found.max_kl)] if (logits := worst_logits(found.accuracy)) else []
    if (sqnr := deciding_sqnr(found)) is not None:
        clauses.append(sqnr_clause(sqnr, found.min_sqnr_db))
    return [*clauses, *(f"{name} is {value}" for name, value in scores(found).items())]


def deciding_sqnr(found: Quantization) -> float | None:
    """The lowest SQNR of the outputs that are not judged by their KL divergence alone."""
    by_kl = found.kl_replaces_sqnr or (found.max_kl is not None and found.min_sqnr_db is None)
    return worst_sqnr(tuple(each for each in found.accuracy if each.kl is None or not by_kl))


def what_passes(least_db: float | None) -> str:
    """How to read an SQNR, such as `higher is better, and 20 dB is required`."""
    required = "" if least_db is None else f", and {units.decibels(least_db)} is required"
    return f"higher is better{required}"


def metric_name(found: Quantization) -> str:
    """The metric as messages name it."""
    return "top-1 agreement" if found.metric_name == TOP1 else "your metric"


def metric_text(found: Quantization, value: float | None) -> str:
    """A value of the metric as messages give it."""
    return _share(value or 0) if found.metric_name == TOP1 else units.number(value or 0)


def _share(value: float) -> str:
    """A percentage, rounded down to a decimal so that 98.6% does not read as the 99% it misses."""
    return f"{math.floor(1000 * value + 1e-6) / 10:g}%"


def scores(found: Quantization) -> dict[str, str]:
    """The top-1 agreement, the perplexity and the user's metric, by name, where known."""
    shares = [each.top1_agreement for each in found.accuracy if each.top1_agreement is not None]
    known = {"top-1 agreement": _share(min(shares))} if shares else {}
    if (logits := worst_logits(found.accuracy)) and logits.perplexity and logits.float_perplexity:
        ours, theirs = map(units.number, (logits.perplexity, logits.float_perplexity))
        known["perplexity"] = f"{ours} (float {theirs})"
    if (metric := worst_metric(found.accuracy)) is not None:
        known[metric_name(found)] = metric_text(found, metric)
    return known


def why_not_judged(found: Quantization) -> str:
    """Why no input can show the accuracy, and what would."""
    reasons = [_UNFIT[each] for each in found.unfit or ("calibration",)]
    return f"every input {' or '.join(reasons)}; pass other real inputs as check_inputs"


def why_too_few_tokens(found: Quantization) -> str:
    """Why the KL divergence cannot be held to its limit, and what would let it."""
    if (logits := worst_logits(found.accuracy)) is None:
        return "max_kl is for a language model's logits, and no output is such"
    return (
        f"{kl_clause(logits, found.max_kl)}. That is too few to tell; pass {ENOUGH_TOKENS} or "
        "more tokens of real text as check_inputs or calls"
    )


def _name(output: Accuracy, among: tuple[Accuracy, ...]) -> str:
    if len(among) == 1:
        return "the output"
    of_method = "" if output.method == "forward" else f" of {output.method}"
    return f"output {output.output}{of_method}"
