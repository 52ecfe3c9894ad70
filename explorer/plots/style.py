"""Colours and layout for every plot.

Figures are built as plain dictionaries, because writing a report should not wait for plotly's
validators to load. Each mark's `customdata` is its op ids, joined by commas.
"""

import html
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Spec = dict[str, Any]
NEUTRAL, ALARM, PEAK = "#8d939c", "#d55e00", "#9b6bff"
# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
_COLOURS = {
    "cpu": "#e69f00", "portable": "#e69f00", "xnnpack": "#0072b2", "vulkan": "#cc79a7",
    "aoti": "#009e73", "cuda": "#56b4e9", "metal": "#d55e00", "eager": NEUTRAL,
    "torch.compile": "#7a68b3",
}  # fmt: skip
_SPARE = ("#7a68b3", "#44aa99", "#999933", "#aa4499")
_LONGEST_LABEL = 44


def colour(backend: str | None) -> str:
    if not backend:
        return NEUTRAL
    return (
        _COLOURS.get(backend.partition("+")[0])
        or _SPARE[zlib.crc32(backend.encode(errors="replace")) % len(_SPARE)]
    )


def text(*lines: str) -> str:
    """Plotly reads tags in any label, so the user's names are escaped."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def label(name: str) -> str:
    return text(name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}")


def ids(op_ids: Iterable[int | None]) -> str:
    return ",".join(str(op_id) for op_id in op_ids if op_id is not None)


def axis(title: str = "", **rest: Any) -> Spec:
    return {"title": {"text": title}, "automargin": True, "zeroline": False, **rest}


def categories(names: list[str]) -> Spec:
    """A vertical axis for bars placed at 0, 1, 2, so that equal labels stay apart."""
    return axis(
        tickvals=list(range(len(names))),
        ticktext=[label(n) for n in names],
        autorange="reversed",
        showgrid=False,
    )


def figure(data: list[Spec], height: int = 340, **layout: Any) -> Spec:
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0, "traceorder": "normal"}
    margin = {"l": 10, "r": 16, "t": 30, "b": 10}
    return {
        "data": data,
        "layout": {
            "height": height,
            "margin": margin,
            "legend": legend,
            "hovermode": "closest",
            **layout,
        },
    }


def as_figure(spec: Spec | None, why_empty: str) -> "Figure":
    from plotly.graph_objects import Figure

    hidden = {"visible": False}
    note = {
        "text": why_empty,
        "showarrow": False,
        "xref": "paper",
        "yref": "paper",
        "x": 0.5,
        "y": 0.5,
    }
    return Figure(spec or figure([], 120, annotations=[note], xaxis=hidden, yaxis=hidden))
