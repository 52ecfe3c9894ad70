"""The top of a run's page: its verdict, its headline figures and its findings."""

from explorer.analysis import summary
from explorer.analysis.findings import findings
from explorer.analysis.findings.finding import Finding
from explorer.analysis.index import Index
from explorer.record.run import Record
from explorer.views import schema
from explorer.views.blocks import code
from explorer.views.schema import CodeBlock, Stat, Summary
from explorer.views.source import line_text
from explorer.views.words import file_and_line, recipe_name


def run_summary(index: Index) -> Summary:
    found = findings(index)
    tone, verdict = summary.verdict(index, found)
    stats = [
        Stat(label=label, value=value, note=note) for label, value, note in summary.stats(index)
    ]
    return Summary(
        subtitle=recipe_name(index.record),
        tone=tone,
        verdict=verdict,
        stats=stats,
        findings=[_card(index, finding) for finding in found],
    )


def _card(index: Index, finding: Finding) -> schema.Finding:
    return schema.Finding(
        severity=finding.severity,
        message=finding.message,
        advice=finding.advice,
        cost=str(finding.cost) if finding.cost else None,
        source=line_text(index.record, finding.file, finding.line),
        where=file_and_line(finding.file, finding.line),
        ops=_ops_in_order(index, finding),
        fix=finding.fix,
        code=_fix_code(index.record, finding.fix) if finding.fix else None,
    )


def _ops_in_order(index: Index, finding: Finding) -> list[int]:
    """The slowest op at the finding's line goes first, so that the detail pane opens on it."""

    def rank(op_id: int) -> tuple[bool, float]:
        site = index.record.ops[op_id].site
        is_elsewhere = (site.file, site.line) != (finding.file, finding.line)
        return is_elsewhere, -index.op_ms.get(op_id, 0)

    return sorted(finding.op_ids, key=rank)


def _fix_code(record: Record, fix: str) -> CodeBlock | None:
    title = f"explore(..., fixes={[*record.fixes, fix]!r}), or in your own script:"
    return code(record.scripts[fix].strip(), "python", title=title, copy=True)
