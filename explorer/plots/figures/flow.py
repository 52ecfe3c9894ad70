"""A Sankey diagram from ATen ops, through their pieces, to where each piece runs."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from explorer.analysis.index import Index
from explorer.analysis.tables.graph import DecompositionRow, decomposition_rows
from explorer.plots import style
from explorer.plots.palette import NEUTRAL, Palette
from explorer.plots.style import Spec
from explorer.record import units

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


def flow_figure(index: Index) -> Spec | None:
    nodes: dict[_Node, list[int]] = defaultdict(list)
    links: dict[_Link, list[int]] = defaultdict(list)
    for row in _most_decomposed(index):
        origin = _Node("origin", units.short_op(row.origin_op))
        for op_id, op in zip(row.op_ids, row.into, strict=True):
            place = index.place(op_id)
            piece = _Node("piece", units.short_op(op))
            end = _Node("place", place or "not tagged yet")
            for node in (origin, piece, end):
                nodes[node].append(op_id)
            links[_Link(source=origin, target=piece, place=place)].append(op_id)
            links[_Link(source=piece, target=end, place=place)].append(op_id)
    if not links:
        return None
    pieces = sum(node.column == "piece" for node in nodes)
    height = min(900, max(220, 60 + 26 * pieces))
    return style.figure([_sankey(nodes, links, Palette(index.record))], height)


def _most_decomposed(index: Index) -> list[DecompositionRow]:
    """The calls of the ATen ops that gave the most pieces."""
    rows = [row for row in decomposition_rows(index) if row.decision == "decomposed"]
    pieces = Counter(row.origin_op for row in rows for _ in row.op_ids)
    shown = {op for op, _ in pieces.most_common(_MOST_FLOWS)}
    return [row for row in rows if row.origin_op in shown]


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
            "color": [_faded(palette.colour(link.place)) for link in links],
            "customdata": [style.ids(ids) for ids in links.values()],
        },
    }


def _faded(colour: str) -> str:
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red}, {green}, {blue}, 0.35)"
