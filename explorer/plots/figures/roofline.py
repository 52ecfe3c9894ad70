"""Timed kernels against the machine's measured peaks of arithmetic and bandwidth."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.analysis.tables.compiling import KernelRow, kernel_rows
from explorer.plots import style
from explorer.plots.palette import NEUTRAL, Palette
from explorer.plots.style import Spec
from explorer.record import units
from explorer.record.measurements import Peaks


@dataclass(frozen=True, kw_only=True)
class _Point:
    kernel: KernelRow
    ms: float
    flops_per_byte: float
    gflops: float


def roofline_figure(index: Index) -> Spec | None:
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
        [_roof(peaks, points), *(_trace(kind, each, colour) for kind, each in by_kind.items())],
        380,
        xaxis=style.axis("FLOPs for each byte (estimated)", type="log", dtick=1),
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


def _trace(kind: str, points: list[_Point], colour: str) -> Spec:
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
