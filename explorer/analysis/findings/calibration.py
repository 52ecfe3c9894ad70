"""Findings about a quantised model's scales: how they were calibrated, and what they lose."""

import math
import statistics
from collections.abc import Iterator

from explorer.analysis.findings.finding import Advice, Finding, Severity
from explorer.analysis.index import Index, once_for_each_run
from explorer.analysis.quantization import SQNR, PlacedLayer, placed_layers, shortfall
from explorer.record.quantization import Layer, Peak, Span
from explorer.util import units

BAD_CALIBRATION = ("never_calibrated", "calibration_mismatch")
# A histogram observer clips a little by design.
_SOME_CLIPPED, _MUCH_CLIPPED = 0.001, 0.05
# A value is far outside a range if it is beyond it by this share of its width.
_FAR_OUTSIDE = 0.05
# A value so many times the size of nearly all the others costs them over two bits.
_STANDS_OUT = 6
# Values in so small a part of the range lose over three bits of precision.
_LITTLE_USED = 0.1
# Of two sizes on the same scale, the smaller is more than this share of the larger.
_ALIKE = 1 / 3
_MANY_CHANNELS = 0.2
_FAR_SMALLER, _LITTLE_LEFT_DB = 1 / 32, 15.0
_CALIBRATE = (
    "Call the prepared model on real inputs between `prepare_pt2e` and `convert_pt2e`. Even "
    "dynamic quantisation needs one call, for its weights."
)
_OTHER_DATA = "The calibration data does not match the model's inputs."
_OWN_DATA = "The ranges do not fit even the example, which alone calibrated the model."
_MORE_DATA = "Pass many real inputs as `calibration`, or use an observer that clips less."
_LIKE_THE_REAL = "Calibrate on real inputs, scaled and normalised exactly as they are in use."


def at_layers(
    kind: str,
    severity: Severity,
    message: str,
    advice: Advice,
    layers: list[PlacedLayer],
    evidence: str = "",
) -> Finding:
    """A finding at the first of these layers."""
    return Finding(
        kind=kind,
        severity=severity,
        message=message,
        advice=advice,
        op_ids=tuple(dict.fromkeys(op_id for each in layers for op_id in each.op_ids)),
        file=layers[0].site.file,
        line=layers[0].site.line,
        layer=layers[0].number,
        evidence=evidence,
    )


def likewise(others: int) -> str:
    """A sentence, with a leading space, on how many more layers have the same fault."""
    return f" The same holds for {units.count(others, 'more layer')}." if others else ""


def _severity_by_accuracy(index: Index) -> Severity:
    """An error where accuracy is too low, a note where it is enough, and otherwise a warning."""
    found = index.record.quantization
    if found is None or not found.conclusive:
        return "warning"
    if shortfall(found, found.conclusive):
        return "error"
    return "info" if found.can_be_judged else "warning"


@once_for_each_run
def scale_findings(index: Index) -> list[Finding]:
    """Findings about calibration and scales.

    Missing or mismatched calibration is reported alone, since it accounts for the other faults.
    """
    worst = list(_never_calibrated(index)) or list(_other_data(index))
    return worst or [*_mixed_scales(index), *_on_the_example(index)]


def _never_calibrated(index: Index) -> Iterator[Finding]:
    taken = [each for each in placed_layers(index) if each.layer.quantized]
    unset = [each for each in taken if each.layer.has_default_scales]
    if unset:
        message = (
            f"The model was never calibrated: the observers of {unset[0]} saw no data, so its "
            f"scales mean nothing.{likewise(len(unset) - 1)}"
        )
        evidence = "Each has a scale of 1 and a zero point of 0, which an observer starts with."
        yield at_layers("never_calibrated", "error", message, Advice(_CALIBRATE), unset, evidence)


def _used_shares(layers: list[PlacedLayer]) -> dict[tuple[float, float], float]:
    """How much of each quantisation range the values use. Several tensors may share a range."""
    used: dict[tuple[float, float], float] = {}
    for span in (span for each in layers for span in each.layer.spans):
        if span.limits and (width := span.limits[1] - span.limits[0]) > 0:
            share = (max(span.high, 0) - min(span.low, 0)) / width
            used[span.limits] = max(used.get(span.limits, 0.0), share)
    return used


def _overflows(span: Span) -> bool:
    """Whether many values are clipped, and not only by a little, as a picture's whites may be."""
    if span.limits is None or span.clipped_share <= _MUCH_CLIPPED:
        return False
    low, high = span.limits
    return max(low - span.low, span.high - high) > _FAR_OUTSIDE * (high - low)


def _other_data(index: Index) -> Iterator[Finding]:
    layers = placed_layers(index)
    used = _used_shares(layers)
    mostly_unused = 2 * sum(share < _LITTLE_USED for share in used.values()) > len(used)

    def is_off(span: Span) -> bool:
        is_small = span.limits in used and used[span.limits] < _LITTLE_USED
        return _overflows(span) or (is_small and (span.is_model_input or mostly_unused))

    off = [each for each in layers if any(map(is_off, each.layer.spans))]
    if not off:
        return
    span = next(filter(is_off, off[0].layer.spans))
    assert span.limits is not None
    effect = f"{units.percent(span.clipped_share)} of its values are clipped"
    if not _overflows(span):
        effect = f"its values use {units.percent(used[span.limits])} of that range"
    more = (
        f" The ranges of {units.count(len(off) - 1, 'later layer')} are off too." if off[1:] else ""
    )
    found = index.record.quantization
    has_other_data = not (found and found.on_example and not found.can_be_judged)
    cause = (_OTHER_DATA, _LIKE_THE_REAL) if has_other_data else (_OWN_DATA, _MORE_DATA)
    lead, advice = _outlier(index, span) or cause
    message = (
        f"{lead} The {span.role} of {off[0]} runs from {_between(span.low, span.high)}; "
        f"calibration set its range to {_between(*span.limits)}, and {effect}.{more}"
    )
    severity = _severity_by_accuracy(index)
    yield at_layers("calibration_mismatch", severity, message, Advice(advice), off)


def _outlier(index: Index, span: Span) -> tuple[str, str] | None:
    """The lead and the advice, if a few calibration values stretch a range that else would fit."""
    found, size = index.record.quantization, _size(span)
    if found is None or span.limits is None or _overflows(span):
        return None
    usual = statistics.median(found.peaks or [0])
    stray = {at: peak for at, peak in enumerate(found.peaks) if peak > usual / _LITTLE_USED}
    if span.is_model_input and stray and usual * _ALIKE < size:
        worst = max(stray, key=stray.__getitem__)
        return (
            f"An outlier sets the range: calibration batch {worst}, counting from 0, has a value "
            f"of size {units.number(stray[worst])}, where most reach {units.number(usual)}.",
            f"Leave out {'batches' if len(stray) > 1 else 'batch'} "
            f"{units.listing(list(map(str, stray)))}, or clamp the values (not tried).",
        )
    # With the batches unknown, one end that fits shows that the data is on the right scale.
    ends = ((span.low, span.limits[0]), (span.high, span.limits[1]))
    if any(limit and seen / limit > _ALIKE and abs(seen) > _ALIKE * size for seen, limit in ends):
        return (
            "Only one end of the range is far from the values, as when an outlier sets it.",
            "Look for a calibration input that gives extreme values, and leave it out.",
        )
    return None


def why_it_loses(index: Index, layer: Layer) -> str:
    """A sentence, with a leading space, on a layer's coarsest rounding and what makes it so."""
    known = [(each.sqnr_db, each) for each in layer.spans if each.sqnr_db is not None]
    sqnr, span = min(known, key=lambda each: each[0], default=(math.inf, None))
    if layer.weight_sqnr_db is not None and layer.weight_sqnr_db < sqnr:
        role, sqnr = "weight", layer.weight_sqnr_db
        why = _stretched_by(layer.weight_peak) or _too_coarse(layer.weight_peak, layer.weight_dtype)
    elif span:
        role = span.role
        why = _miscalibrated(index, span) or _stretched_by(span.peak)
        why = why or _too_coarse(span.peak, layer.activation_dtype)
    else:
        return ""
    lead = f" Its coarsest rounding is of its {role}, at {units.decibels(sqnr)}"
    return f"{lead}: {why}." if why else f"{lead}."


def _miscalibrated(index: Index, span: Span) -> str:
    if span.limits is None:
        return ""
    lead = f"calibration set its range to {_between(*span.limits)}"
    if span.clipped_share > _SOME_CLIPPED:
        return f"{lead}, which clips {units.percent(span.clipped_share)} of the values"
    if _size(span) > _ALIKE * max(map(abs, span.limits)):
        return ""
    peaks = index.record.quantization.peaks if index.record.quantization else ()
    batch = ""
    if peaks and _ALIKE * max(peaks) > statistics.median(peaks):
        batch = f"; batch {peaks.index(max(peaks))}, counting from 0, has the largest input"
    return f"{lead}, and the values only run from {_between(span.low, span.high)}{batch}"


def _stretched_by(peak: Peak | None) -> str:
    if peak is None or abs(peak.value) < _STANDS_OUT * peak.usual:
        return ""
    return (
        f"the value {units.number(peak.value)} at {list(peak.at)} stretches its range, where 95% "
        f"of the non-zero values are within ±{units.number(peak.usual)}"
    )


def _too_coarse(peak: Peak | None, dtype: str | None) -> str:
    return f"no value stands out, so the loss is that of {dtype} itself" if peak and dtype else ""


def _between(low: float, high: float) -> str:
    return f"{units.number(low)} to {units.number(high)}"


def _size(span: Span) -> float:
    return max(-span.low, span.high)


def _mixed_scales(index: Index) -> Iterator[Finding]:
    """One finding, of the first kind that applies, since later layers inherit the fault."""
    layers, severity = placed_layers(index), _severity_by_accuracy(index)
    for explain in (_small_beside_large, _lost_channels, _lost_weights):
        if hit := [(each, *said) for each in layers if (said := explain(each))]:
            _, message, text = hit[0]
            message += likewise(len(hit) - 1)
            yield at_layers("mixed_scales", severity, message, Advice(text), [h[0] for h in hit])
            return


def _small_beside_large(placed: PlacedLayer) -> tuple[str, str] | None:
    inputs = sorted((s for s in placed.layer.spans if s.role == "input" and s.limits), key=_size)
    if len(inputs) < 2 or inputs[0].limits != inputs[-1].limits:
        return None
    small, large = inputs[0], inputs[-1]
    if (
        _size(small) > _FAR_SMALLER * _size(large)
        or small.sqnr_db is None
        or small.sqnr_db > _LITTLE_LEFT_DB
    ):
        return None
    message = (
        f"{placed} puts values of very different size under one scale: one input reaches "
        f"{units.number(_size(large))} and another {units.number(_size(small))}, whose {SQNR} is "
        f"then only {units.decibels(small.sqnr_db)}; higher is better."
    )
    return message, "Return the parts separately, or rescale them to a similar size before joining."


def _lost_channels(placed: PlacedLayer) -> tuple[str, str] | None:
    span = next((s for s in placed.layer.spans if s.lost_share >= _MANY_CHANNELS), None)
    if span is None:
        return None
    message = (
        f"The {span.role} of {placed} has values of very different size under one scale. The "
        f"largest reach {units.number(_size(span))}, and {units.percent(span.lost_share)} of its "
        "channels are rounded away."
    )
    return message, "Leave this layer in float, or rescale its channels to a similar size."


def _lost_weights(placed: PlacedLayer) -> tuple[str, str] | None:
    layer = placed.layer
    if layer.grouping != "tensor" or layer.weight_lost_share < _MANY_CHANNELS:
        return None
    message = (
        f"The weight of {placed} has channels of very different size under one scale, and "
        f"{units.percent(layer.weight_lost_share)} of them are rounded away."
    )
    return message, "Give each channel its own scale: `is_per_channel=True`."


def _on_the_example(index: Index) -> Iterator[Finding]:
    found = index.record.quantization
    if found and found.on_example and found.is_static:
        yield Finding(
            kind="calibrated_on_example",
            severity="info",
            message="Only the example was used for calibration, so other inputs may fare worse.",
            advice=Advice("Pass real inputs as `calibration`, and others as `check_inputs`."),
        )


def kept_integers(index: Index) -> Iterator[Finding]:
    """Integer arithmetic that the explorer hid from the user's quantiser."""
    found = index.record.quantization
    if found and (sites := found.kept_integers):
        more = f" and on {units.count(len(sites) - 1, 'more line')}" if sites[1:] else ""
        yield Finding(
            kind="kept_integers",
            severity="info",
            message=(
                f"This quantiser makes floats of the integers at {sites[0].describe()}{more}, "
                "which breaks any index that they give. The explorer hid that arithmetic from it, "
                "so your own script may fail where this run did not."
            ),
            advice=Advice("Call `keep_integers` before `prepare_pt2e`, as `run.script()` does."),
            file=sites[0].file,
            line=sites[0].line,
        )
