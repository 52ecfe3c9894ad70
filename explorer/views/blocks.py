"""Builds tabs and the small blocks. One that would be empty is None, and is left out."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from explorer.plots.style import Spec
from explorer.views.schema import (
    Block,
    ChoiceBlock,
    CodeBlock,
    FoldedBlock,
    NoteBlock,
    Ops,
    PlotBlock,
    Tab,
    Tone,
)

_Item = TypeVar("_Item")


def present(items: Iterable[_Item | None]) -> list[_Item]:
    return [item for item in items if item is not None]


def tab(name: str, *blocks: Block | None) -> Tab | None:
    """A tab of these blocks. It needs more than notes to be worth showing."""
    kept: list[Block] = present(blocks)
    if all(isinstance(block, NoteBlock) for block in kept):
        return None
    return Tab(name=name, blocks=kept)


def note(text: str, tone: Tone = "plain") -> NoteBlock | None:
    return NoteBlock(text=text, tone=tone) if text else None


def plot(figure: Spec | None, title: str = "") -> PlotBlock | None:
    return PlotBlock(title=title, figure=figure) if figure else None


def folded(summary: str, *blocks: Block | None) -> FoldedBlock | None:
    kept: list[Block] = present(blocks)
    return FoldedBlock(summary=summary, blocks=kept) if kept else None


def choice(label: str, *tabs: Tab | None) -> ChoiceBlock | None:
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
    """A listing. `ops` maps a line's position to the ops that it stands for."""
    if not text:
        return None
    lines = text.split("\n")
    return CodeBlock(title=title, language=language, lines=lines, ops=ops or {}, copy=copy)
