"""Figures of many runs: a sweep's points, and an optimisation's trials."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from explorer.analysis.optimization import TrialRow, change_of, in_brief
from explorer.analysis.tables.sweep import SweepRow
from explorer.plots import style
from explorer.plots.style import NEUTRAL, Palette, Spec
from explorer.util import units

_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "star")
TRIAL_AXES = {
    "file_bytes": "file size",
    "sqnr_db": "signal-to-quantisation-noise ratio (SQNR) against float, dB; higher is better",
}
_TRIAL_MARKERS = {
    "best": ("#009e73", "star", 16),
    "baseline": (NEUTRAL, "square", 10),
    "others": ("#0072b2", "circle", 9),
}


@dataclass(frozen=True, kw_only=True)
class SweepAxis:
    """A column to plot latency against. `joined` draws a line through each series."""

    name: str
    title: str
    read: Callable[[SweepRow], Any]
    joined: bool = False
    ticks: Spec = field(default_factory=dict)


SWEEP_AXES = {
    "file_bytes": SweepAxis(
        name="file size", title="file size", read=lambda row: row.file_bytes, ticks=style.BYTE_TICKS
    ),
    "size": SweepAxis(
        name="input size", title="input size", read=lambda row: row.size, joined=True
    ),
}


def sweep_palette(rows: Sequence[SweepRow]) -> Palette:
    """The colours of the backends in a sweep."""
    return Palette(*(row.record for row in rows if row.record))


def sweep_figure(rows: Sequence[SweepRow], axis: SweepAxis) -> Spec | None:
    """Latency against `axis`, with a series for each model, backend, options and device."""
    series = defaultdict(list)
    for row in rows:
        if row.median_ms is not None and axis.read(row) is not None:
            series[row.model, row.backend, row.options, row.device].append(row)
    if not series:
        return None
    palette = sweep_palette(rows)
    traces = [
        _sweep_trace(sorted(points, key=axis.read), axis, palette, _SYMBOLS[number % len(_SYMBOLS)])
        for number, points in enumerate(series.values())
    ]
    title = _latency_title(on_device=any(row.device for row in rows))
    return style.figure(
        traces,
        showlegend=True,
        xaxis=style.axis(axis.title, **axis.ticks),
        yaxis=style.axis(title, type="log", tickformat=",~g", dtick="D2"),
    )


def _latency_title(*, on_device: bool) -> str:
    return f"median ms on the {'device' if on_device else 'host'}"


def _sweep_trace(points: list[SweepRow], axis: SweepAxis, palette: Palette, symbol: str) -> Spec:
    first = points[0]
    names = (first.model, first.backend, first.options, first.device)
    return {
        "type": "scatter",
        "mode": "lines+markers" if axis.joined else "markers",
        "name": style.text(", ".join(filter(None, names))),
        "x": [axis.read(row) for row in points],
        "y": [row.median_ms for row in points],
        "marker": {"color": palette.colour(first.backend), "symbol": symbol, "size": 9},
    }


def trials_figure(rows: Sequence[TrialRow], against: str) -> Spec | None:
    """Each trial's latency against a column of `TRIAL_AXES`, marking the baseline and the best."""
    groups: dict[str, list[TrialRow]] = {name: [] for name in _TRIAL_MARKERS}
    for row in rows:
        if row.median_ms is not None and getattr(row, against) is not None:
            kind = "baseline" if row.outcome == "baseline" else "others"
            groups["best" if row.is_best else kind].append(row)
    traces = [_trial_trace(name, members, against) for name, members in groups.items() if members]
    if not traces:
        return None
    shown = [row for members in groups.values() for row in members]
    # From zero, so that a few kB do not look like a large difference.
    ticks = {**style.BYTE_TICKS, "rangemode": "tozero"} if against == "file_bytes" else {}
    return style.figure(
        traces,
        420,
        showlegend=True,
        annotations=_trial_labels(shown, against),
        xaxis=style.axis(TRIAL_AXES[against], **ticks),
        yaxis=style.axis(_latency_title(on_device=rows[0].on_device), rangemode="tozero"),
    )


def _trial_name(row: TrialRow) -> str:
    if row.is_best:
        return ", ".join(in_brief(row.fixes))
    return change_of(row) if row.dropped else f"+ {change_of(row)}"


def _trial_labels(rows: list[TrialRow], against: str) -> list[Spec]:
    """A label for each point, which also counts the later points that lie too near to have one."""
    xs, ys = [getattr(row, against) for row in rows], [row.median_ms or 0 for row in rows]
    left = 0 if against == "file_bytes" else min(xs)
    width, height = (max(xs) - left) or 1, max(ys) or 1
    hidden: dict[int, int] = {}
    for at, (x, y) in enumerate(zip(xs, ys, strict=True)):
        near = (
            e for e in hidden if abs(xs[e] - x) < 0.4 * width and abs(ys[e] - y) < 0.05 * height
        )
        if (other := next(near, None)) is None:
            hidden[at] = 0
        else:
            hidden[other] += 1
    labels = []
    for at, others in hidden.items():
        is_baseline = rows[at].outcome == "baseline"
        text = "baseline" if is_baseline else _trial_name(rows[at])
        more = f" (and {units.count(others, 'trial')} nearby)" if others else ""
        is_right = xs[at] - left > width / 2
        labels.append(
            {
                "x": xs[at],
                "y": ys[at],
                "text": style.text(textwrap.shorten(text, 70, placeholder=" …") + more),
                "showarrow": False,
                "xanchor": "right" if is_right else "left",
                "xshift": -12 if is_right else 12,
            }
        )
    return labels


def _trial_trace(name: str, rows: list[TrialRow], against: str) -> Spec:
    colour, symbol, size = _TRIAL_MARKERS[name]
    return {
        "type": "scatter",
        "mode": "markers",
        "cliponaxis": False,
        "name": name,
        "x": [getattr(row, against) for row in rows],
        "y": [row.median_ms for row in rows],
        "hoverinfo": "text",
        "hovertext": [
            style.text(*in_brief(row.fixes), units.duration(row.median_ms or 0)) for row in rows
        ],
        "marker": {"color": colour, "symbol": symbol, "size": size},
    }
