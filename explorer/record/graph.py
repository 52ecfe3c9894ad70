"""The model as ExecuTorch sees it: inputs, ATen calls, edge ops, and where each op was sent."""

import re
from dataclasses import dataclass
from typing import Literal

ReasonKind = Literal["reported", "derived", "unknown"]
# What a refusal is about, so that analysis need not parse a partitioner's wording.
Obstacle = Literal["no_support", "weight", "dtype", "argument", "limit", "option", "group", "other"]
Decision = Literal["kept", "core", "decomposed", "unchanged", "removed"]
Shape = tuple[int | str, ...]
_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input")


@dataclass(frozen=True)
class Axis:
    """A dynamic axis. `bound` is what memory is planned for, and the most the runtime accepts."""

    index: int
    symbol: str
    example: int | None
    lower: int | None
    declared_upper: int | None
    bound: int | None


@dataclass(frozen=True)
class Input:
    method: str
    position: int
    name: str
    shape: Shape | None
    dtype: str
    dim_order: tuple[int, ...] | None = None
    axes: tuple[Axis, ...] = ()


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Site:
    """Where a call came from. `frames` run from the outermost to the innermost outside torch."""

    module: str = ""
    module_type: str = ""
    frames: tuple[Frame, ...] = ()

    @property
    def file(self) -> str | None:
        return self.frames[-1].file if self.frames else None

    @property
    def line(self) -> int | None:
        return self.frames[-1].line if self.frames else None

    def describe(self) -> str:
        """`model.py:42`, or the module where there is no line."""
        if self.file:
            return f"{short_path(self.file)}:{self.line}"
        kind = f" ({self.module_type})" if self.module_type else ""
        return f"module {self.module}{kind}" if self.module else f"the top module{kind}"


def short_path(file: str) -> str:
    if _NOTEBOOK_CELL.search(file):
        return "cell"
    return file.replace("\\", "/").rsplit("/", 1)[-1]


@dataclass(frozen=True)
class AtenCall:
    id: int
    method: str
    op: str
    site: Site
    out_shape: Shape | None
    out_dtype: str | None
    core: bool = False
    decomposable: bool = False
    training: bool = False
    kept_by: tuple[str, ...] = ()
    not_kept_because: str | None = None


@dataclass(frozen=True)
class Op:
    """An operator call in the edge graph. `id` is its position in `Record.ops`."""

    id: int
    method: str
    name: str
    op: str
    origin: int | None
    site: Site
    call: str
    inputs: tuple[int, ...]
    out_shape: Shape | None
    out_dtype: str | None
    out_bytes: int = 0
    in_bytes: int = 0
    flops: int = 0
    constant: bool = False
    moves_data: bool = False
    branch: str | None = None
    parent: int | None = None
    # The call's arguments at the example's sizes, as JSON: see `capture/arguments.py`.
    arguments: str = ""


@dataclass(frozen=True)
class Refusal:
    """`words` are the partitioner's own; `detail` is what the explorer established."""

    op_id: int
    partitioner: str
    kind: ReasonKind
    obstacle: Obstacle = "other"
    words: str = ""
    detail: str = ""
    cause_op_id: int | None = None

    @property
    def reason(self) -> str:
        quoted = f"“{self.words}”" if self.words else ""
        return ": ".join(part for part in (quoted, self.detail) if part)


@dataclass(frozen=True)
class Partition:
    id: str
    method: str
    backend: str
    backend_class: str
    tag: str
    op_ids: tuple[int, ...]
    input_bytes: int
    output_bytes: int
    constant_bytes: int


@dataclass(frozen=True)
class Constant:
    """A parameter, buffer or constant tensor, and the partition that was given it."""

    method: str
    name: str
    kind: str
    bytes: int
    op_ids: tuple[int, ...]
    partition: str | None = None
    all_zero: bool | None = None
