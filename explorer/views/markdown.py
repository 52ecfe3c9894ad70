"""A page's summary as Markdown, for a pull request or a CI job's summary."""

import re
from collections.abc import Iterable, Iterator, Sequence

from explorer.views import static
from explorer.views.schema import Cell, Finding, NoteBlock, Page

# Our own code spans; and words that Markdown, or GitHub after it, would make something of.
_CODE_OR_ACTIVE = re.compile(
    r"(?<![^\s(])`([^`]+)`(?![^\s,.;:)])"
    r"|\S*(?:[`*_~\\<>\[\]|&@#$]|://|www\.|:[\w+-]+:)(?:\S|(?<=\d,) (?=\d))*",
    re.IGNORECASE,
)


def as_markdown(page: Page) -> str:
    """The verdict, figures, claims and first findings; with no stages, the first table too."""
    summary = page.summary
    assert summary is not None
    blocks = [
        f"### {text(page.title)} ({text(summary.subtitle)})",
        f"**Verdict:** {text(summary.verdict)}",
    ]
    if summary.chosen:
        blocks.append(f"**Set-up:** {text(summary.chosen)}")
    if stats := summary.stats:
        values = [f"{each.value} ({each.note})" if each.note else each.value for each in stats]
        blocks.append(table([[each.label for each in stats], values]))
    blocks.append(text(summary.legend))
    blocks.append(_list(map(text, (*static.claim_lines(summary), *static.fact_lines(summary)))))
    if not any(view.stage for view in page.steps):
        blocks += (*_notes(page), table(static.rows(page)))
    shown, rest = static.first_findings(summary)
    blocks += ("\n".join(f"{at}. {_finding(each)}" for at, each in enumerate(shown, 1)), rest)
    return "\n\n".join(filter(None, blocks)) + "\n"


def text(words: str) -> str:
    """Text that is safe in a line of Markdown: possible markup, links and mentions become code."""
    return _CODE_OR_ACTIVE.sub(lambda found: _span(found[1] or found[0]), static.printable(words))


def table(rows: Sequence[Sequence[Cell]]) -> str:
    """A Markdown table, with the first row as its heading."""
    if not rows:
        return ""
    cells = [[_cell(each) for each in row] for row in rows]
    return "\n".join(
        f"| {' | '.join(row)} |" for row in (cells[0], ["---"] * len(cells[0]), *cells[1:])
    )


def listing(code: str, language: str) -> str:
    """A fenced code block, which no backticks in the code can close."""
    fence = "``" + _ticks_beyond(code)
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def _cell(value: Cell) -> str:
    return "" if value is None else text(str(value)).replace("|", "\\|")


def _span(code: str) -> str:
    ticks = _ticks_beyond(code)
    space = " " if "`" in code else ""
    return f"{ticks}{space}{code}{space}{ticks}"


def _ticks_beyond(code: str) -> str:
    return "`" + max(re.findall("`+", code), key=len, default="")


def _list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _notes(page: Page) -> Iterator[str]:
    blocks = (block for view in page.steps for tab in view.tabs[:1] for block in tab.blocks)
    return (text(block.text) for block in blocks if isinstance(block, NoteBlock))


def _finding(finding: Finding) -> str:
    fix = f" Fix: {_span(static.printable(finding.fix))}" if finding.fix else ""
    return f"**{finding.severity}:** {text(static.finding_words(finding))}{fix}"
