"""The types of a page, which Python builds and the front end draws.

After changing one, run `python tests/make_page_ts.py`, which writes `frontend/page.ts` from this
module. Saved notebooks hold pages as JSON, so keep the keys. Structs that a page has by the
thousand are written as arrays, without field names.
"""

import gzip
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from explorer.record.etrun import encode_json

Ops = Sequence[int]
Cell = str | int | float | bool | None
Tone = Literal["good", "warning", "error", "plain"]
CellKind = Literal[
    "text", "path", "code", "backend", "status", "int", "number", "bytes", "ms", "percent"
]
_LARGE_BYTES = 20 * 2**20


class ColumnHeader(Struct, frozen=True, kw_only=True):
    """The heading of a table's column.

    Attributes:
        longest: The longest cell, which sets the column's width.
        facet: Whether the table offers a filter on the column's values, or else on its `tags`.
        key: Whether the column answers the table's question, and so must be in view.
        tags: For each row, the values that the filter matches, where one cell stands for several.
        exact: For each row, what a CSV file holds, where the cell is a rounded figure in words.
    """

    name: str
    kind: CellKind
    longest: Cell
    facet: bool
    key: bool
    tags: list[list[str]] | None
    exact: list[Cell] | None


class TableBlock(Struct, tag="table", frozen=True, kw_only=True):
    """A table whose rows can be sorted, filtered and selected.

    Attributes:
        ops: For each row, the ops that choosing it selects.
        keys: Choosing a row also shows that item of the `FollowBlock` with the same `keys`.
        items: For each row, which item that is, if not the row's own number.
        short: Whether the table is kept low, to leave room for other blocks in its tab.
    """

    title: str
    columns: list[ColumnHeader]
    rows: list[list[Cell]]
    ops: list[Ops]
    keys: str
    items: list[int | None] | None
    short: bool


class CodeBlock(Struct, tag="code", frozen=True, kw_only=True, omit_defaults=True):
    """A code listing. Lines are referred to by their position in `lines`.

    Attributes:
        ops: For each linked line, the ops that choosing it selects.
        numbers: Each line's number, or None for a heading. By default, lines count from 1.
        margin: How many of a line's ops run on each backend, or are not delegated.
        callers: The lines that only call the code that their ops come from.
        copy: Whether the listing has a Copy button.
    """

    title: str
    language: str
    lines: list[str]
    ops: Mapping[int, Ops]
    numbers: list[int | None] | None = None
    margin: dict[int, list[tuple[str, int]]] | None = None
    callers: list[int] | None = None
    copy: bool = False


class DiffRow(Struct, array_like=True, frozen=True, kw_only=True):
    """A line of a graph's diff. The sign `…` stands for unchanged lines that are left out."""

    sign: Literal["=", "+", "-", "~", "…"]
    text: str
    ops: Ops


class ChangedDiffRow(DiffRow, frozen=True, kw_only=True):
    """A line of a diff that a pass changed from `text` to `after`."""

    after: str


class PassCounts(Struct, array_like=True, frozen=True, kw_only=True):
    """How many nodes a pass added, removed and changed."""

    added: int
    removed: int
    changed: int


class PassError(Struct, frozen=True, kw_only=True):
    """The error of the graph in eager after a pass. `height` is from 0 to 1, on a log scale."""

    status: Literal["match", "wrong", "unchecked"]
    height: float
    label: str
    words: str


class Pass(Struct, frozen=True, kw_only=True):
    """One run of a pass. `definition` is its key in `PassesBlock.info`."""

    name: str
    status: str
    ms: float
    definition: str
    counts: PassCounts
    reordered: bool
    rows: list[DiffRow]
    error: PassError | None


class Member(Struct, frozen=True, kw_only=True):
    """A partition or a method: the graph before its first pass, and its passes."""

    name: str
    ops: Ops
    start: list[DiffRow]
    passes: list[Pass]


class PassGroup(Struct, frozen=True, kw_only=True):
    """Graphs with the same structure, which their passes changed in the same way."""

    label: str
    members: list[Member]


class PassDoc(Struct, array_like=True, frozen=True, kw_only=True):
    """A pass's docstring, as its first sentence and the rest, and where the pass is defined."""

    summary: str
    rest: str
    location: str


class PassesBlock(Struct, tag="passes", frozen=True, kw_only=True):
    """A stage's passes, with a diff for each."""

    groups: list[PassGroup]
    info: dict[str, PassDoc]


class StripRun(Struct, array_like=True, frozen=True, kw_only=True):
    """Consecutive ops that are in one partition, or are not delegated."""

    place: str | None
    name: str
    ops: Ops


class StripBlock(Struct, tag="strip", frozen=True, kw_only=True):
    """A bar of all the ops in order, coloured by backend."""

    title: str
    runs: list[StripRun]


class FollowItem(Struct, frozen=True, kw_only=True):
    """One kernel or layer of a `FollowBlock`: its ops, its time and the blocks that show it."""

    ops: Ops
    ms: float | None = None
    blocks: list["Block"]


class FollowBlock(Struct, tag="follow", frozen=True, kw_only=True):
    """A pane that follows the selection: it shows the kernel or layer of the selected ops.

    Attributes:
        keys: What an item is called, such as `kernel`.
        first, first_label: The item to show while nothing is selected, and what to call it.
        unrelated: The message for a selection that has no item.
    """

    keys: str
    first: int
    first_label: str
    unrelated: str
    items: list[FollowItem]


class FailureBlock(Struct, tag="failure", frozen=True, kw_only=True):
    """A stage's error message, with named facts such as the op and the line."""

    message: str
    facts: list[tuple[str, str]]
    ops: Ops


class NoteBlock(Struct, tag="note", frozen=True, kw_only=True):
    """A paragraph of text, coloured by its tone."""

    text: str
    tone: Tone


class PlotBlock(Struct, tag="plot", frozen=True, kw_only=True):
    """A plotly figure, given as its `data` and `layout`."""

    title: str
    figure: dict[str, Any]


class FoldedBlock(Struct, tag="folded", frozen=True, kw_only=True):
    """Blocks that stay hidden until the user opens their `summary`."""

    summary: str
    blocks: list["Block"]


class PanesBlock(Struct, tag="panes", frozen=True, kw_only=True):
    """Blocks laid out side by side, two to a row."""

    blocks: list["Block"]


class GraphGroup(Struct, array_like=True, frozen=True, kw_only=True):
    """Ops that fold into one box. `parent` is another group's position, or -1."""

    label: str
    note: str
    parent: int


class Folding(Struct, frozen=True, kw_only=True):
    """One way to nest the graph's ops in groups, such as by module.

    Attributes:
        parents: For each op, the position of its group, or -1.
        opened: The groups that are expanded at first.
    """

    name: str
    groups: list[GraphGroup]
    parents: list[int]
    opened: list[int]


class GraphBlock(Struct, tag="graph", frozen=True, kw_only=True):
    """The edge graph, which the front end draws from `Page.ops`."""

    foldings: list[Folding]


class ChoiceBlock(Struct, tag="choice", frozen=True, kw_only=True):
    """Several views, of which one is shown at a time."""

    label: str
    tabs: list["Tab"]


class ByStepBlock(Struct, tag="by_step", frozen=True, kw_only=True):
    """Blocks that hold times: a list for each of `Page.timed_steps`, of which one is shown."""

    blocks: list[list["Block"]]


Block = (
    TableBlock
    | CodeBlock
    | PassesBlock
    | StripBlock
    | FollowBlock
    | FailureBlock
    | NoteBlock
    | PlotBlock
    | FoldedBlock
    | PanesBlock
    | GraphBlock
    | ChoiceBlock
    | ByStepBlock
)


class Tab(Struct, frozen=True, kw_only=True):
    """A named list of blocks."""

    name: str
    blocks: list[Block]


class StageView(Struct, frozen=True, kw_only=True):
    """One stage's view: its status in the row of stages, and the tabs of its panel.

    Attributes:
        stage: The stage's name. None for the only view of a page that is not about one run.
        lead: The blocks above the tabs.
    """

    name: str
    stage: str | None = None
    status: str = "ok"
    seconds: float = 0
    detail: str = ""
    reached: bool = True
    lead: Sequence[Block] = ()
    tabs: Sequence[Tab] = ()


class Finding(Struct, frozen=True, kw_only=True):
    """A finding's card. `source` is the text of the line at `where`.

    Attributes:
        minor: Whether it is information about a cost of under 1%.
        item: The item of a `FollowBlock` that the message names, such as `layer:4`.
        step: The one of `Page.timed_steps` that the cost is of.
        code: The fix, as an argument and as a script.
    """

    severity: Literal["error", "warning", "info"]
    message: str
    advice: str
    evidence: str
    cost: str | None
    minor: bool
    source: str
    where: str | None
    ops: Ops
    item: str | None
    step: str | None
    fix: str | None
    code: list[CodeBlock]


class Stat(Struct, array_like=True, frozen=True, kw_only=True):
    """A tile with one headline figure. It leads to the stage and the tab that have its `table`."""

    label: str
    value: str
    note: str
    table: tuple[str, str] | None = None


class Claim(Struct, frozen=True, kw_only=True):
    """A claim's badge. `detail` gives the evidence, or why there is none."""

    name: str
    status: Literal["yes", "no", "unchecked"]
    detail: str


class Fact(Struct, frozen=True, kw_only=True):
    """A labelled line of the summary. A `stressed` one is something that the user must act on."""

    label: str
    text: str
    stressed: bool = False


class Summary(Struct, frozen=True, kw_only=True):
    """The top of the page: the verdict, the claims, the headline figures and the findings.

    Attributes:
        chosen: What the explorer chose for a model that was given by name.
        legend: A line under the tiles that explains a term in them.
        facts: The device, and what an app needs.
    """

    subtitle: str = ""
    chosen: str = ""
    tone: Tone
    verdict: str
    claims: Sequence[Claim] = ()
    gaps: Sequence[str] = ()
    stats: Sequence[Stat] = ()
    legend: str = ""
    facts: Sequence[Fact] = ()
    findings: Sequence[Finding] = ()


class StoryLine(Struct, array_like=True, frozen=True, kw_only=True):
    """One thing that a stage did with an op, as a line of the detail pane."""

    stage: str
    text: str


class CausedStoryLine(StoryLine, frozen=True, kw_only=True):
    """A line of the detail pane that links to another op, whose id is `cause`."""

    cause: int


class OpFrame(Struct, array_like=True, frozen=True, kw_only=True):
    """A frame of an op's stack. `file` is a position in `Page.files`."""

    file: int
    line: int


class Op(Struct, frozen=True, kw_only=True):
    """An op, for the detail pane and the graph. Its id is its position in `Page.ops`.

    `origin` names the ATen call that it came from. `times` has its time in each of
    `Page.timed_steps`, or else in the one call.
    """

    op: str
    origin: str
    call: str
    module: str
    frames: list[OpFrame]
    place: str | None
    partition: str | None
    inputs: Ops
    times: Sequence[float | None]
    story: Sequence[StoryLine]


class SourceFile(Struct, frozen=True, kw_only=True):
    """The recorded lines of one source file, by line number."""

    name: str
    path: str
    lines: dict[int, str]


class Page(Struct, frozen=True, kw_only=True, rename="camel"):
    """Everything that one widget or report shows.

    Attributes:
        steps: The view of each stage, in order.
        start: The name of the view that the page opens on.
        ops: Empty on a page that has no detail pane.
        compact: Whether the page is drawn small, to stand above another page.
        op_count: How many ops can be selected, whether or not the page holds them.
        earlier_ops: In a comparison, the ops that only run a has. Their ids follow `op_count`.
        findings: On a page with no summary, the findings that the detail pane offers.
        timed_steps: The kinds of step that were profiled apart, such as prefill and decode.
    """

    title: str
    summary: Summary | None = None
    steps: list[StageView]
    start: str
    colours: dict[str, str]
    ops: Sequence[Op] = ()
    op_count: int = 0
    earlier_ops: Sequence[Op] = ()
    findings: Sequence[Finding] = ()
    timed_steps: Sequence[str] = ()
    compact: bool = False
    files: Sequence[SourceFile] = ()
    footer: Sequence[Block] = ()


def packed(page: Page) -> bytes:
    """The page as gzipped JSON, the form in which a notebook and a report carry it."""
    document = encode_json(page)
    # Level 3 takes half the time of 5, and a tenth more room.
    return gzip.compress(document, compresslevel=3 if len(document) > _LARGE_BYTES else 5, mtime=0)
