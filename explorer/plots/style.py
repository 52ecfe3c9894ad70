"""The layout that every plot shares.

Figures are built as plain dictionaries, because writing a report should not wait for plotly's
validators to load. Each mark's `customdata` is its op ids, joined by commas.
"""

import html
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Spec = dict[str, Any]
_LONGEST_LABEL = 44


def text(*lines: str) -> str:
    """These lines as a label. Plotly reads tags in any label, so the user's names are escaped."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def label(name: str) -> str:
    """A name for an axis. A long one keeps its end, where the names of modules differ."""
    return text(name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}")


def ids(op_ids: Iterable[int | None]) -> str:
    """A mark's `customdata`."""
    return ",".join(str(op_id) for op_id in op_ids if op_id is not None)


def axis(title: str = "", **rest: Any) -> Spec:
    return {"title": {"text": title}, "automargin": True, "zeroline": False, **rest}


def categories(names: list[str]) -> Spec:
    """A vertical axis for bars placed at 0, 1, 2, so that equal labels stay apart."""
    return axis(
        tickvals=list(range(len(names))),
        ticktext=[label(name) for name in names],
        autorange="reversed",
        showgrid=False,
    )


def bars(**properties: Any) -> Spec:
    """A trace of horizontal bars."""
    return {"type": "bar", "orientation": "h", **properties}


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
    """A plotly `Figure`, which says `why_empty` where there is nothing to draw."""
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
