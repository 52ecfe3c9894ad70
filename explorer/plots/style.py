"""The colours and the layout that the page and every plot share.

Figures are built as plain dictionaries, because writing a report should not wait for plotly's
validators to load. Each mark's `customdata` holds its op ids.
"""

import html
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from explorer.analysis.index import CPU
from explorer.record.run import Record
from explorer.util.interrupts import imports_uninterrupted

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

NOT_DELEGATED = "not delegated"
NEUTRAL, ALARM, PEAK = "#8d939c", "#d55e00", "#9b6bff"
# The orange is Okabe and Ito's, whose palette readers with any common colour blindness can tell
# apart. Backends bring their own colours, in a record's labels.
BUILT_IN = {
    NOT_DELEGATED: "#e69f00",
    "portable": "#e69f00",
    "eager": NEUTRAL,
    "torch.compile": "#7a68b3",
}
_SPARE = ("#7a68b3", "#44aa99", "#999933", "#aa4499")
Spec = dict[str, Any]
_LONGEST_LABEL, _SHORTEST_RANGE = 44, 50
# A figure cannot know the notebook's theme, and this grey can be read on both.
_INK, _GRID = "#7f8791", "rgba(127,135,145,0.25)"
BYTE_TICKS = {"tickformat": "~s", "ticksuffix": "B"}
_CLEAR = "rgba(0,0,0,0)"
_Place = TypeVar("_Place", bound=str | None)


class Palette:
    """The colours of the backends that these records name."""

    def __init__(self, *records: Record) -> None:
        labelled = {name: label.colour for each in records for name, label in each.labels.items()}
        self._colours = labelled | BUILT_IN

    def colour(self, backend: str | None) -> str:
        """A backend's colour. `a+b` has that of `a`, and a name with no label gets a spare one."""
        if not backend:
            return NEUTRAL
        if known := self._colours.get(place_label(backend).partition("+")[0]):
            return known
        return _SPARE[zlib.crc32(backend.encode(errors="replace")) % len(_SPARE)]


def place_label(place: _Place) -> _Place | str:
    """Where an op runs, as a page or a plot shows it: a backend's name, or `not delegated`.

    The tables' own word, `cpu`, would mislead beside XNNPACK, which is a CPU backend too.
    """
    return NOT_DELEGATED if place == CPU else place


def faded(colour: str, opacity: float) -> str:
    """A `#rrggbb` colour at this opacity."""
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},{opacity})"


def text(*lines: str) -> str:
    """These lines as a label. Plotly reads tags in any label, so the user's names are escaped."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def label(name: str) -> str:
    """A name shortened for an axis. It keeps its end, where the names of modules differ."""
    return text(name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}")


def ids(op_ids: Iterable[int | None], item: str | None = None) -> str:
    """A mark's op ids as its `customdata`, such as `3,7-9`.

    `item` names the item of a `FollowBlock` that the mark shows, and is appended: `@kernel:4`.
    """
    spans: list[list[int]] = []
    for op_id in (each for each in op_ids if each is not None):
        if spans and spans[-1][-1] == op_id - 1:
            spans[-1].append(op_id)
        else:
            spans.append([op_id])
    mark = ",".join(
        f"{span[0]}-{span[-1]}" if len(span) >= _SHORTEST_RANGE else ",".join(map(str, span))
        for span in spans
    )
    return f"{mark}@{item}" if item else mark


def axis(title: str = "", **rest: Any) -> Spec:
    """An axis with its numbers written out, since plotly's `20k` of ms reads as another unit."""
    numbers = {"exponentformat": "none", "separatethousands": True}
    heading = {"text": title, "standoff": 8}
    return {"title": heading, "automargin": True, "zeroline": False, **numbers, **rest}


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
    """A figure's specification: these traces, with the layout that all plots share."""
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
    """A specification as a plotly `Figure`, which says `why_empty` if there is none."""
    with imports_uninterrupted():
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
    made = Figure(spec or figure([], 120, annotations=[note], xaxis=hidden, yaxis=hidden))
    made.update_layout(template="none", paper_bgcolor=_CLEAR, plot_bgcolor=_CLEAR, font_color=_INK)
    return made.update_xaxes(gridcolor=_GRID).update_yaxes(gridcolor=_GRID)
