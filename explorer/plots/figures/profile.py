"""Figures of one profiled call: its timeline, and its kernels on a roofline."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

from explorer.analysis import timing
from explorer.analysis.index import Index
from explorer.analysis.tables.compiling import KernelRow, kernel_rows
from explorer.plots import style
from explorer.plots.style import NEUTRAL, NOT_DELEGATED, Palette, Spec
from explorer.record.measurements import Event, Peaks
from explorer.util import units

_MOST_SPANS = 600


@dataclass(frozen=True, kw_only=True)
class _Point:
    kernel: KernelRow
    ms: float
    flops_per_byte: float
    gflops: float


class _Span(Struct, frozen=True, kw_only=True):
    method: str
    lane: str
    place: str
    start_ms: float
    event: Event
    launch: int | None


def roofline_figure(index: Index) -> Spec | None:
    """Each timed AOTI kernel's FLOP rate against its arithmetic intensity, under the peaks."""
    peaks = index.record.peaks
    points = list(_points(index))
    if not peaks or not points or min(peaks.gflops, peaks.gbytes_per_second) <= 0:
        return None
    by_kind = defaultdict(list)
    for point in points:
        by_kind[point.kernel.kind].append(point)
    backends = {partition.id: partition.backend for partition in index.record.partitions}
    colour = Palette(index.record).colour(backends.get(points[0].kernel.partition))
    return style.figure(
        [
            _roof(peaks, points),
            *(_kernel_trace(kind, each, colour) for kind, each in by_kind.items()),
        ],
        380,
        xaxis=style.axis("FLOPs per byte (estimated)", type="log", dtick=1),
        yaxis=style.axis("GFLOP/s (estimated FLOPs, measured time)", type="log", dtick=1),
    )


def _points(index: Index) -> Iterator[_Point]:
    for row in kernel_rows(index):
        if row.time_ms and row.flops and row.bytes_moved:
            yield _Point(
                kernel=row,
                ms=row.time_ms,
                flops_per_byte=row.flops / row.bytes_moved,
                gflops=row.flops / row.time_ms / 1e6,
            )


def _roof(peaks: Peaks, points: list[_Point]) -> Spec:
    ridge = peaks.gflops / peaks.gbytes_per_second
    intensities = [ridge, *(point.flops_per_byte for point in points)]
    corners = [min(intensities) / 2, ridge, max(intensities) * 2]
    rates = f"{peaks.gflops:.0f} GFLOP/s, {peaks.gbytes_per_second:.0f} GB/s from memory"
    return {
        "type": "scatter",
        "mode": "lines",
        "name": f"measured peaks: {rates}",
        "x": corners,
        "y": [min(peaks.gflops, x * peaks.gbytes_per_second) for x in corners],
        "line": {"color": NEUTRAL},
        "hoverinfo": "skip",
    }


def _kernel_trace(kind: str, points: list[_Point], colour: str) -> Spec:
    symbol = "circle" if kind == "generated" else "diamond-open"
    return {
        "type": "scatter",
        "mode": "markers",
        "name": kind,
        "x": [point.flops_per_byte for point in points],
        "y": [point.gflops for point in points],
        "hoverinfo": "text",
        "hovertext": [
            style.text(point.kernel.name[:80], units.duration(point.ms)) for point in points
        ],
        "customdata": [style.ids(point.kernel.op_ids) for point in points],
        "marker": {"color": colour, "size": 9, "symbol": symbol},
    }


def timeline_figure(index: Index) -> Spec | None:
    """The events of one profiled call end to end, in lanes for instructions and for kernels."""
    spans = list(_spans(index))
    if not spans:
        return None
    shown = sorted(spans, key=lambda span: -span.event.ms)[:_MOST_SPANS]
    shown.sort(key=lambda span: (span.method, span.event.parent is not None))
    lanes = list(dict.fromkeys(span.lane for span in shown))
    by_place = defaultdict(list)
    for span in shown:
        by_place[span.place].append(span)
    title = "ms, with each event's median time laid end to end"
    if len(spans) > _MOST_SPANS:
        title += f" (only the {_MOST_SPANS} longest)"
    palette = Palette(index.record)
    return style.figure(
        [_lane_trace(place, each, lanes, palette) for place, each in by_place.items()],
        110 + 45 * len(lanes),
        barmode="overlay",
        showlegend=True,
        xaxis=style.axis(title),
        yaxis=style.categories(lanes),
    )


def _spans(index: Index) -> Iterator[_Span]:
    backends = {partition.id: partition.backend for partition in index.record.partitions}
    for profile in index.profiles:
        for event, start_ms in zip(profile.events, timing.starts(profile), strict=True):
            lane = "instructions" if event.parent is None else "kernels"
            if len(index.profiles) > 1:
                lane += f" of {profile.name}"
            place = backends.get(event.partition or "", NOT_DELEGATED)
            yield _Span(
                method=profile.name,
                lane=lane,
                place=place,
                start_ms=start_ms,
                event=event,
                launch=index.launch_of(event),
            )


def _lane_trace(place: str, spans: list[_Span], lanes: list[str], palette: Palette) -> Spec:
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
