"""Plots of a comparison and of a sweep."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from explorer.analysis.comparison import COLUMNS, Difference
from explorer.plots import style
from explorer.plots.style import Spec
from explorer.record import units

_MOST_BARS = 12
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "star")


def time_changes(difference: Difference) -> Spec | None:
    totals: dict[str, list[Any]] = defaultdict(lambda: [0.0, 0.0, []])
    for values in difference.ops():
        row = dict(zip(COLUMNS["ops"], values, strict=True))
        total = totals[units.short_op(row["origin_op"])]
        total[0] += row["a_time_ms"] or 0
        total[1] += row["b_time_ms"] or 0
        total[2] += row["b_op_ids"]
    if not (difference.a.op_ms and difference.b.op_ms):
        return None
    names = sorted(totals, key=lambda name: -max(totals[name][:2]))[:_MOST_BARS]
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "marker": {"color": colour},
            "y": list(range(len(names))),
            "x": [totals[each][side] for each in names],
            "customdata": [style.ids(totals[each][2]) for each in names],
            "hovertemplate": "%{x:.3g} ms",
        }
        for side, (name, colour) in enumerate(
            (("a", style.NEUTRAL), ("b", style.colour(difference.b.record.contender)))
        )
    ]
    return style.figure(
        data,
        90 + 32 * len(names),
        xaxis=style.axis("ms in one profiled call"),
        yaxis=style.categories(names),
    )


def latency_against(rows: Iterable[Mapping[str, Any]], column: str, title: str) -> Spec | None:
    series = defaultdict(list)
    for row in rows:
        if row["median_ms"] is not None and row[column] is not None:
            series[row["model"], row["backend"], row["options"]].append(row)
    data = []
    for number, ((model, backend, options), points) in enumerate(series.items()):
        points.sort(key=lambda row: row[column])
        data.append(
            {
                "type": "scatter",
                "mode": "lines+markers" if column == "size" else "markers",
                "name": style.text(", ".join(filter(None, (model, backend, options)))),
                "x": [row[column] for row in points],
                "y": [row["median_ms"] for row in points],
                "marker": {
                    "color": style.colour(backend),
                    "symbol": _SYMBOLS[number % len(_SYMBOLS)],
                    "size": 9,
                },
            }
        )
    return (
        style.figure(
            data,
            showlegend=True,
            xaxis=style.axis(title),
            yaxis=style.axis("median ms on the host", type="log"),
        )
        if data
        else None
    )
