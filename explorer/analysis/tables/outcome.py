"""The tables of how a run went as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from explorer.analysis.claims import Claim, claims
from explorer.analysis.findings import findings
from explorer.analysis.findings.finding import Cost
from explorer.analysis.gaps import gaps
from explorer.analysis.index import Index
from explorer.analysis.tables.rows import Private, row_from, run_table
from explorer.record.experiments import DelegationOutcome
from explorer.record.graph import Site
from explorer.record.run import FixOutcome


class StageRow(Struct, frozen=True, kw_only=True):
    """One stage, with its status and its time.

    `status` is `ok`, `failed`, `skipped`, `unavailable`, `interrupted` or `running`.
    """

    stage: str
    status: str
    seconds: float
    detail: str


@run_table("stages", StageRow)
def stage_rows(index: Index) -> Iterator[StageRow]:
    """The rows of `run.stages`."""
    for stage in index.record.stages.values():
        yield row_from(StageRow, stage, detail=stage.description)


@run_table("claims", Claim)
def claim_rows(index: Index) -> Iterator[Claim]:
    """The rows of `run.claims`."""
    yield from claims(index).values()


class GapRow(Struct, frozen=True, kw_only=True):
    """Something that the explorer could not observe."""

    stage: str
    what: str
    detail: str


@run_table("gaps", GapRow)
def gap_rows(index: Index) -> Iterator[GapRow]:
    """The rows of `run.gaps`."""
    for gap in gaps(index):
        yield row_from(GapRow, gap)


class FindingRow(Struct, frozen=True, kw_only=True):
    """One finding.

    `severity` is `error`, `warning` or `info`; rows are in that order, and then by cost. `fix` can
    be passed in `fixes`, and `fix_code` is the lowering with that fix, as plain ExecuTorch code.
    `cost_kind` is `measured` or `estimated`. See docs/findings.md.
    """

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
    """The rows of `run.findings`, by severity and then by cost."""
    for finding in findings(index):
        cost = finding.cost
        yield row_from(
            FindingRow,
            finding,
            op_ids=list(finding.op_ids),
            cost_ms=cost.ms if cost else None,
            fix=finding.advice.fix,
            advice=finding.advice.text,
            cost_kind=_cost_kind(cost) if cost else None,
            cost_share=cost.share if cost else None,
            fix_code=index.record.scripts[fix] if (fix := finding.advice.fix) else None,
        )


def _cost_kind(cost: Cost) -> str:
    return "estimated" if cost.ms is None else "measured"


@dataclass(frozen=True, kw_only=True)
class ReductionRow:
    """An ATen call of the smallest graph that still fails.

    `op` is an ATen op, and `op_ids` are the edge ops that it became. See docs/failures.md.
    """

    op: str
    method: str
    file: str | None
    line: int | None
    module: str
    op_ids: list[int]
    site: Private[Site]


@run_table("reduction", ReductionRow)
def reduction_rows(index: Index) -> Iterator[ReductionRow]:
    """The rows of `run.reduction`."""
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


class ExperimentRow(Struct, frozen=True, kw_only=True):
    """A change that was tried on the run's failure, or on a costly op.

    `change` is a fix, or is described in words. `tried_on` is `part` or `whole model`. `op_id` is
    the costly op, and is null for a failure. See docs/failures.md.
    """

    change: str
    tried_on: Literal["part", "whole model"]
    outcome: FixOutcome | DelegationOutcome
    op_id: int | None = None


@run_table("experiments", ExperimentRow)
def experiment_rows(index: Index) -> Iterator[ExperimentRow]:
    """The rows of `run.experiments`."""
    record = index.record
    for change, outcome in record.tried_on_part.items():
        yield ExperimentRow(change=change, tried_on="part", outcome=outcome)
    for change, outcome in record.tried_fixes.items():
        yield ExperimentRow(change=change, tried_on="whole model", outcome=outcome)
    for each in record.delegation_tries:
        yield row_from(ExperimentRow, each, tried_on="whole model" if each.on_whole else "part")
