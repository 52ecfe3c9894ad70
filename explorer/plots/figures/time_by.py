"""The time of one profiled call by op, module or backend, with what is left over."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from explorer.analysis.index import CPU, Index
from explorer.plots import style
from explorer.plots.palette import Palette
from explorer.plots.style import Spec
from explorer.record import units
from explorer.record.graph import Op

GROUPINGS = ("op", "module", "backend")
_MOST_BARS, _MOST_SEGMENTS = 14, 600
# Less than this is what rounding leaves of a difference of sums.
_SMALLEST_MS = 1e-9

_OpsByPlace = dict[str, list[int]]


@dataclass(frozen=True, kw_only=True)
class _Segment:
    row: int
    name: str
    ms: float
    op_ids: Sequence[int] = ()


def time_by_figure(index: Index, by: str) -> Spec | None:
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
        [_trace(index, place, segments[:_MOST_SEGMENTS]) for place, segments in by_place.items()],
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
        place = index.place(op_id) or CPU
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
    """Layers that differ only in their number are one bar."""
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


def _trace(index: Index, place: str, segments: list[_Segment]) -> Spec:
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
