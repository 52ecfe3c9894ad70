"""A search's trials: latency against size or accuracy."""

from collections.abc import Sequence

from explorer.analysis.search import TrialRow, in_brief
from explorer.plots import style
from explorer.plots.palette import NEUTRAL
from explorer.plots.style import Spec
from explorer.record import units

TRIAL_AXES = {"file_bytes": "file size", "sqnr_db": "SQNR against float, dB"}
_LOOKS = {
    "best": ("#009e73", "star", 16),
    "baseline": (NEUTRAL, "square", 10),
    "others": ("#0072b2", "circle", 9),
}


def trials_figure(rows: Sequence[TrialRow], against: str) -> Spec | None:
    groups: dict[str, list[TrialRow]] = {name: [] for name in _LOOKS}
    for row in rows:
        if row.median_ms is not None and getattr(row, against) is not None:
            kind = "baseline" if row.outcome == "baseline" else "others"
            groups["best" if row.is_best else kind].append(row)
    traces = [_trace(name, members, against) for name, members in groups.items() if members]
    if not traces:
        return None
    ticks = style.BYTE_TICKS if against == "file_bytes" else {}
    return style.figure(
        traces,
        showlegend=True,
        xaxis=style.axis(TRIAL_AXES[against], **ticks),
        yaxis=style.axis("median ms on the host", rangemode="tozero"),
    )


def _trace(name: str, rows: list[TrialRow], against: str) -> Spec:
    colour, symbol, size = _LOOKS[name]
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [getattr(row, against) for row in rows],
        "y": [row.median_ms for row in rows],
        "hoverinfo": "text",
        "hovertext": [
            style.text(*in_brief(row.fixes), units.duration(row.median_ms or 0)) for row in rows
        ],
        "marker": {"color": colour, "symbol": symbol, "size": size},
    }
