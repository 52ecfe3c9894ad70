"""Builders for the parts of a page: tables, tabs, small blocks and colours.

A builder with nothing to show returns None, which the builder around it leaves out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Generic, TypeVar

from explorer.analysis.index import Index
from explorer.plots.style import BUILT_IN, Palette, Spec
from explorer.record.run import Record
from explorer.views.schema import (
    Block,
    ByStepBlock,
    Cell,
    CellKind,
    ChoiceBlock,
    CodeBlock,
    ColumnHeader,
    FoldedBlock,
    NoteBlock,
    Ops,
    Page,
    PlotBlock,
    StageView,
    Summary,
    Tab,
    TableBlock,
    Tone,
)

_Item = TypeVar("_Item")
Row = TypeVar("Row")
_FACETS = ("backend", "status")
_MOST_FACET_VALUES = 12
# No column is made wider than this many characters need.
_LONGEST_SAMPLE = 120
_NOT_IN_THIS_STEP = NoteBlock(text="This step has nothing to show here.", tone="plain")


@dataclass(frozen=True)
class Column(Generic[Row]):
    """A column of a page's table.

    Attributes:
        kind: How the front end formats, aligns and filters its cells.
        read: Gives a row's cell.
        shown: False leaves the column out. A column of empty cells is left out too.
        key: Whether the column answers the table's question, and so must be in view. A time
            always does. Put such columns near the front.
        tags: Gives the values that a row is filtered by, where one cell stands for several.
        exact: Gives a row's cell for a CSV file, where `read` writes a rounded figure as text.
    """

    heading: str
    kind: CellKind
    read: Callable[[Row], Cell]
    _: KW_ONLY
    shown: bool = True
    key: bool = False
    tags: Callable[[Row], list[str]] | None = None
    exact: Callable[[Row], Cell] | None = None


@dataclass(frozen=True)
class NamedValue:
    """A row of a table that only lists names and their values."""

    name: str
    value: str


def present(items: Iterable[_Item | None]) -> list[_Item]:
    """The items that are not None."""
    return [item for item in items if item is not None]


def tab(name: str, *blocks: Block | None) -> Tab | None:
    """A tab of these blocks, or None if they are only notes."""
    kept: list[Block] = present(blocks)
    if all(isinstance(block, NoteBlock) for block in kept):
        return None
    return Tab(name=name, blocks=kept)


def in_each_step(index: Index, build: Callable[[Index], Iterable[Tab | None]]) -> list[Tab | None]:
    """The tabs that `build` makes, with the times of whichever step the user has chosen."""
    return merged_steps([build(own) for own in index.by_label.values() or [index]])


def merged_steps(built: Sequence[Iterable[Tab | None]]) -> list[Tab | None]:
    """One tab for each name among these tabs, which were built once for each timed step."""
    steps = [{each.name: each.blocks for each in tabs if each} for tabs in built]
    merged: list[Tab | None] = []
    for name in dict.fromkeys(name for step in steps for name in step):
        blocks = [step.get(name, [_NOT_IN_THIS_STEP]) for step in steps]
        differs = any(each != blocks[0] for each in blocks[1:])
        merged.append(Tab(name=name, blocks=[ByStepBlock(blocks=blocks)] if differs else blocks[0]))
    return merged


def note(text: str, tone: Tone = "plain") -> NoteBlock | None:
    """A paragraph, or None if the text is empty."""
    return NoteBlock(text=text, tone=tone) if text else None


def plot(figure: Spec | None, title: str = "") -> PlotBlock | None:
    """A plot, or None if there is no figure."""
    return PlotBlock(title=title, figure=figure) if figure else None


def folded(summary: str, *blocks: Block | None) -> FoldedBlock | None:
    """A collapsed section that holds these blocks, or None if there are none."""
    kept: list[Block] = present(blocks)
    return FoldedBlock(summary=summary, blocks=kept) if kept else None


def choice(label: str, *tabs: Tab | None) -> ChoiceBlock | None:
    """A switch between these tabs inside a tab, or None if there are none."""
    kept: list[Tab] = present(tabs)
    return ChoiceBlock(label=label, tabs=kept) if kept else None


def code(
    text: str,
    language: str,
    *,
    title: str = "",
    ops: Mapping[int, Ops] | None = None,
    copy: bool = False,
) -> CodeBlock | None:
    """A listing, or None if the text is empty. `ops` maps a line's position to its ops."""
    if not text:
        return None
    lines = text.split("\n")
    return CodeBlock(title=title, language=language, lines=lines, ops=ops or {}, copy=copy)


def table(
    rows: Iterable[Row],
    columns: Sequence[Column[Row]],
    *,
    ops: Callable[[Row], Ops] | None = None,
    title: str = "",
    keys: str = "",
    item: Callable[[Row], int | None] | None = None,
    short: bool = False,
) -> TableBlock | None:
    """A table, or None if there are no rows.

    `ops` gives the ops that choosing a row selects. `TableBlock` explains the other arguments.
    """
    listed = list(rows)
    if not listed:
        return None
    headers, kept = [], []
    for column in (each for each in columns if each.shown):
        cells = list(map(column.read, listed))
        if header := _header(column, cells, listed):
            headers.append(header)
            kept.append(cells)
    return TableBlock(
        title=title,
        columns=headers,
        rows=list(map(list, zip(*kept, strict=True))) or [[] for _ in listed],
        ops=list(map(ops, listed)) if ops else [()] * len(listed),
        keys=keys,
        items=[item(row) for row in listed] if item else None,
        short=short,
    )


def _header(column: Column[Row], cells: list[Cell], rows: list[Row]) -> ColumnHeader | None:
    values = [cell for cell in dict.fromkeys(cells) if cell not in (None, "")]
    if not values:
        return None
    lengths = list(map(len, map(str, values)))
    longest = values[lengths.index(max(lengths))]
    return ColumnHeader(
        name=column.heading,
        kind=column.kind,
        longest=longest[:_LONGEST_SAMPLE] if isinstance(longest, str) else longest,
        facet=bool(column.tags) or (column.kind in _FACETS and len(values) <= _MOST_FACET_VALUES),
        key=column.key or column.kind == "ms",
        tags=list(map(column.tags, rows)) if column.tags else None,
        exact=list(map(column.exact, rows)) if column.exact else None,
    )


def named_values(pairs: Iterable[tuple[str, str]]) -> list[NamedValue]:
    """The rows of a table of names and values."""
    return [NamedValue(name, value) for name, value in pairs]


def page_colours(palette: Palette, backends: Iterable[str] = ()) -> dict[str, str]:
    """The colours of these backends, and of the labels that any page may use."""
    return {name: palette.colour(name) for name in sorted({*BUILT_IN, *backends})}


def backend_names(record: Record) -> set[str]:
    """Every name that a run's backends go by."""
    in_partitions = (partition.backend for partition in record.partitions)
    return {record.contender, *record.backends, *in_partitions}


def tabbed_page(
    *, title: str, name: str, summary: Summary, tabs: Iterable[Tab | None], colours: dict[str, str]
) -> Page:
    """A page with one set of tabs, for a result that has no stages."""
    view = StageView(name=name, tabs=present(tabs))
    return Page(title=title, summary=summary, steps=[view], start=name, colours=colours)
