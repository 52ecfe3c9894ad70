"""A page's summary as plain text and as script-free HTML, for a terminal, GitHub and nbconvert."""

import html

from explorer.record import units
from explorer.views.blocks import Block

_MOST_FINDINGS, _MOST_ROWS = 5, 12


def _escaped(value: object) -> str:
    # MathJax would read two dollar signs in a notebook's output as a formula.
    return html.escape("" if value is None else str(value)).replace("$", "<span>$</span>")


def _stage_rows(page: Block) -> list[tuple[str, ...]]:
    return [
        (
            step["name"],
            step["status"],
            units.duration(step["seconds"] * 1000)
            if step["status"] == "ok" and step["seconds"]
            else "",
            step["detail"],
        )
        for step in page["steps"]
        if "stage" in step
    ]


def _finding(finding: Block) -> str:
    cost = f" Cost: {finding['cost']}." if finding["cost"] else ""
    cure = f" Fix: {finding['fix']}" if finding["fix"] else f" {finding['advice']}"
    return f"{finding['severity']}: {finding['message']}{cost}{cure}".rstrip()


def as_text(page: Block) -> str:
    summary = page["summary"]
    lines = [f"{page['title']} ({summary['subtitle']}): {summary['verdict']}"]
    lines += (
        f"  {name:<11}{status:<12}{time:>8}  {detail}"
        for name, status, time, detail in _stage_rows(page)
    )
    lines += map(_finding, summary["findings"][:_MOST_FINDINGS])
    return "\n".join(map(printable, lines))


def printable(line: str) -> str:
    """Names from a model or a saved run must not be able to drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in line)


def as_html(page: Block) -> str:
    summary, rows = page["summary"], _stage_rows(page)
    parts = [f"<p><b>{_escaped(page['title'])}</b> {_escaped(summary and summary['subtitle'])}</p>"]
    if summary:
        stats = "; ".join(f"{label}: {value} ({note})" for label, value, note in summary["stats"])
        parts.append(f"<p><b>{_escaped(summary['verdict'])}</b> {_escaped(stats)}</p>")
        parts += (
            f"<p>{_escaped(_finding(each))}</p>" for each in summary["findings"][:_MOST_FINDINGS]
        )
    tables = (
        b
        for step in page["steps"]
        for tab in step["tabs"]
        for b in tab["blocks"]
        if b["type"] == "table"
    )
    if not rows and (first := next(tables, None)):
        rows = [tuple(column["name"] for column in first["columns"]), *first["rows"][:_MOST_ROWS]]
    cells = (
        "".join(f'<td style="text-align:left">{_escaped(cell)}</td>' for cell in row)
        for row in rows
    )
    parts.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>")
    return f"<div>{''.join(parts)}</div>"
