"""The tables of how a run went as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis.claims import Claim, claims
from explorer.analysis.findings import findings
from explorer.analysis.findings.finding import Cost
from explorer.analysis.gaps import gaps
from explorer.analysis.index import Index
from explorer.analysis.tables.rows import Private, run_table
from explorer.record.graph import Site


@dataclass(frozen=True, kw_only=True)
class StageRow:
    stage: str
    status: str
    seconds: float
    detail: str


@run_table("stages", StageRow)
def stage_rows(index: Index) -> Iterator[StageRow]:
    for stage in index.record.stages.values():
        yield StageRow(
            stage=stage.stage, status=stage.status, seconds=stage.seconds, detail=stage.description
        )


@run_table("claims", Claim)
def claim_rows(index: Index) -> Iterator[Claim]:
    yield from claims(index).values()


@dataclass(frozen=True, kw_only=True)
class GapRow:
    stage: str
    what: str
    detail: str


@run_table("gaps", GapRow)
def gap_rows(index: Index) -> Iterator[GapRow]:
    for gap in gaps(index):
        yield GapRow(stage=gap.stage, what=gap.what, detail=gap.detail)


@dataclass(frozen=True, kw_only=True)
class FindingRow:
    kind: str
    severity: str
    message: str
    op_ids: list[int]
    file: str | None
    line: int | None
    cost_ms: float | None
    fix: str | None
    advice: str
    cost_kind: str | None
    cost_share: float | None
    fix_code: str | None
    evidence: str


@run_table("findings", FindingRow)
def finding_rows(index: Index) -> Iterator[FindingRow]:
    for finding in findings(index):
        cost = finding.cost
        yield FindingRow(
            kind=finding.kind,
            severity=finding.severity,
            message=finding.message,
            op_ids=list(finding.op_ids),
            file=finding.file,
            line=finding.line,
            cost_ms=cost.ms if cost else None,
            fix=finding.remedy.fix,
            advice=finding.remedy.advice,
            cost_kind=_cost_kind(cost) if cost else None,
            cost_share=cost.share if cost else None,
            fix_code=index.record.scripts[fix] if (fix := finding.remedy.fix) else None,
            evidence=finding.evidence,
        )


def _cost_kind(cost: Cost) -> str:
    return "estimated" if cost.ms is None else "measured"


@dataclass(frozen=True, kw_only=True)
class ReductionRow:
    """An ATen call among the fewest that still fail. `op_ids` are its pieces in the edge graph."""

    op: str
    method: str
    file: str | None
    line: int | None
    module: str
    op_ids: list[int]
    site: Private[Site]


@run_table("reduction", ReductionRow)
def reduction_rows(index: Index) -> Iterator[ReductionRow]:
    record = index.record
    for aten_id in record.reduction.aten_ids if record.reduction else ():
        call = record.aten[aten_id]
        yield ReductionRow(
            op=call.op,
            method=call.method,
            file=call.site.file,
            line=call.site.line,
            module=call.site.module,
            op_ids=[op.id for op in index.pieces_of[aten_id]],
            site=call.site,
        )
