"""The top of a run's page: its verdict, its headline figures and its findings."""

from collections.abc import Iterator

from explorer.analysis import summary, timing
from explorer.analysis.claims import claims
from explorer.analysis.findings import findings
from explorer.analysis.findings.finding import Finding
from explorer.analysis.gaps import gaps
from explorer.analysis.headline import headline
from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.quantization import worst_sqnr
from explorer.record.run import Record
from explorer.views import schema
from explorer.views.blocks import code
from explorer.views.schema import CodeBlock, Stat, Summary
from explorer.views.source import line_text
from explorer.views.words import file_and_line, recipe_name


def run_summary(index: Index) -> Summary:
    verdict = headline(index)
    return Summary(
        subtitle=recipe_name(index.record),
        tone=verdict.tone,
        verdict=verdict.text,
        claims=[
            schema.Claim(name=each.claim, status=each.status, detail=each.detail)
            for each in claims(index).values()
        ],
        gaps=[f"{gap.stage}: {gap}" for gap in gaps(index)],
        stats=list(_stats(index)),
        findings=[_card(index, finding) for finding in findings(index)],
    )


def _stats(index: Index) -> Iterator[Stat]:
    known = summary.figures(index)
    ops = sum(not op.converts for op in index.record.ops)
    if ops and known.ops and known.cpu_ops is not None:
        on_cpu = sum(not op.converts for op in index.cpu_ops)
        share = f"{ops - on_cpu:,} of {units.count(ops, 'op')}"
        yield Stat(label="Delegated", value=f"{100 * (ops - on_cpu) // ops}%", note=share)
        left = f"{units.count(on_cpu, 'op')} on the CPU"
        if known.cpu_ops > on_cpu:
            left += f", and {units.count(known.cpu_ops - on_cpu, 'quantise op')}"
        yield Stat(label="Partitions", value=f"{known.partitions:,}", note=left)
    if program := index.record.program:
        size = units.size(program.file_bytes)
        yield Stat(label="File size", value=size, note=program.describe_arenas())
    found = index.record.quantization
    if found and (sqnr := worst_sqnr(found.accuracy)) is not None:
        basis = "measured" if found.measured else "simulated"
        yield Stat(label="SQNR against float", value=units.decibels(sqnr), note=basis)
    elif known.max_abs_error is not None:
        wrong = claims(index)["matches"].status == "no"
        note = "outside tolerance" if wrong else "within tolerance"
        yield Stat(label="Largest error", value=units.number(known.max_abs_error), note=note)
    if own := summary.timing_of(index.record, index.record.contender):
        eager = "float" if found and found.has_float else "eager"
        notes = [f"{eager} {units.duration(known.eager_ms)}" if known.eager_ms else "median"]
        if own.busy:
            notes.insert(0, "busy machine")
        elif timing.is_noisy(own):
            notes.insert(0, "noisy")
        latency = units.duration(timing.median(own))
        yield Stat(label="Latency on host", value=latency, note="; ".join(notes))


def _card(index: Index, finding: Finding) -> schema.Finding:
    fix = finding.remedy.fix
    return schema.Finding(
        severity=finding.severity,
        message=finding.message,
        advice=finding.remedy.advice,
        cost=str(finding.cost) if finding.cost else None,
        source=line_text(index.record, finding.file, finding.line),
        where=file_and_line(finding.file, finding.line),
        # The detail pane opens on the first.
        ops=sorted(finding.op_ids, key=lambda op_id: op_id != finding.named_op_id),
        evidence=finding.evidence,
        fix=fix,
        code=_fix_code(index.record, fix) if fix else None,
    )


def _fix_code(record: Record, fix: str) -> CodeBlock | None:
    title = f"explore(..., fixes={[*record.fixes, fix]!r}), or in your own script:"
    return code(record.scripts[fix].strip(), "python", title=title, copy=True)
