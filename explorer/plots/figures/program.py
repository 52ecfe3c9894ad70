"""Figures of the emitted program: its memory plan and the bytes in its files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from explorer.analysis.index import CPU, Index
from explorer.analysis.memory import Peak
from explorer.analysis.tables.program import FilePartRow, file_part_rows
from explorer.plots import style
from explorer.plots.style import ALARM, NEUTRAL, PEAK, Palette, Spec
from explorer.record.program import PlannedTensor
from explorer.util import units

_MOST_TENSORS = 600
_MOST_PARTS = 40


@dataclass(frozen=True)
class _Series:
    name: str
    colour: str


_STORED_TWICE, _OTHER = _Series("stored twice", ALARM), _Series("other", NEUTRAL)


@dataclass(frozen=True, kw_only=True)
class _Segment:
    series: _Series
    row: int
    name: str
    bytes: int
    op_ids: Sequence[int] = ()


def arena_figure(index: Index, peak: Peak) -> Spec:
    """An arena's tensors as boxes of offset against lifetime, with a line at the peak."""
    by_place = defaultdict(list)
    for tensor in sorted(peak.tensors, key=lambda tensor: -tensor.bytes)[:_MOST_TENSORS]:
        place = None if tensor.op_id is None else index.place(tensor.op_id)
        by_place[place].append(tensor)
    palette = Palette(index.record)
    cut = (
        f"; only the {_MOST_TENSORS} largest are shown" if len(peak.tensors) > _MOST_TENSORS else ""
    )
    return style.figure(
        [_tensor_trace(place, tensors, palette) for place, tensors in by_place.items()],
        barmode="overlay",
        showlegend=True,
        shapes=[_peak_line(peak.step)],
        # With less room than its labels need, plotly draws every box twice.
        margin={"l": 76, "r": 16, "t": 40, "b": 52},
        xaxis=style.axis(f"step of the memory plan (the dotted line is the peak{cut})"),
        yaxis=style.axis("offset in the arena", rangemode="tozero", **style.BYTE_TICKS),
    )


def _tensor_trace(place: str | None, tensors: list[PlannedTensor], palette: Palette) -> Spec:
    colour = palette.colour(place)
    return style.bars(
        name=style.text(f"written by {_ops_on(place)}" if place else "inputs and buffers"),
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
        marker={"color": style.faded(colour, 0.5), "line": {"width": 1.2, "color": colour}},
    )


def _ops_on(place: str) -> str:
    return "non-delegated ops" if place == CPU else place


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


def file_size_figure(index: Index) -> Spec | None:
    """A stacked bar for each section of the program's files, with a segment for each part."""
    if index.record.program is None:
        return None
    sections = _sections(list(file_part_rows(index)))
    by_series = defaultdict(list)
    for segment in _segments(index, sections):
        by_series[segment.series].append(segment)
    names = [
        f"{name}, {units.size(sum(part.bytes for part in parts))}"
        for name, parts in sections.items()
    ]
    return style.figure(
        [_series_trace(series, segments) for series, segments in by_series.items()],
        90 + 30 * len(names),
        barmode="stack",
        showlegend=True,
        xaxis=style.axis("bytes", **style.BYTE_TICKS),
        yaxis=style.categories(names),
    )


def _sections(parts: list[FilePartRow]) -> dict[str, list[FilePartRow]]:
    """The parts of each section, largest first."""
    several_files = len({part.file for part in parts}) > 1
    sections = defaultdict(list)
    for part in sorted(parts, key=lambda part: -part.bytes):
        sections[f"{part.file}: {part.section}" if several_files else part.section].append(part)
    return sections


def _segments(index: Index, sections: dict[str, list[FilePartRow]]) -> Iterator[_Segment]:
    palette = Palette(index.record)
    for row, parts in enumerate(sections.values()):
        for part in parts[:_MOST_PARTS]:
            series = _series(index, palette, part)
            yield _Segment(
                series=series, row=row, name=part.names[0], bytes=part.bytes, op_ids=part.op_ids
            )
        if rest := parts[_MOST_PARTS:]:
            total = sum(part.bytes for part in rest)
            yield _Segment(series=_OTHER, row=row, name=f"{len(rest)} smaller parts", bytes=total)


def _series(index: Index, palette: Palette, part: FilePartRow) -> _Series:
    if part.duplicate_of:
        return _STORED_TWICE
    if part.op_ids and (place := index.place(part.op_ids[0])):
        return _Series(f"read by {_ops_on(place)}", palette.colour(place))
    return _OTHER


def _series_trace(series: _Series, segments: list[_Segment]) -> Spec:
    return style.bars(
        name=style.text(series.name),
        y=[segment.row for segment in segments],
        x=[segment.bytes for segment in segments],
        hoverinfo="text",
        hovertext=[style.text(segment.name, units.size(segment.bytes)) for segment in segments],
        customdata=[style.ids(segment.op_ids) for segment in segments],
        marker={"color": series.colour, "line": {"width": 0.6, "color": "rgba(255,255,255,0.7)"}},
    )
