"""The error at each op that the search for the first wrong one probed."""

from explorer.analysis.index import Index
from explorer.plots import style
from explorer.plots.palette import ALARM, NEUTRAL
from explorer.plots.style import Spec
from explorer.record import units
from explorer.record.measurements import Probe

# The axis is logarithmic, so an exact match needs a floor.
_SMALLEST_ERROR = 1e-9
# With fewer ops than this, plotly would put ticks between them.
_FEW_OPS = 12


def errors_figure(index: Index) -> Spec | None:
    divergence = index.record.divergence
    if not divergence or not divergence.probes:
        return None
    right = [probe for probe in divergence.probes if probe.ok]
    wrong = [probe for probe in divergence.probes if not probe.ok]
    traces = [
        _trace(index, right, name="within tolerance", colour=NEUTRAL, symbol="circle"),
        _trace(index, wrong, name="wrong", colour=ALARM, symbol="x"),
    ]
    x_axis = style.axis("op, in graph order")
    if len(index.record.ops) < _FEW_OPS:
        x_axis["dtick"] = 1
    y_axis = style.axis("largest error / RMS of the value", type="log", tickformat="~g")
    heights = [_height(probe) for probe in divergence.probes]
    y_axis["dtick"] = "D2" if max(heights) < 100 * min(heights) else 1
    return style.figure(traces, 300, showlegend=True, xaxis=x_axis, yaxis=y_axis)


def _trace(index: Index, probes: list[Probe], *, name: str, colour: str, symbol: str) -> Spec:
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
    """The relative error, or 1 for a result that is wrong in a way that has no size."""
    if probe.relative_error is None or (probe.relative_error == 0 and not probe.ok):
        return 1.0
    return max(probe.relative_error, _SMALLEST_ERROR)


def _hover_text(index: Index, probe: Probe) -> str:
    op = index.record.ops[probe.op_id]
    error = probe.max_abs_error
    result = "wrong shape or NaN" if error is None else f"off by {units.number(error)}"
    return style.text(op.op, op.site.describe(), result)
