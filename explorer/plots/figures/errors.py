"""Figures of numerical error: at each probed op, and along a quantised graph."""

from collections.abc import Callable

from explorer.analysis.index import Index
from explorer.analysis.quantization import PlacedLayer, placed_layers
from explorer.plots import style
from explorer.plots.style import ALARM, NEUTRAL, Spec
from explorer.record.measurements import Probe
from explorer.record.quantization import Layer, Span
from explorer.util import units

# The axis is logarithmic, so an exact match needs a floor.
_SMALLEST_ERROR = 1e-9
# With fewer ops than this, plotly would put ticks between them.
_FEW_OPS = 12
_BLUE, _GREEN = "#0072b2", "#009e73"
# With no error at all, a layer would flatten the rest of the plot.
_HIGHEST_DB = 80.0
_FEW_LAYERS = 12


def errors_figure(index: Index) -> Spec | None:
    """The relative error at each op that the search for the first wrong op checked."""
    divergence = index.record.divergence
    if not divergence or not divergence.probes:
        return None
    right = [probe for probe in divergence.probes if probe.ok]
    wrong = [probe for probe in divergence.probes if not probe.ok]
    traces = [
        _probe_trace(index, right, name="within tolerance", colour=NEUTRAL, symbol="circle"),
        _probe_trace(index, wrong, name="wrong", colour=ALARM, symbol="x"),
    ]
    x_axis = style.axis("op, in graph order")
    if len(index.record.ops) < _FEW_OPS:
        x_axis["dtick"] = 1
    y_axis = style.axis("largest error / RMS of the output", type="log", tickformat="~g")
    heights = [_height(probe) for probe in divergence.probes]
    y_axis["dtick"] = "D2" if max(heights) < 100 * min(heights) else 1
    return style.figure(traces, 300, showlegend=True, xaxis=x_axis, yaxis=y_axis)


def _probe_trace(index: Index, probes: list[Probe], *, name: str, colour: str, symbol: str) -> Spec:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [probe.op_id for probe in probes],
        "y": [_height(probe) for probe in probes],
        "hoverinfo": "text",
        "hovertext": [_hover_text(index, probe) for probe in probes],
        "customdata": [style.ids([probe.op_id]) for probe in probes],
        "marker": {"color": colour, "symbol": symbol, "size": 9},
    }


def _height(probe: Probe) -> float:
    """The relative error, or 1 for a result with no numeric error, such as a wrong shape."""
    if probe.relative_error is None or (probe.relative_error == 0 and not probe.ok):
        return 1.0
    return max(probe.relative_error, _SMALLEST_ERROR)


def _hover_text(index: Index, probe: Probe) -> str:
    op = index.record.ops[probe.op_id]
    error = probe.max_abs_error
    result = "wrong shape or NaN" if error is None else f"largest error {units.number(error)}"
    return style.text(op.op, op.site.describe(), result)


def layer_errors_figure(index: Index) -> Spec | None:
    """Each layer's accumulated, local and alone SQNR, in graph order."""
    layers = placed_layers(index)
    traces = [
        _layer_trace(layers, "accumulated", lambda each: each.accumulated_sqnr_db, _BLUE, "circle"),
        _layer_trace(layers, "local", lambda each: each.local_sqnr_db, NEUTRAL, "diamond-open"),
        _layer_trace(layers, "alone (model output)", lambda each: each.alone_sqnr_db, ALARM, "x"),
    ]
    traces[0]["mode"] = "lines+markers"
    if not (drawn := [trace for trace in traces if trace["x"]]):
        return None
    ticks = {"dtick": 1} if len(layers) < _FEW_LAYERS else {}
    return style.figure(
        drawn,
        260,
        showlegend=True,
        xaxis=style.axis("layer, in graph order", **ticks),
        yaxis=style.axis("SQNR, dB<br>(higher is better)"),
    )


def _layer_trace(
    layers: list[PlacedLayer],
    name: str,
    read: Callable[[Layer], float | None],
    colour: str,
    symbol: str,
) -> Spec:
    points = [(e, db) for e in layers if (db := read(e.layer)) is not None and db < _HIGHEST_DB]
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [each.number for each, _ in points],
        "y": [db for _, db in points],
        "hoverinfo": "text",
        "hovertext": [style.text(str(e), f"{name}: {units.decibels(db)}") for e, db in points],
        "customdata": [style.ids(each.op_ids, f"layer:{each.number}") for each, _ in points],
        "marker": {"color": colour, "symbol": symbol, "size": 7},
    }


def span_figure(span: Span) -> Spec:
    """A histogram of a layer's float input or output, with the quantised range shaded.

    Counts are on a log scale, since the few largest values set the range or are clipped.
    """
    low, high = span.edges
    width = (high - low) / max(1, len(span.counts))
    centres = [low + (at + 0.5) * width for at in range(len(span.counts))]
    least, most = span.limits or (low, high)
    bars = {
        "type": "bar",
        "x": [float(f"{each:.5g}") for each in centres],
        "y": list(span.counts),
        "marker": {
            "color": [
                _BLUE if least <= x + width / 2 and x - width / 2 <= most else ALARM
                for x in centres
            ]
        },
        "hovertemplate": "%{y:,} values near %{x:.3g}<extra></extra>",
    }
    band = {"type": "rect", "x0": least, "x1": most, "yref": "paper", "y0": 0, "y1": 1}
    band |= {"fillcolor": _GREEN, "opacity": 0.15, "line": {"width": 0}, "layer": "below"}
    margin = (max(high, most) - min(low, least)) / 30
    return style.figure(
        [bars],
        170,
        bargap=0,
        margin={"l": 10, "r": 16, "t": 6, "b": 10},
        shapes=[band] if span.limits else [],
        xaxis=style.axis("float value", range=[min(low, least) - margin, max(high, most) + margin]),
        yaxis=style.axis("count", type="log", dtick=1, tickformat=",d"),
    )
