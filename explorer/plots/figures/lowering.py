"""Figures of the lowering: what ops decompose into, and how long each pass takes."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from explorer.analysis.decomposition import Decomposition, decompositions
from explorer.analysis.index import Index
from explorer.analysis.passes import replay
from explorer.plots import style
from explorer.plots.style import NEUTRAL, Palette, Spec
from explorer.util import units

_MOST_FLOWS = 10


@dataclass(frozen=True)
class _Node:
    column: Literal["origin", "piece", "place"]
    name: str


@dataclass(frozen=True, kw_only=True)
class _Link:
    source: _Node
    target: _Node
    place: str | None


@dataclass(kw_only=True)
class _PassTotal:
    name: str
    backend: str | None
    ms: float = 0.0
    ops_after: int = 0


def flow_figure(index: Index) -> Spec | None:
    """A Sankey diagram from ATen ops to their edge ops, and on to where those run."""
    nodes: dict[_Node, list[int]] = defaultdict(list)
    links: dict[_Link, list[int]] = defaultdict(list)
    routes: dict[tuple[str, str, str | None], list[int]] = defaultdict(list)
    for each in _most_decomposed(index):
        for op in each.pieces:
            routes[each.call.op, op.op, index.place(op.id)].append(op.id)
    for (origin_op, piece_op, place), op_ids in routes.items():
        origin = _Node("origin", units.short_op(origin_op))
        piece = _Node("piece", units.short_op(piece_op))
        end = _Node("place", style.place_label(place or "not tagged yet"))
        for node in (origin, piece, end):
            nodes[node] = sorted(nodes[node] + op_ids)
        for source, target in ((origin, piece), (piece, end)):
            link = _Link(source=source, target=target, place=place)
            links[link] = sorted(links[link] + op_ids)
    if not links:
        return None
    pieces = sum(node.column == "piece" for node in nodes)
    height = min(900, max(220, 60 + 26 * pieces))
    return style.figure([_sankey(nodes, links, Palette(index.record))], height)


def _most_decomposed(index: Index) -> list[Decomposition]:
    """The calls of the ATen ops that decomposed into the most edge ops."""
    calls = [each for each in decompositions(index) if each.decision == "decomposed"]
    pieces = Counter(each.call.op for each in calls for _ in each.pieces)
    shown = {op for op, _ in pieces.most_common(_MOST_FLOWS)}
    return [each for each in calls if each.call.op in shown]


def _sankey(nodes: dict[_Node, list[int]], links: dict[_Link, list[int]], palette: Palette) -> Spec:
    numbers = {node: number for number, node in enumerate(nodes)}
    colours = [palette.colour(node.name) if node.column == "place" else NEUTRAL for node in nodes]
    return {
        "type": "sankey",
        "valueformat": "d",
        "valuesuffix": " ops",
        "arrangement": "fixed",
        "node": {
            "label": [style.text(f"{node.name} ({len(ids)})") for node, ids in nodes.items()],
            "color": colours,
            "customdata": [style.ids(ids) for ids in nodes.values()],
            "pad": 10,
            "thickness": 12,
            "line": {"width": 0},
        },
        "link": {
            "source": [numbers[link.source] for link in links],
            "target": [numbers[link.target] for link in links],
            "value": [len(ids) for ids in links.values()],
            "color": [style.faded(palette.colour(link.place), 0.35) for link in links],
            "customdata": [style.ids(ids) for ids in links.values()],
        },
    }


def passes_figure(index: Index, stage: str) -> Spec | None:
    """Bars of each pass's time, and of the op count after it, summed over the stage's graphs."""
    totals = _pass_totals(index, stage)
    if not totals:
        return None
    palette = Palette(index.record)
    rows = list(range(len(totals)))
    marker = {"color": [palette.colour(total.backend) for total in totals]}
    times = style.bars(
        y=rows,
        x=[total.ms for total in totals],
        marker=marker,
        hovertemplate="%{x:.1f} ms<extra></extra>",
    )
    counts = style.bars(
        y=rows,
        x=[total.ops_after for total in totals],
        marker=marker,
        xaxis="x2",
        textangle=0,
        text=[str(total.ops_after) for total in totals],
        hoverinfo="skip",
    )
    return style.figure(
        [times, counts],
        max(170, 90 + 22 * len(rows)),
        showlegend=False,
        yaxis=style.categories([total.name for total in totals]),
        xaxis=style.axis("time, ms", domain=[0, 0.56]),
        xaxis2=style.axis("ops after the pass", domain=[0.62, 1]),
    )


def _pass_totals(index: Index, stage: str) -> list[_PassTotal]:
    """The totals of each backend's passes. A pass that runs twice on a graph has two."""
    backends = {partition.id: partition.backend for partition in index.record.partitions}
    totals: dict[tuple[str | None, str, int], _PassTotal] = {}
    for history in (each for each in index.record.histories if each.stage == stage):
        backend = backends.get(history.partition or "")
        times_run: Counter[str] = Counter()
        ops = sum(line.is_op for line in history.start)
        for run, _, after in replay(history):
            if run.changes_graph:
                ops = sum(line.is_op for line in after.values())
            if run.status in ("between", "skipped"):
                continue
            times_run[run.name] += 1
            key = (backend, run.name, times_run[run.name])
            total = totals.setdefault(key, _PassTotal(name=run.name, backend=backend))
            total.ms += run.seconds * 1000
            total.ops_after += ops
    return list(totals.values())
