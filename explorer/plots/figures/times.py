"""Figures of time: latency, time by op or module, and two runs side by side."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from explorer.analysis.index import CPU, Index
from explorer.analysis.pairing import Pairing
from explorer.analysis.tables.comparison import OpChangeRow
from explorer.plots import style
from explorer.plots.style import NEUTRAL, Palette, Spec
from explorer.record.graph import Op
from explorer.record.measurements import Timing
from explorer.util import units

_MOST_POINTS = 200
GROUPINGS = ("op", "module", "backend")
_MOST_BARS, _MOST_SEGMENTS = 14, 600
# A difference of sums that is smaller than this is rounding error.
_SMALLEST_MS = 1e-9
_OpsByPlace = dict[str, list[int]]
_MOST_CHANGED_OPS = 12


@dataclass(frozen=True, kw_only=True)
class _Segment:
    row: int
    name: str
    ms: float
    op_ids: Sequence[int] = ()


@dataclass
class _OpTotal:
    op: str
    a_ms: float = 0.0
    b_ms: float = 0.0
    b_op_ids: list[int] = field(default_factory=list)


def token_times_figure(index: Index) -> Spec | None:
    """The time of a decode step against its position in the cache."""
    if not (times := index.record.token_times):
        return None
    line = {
        "type": "scatter",
        "mode": "lines+markers",
        "x": [each.position for each in times],
        "y": [each.ms for each in times],
        "hoverinfo": "text",
        "hovertext": [f"position {each.position:,}: {units.duration(each.ms)}" for each in times],
        "marker": {"color": Palette(index.record).colour(index.record.contender), "size": 7},
    }
    return style.figure(
        [line],
        260,
        showlegend=False,
        xaxis=style.axis("position in the cache"),
        yaxis=style.axis("time for a token, ms", rangemode="tozero"),
    )


def latency_figure(index: Index) -> Spec | None:
    """A box plot of each contender's latency samples."""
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
        xaxis=_time_axis([ms for timing in timings for ms in timing.samples_ms], index),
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


def _time_axis(samples_ms: list[float], index: Index) -> Spec:
    title = f"ms for one call on {'the device' if index.record.device else 'this host'}"
    if max(samples_ms) > 10 * min(samples_ms):
        return style.axis(f"{title}, log scale", type="log", tickformat=",~g", dtick="D2")
    return style.axis(title, rangemode="tozero")


def time_by_figure(index: Index, by: str) -> Spec | None:
    """Bars of one profiled call's time by op, module or backend, slowest first."""
    if not index.profiles:
        return None
    groups = _slowest_first(index, by)
    by_place = defaultdict(list)
    for rank, (name, ops_by_place) in enumerate(groups.items()):
        row = min(rank, _MOST_BARS)
        for place, op_ids in ops_by_place.items():
            ms = index.ms(op_ids) or 0.0
            by_place[place].append(_Segment(row=row, name=name, ms=ms, op_ids=op_ids))
    names = list(groups)[:_MOST_BARS]
    if len(groups) > _MOST_BARS:
        names.append(f"{len(groups) - _MOST_BARS} more")
    for name, ms in _time_outside_ops(index).items():
        if ms > _SMALLEST_MS:
            by_place[""].append(_Segment(row=len(names), name=name, ms=ms))
            names.append(name)
    return style.figure(
        [
            _place_trace(index, place, segments[:_MOST_SEGMENTS])
            for place, segments in by_place.items()
        ],
        90 + 22 * len(names),
        barmode="stack",
        showlegend=True,
        xaxis=style.axis("ms in one profiled call"),
        yaxis=style.categories(names),
    )


def _slowest_first(index: Index, by: str) -> dict[str, _OpsByPlace]:
    """The timed ops of each group."""
    groups: dict[str, _OpsByPlace] = defaultdict(lambda: defaultdict(list))
    for op_id in index.op_ms:
        place = style.place_label(index.place(op_id) or CPU)
        groups[_group_name(index.record.ops[op_id], place, by)][place].append(op_id)

    def total_ms(name: str) -> float:
        return index.ms(op_id for op_ids in groups[name].values() for op_id in op_ids) or 0.0

    return {name: groups[name] for name in sorted(groups, key=total_ms, reverse=True)}


def _group_name(op: Op, place: str, by: str) -> str:
    if by == "op":
        return units.short_op(op.op)
    if by == "backend":
        return place
    return _module_group(op.site.module)


@functools.lru_cache(maxsize=4096)
def _module_group(module: str) -> str:
    """A module's path with `*` for each number, so that repeated layers share a bar."""
    path = module.split(".")
    if len(path) == 1:
        return module or "(top module)"
    return ".".join("*" if part.isdigit() else part for part in path)


def _time_outside_ops(index: Index) -> dict[str, float]:
    events = (event for profile in index.profiles for event in profile.events)
    instructions_ms = sum(event.ms for event in events if event.parent is None)
    return {
        "delegate calls, outside kernels": instructions_ms - sum(index.op_ms.values()),
        "unaccounted": index.total_ms - instructions_ms,
    }


def _place_trace(index: Index, place: str, segments: list[_Segment]) -> Spec:
    total_ms = index.total_ms or 1
    return style.bars(
        name=style.text(place),
        showlegend=bool(place),
        y=[segment.row for segment in segments],
        x=[segment.ms for segment in segments],
        hoverinfo="text",
        hovertext=[
            style.text(segment.name, f"{units.duration(segment.ms)}, {segment.ms / total_ms:.0%}")
            for segment in segments
        ],
        customdata=[style.ids(segment.op_ids) for segment in segments],
        marker={"color": Palette(index.record).colour(place)},
    )


def time_changes_figure(pairing: Pairing, rows: Iterable[OpChangeRow]) -> Spec | None:
    """The time of the slowest ATen ops in run a, beside their time in run b."""
    if not (pairing.a.op_ms and pairing.b.op_ms and pairing.compares_op_times):
        return None
    totals = sorted(_op_totals(rows), key=lambda total: -max(total.a_ms, total.b_ms))[
        :_MOST_CHANGED_OPS
    ]

    def trace(name: str, colour: str, times: list[float]) -> Spec:
        return style.bars(
            name=name,
            y=list(range(len(totals))),
            x=times,
            hovertemplate="%{x:.3g} ms",
            customdata=[style.ids(total.b_op_ids) for total in totals],
            marker={"color": colour},
        )

    b = pairing.b.record
    traces = [
        trace("a", NEUTRAL, [total.a_ms for total in totals]),
        trace("b", Palette(b).colour(b.contender), [total.b_ms for total in totals]),
    ]
    return style.figure(
        traces,
        90 + 32 * len(totals),
        xaxis=style.axis("ms in one profiled call"),
        yaxis=style.categories([total.op for total in totals]),
    )


def _op_totals(rows: Iterable[OpChangeRow]) -> list[_OpTotal]:
    totals: dict[str, _OpTotal] = {}
    for row in rows:
        op = units.short_op(row.origin_op)
        total = totals.setdefault(op, _OpTotal(op))
        total.a_ms += row.a_time_ms or 0
        total.b_ms += row.b_time_ms or 0
        total.b_op_ids += row.b_op_ids
    return list(totals.values())
