"""Where the time or the bytes go, by module and down to the op, as a treemap."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from explorer.analysis import estimates, outline
from explorer.analysis.causes import rough_work
from explorer.analysis.index import Index
from explorer.plots import style
from explorer.plots.style import NEUTRAL, Palette, Spec
from explorer.record.graph import Op
from explorer.util import units

# Smaller cells could not be seen, even after zooming in twice.
_SMALLEST_SHARE = 0.001
_MOST_CELLS = 600
_FRAME, _NEARLY_ALL = "#4b5561", 0.9
# Op ids, which may be empty, and the amount that those ops share.
_Piece = tuple[tuple[int, ...], float]


@dataclass(slots=True)
class _Cell:
    label: str
    value: float = 0.0
    op_ids: list[int] = field(default_factory=list)
    by_place: dict[str | None, float] = field(default_factory=dict)
    inside: dict[object, "_Cell"] = field(default_factory=dict)


@dataclass(frozen=True)
class Measure:
    """A quantity that can be divided among the ops: time, bytes or cycles."""

    title: str
    whole: str
    pieces: Callable[[Index], list[_Piece]]
    written: Callable[[float], str]


def _time(index: Index) -> list[_Piece]:
    pieces: list[_Piece] = [(event.op_ids, event.ms) for event in index.finest_events]
    return _with_the_rest(pieces, index.total_ms) if pieces else []


def _file(index: Index) -> list[_Piece]:
    """The file's bytes, by the ops that read them. A delegate's code belongs to no op."""
    record = index.record
    if record.program is None:
        return []
    # AOTInductor keeps all of its weights in one blob.
    blob_sizes = {blob.bytes for each in record.codegen for blob in each.blobs}
    weights = (weight for each in record.codegen if each.blobs for weight in each.weights)
    readers = {each.name: each.op_ids for each in record.constants}
    pieces: list[_Piece] = [(readers.get(weight.source, ()), weight.bytes) for weight in weights]
    for part in record.program.parts:
        is_blob = part.section == "named data" and part.bytes in blob_sizes
        if not is_blob and part.section != "delegate blobs":
            pieces.append((part.op_ids, part.bytes))
    return _with_the_rest(pieces, sum(part.bytes for part in record.program.parts))


def _with_the_rest(pieces: list[_Piece], whole: float) -> list[_Piece]:
    return [*pieces, ((), whole - sum(amount for _, amount in pieces))]


def _tensors(index: Index) -> list[_Piece]:
    tensors = index.record.program.tensors if index.record.program else ()
    return [(() if each.op_id is None else (each.op_id,), each.bytes) for each in tensors]


def _cycles(index: Index) -> list[_Piece]:
    return [(each.op_ids, each.cycles) for each in estimates.grouped(index, "op")]


MEASURES = {
    "time": Measure("Time", "one call", _time, units.duration),
    "file": Measure("File", "the files", _file, units.size),
    "memory": Measure("Planned tensors", "all planned tensors", _tensors, units.size),
    "cycles": Measure("Cycles", "estimated cycles", _cycles, lambda count: f"{count:,.0f}"),
}


def breakdown_figure(index: Index, measure: Measure) -> Spec | None:
    """A treemap of this measure, by module and down to the op."""
    root = _tree(index, measure)
    if root.value <= 0:
        return None
    cells = _largest(root)
    places = {id(cell): str(at) for at, (cell, _) in enumerate(cells)}
    palette, frames = Palette(index.record), {id(parent) for _, parent in cells}
    solid = [_colour(palette, cell) for cell, _ in cells]
    amounts = [
        f"{measure.written(c.value)}, {units.percent(c.value / root.value)}" for c, _ in cells
    ]
    trace = {
        "type": "treemap",
        "ids": list(places.values()),
        "parents": [places[id(parent)] if parent else "" for _, parent in cells],
        "labels": [_label(cell, measure) for cell, _ in cells],
        # Rounding must not make the parts add up to more than their whole.
        "values": [_own_share(cell, places) for cell, _ in cells],
        "branchvalues": "remainder",
        "text": amounts,
        "textinfo": "label+text",
        "hovertext": [
            style.text(*cell.label.split("\n"), amount)
            for (cell, _), amount in zip(cells, amounts, strict=True)
        ],
        "hovertemplate": "%{hovertext}<extra></extra>",
        "outsidetextfont": {"color": "white"},
        "customdata": [style.ids(sorted(set(cell.op_ids))) for cell, _ in cells],
        "marker": {
            "colors": [
                _FRAME if id(cell) in frames else colour
                for (cell, _), colour in zip(cells, solid, strict=True)
            ],
            "line": {"width": 0.5, "color": NEUTRAL},
            "pad": {"t": 20, "l": 3, "r": 3, "b": 3},
        },
        # The page leaves out cells too small for its zoom, and fills their frames with these.
        "meta": {"solid": solid},
        "tiling": {"pad": 2},
        "maxdepth": 7,
    }
    margin = {"t": 24, "l": 0, "r": 0, "b": 0}
    return style.figure([trace], 500, margin=margin, uniformtext={"minsize": 10, "mode": "hide"})


def _label(cell: _Cell, measure: Measure) -> str:
    """A cell's label. A frame's includes its amount, since plotly gives a frame no other text."""
    if cell.inside:
        return style.text(f"{cell.label}  {measure.written(cell.value)}")
    return style.text(*cell.label.split("\n"))


def _own_share(cell: _Cell, drawn: dict[int, str]) -> float:
    return max(0.0, cell.value - sum(c.value for c in cell.inside.values() if id(c) in drawn))


def _tree(index: Index, measure: Measure) -> _Cell:
    """The nested cells. A shared amount, as of a fused kernel, goes with its heaviest op."""
    root, ops = _Cell(measure.whole), index.record.ops
    hosts = outline.quantise_hosts(index)
    for op_ids, amount in measure.pieces(index):
        if amount <= 0:
            continue
        own_ids = sorted({hosts.get(op_id, op_id) for op_id in op_ids})
        own = [ops[each] for each in own_ids]
        path = [root]
        for key, label in _steps(sorted(own, key=rough_work, reverse=True)):
            if key not in path[-1].inside:
                path[-1].inside[key] = _Cell(label)
            path.append(path[-1].inside[key])
        served = (*op_ids, *own_ids)
        place = index.place(min(served)) if served else None
        for cell in path:
            cell.value += amount
            cell.op_ids += served
            cell.by_place[place] = cell.by_place.get(place, 0) + amount
    for cell in root.inside.values():
        _join_wrappers(cell)
    return root


def _steps(ops: list[Op]) -> list[tuple[object, str]]:
    """The key and the label of each cell on the way to these ops."""
    if not ops:
        return [(None, "not tied to an op")]
    lead, *others = ops
    more = f"\n+ {units.short_op(others[0].op)}" if len(others) == 1 else f"\n+ {len(others)} more"
    label = units.short_op(lead.op) + (more if others else "")
    return [*_module_steps(lead.site.module), (tuple(op.id for op in ops), label)]


@functools.lru_cache(maxsize=4096)
def _module_steps(path: str) -> tuple[tuple[str, str], ...]:
    """The frames around a module's ops. A list of layers takes no frame of its own."""
    return tuple((name, name) for name in re.split(r"\.(?!\d)", path)) if path else ()


def _join_wrappers(cell: _Cell) -> None:
    """Merge each module that holds only one cell with that cell, to save a frame."""
    while len(cell.inside) == 1:
        ((key, only),) = cell.inside.items()
        cell.label += f".{only.label}" if isinstance(key, str) else f"\n{only.label}"
        cell.inside = only.inside
    for each in cell.inside.values():
        _join_wrappers(each)


def _largest(root: _Cell) -> list[tuple[_Cell, _Cell | None]]:
    """Each cell that is large enough to draw, with its parent."""
    found: list[tuple[_Cell, _Cell | None]] = [(root, None)]
    for cell, _ in found:
        found += (
            (c, cell) for c in cell.inside.values() if c.value >= _SMALLEST_SHARE * root.value
        )
    # A parent is at least as large as its children, and the sort is stable.
    return sorted(found, key=lambda pair: -pair[0].value)[:_MOST_CELLS]


def _colour(palette: Palette, cell: _Cell) -> str:
    """The colour of the backend that has nearly all of a cell's amount, if one does."""
    place, amount = max(cell.by_place.items(), key=lambda pair: pair[1])
    return palette.colour(place) if amount >= _NEARLY_ALL * cell.value else _FRAME
