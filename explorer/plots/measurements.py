"""Plots of errors and times."""

from collections import defaultdict
from typing import Any

from explorer.analysis import trace
from explorer.analysis.index import CPU, Index
from explorer.plots import style
from explorer.plots.style import Spec
from explorer.record import units

_MOST_BARS, _MOST_SPANS, _MOST_POINTS = 14, 600, 200
_SMALLEST_ERROR = 1e-9
_OVERHEAD, _REST = "delegate calls, outside kernels", "unaccounted"


def errors(index: Index) -> Spec | None:
    found, ops = index.record.divergence, index.record.ops
    if not found or not found.probes:
        return None
    data = []
    for ok, name, colour, symbol in (
        (True, "within tolerance", style.NEUTRAL, "circle"),
        (False, "wrong", style.ALARM, "x"),
    ):
        probes = [probe for probe in found.probes if probe.ok is ok]
        data.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": name,
                "hoverinfo": "text",
                "x": [p.op_id for p in probes],
                "y": [
                    1.0
                    if p.relative_error is None or not (p.ok or p.relative_error)
                    else max(p.relative_error, _SMALLEST_ERROR)
                    for p in probes
                ],
                "hovertext": [
                    style.text(
                        ops[p.op_id].op,
                        ops[p.op_id].site.describe(),
                        "wrong shape or NaN"
                        if p.max_abs_error is None
                        else f"off by {p.max_abs_error:.3g}",
                    )
                    for p in probes
                ],
                "customdata": [style.ids([p.op_id]) for p in probes],
                "marker": {"color": colour, "symbol": symbol, "size": 9},
            }
        )
    x_axis = style.axis("op, in graph order", **({"dtick": 1} if len(ops) < 12 else {}))
    return style.figure(
        data,
        300,
        showlegend=True,
        xaxis=x_axis,
        yaxis=style.axis("largest error / RMS of the value", type="log", exponentformat="power"),
    )


def latency(index: Index) -> Spec | None:
    timings = index.record.timings
    several = len({timing.method for timing in timings}) > 1
    data = [
        {
            "type": "box",
            "orientation": "h",
            "x": t.samples_ms,
            "boxpoints": "all" if len(t.samples_ms) <= _MOST_POINTS else False,
            "name": style.text(f"{t.method}: {t.contender}" if several else t.contender),
            "pointpos": 0,
            "jitter": 0.6,
            "marker": {"color": style.colour(t.contender), "size": 3},
        }
        for t in timings
    ]
    samples = [ms for timing in timings for ms in timing.samples_ms]
    wide = samples and max(samples) > 10 * min(samples)
    scale = {"type": "log", "tickformat": "~g", "dtick": "D2"} if wide else {"rangemode": "tozero"}
    x_axis = style.axis("ms for one call on this host" + ", log scale" * bool(wide), **scale)
    return (
        style.figure(
            data,
            90 + 50 * len(data),
            showlegend=False,
            xaxis=x_axis,
            yaxis=style.axis(autorange="reversed"),
        )
        if data
        else None
    )


def time_by(index: Index, by: str) -> Spec | None:
    if not index.profiles:
        return None
    bars: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for op_id in index.op_ms:
        op, place = index.record.ops[op_id], index.place(op_id) or CPU
        # Layers that differ only in their number are one bar.
        module = ".".join(
            "*" if part.isdigit() and "." in op.site.module else part
            for part in op.site.module.split(".")
        )
        bars[
            {"op": units.short_op(op.op), "module": module or "(top module)", "backend": place}[by]
        ][place].append(op_id)
    ranked = sorted(
        bars, key=lambda name: -(index.ms(op for ids in bars[name].values() for op in ids) or 0)
    )
    names, others = ranked[:_MOST_BARS], ranked[_MOST_BARS:]
    marks: dict[str, list[Any]] = defaultdict(list)
    for row, name in enumerate(ranked):
        for place, ids in bars[name].items():
            marks[place].append((min(row, _MOST_BARS), index.ms(ids) or 0.0, name, ids))
    names += [f"{len(others)} more"] if others else []
    outer = sum(e.ms for profile in index.profiles for e in profile.events if e.parent is None)
    for name, ms in (
        (_OVERHEAD, outer - sum(index.op_ms.values())),
        (_REST, index.total_ms - outer),
    ):
        if ms > 1e-9:
            marks[""].append((len(names), ms, name, ()))
            names.append(name)
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": style.text(place),
            "showlegend": bool(place),
            "hoverinfo": "text",
            "y": [m[0] for m in each[:_MOST_SPANS]],
            "x": [m[1] for m in each[:_MOST_SPANS]],
            "marker": {"color": style.colour(place)},
            "hovertext": [
                style.text(m[2], f"{units.duration(m[1])}, {m[1] / (index.total_ms or 1):.0%}")
                for m in each[:_MOST_SPANS]
            ],
            "customdata": [style.ids(m[3]) for m in each[:_MOST_SPANS]],
        }
        for place, each in marks.items()
    ]
    return style.figure(
        data,
        90 + 22 * len(names),
        barmode="stack",
        showlegend=True,
        xaxis=style.axis("ms in one profiled call"),
        yaxis=style.categories(names),
    )


def timeline(index: Index) -> Spec | None:
    backends = {partition.id: partition.backend for partition in index.record.partitions}
    lanes: dict[str, int] = {}
    marks = defaultdict(list)
    spans = [
        (p, e, start)
        for p in index.profiles
        for e, start in zip(p.events, trace.starts(p), strict=True)
    ]
    longest = sorted(spans, key=lambda span: -span[1].ms)[:_MOST_SPANS]
    for profile, event, start in sorted(
        longest, key=lambda span: (span[0].method, span[1].parent is not None)
    ):
        lane = ("instructions" if event.parent is None else "kernels") + f" of {profile.method}" * (
            len(index.profiles) > 1
        )
        marks[backends.get(event.partition or "", CPU)].append(
            (lanes.setdefault(lane, len(lanes)), start, event)
        )
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": style.text(place),
            "hoverinfo": "text",
            "y": [lane for lane, _, _ in each],
            "base": [start for _, start, _ in each],
            "x": [e.ms for _, _, e in each],
            "hovertext": [style.text(e.name[:80], units.duration(e.ms)) for _, _, e in each],
            "customdata": [style.ids(e.op_ids) for _, _, e in each],
            "marker": {
                "color": style.colour(place),
                "line": {"width": 0.4, "color": "rgba(255,255,255,0.6)"},
            },
        }
        for place, each in marks.items()
    ]
    title = "ms; each event's median, laid end to end" + f"; the {_MOST_SPANS} longest" * (
        len(spans) > _MOST_SPANS
    )
    return (
        style.figure(
            data,
            110 + 45 * len(lanes),
            barmode="overlay",
            showlegend=True,
            xaxis=style.axis(title),
            yaxis=style.categories(list(lanes)),
        )
        if data
        else None
    )


def roofline(index: Index) -> Spec | None:
    peaks, points = index.record.peaks, defaultdict(list)
    for codegen in index.record.codegen:
        for at, kernel in enumerate(codegen.kernels):
            if (
                (ms := index.kernel_ms.get((codegen.partition, at)))
                and kernel.flops
                and kernel.bytes_moved
            ):
                points[kernel.kind].append(
                    (kernel.flops / kernel.bytes_moved, kernel.flops / ms / 1e6, kernel, ms)
                )
    if not peaks or not points or min(peaks.gflops, peaks.gbytes_per_second) <= 0:
        return None
    ridge = peaks.gflops / peaks.gbytes_per_second
    intensities = [ridge, *(point[0] for each in points.values() for point in each)]
    xs = [min(intensities) / 2, ridge, max(intensities) * 2]
    roof = {
        "type": "scatter",
        "mode": "lines",
        "x": xs,
        "y": [min(peaks.gflops, x * peaks.gbytes_per_second) for x in xs],
        "name": (
            f"measured peaks: {peaks.gflops:.0f} GFLOP/s, {peaks.gbytes_per_second:.0f} GB/s from "
            "memory"
        ),
        "line": {"color": style.NEUTRAL},
        "hoverinfo": "skip",
    }
    data = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": kind,
            "hoverinfo": "text",
            "x": [p[0] for p in each],
            "y": [p[1] for p in each],
            "hovertext": [style.text(p[2].name[:80], units.duration(p[3])) for p in each],
            "customdata": [style.ids(p[2].op_ids) for p in each],
            "marker": {
                "color": style.colour("aoti"),
                "size": 9,
                "symbol": "circle" if kind == "generated" else "diamond-open",
            },
        }
        for kind, each in points.items()
    ]
    return style.figure(
        [roof, *data],
        380,
        xaxis=style.axis("FLOPs for each byte (estimated)", type="log", dtick=1),
        yaxis=style.axis("GFLOP/s (estimated FLOPs, measured time)", type="log", dtick=1),
    )
