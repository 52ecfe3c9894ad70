"""A page's summary as plain text and as script-free HTML, for a terminal, GitHub and nbconvert."""

import html
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from explorer.util import units
from explorer.views.schema import Cell, Finding, Page, StageView, Summary, TableBlock

_MOST_FINDINGS, _MOST_GAPS, _MOST_ROWS = 5, 5, 12
_WRITERS: dict[str, Callable[[float], str]] = {
    "ms": units.duration,
    "bytes": units.size,
    "percent": units.percent,
    "number": units.number,
}


def as_text(page: Page) -> str:
    """The verdict, the stages' statuses, the claims and the first findings."""
    summary = page.summary
    assert summary is not None
    title = f"{page.title} ({summary.subtitle})" if summary.subtitle else page.title
    lines = [f"{title}: {summary.verdict}"]
    if summary.chosen:
        lines.append(f"chosen: {summary.chosen}")
    for view in _stages(page):
        lines.append(f"  {view.name:<11}{view.status:<12}{_duration(view):>8}  {view.detail}")
    if _stages(page) and summary.stats:
        lines.append(_stats_line(summary))
    lines += claim_lines(summary)
    lines += fact_lines(summary)
    lines += _finding_lines(summary)
    return "\n".join(map(printable, lines))


def printable(line: str) -> str:
    """The line with no control characters, so that a name in it cannot drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in line)


def as_html(page: Page) -> str:
    """The summary, then the stages' statuses or else the head of the first table."""
    subtitle = page.summary.subtitle if page.summary else ""
    parts = [f"<p><b>{_escaped(page.title)}</b> {_escaped(subtitle)}</p>"]
    if page.summary:
        parts += _summary_html(page.summary)
    parts.append(f"<table>{''.join(map(_row_html, rows(page)))}</table>")
    return f"<div>{''.join(parts)}</div>"


def _stages(page: Page) -> list[StageView]:
    return [view for view in page.steps if view.stage]


def _duration(view: StageView) -> str:
    return units.duration(view.seconds * 1000) if view.status == "ok" and view.seconds else ""


def _stats_line(summary: Summary) -> str:
    line = "; ".join(f"{stat.label}: {stat.value} ({stat.note})" for stat in summary.stats)
    return f"{line}. {summary.legend}" if summary.legend else line


def claim_lines(summary: Summary) -> Iterator[str]:
    """One line of claims, then lines for why any was not checked, and for the gaps."""
    if summary.claims:
        yield "claims: " + ", ".join(f"{each.name} {each.status}" for each in summary.claims)
    unchecked: dict[str, list[str]] = defaultdict(list)
    for claim in summary.claims:
        if claim.status == "unchecked":
            unchecked[claim.detail].append(claim.name)
    for why, names in unchecked.items():
        yield f"not checked ({', '.join(names)}): {why}"
    yield from (f"gap in {gap}" for gap in summary.gaps[:_MOST_GAPS])
    if len(summary.gaps) > _MOST_GAPS:
        yield f"and {units.count(len(summary.gaps) - _MOST_GAPS, 'more gap')}"


def fact_lines(summary: Summary) -> list[str]:
    """A line for the device, and lines for what an app needs."""
    return [f"{each.label[0].lower()}{each.label[1:]}: {each.text}" for each in summary.facts]


def first_findings(summary: Summary) -> tuple[list[Finding], str]:
    """The findings to write out, and a sentence that counts any others."""
    shown = [each for each in summary.findings if not each.minor][:_MOST_FINDINGS]
    if not (rest := len(summary.findings) - len(shown)):
        return shown, ""
    are_minor = rest == sum(each.minor for each in summary.findings)
    count = units.count(rest, "more finding" if shown else "finding")
    return shown, f"The report has {count}{', with a cost under 1%' * are_minor}."


def finding_words(finding: Finding) -> str:
    """A finding's message, line, cost and advice."""
    words = [finding.message]
    if finding.where and finding.where not in finding.message:
        words.append(f"At {finding.where}.")
    if finding.cost:
        words.append(f"Cost: {finding.cost}.")
    return " ".join((*words, finding.advice)).rstrip()


def _finding_lines(summary: Summary) -> Iterator[str]:
    shown, rest = first_findings(summary)
    for each in shown:
        yield f"{each.severity}: {finding_words(each)}{f' Fix: {each.fix}' if each.fix else ''}"
    if rest:
        yield rest


def _summary_html(summary: Summary) -> Iterator[str]:
    yield f"<p><b>{_escaped(summary.verdict)}</b> {_escaped(_stats_line(summary))}</p>"
    if summary.chosen:
        yield f"<p>{_escaped(summary.chosen)}</p>"
    if lines := [*claim_lines(summary), *fact_lines(summary)]:
        yield f"<p>{'<br>'.join(map(_escaped, lines))}</p>"
    yield from (f"<p>{_escaped(line)}</p>" for line in _finding_lines(summary))


def rows(page: Page) -> list[Sequence[Cell]]:
    """The rows of a static summary's table: the stages' statuses, or else the first table's top."""
    if stages := _stages(page):
        return [(view.name, view.status, _duration(view), view.detail) for view in stages]
    for block in (block for view in page.steps for tab in view.tabs for block in tab.blocks):
        if isinstance(block, TableBlock):
            return [
                [column.name for column in block.columns],
                *(_written(block, row) for row in block.rows[:_MOST_ROWS]),
            ]
    return []


def _written(block: TableBlock, row: list[Cell]) -> list[Cell]:
    return [
        _WRITERS.get(column.kind, str)(cell) if isinstance(cell, int | float) else cell
        for column, cell in zip(block.columns, row, strict=True)
    ]


def _row_html(row: Sequence[Cell]) -> str:
    cells = "".join(f'<td style="text-align:left">{_escaped(cell)}</td>' for cell in row)
    return f"<tr>{cells}</tr>"


def _escaped(value: Cell) -> str:
    # MathJax would read two dollar signs in a notebook's output as a formula.
    return html.escape("" if value is None else str(value)).replace("$", "<span>$</span>")
