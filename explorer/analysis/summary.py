"""A run in a few figures."""

from dataclasses import dataclass

from explorer.analysis import estimates, timing
from explorer.analysis.claims import claims
from explorer.analysis.index import Index
from explorer.record.measurements import Timing
from explorer.record.quantization import worst_sqnr
from explorer.record.run import Record


@dataclass(frozen=True, kw_only=True)
class Figures:
    """A run's main figures. Each is None where the run did not reach or observe it."""

    ops: int | None
    cpu_ops: int | None
    partitions: int | None
    file_bytes: int | None
    arena_bytes: int | None
    max_abs_error: float | None
    correct: bool | None
    median_ms: float | None
    eager_ms: float | None
    sqnr_db: float | None
    cycles: int | None
    sram_bytes: int | None


def timing_of(record: Record, contender: str) -> Timing | None:
    """A contender's timing on the first method or label."""
    return next((each for each in record.timings if each.contender == contender), None)


def figures(index: Index) -> Figures:
    """The run's main figures, as the gate, comparisons and sweeps use them."""
    record, program = index.record, index.record.program
    # A generated input has a scale of its own, so its error counts only where it is wrong.
    checks = (e for e in (*index.own_checks, *index.step_checks) if not (e.generated and e.ok))
    errors = [each.max_abs_error for each in checks if each.max_abs_error is not None]
    own, eager = timing_of(record, record.contender), timing_of(record, "eager")
    estimated = estimates.total(index)
    return Figures(
        ops=len(record.ops) if record.stage("decompose").status == "ok" else None,
        cpu_ops=len(index.cpu_ops) if index.tagging_is_known else None,
        partitions=len(record.partitions) if index.tagging_is_known else None,
        file_bytes=program.file_bytes if program else None,
        arena_bytes=program.arena_bytes if program else None,
        max_abs_error=max(errors, default=None),
        correct=_correct(index),
        median_ms=timing.median(own) if own else None,
        eager_ms=timing.median(eager) if eager else None,
        sqnr_db=worst_sqnr(record.quantization.measured) if record.quantization else None,
        cycles=estimated.cycles if estimated else None,
        sram_bytes=estimated.sram_bytes if estimated else None,
    )


def _correct(index: Index) -> bool | None:
    if any(check.ok is False for check in (*index.own_checks, *index.step_checks)):
        return False
    return True if claims(index)["matches"].status == "yes" else None
