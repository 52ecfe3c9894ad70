"""Plots of the compile-time stages."""

from collections import Counter, defaultdict
from typing import Any

from explorer.analysis import passes as histories
from explorer.analysis.decomposition import decompositions
from explorer.analysis.index import Index
from explorer.analysis.memory import Peak
from explorer.plots import style
from explorer.plots.style import Spec
from explorer.record import units

_MOST_FLOWS, _MOST_TENSORS, _MOST_PARTS = 10, 600, 40


def flow(index: Index) -> Spec | None:
    changed = [each for each in decompositions(index) if each.decision == "decomposed"]
    weights = Counter(each.call.op for each in changed for _ in each.pieces)
    shown = {op for op, _ in weights.most_common(_MOST_FLOWS)}
    nodes: dict[tuple[int, str], list[int]] = defaultdict(list)
    links: dict[tuple[Any, Any, str | None], list[int]] = defaultdict(list)
    for each in (each for each in changed if each.call.op in shown):
        for op in each.pieces:
            place = index.place(op.id)
            path = [
                (0, units.short_op(each.call.op)),
                (1, units.short_op(op.op)),
                (2, place or "not tagged yet"),
            ]
            for node in path:
                nodes[node].append(op.id)
            links[path[0], path[1], place].append(op.id)
            links[path[1], path[2], place].append(op.id)
    if not links:
        return None
    at = {node: number for number, node in enumerate(nodes)}
    trace = {
        "type": "sankey",
        "valueformat": "d",
        "valuesuffix": " ops",
        "arrangement": "fixed",
        "node": {
            "label": [style.text(f"{name} ({len(ids)})") for (_, name), ids in nodes.items()],
            "color": [style.colour(name if column == 2 else None) for column, name in nodes],
            "customdata": [style.ids(ids) for ids in nodes.values()],
            "pad": 10,
            "thickness": 12,
            "line": {"width": 0},
        },
        "link": {
            "source": [at[source] for source, _, _ in links],
            "target": [at[target] for _, target, _ in links],
            "value": [len(ids) for ids in links.values()],
            "color": [_faded(style.colour(place)) for _, _, place in links],
            "customdata": [style.ids(ids) for ids in links.values()],
        },
    }
    return style.figure(
        [trace], min(900, max(220, 60 + 26 * sum(column == 1 for column, _ in nodes)))
    )


def _faded(colour: str) -> str:
    return f"rgba({', '.join(str(byte) for byte in bytes.fromhex(colour[1:]))}, 0.35)"


def passes(index: Index, stage: str) -> Spec | None:
    backends = {partition.id: partition.backend for partition in index.record.partitions}
    totals: dict[tuple[str | None, str, int], list[float]] = defaultdict(lambda: [0.0, 0])
    for history in (each for each in index.record.histories if each.stage == stage):
        seen: Counter[str] = Counter()
        for run, _, after in histories.replay(history):
            if run.status != "between":
                seen[run.name] += 1
                total = totals[backends.get(history.partition or ""), run.name, seen[run.name]]
                total[0] += run.seconds * 1000
                total[1] += sum(line.is_op for line in after.values())
    if not totals:
        return None
    rows, colours = list(range(len(totals))), [style.colour(backend) for backend, _, _ in totals]
    shared = {"type": "bar", "orientation": "h", "y": rows, "marker": {"color": colours}}
    times, counts = zip(*totals.values(), strict=True)
    data: list[Spec] = [
        {**shared, "x": times, "hovertemplate": "%{x:.1f} ms<extra></extra>"},
        {
            **shared,
            "x": counts,
            "xaxis": "x2",
            "textangle": 0,
            "text": [f"{n:.0f}" for n in counts],
            "hoverinfo": "skip",
        },
    ]
    return style.figure(
        data,
        90 + 22 * len(rows),
        showlegend=False,
        yaxis=style.categories([name for _, name, _ in totals]),
        xaxis=style.axis("time, ms", domain=[0, 0.56]),
        xaxis2=style.axis("ops after the pass", domain=[0.62, 1]),
    )


def file_size(index: Index) -> Spec | None:
    if not (program := index.record.program):
        return None
    several = len({part.file for part in program.parts}) > 1
    sections: dict[str, list[Any]] = defaultdict(list)
    for part in sorted(program.parts, key=lambda part: -part.bytes):
        sections[f"{part.file}: {part.section}" if several else part.section].append(part)
    marks: dict[str, list[Any]] = defaultdict(list)
    for row, parts in enumerate(sections.values()):
        for part in parts[:_MOST_PARTS]:
            place = index.place(part.op_ids[0]) if part.op_ids else None
            repeats = part.same_as is not None
            kind = "stored twice" if repeats else f"read by {place}" if place else "other"
            marks[kind].append(
                (
                    row,
                    part.bytes,
                    part.names[0],
                    part.op_ids,
                    style.ALARM if repeats else style.colour(place),
                )
            )
        if rest := parts[_MOST_PARTS:]:
            marks["other"].append(
                (row, sum(p.bytes for p in rest), f"{len(rest)} smaller parts", (), style.NEUTRAL)
            )
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": style.text(kind),
            "hoverinfo": "text",
            "y": [m[0] for m in each],
            "x": [m[1] for m in each],
            "hovertext": [style.text(m[2], units.size(m[1])) for m in each],
            "customdata": [style.ids(m[3]) for m in each],
            "marker": {
                "color": each[0][4],
                "line": {"width": 0.6, "color": "rgba(255,255,255,0.7)"},
            },
        }
        for kind, each in marks.items()
    ]
    names = [
        f"{name}, {units.size(sum(p.bytes for p in parts))}" for name, parts in sections.items()
    ]
    bytes_axis = style.axis("bytes", tickformat="~s", ticksuffix="B")
    return style.figure(
        data,
        90 + 30 * len(names),
        barmode="stack",
        showlegend=True,
        xaxis=bytes_axis,
        yaxis=style.categories(names),
    )


def arena(index: Index, peak: Peak) -> Spec:
    groups = defaultdict(list)
    for tensor in sorted(peak.tensors, key=lambda t: -t.bytes)[:_MOST_TENSORS]:
        groups[None if tensor.op_id is None else index.place(tensor.op_id)].append(tensor)
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "hoverinfo": "text",
            "name": style.text(f"written by {place}" if place else "inputs and buffers"),
            "base": [t.first for t in tensors],
            "x": [t.last - t.first + 1 for t in tensors],
            "y": [t.offset + t.bytes / 2 for t in tensors],
            "width": [t.bytes for t in tensors],
            "hovertext": [
                style.text(t.name, units.tensor(t.dtype, t.shape), units.size(t.bytes))
                for t in tensors
            ],
            "customdata": [style.ids([t.op_id]) for t in tensors],
            "marker": {
                "color": style.colour(place),
                "line": {"width": 0.5, "color": "rgba(0,0,0,0.45)"},
                "opacity": 0.8,
            },
        }
        for place, tensors in groups.items()
    ]
    at = peak.step + 0.5
    line = {
        "type": "line",
        "x0": at,
        "x1": at,
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "line": {"dash": "dot", "color": style.PEAK, "width": 2.5},
    }
    cut = f"; the {_MOST_TENSORS} largest tensors" * (len(peak.tensors) > _MOST_TENSORS)
    return style.figure(
        data, barmode="overlay", showlegend=True, shapes=[line],
        xaxis=style.axis(f"step of the plan (the dotted line is the peak{cut})"),
        yaxis=style.axis("offset", tickformat="~s", ticksuffix="B", rangemode="tozero"),
    )  # fmt: skip
