"""The distribution of each contender's samples."""

from explorer.analysis.index import Index
from explorer.plots import style
from explorer.plots.palette import Palette
from explorer.plots.style import Spec
from explorer.record.measurements import Timing

_MOST_POINTS = 200


def latency_figure(index: Index) -> Spec | None:
    timings = index.record.timings
    if not timings:
        return None
    palette = Palette(index.record)
    several = len({timing.subject for timing in timings}) > 1
    boxes = []
    for timing in timings:
        name = f"{timing.name}: {timing.contender}" if several else timing.contender
        boxes.append(_box(timing, name, palette))
    return style.figure(
        boxes,
        90 + 50 * len(boxes),
        showlegend=False,
        xaxis=_time_axis([ms for timing in timings for ms in timing.samples_ms]),
        yaxis=style.axis(autorange="reversed"),
    )


def _box(timing: Timing, name: str, palette: Palette) -> Spec:
    return {
        "type": "box",
        "orientation": "h",
        "name": style.text(name),
        "x": timing.samples_ms,
        "boxpoints": "all" if len(timing.samples_ms) <= _MOST_POINTS else False,
        "pointpos": 0,
        "jitter": 0.6,
        "marker": {"color": palette.colour(timing.contender), "size": 3},
    }


def _time_axis(samples_ms: list[float]) -> Spec:
    title = "ms for one call on this host"
    if max(samples_ms) > 10 * min(samples_ms):
        return style.axis(f"{title}, log scale", type="log", tickformat=",~g", dtick="D2")
    return style.axis(title, rangemode="tozero")
