"""A run in a few figures and one sentence."""

from dataclasses import dataclass
from typing import Literal

from explorer.analysis import timing
from explorer.analysis.findings.finding import Finding
from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.measurements import Timing
from explorer.record.run import Record

Tone = Literal["good", "warning", "error", "plain"]


@dataclass(frozen=True)
class Figures:
    """None where the run did not get far enough to know."""

    ops: int | None
    cpu_ops: int | None
    partitions: int | None
    file_bytes: int | None
    arena_bytes: int | None
    max_abs_error: float | None
    correct: bool | None
    median_ms: float | None
    eager_ms: float | None


def timing_of(record: Record, contender: str) -> Timing | None:
    """For the first method."""
    return next((each for each in record.timings if each.contender == contender), None)


def figures(index: Index) -> Figures:
    record, program = index.record, index.record.program
    tagged = bool(record.partitions or record.refusals)
    checks = [c for c in record.checks if c.contender == record.contender and c.ok is not None]
    errors = [check.max_abs_error for check in checks if check.max_abs_error is not None]
    own, eager = timing_of(record, record.contender), timing_of(record, "eager")
    return Figures(
        len(record.ops) if record.stage("decompose").status == "ok" else None,
        len(index.cpu_ops) if tagged else None,
        len(record.partitions) if tagged else None,
        program.file_bytes if program else None,
        program.arena_bytes if program else None,
        max(errors, default=None),
        all(check.ok for check in checks) if checks else None,
        timing.median(own) if own else None,
        timing.median(eager) if eager else None,
    )


def verdict(index: Index, findings: list[Finding]) -> tuple[Tone, str]:
    record = index.record
    if failure := record.failure:
        phrases = {
            "wrong_numbers": "It runs, and gives wrong numbers.",
            "input": "It fails on one of the check inputs.",
        }
        does_not = (
            "run"
            if failure.stage in ("verify", "benchmark")
            else "export"
            if failure.stage == "export"
            else "lower"
        )
        return "error", phrases.get(
            failure.kind, f"It does not {does_not}: {failure.stage} failed."
        )
    if unfinished := next(
        (s for s in record.stages.values() if s.status in ("running", "interrupted")), None
    ):
        return (
            ("plain", f"Working on {unfinished.stage}…")
            if unfinished.status == "running"
            else ("warning", f"Interrupted during {unfinished.stage}.")
        )
    done = [stage.stage for stage in record.stages.values() if stage.status == "ok"]
    if figures(index).correct:
        state = "It lowers, runs and matches eager."
    elif "verify" in done:
        state = "It lowers and runs; its outputs could not be compared."
    elif "emit" in done:
        state = "It lowers; it was not run" + (
            " on this machine." if record.stage("verify").status == "unavailable" else "."
        )
    else:
        state = f"No failure as far as {done[-1]}." if done else "Not started."
    if worth := sum(finding.severity != "info" for finding in findings):
        return "warning", f"{state} {units.count(worth, 'finding')} worth acting on."
    return ("good", f"{state} Nothing needs attention.") if "emit" in done else ("plain", state)


def stats(index: Index) -> list[tuple[str, str, str]]:
    """The headline figures: a label, a value, and a note."""
    record, known = index.record, figures(index)
    shown = []
    if known.ops and known.cpu_ops is not None:
        taken = known.ops - known.cpu_ops
        shown.append(
            (
                "Delegated",
                f"{100 * taken // known.ops}%",
                f"{taken:,} of {units.count(known.ops, 'op')}",
            )
        )
        shown.append(
            (
                "Partitions",
                f"{known.partitions:,}",
                f"{units.count(known.cpu_ops, 'op')} on the CPU",
            )
        )
    if known.file_bytes is not None:
        shown.append(
            (
                "File size",
                units.size(known.file_bytes),
                f"{units.size(known.arena_bytes or 0)} arena",
            )
        )
    if known.max_abs_error is not None:
        shown.append(
            (
                "Largest error",
                f"{known.max_abs_error:.3g}",
                "within tolerance" if known.correct else "outside tolerance",
            )
        )
    if own := timing_of(record, record.contender):
        against = f"eager {units.duration(known.eager_ms)}" if known.eager_ms else "median"
        shown.append(
            (
                "Latency on host",
                units.duration(timing.median(own)),
                "noisy; " * timing.is_noisy(own) + against,
            )
        )
    return shown
