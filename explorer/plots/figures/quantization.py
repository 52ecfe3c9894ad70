"""A quantised model's error along its graph, and a layer's values against its range."""

from collections.abc import Callable

from explorer.analysis.index import Index
from explorer.analysis.quantization import PlacedLayer, placed_layers
from explorer.plots import style
from explorer.plots.palette import ALARM, NEUTRAL
from explorer.plots.style import Spec
from explorer.record import units
from explorer.record.quantization import Layer, Span

_BLUE, _GREEN = "#0072b2", "#009e73"
# With no error at all, a layer would flatten the rest of the plot.
_HIGHEST_DB = 80.0
_FEW_LAYERS = 12


def layer_errors_figure(index: Index) -> Spec | None:
    layers = placed_layers(index)
    traces = [
        _trace(layers, "accumulated", lambda each: each.accumulated_sqnr_db, _BLUE, "circle"),
        _trace(layers, "its own", lambda each: each.local_sqnr_db, NEUTRAL, "diamond-open"),
        _trace(layers, "the output, with it alone", lambda each: each.alone_sqnr_db, ALARM, "x"),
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
        yaxis=style.axis("SQNR, dB"),
    )


def _trace(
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
    """On a log scale, since it is the few largest values that set a range or are clipped."""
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
        yaxis=style.axis("values", type="log", dtick=1, tickformat=",d"),
    )
