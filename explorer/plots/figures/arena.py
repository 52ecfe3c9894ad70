"""One arena's memory plan: each tensor's offset against its lifetime."""

from collections import defaultdict

from explorer.analysis.index import Index
from explorer.analysis.memory import Peak
from explorer.plots import style
from explorer.plots.palette import PEAK, Palette
from explorer.plots.style import Spec
from explorer.record import units
from explorer.record.program import PlannedTensor

_MOST_TENSORS = 600


def arena_figure(index: Index, peak: Peak) -> Spec:
    by_place = defaultdict(list)
    for tensor in sorted(peak.tensors, key=lambda tensor: -tensor.bytes)[:_MOST_TENSORS]:
        place = None if tensor.op_id is None else index.place(tensor.op_id)
        by_place[place].append(tensor)
    palette = Palette(index.record)
    cut = f"; the {_MOST_TENSORS} largest tensors" if len(peak.tensors) > _MOST_TENSORS else ""
    return style.figure(
        [_trace(place, tensors, palette) for place, tensors in by_place.items()],
        barmode="overlay",
        showlegend=True,
        shapes=[_peak_line(peak.step)],
        xaxis=style.axis(f"step of the plan (the dotted line is the peak{cut})"),
        yaxis=style.axis("offset", rangemode="tozero", **style.BYTE_TICKS),
    )


def _trace(place: str | None, tensors: list[PlannedTensor], palette: Palette) -> Spec:
    colour = palette.colour(place)
    return style.bars(
        name=style.text(f"written by {place}" if place else "inputs and buffers"),
        base=[t.first for t in tensors],
        x=[t.last - t.first + 1 for t in tensors],
        y=[t.offset + t.bytes / 2 for t in tensors],
        width=[t.bytes for t in tensors],
        hoverinfo="text",
        hovertext=[
            style.text(t.name, units.tensor(t.dtype, t.shape), units.size(t.bytes)) for t in tensors
        ],
        customdata=[style.ids([t.op_id]) for t in tensors],
        # A thin tensor is nothing but its outline, so that has the strong colour.
        marker={"color": _faded(colour), "line": {"width": 1.2, "color": colour}},
    )


def _faded(colour: str) -> str:
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},0.5)"


def _peak_line(step: int) -> Spec:
    middle = step + 0.5
    return {
        "type": "line",
        "x0": middle,
        "x1": middle,
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "line": {"dash": "dot", "color": PEAK, "width": 2.5},
    }
