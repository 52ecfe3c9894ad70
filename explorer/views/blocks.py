"""The pieces that a panel is made of. A block that would be empty is None."""

from collections.abc import Iterable, Sequence
from typing import Any

from explorer.record.graph import Site, short_path

Block = dict[str, Any]
Ops = Sequence[int]
Row = tuple[Sequence[Any], Ops]
_MOST_FACET_VALUES = 12


def present(blocks: Iterable[Block | None]) -> list[Block]:
    return [block for block in blocks if block]


def tab(name: str, *blocks: Block | None) -> Block | None:
    """A tab needs more than notes to be worth showing."""
    kept = present(blocks)
    return (
        {"name": name, "blocks": kept} if any(block["type"] != "note" for block in kept) else None
    )


def note(text: str | None, tone: str = "plain") -> Block | None:
    return {"type": "note", "text": text, "tone": tone} if text else None


def plot(figure: Block | None, title: str = "") -> Block | None:
    return figure and {"type": "plot", "figure": figure, "title": title}


def folded(summary: str, *blocks: Block | None) -> Block | None:
    return (
        {"type": "folded", "summary": summary, "blocks": kept}
        if (kept := present(blocks))
        else None
    )


def table(
    columns: str, rows: Iterable[Row], title: str = "", *, keys: str = "", short: bool = False
) -> Block | None:
    """`columns` reads `name:kind, name`. A column with nothing in it is left out.

    The kinds are those of `Column` in `frontend/page.ts`. With `keys`, choosing a row
    also tells a `follow` block which of its items to show.
    """
    listed = list(rows)
    if not listed:
        return None
    described, kept = [], []
    for at, column in enumerate(columns.split(", ")):
        name, _, kind = column.partition(":")
        values = {row[at] for row, _ in listed} - {None, ""}
        if values:
            kept.append(at)
            longest = max(values, key=lambda value: len(str(value)))
            facet = kind in ("backend", "status") and len(values) <= _MOST_FACET_VALUES
            described.append(
                {
                    "name": name,
                    "kind": kind or "text",
                    "longest": longest[:120] if isinstance(longest, str) else longest,
                    "facet": facet,
                }
            )
    return {
        "type": "table",
        "title": title,
        "columns": described,
        "rows": [[row[at] for at in kept] for row, _ in listed],
        "ops": [ops for _, ops in listed],
        "keys": keys,
        "short": short,
    }


def code(
    text: str, language: str, title: str = "", ops: dict[int, Ops] | None = None, **rest: Any
) -> Block | None:
    """`ops` maps a line's index to its ops."""
    return (
        {
            "type": "code",
            "title": title,
            "language": language,
            "lines": text.split("\n"),
            "ops": ops or {},
            **rest,
        }
        if text
        else None
    )


def where(site: Site) -> str | None:
    return f"{short_path(site.file)}:{site.line}" if site.file else None


def place(site: Site) -> str:
    """The line, or the module where there is none."""
    return where(site) or (f"module {site.module}" if site.module else "top module")


def yes_no(value: bool | None) -> str | None:
    return None if value is None else "yes" if value else "no"


def op_label(op: str) -> str:
    return op.removeprefix("aten.").removesuffix(".default")
