"""Graph passes, stored as one starting graph and the changes that each pass made to it."""

from dataclasses import dataclass
from typing import Literal

Cell = str | int | float | bool | None
PassStatus = Literal["ok", "failed", "interrupted", "between", "skipped"]
ConversionKind = Literal["layout", "prepack"]


@dataclass(frozen=True, slots=True)
class Line:
    """One node of a graph, as text. `key` is its name when first seen, and survives retracing.

    `ids` are the ops that it stands for; before the edge graph exists they are ATen calls.
    """

    key: str
    target: str
    args: str
    value: str
    meta: tuple[tuple[str, str], ...]
    ids: tuple[int, ...] = ()

    @property
    def is_op(self) -> bool:
        """Whether the node is an operator call, and not an input, an output or bookkeeping."""
        return self.target not in ("input", "attribute", "output", "getitem", "alloc")


@dataclass(frozen=True, slots=True)
class Removal:
    """A node that a pass removed.

    Attributes:
        heir: The key of its replacement, which its users read after the pass.
        absorbed: Whether the replacement does its work.
    """

    key: str
    heir: str | None = None
    absorbed: bool = False


@dataclass(frozen=True, slots=True)
class PassRun:
    """One run of a pass, and the changes that it made to the graph.

    The status `between` marks changes made by code that is not a pass, so that the history has no
    gap.
    """

    name: str
    status: PassStatus
    seconds: float
    added: tuple[tuple[int, Line], ...] = ()
    removed: tuple[Removal, ...] = ()
    changed: tuple[Line, ...] = ()
    order: tuple[str, ...] | None = None
    definition: str = ""

    @property
    def changes_graph(self) -> bool:
        """Whether the pass added, removed, changed or reordered any node."""
        return bool(self.added or self.removed or self.changed or self.order)


@dataclass(frozen=True)
class PassHistory:
    """One graph as it started, and the passes that were run on it.

    Graphs that start with equal ops, wired alike, share a `structure`.
    """

    stage: str
    method: str
    partition: str | None
    start: tuple[Line, ...]
    passes: tuple[PassRun, ...]
    structure: str = ""


@dataclass(frozen=True)
class PassInfo:
    """A pass's docstring, and where the pass is defined."""

    doc: str
    location: str


@dataclass(frozen=True)
class Sheet:
    """A table that a backend adds to the preprocess panel. `op_ids` has an entry for each row."""

    title: str
    note: str
    partition: str
    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]
    op_ids: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Conversion:
    """A copy that a backend inserted to change a tensor's layout, or to upload a constant."""

    partition: str
    kind: ConversionKind
    description: str
    bytes: int
    op_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class DelegateNode:
    """A node of a delegate's serialised graph, in order; kernel timings are joined to these."""

    partition: str
    kind: str
    op_ids: tuple[int, ...]
