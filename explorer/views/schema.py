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
    """The head of a column.

    Attributes:
        longest: It sets the width.
        facet: It offers a filter on its values; or on its `tags`, of which a row may have several.
        key: It answers the table's question, so it must be in view.
    """

    name: str
    kind: CellKind
    longest: Cell
    facet: bool
    key: bool
    tags: list[list[str]] | None


class TableBlock(Struct, tag="table", frozen=True, kw_only=True):
    """A table.

    Attributes:
        ops: For each row, the ops that choosing it selects.
        keys: Choosing a row also shows that item of the `FollowBlock` with the same `keys`.
        items: For each row, which item that is, if not the row's own number.
        short: It leaves room for other blocks in its tab.
    """

    title: str
    columns: list[ColumnHeader]
    rows: list[list[Cell]]
    ops: list[Ops]
    keys: str
    items: list[int | None] | None
    short: bool


class CodeBlock(Struct, tag="code", frozen=True, kw_only=True, omit_defaults=True):
    """A listing. Lines are referred to by their position in `lines`.

    Attributes:
        numbers: Each line's number, or None for a heading. Without it, lines count from 1.
        margin: How many of a line's ops run on each backend.
        callers: The lines that only call the code that their ops come from.
        copy: It has a button that copies it.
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
    sign: Literal["=", "+", "-", "~", "…"]
    text: str
    ops: Ops


class ChangedDiffRow(DiffRow, frozen=True, kw_only=True):
    after: str


class PassCounts(Struct, array_like=True, frozen=True, kw_only=True):
    added: int
    removed: int
    changed: int


class PassError(Struct, frozen=True, kw_only=True):
    """The results in eager after a pass. `height` is the error's, from 0 to 1 on a log scale."""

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
    """A partition or a method, with the graph that went into its passes."""

    name: str
    ops: Ops
    start: list[DiffRow]
    passes: list[Pass]


class PassGroup(Struct, frozen=True, kw_only=True):
    """Graphs that are alike, and that their passes changed alike."""

    label: str
    members: list[Member]


class PassDoc(Struct, array_like=True, frozen=True, kw_only=True):
    summary: str
    rest: str
    location: str


class PassesBlock(Struct, tag="passes", frozen=True, kw_only=True):
    groups: list[PassGroup]
    info: dict[str, PassDoc]


class StripRun(Struct, array_like=True, frozen=True, kw_only=True):
    """Consecutive ops in one partition, or on the CPU."""

    place: str | None
    name: str
    ops: Ops


class StripBlock(Struct, tag="strip", frozen=True, kw_only=True):
    title: str
    runs: list[StripRun]


class FollowItem(Struct, frozen=True, kw_only=True):
    ops: Ops
    ms: float | None = None
    blocks: list["Block"]


class FollowBlock(Struct, tag="follow", frozen=True, kw_only=True):
    """Shows the one item that the selection is about.

    Attributes:
        keys: What an item is called.
        first, first_label: The item to show while nothing is selected, and what to call it.
        unrelated: What to say of a selection that has no item.
    """

    keys: str
    first: int
    first_label: str
    unrelated: str
    items: list[FollowItem]


class FailureBlock(Struct, tag="failure", frozen=True, kw_only=True):
    message: str
    facts: list[tuple[str, str]]
    ops: Ops


class NoteBlock(Struct, tag="note", frozen=True, kw_only=True):
    text: str
    tone: Tone


class PlotBlock(Struct, tag="plot", frozen=True, kw_only=True):
    title: str
    figure: dict[str, Any]


class FoldedBlock(Struct, tag="folded", frozen=True, kw_only=True):
    summary: str
    blocks: list["Block"]


class PanesBlock(Struct, tag="panes", frozen=True, kw_only=True):
    blocks: list["Block"]


class GraphGroup(Struct, array_like=True, frozen=True, kw_only=True):
    """Ops that fold into one box. `parent` is another group's position, or -1."""

    label: str
    note: str
    parent: int


class Folding(Struct, frozen=True, kw_only=True):
    """One way to nest the ops. `parents` has each op's group, and `opened` those open at first."""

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
)


class Tab(Struct, frozen=True, kw_only=True):
    name: str
    blocks: list[Block]


class StageView(Struct, frozen=True, kw_only=True):
    """A panel of the page.

    Attributes:
        stage: The stage that it shows. None on a page that is not about one run.
        lead: What stands above its tabs.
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
    """A finding's card. `source` is the text of the line at `where`, and `code` has the fix."""

    severity: Literal["error", "warning", "info"]
    message: str
    advice: str
    evidence: str
    cost: str | None
    source: str
    where: str | None
    ops: Ops
    fix: str | None
    code: CodeBlock | None


class Stat(Struct, array_like=True, frozen=True, kw_only=True):
    label: str
    value: str
    note: str


class Claim(Struct, frozen=True, kw_only=True):
    name: str
    status: Literal["yes", "no", "unchecked"]
    detail: str


class Summary(Struct, frozen=True, kw_only=True):
    """The top of the page."""

    subtitle: str = ""
    chosen: str = ""
    tone: Tone
    verdict: str
    claims: Sequence[Claim] = ()
    gaps: Sequence[str] = ()
    stats: Sequence[Stat] = ()
    findings: Sequence[Finding] = ()


class StoryLine(Struct, array_like=True, frozen=True, kw_only=True):
    """Something that a stage did with an op."""

    stage: str
    text: str


class CausedStoryLine(StoryLine, frozen=True, kw_only=True):
    """A line that points to another op, whose id is `cause`."""

    cause: int


class OpFrame(Struct, array_like=True, frozen=True, kw_only=True):
    """A frame of an op's stack. `file` is a position in `Page.files`."""

    file: int
    line: int


class Op(Struct, frozen=True, kw_only=True):
    """An op, for the detail pane and the graph. Its id is its position in `Page.ops`."""

    op: str
    call: str
    module: str
    frames: list[OpFrame]
    place: str | None
    partition: str | None
    inputs: Ops
    ms: float | None
    story: Sequence[StoryLine]


class SourceFile(Struct, frozen=True, kw_only=True):
    name: str
    path: str
    lines: dict[int, str]


class Page(Struct, frozen=True, kw_only=True, rename="camel"):
    """Everything that one widget or report shows.

    Attributes:
        start: The name of the step that it opens on.
        ops: Empty on a page that has no detail pane.
        compact: It stands above another page, and takes little room.
        op_count: How many ops can be selected, whether or not the page holds them.
    """

    title: str
    summary: Summary | None = None
    steps: list[StageView]
    start: str
    colours: dict[str, str]
    ops: Sequence[Op] = ()
    op_count: int = 0
    compact: bool = False
    files: Sequence[SourceFile] = ()
    footer: Sequence[Block] = ()


def packed(page: Page) -> bytes:
    """The page as gzipped JSON, which is how both hosts carry it."""
    document = encode_json(page)
    # Level 3 takes half the time of 5, and a tenth more room.
    return gzip.compress(document, compresslevel=3 if len(document) > _LARGE_BYTES else 5, mtime=0)
