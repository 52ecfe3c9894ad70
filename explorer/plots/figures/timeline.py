"""One call of each method, instruction by instruction, with the kernels in a lane below."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from explorer.analysis import trace
from explorer.analysis.index import CPU, Index
from explorer.plots import style
from explorer.plots.palette import Palette
from explorer.plots.style import Spec
from explorer.record import units
from explorer.record.measurements import Event

_MOST_SPANS = 600


class _Span(Struct, frozen=True, kw_only=True):
    method: str
    lane: str
    place: str
    start_ms: float
    event: Event
    launch: int | None


def timeline_figure(index: Index) -> Spec | None:
    spans = list(_spans(index))
    if not spans:
        return None
    shown = sorted(spans, key=lambda span: -span.event.ms)[:_MOST_SPANS]
    shown.sort(key=lambda span: (span.method, span.event.parent is not None))
    lanes = list(dict.fromkeys(span.lane for span in shown))
    by_place = defaultdict(list)
    for span in shown:
        by_place[span.place].append(span)
    title = "ms; each event's median, laid end to end"
    if len(spans) > _MOST_SPANS:
        title += f"; the {_MOST_SPANS} longest"
    palette = Palette(index.record)
    return style.figure(
        [_trace(place, each, lanes, palette) for place, each in by_place.items()],
        110 + 45 * len(lanes),
        barmode="overlay",
        showlegend=True,
        xaxis=style.axis(title),
        yaxis=style.categories(lanes),
    )


def _spans(index: Index) -> Iterator[_Span]:
    backends = {partition.id: partition.backend for partition in index.record.partitions}
    for profile in index.profiles:
        for event, start_ms in zip(profile.events, trace.starts(profile), strict=True):
            lane = "instructions" if event.parent is None else "kernels"
            if len(index.profiles) > 1:
                lane += f" of {profile.name}"
            place = backends.get(event.partition or "", CPU)
            yield _Span(
                method=profile.name,
                lane=lane,
                place=place,
                start_ms=start_ms,
                event=event,
                launch=index.launch_of(event),
            )


def _trace(place: str, spans: list[_Span], lanes: list[str], palette: Palette) -> Spec:
    events = [span.event for span in spans]
    return style.bars(
        name=style.text(place),
        y=[lanes.index(span.lane) for span in spans],
        base=[span.start_ms for span in spans],
        x=[event.ms for event in events],
        hoverinfo="text",
        hovertext=[style.text(event.name[:80], units.duration(event.ms)) for event in events],
        customdata=[
            style.ids(s.event.op_ids, None if s.launch is None else f"kernel:{s.launch}")
            for s in spans
        ],
        marker={
            "color": palette.colour(place),
            "line": {"width": 0.4, "color": "rgba(255,255,255,0.6)"},
        },
    )
