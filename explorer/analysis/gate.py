"""Thresholds, and regressions against a saved run, for the user's CI.

Whatever is asked about and cannot be judged fails, with the reason.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis import estimates, evidence, summary
from explorer.analysis.claims import claims
from explorer.analysis.findings import findings
from explorer.analysis.findings.calibration import BAD_CALIBRATION
from explorer.analysis.gaps import gaps
from explorer.analysis.index import Index
from explorer.analysis.judgement import Judgement
from explorer.analysis.pairing import Pairing
from explorer.analysis.quantization import (
    kl_clause,
    shortfall,
    sqnr_clause,
    why_not_judged,
    why_too_few_tokens,
)
from explorer.record.quantization import worst_logits, worst_metric
from explorer.util import units

# Counts may not grow at all. Sizes move by a few bytes with any renaming.
_ALLOWED_GROWTH = {
    "cpu_ops": 0.0, "partitions": 0.0, "file_bytes": 0.01, "arena_bytes": 0.01, "cycles": 0.01,
    "sram_bytes": 0.01,
}  # fmt: skip
_ESTIMATED = ("cycles", "sram_bytes")
_ERROR_GROWTH, _ERROR_FLOOR = 10.0, 1e-5
_ALLOWED_LOSS_DB = 3.0
_STAGE_OF_FIGURE = {
    "cpu_ops": "tag",
    "partitions": "tag",
    "file_bytes": "emit",
    "arena_bytes": "emit",
    "max_abs_error": "verify",
    **dict.fromkeys(_ESTIMATED, "codegen"),
}
# A gap in another stage loses a pass's diff or an op's time, which no check reads.
_STAGES_RELIED_ON = ("export", "quantize", "decompose", "tag", "emit", "verify")


@dataclass(frozen=True)
class Result:
    """One check of the gate: its name, whether it passed, and the figures or the reason."""

    check: str
    ok: bool
    detail: str


def results(
    index: Index, limits: dict[str, float], baseline: Index | None, *, timed: Pairing | None
) -> Iterator[Result]:
    """Check a run against limits and, if given, a baseline.

    `limits` are by figure. Each is a maximum, except those of `sqnr_db` and `metric`, which are
    minimums. `timed` pairs the baseline with the run, if their latencies are to be compared.
    """
    yield _stages(index, has_figures_to_judge=bool(limits or baseline))
    yield from _unverified(index)
    for gap in gaps(index):
        if gap.stage in _STAGES_RELIED_ON:
            yield Result(f"gap in {gap.stage}", False, str(gap))
    yield from _accuracy(index, has_own_limit=bool({"sqnr_db", "metric", "kl"} & set(limits)))
    for figure, limit in limits.items():
        if figure == "sqnr_db":
            yield _at_least_sqnr(figure, index, limit, f"limit {_number(limit)}")
        elif figure == "kl":
            yield _at_most_kl(index, limit)
        elif figure == "metric":
            yield _at_least_metric(index, limit)
        elif figure == "cycles":
            yield _at_most_cycles(index, limit, allows_cpu_ops="cpu_ops" in limits)
        else:
            yield _at_most(figure, index, figure, limit, f"limit {_number(limit)}")
    if baseline:
        yield from _against_baseline(index, baseline)
    if timed:
        yield from _latencies(timed)


def _stages(index: Index, *, has_figures_to_judge: bool) -> Result:
    record, lowers = index.record, claims(index)["lowers"]
    if failure := record.failure:
        return Result("stages", False, f"{failure.stage} failed: {failure.summary}")
    if unfinished := record.stages_that_are("interrupted") + record.stages_that_are("running"):
        return Result("stages", False, f"{unfinished[0].stage} was interrupted")
    if not record.stages_that_are("ok"):
        return Result("stages", False, "no stage was run, so there is nothing to judge")
    cannot_lower_here = lowers.status == "unchecked" and record.stages_that_are("unavailable")
    if cannot_lower_here and not has_figures_to_judge:
        return Result("stages", False, f"there is nothing to judge, since {lowers.detail}")
    return Result("stages", True, "no stage failed")


def _unverified(index: Index) -> Iterator[Result]:
    """Fails a program that cannot load, or whose verification proved nothing.

    A program with no runtime on the host passes. One that a named device did not run does not.
    """
    verify, claimed = index.record.stage("verify"), claims(index)
    if claimed["runs"].status == "no" and not index.record.failure:
        yield Result("runs", False, claimed["runs"].detail)
    if (generates := claimed.get("generates")) and generates.status == "no":
        yield Result("generates", False, generates.detail)
    is_missed = index.record.device and verify.status == "unavailable"
    if not is_missed and (not verify.reached or verify.status not in ("ok", "skipped")):
        return
    if claimed["runs"].status == "unchecked":
        yield Result("runs", False, f"not checked: {claimed['runs'].detail}")
    elif evidence.why_unproven(index) or (
        all(check.ok is None for check in index.own_checks)
        and index.record.reference.kind != "none"
    ):
        yield Result("matches", False, f"not checked: {claimed['matches'].detail}")


def _accuracy(index: Index, *, has_own_limit: bool) -> Iterator[Result]:
    """Fails low or unproven accuracy, and bad calibration, which shows with no float model."""
    claim = claims(index).get("accuracy")
    if claim and claim.status == "no" and not has_own_limit:
        yield Result("accuracy", False, claim.detail)
    found = index.record.quantization
    if claim and found and found.lacks_evidence and not has_own_limit:
        yield Result("accuracy", False, f"not checked: {claim.detail}")
    if claim and claim.status != "yes":
        for finding in (each for each in findings(index) if each.kind in BAD_CALIBRATION):
            yield Result("calibration", False, finding.message)


def _at_least_sqnr(check: str, index: Index, least: float, against: str) -> Result:
    found, claim = index.record.quantization, claims(index).get("accuracy")
    if claim is None:
        return Result(check, False, f"not known, since the model is not quantised ({against})")
    if found and not found.can_be_judged:
        return Result(check, False, f"not known: {claim.detail} ({against})")
    asked = found and dataclasses.replace(found, min_sqnr_db=least, kl_replaces_sqnr=False)
    missed = asked and shortfall(asked, asked.conclusive)
    if missed:
        return Result(check, False, f"{missed} ({against})")
    if (sqnr := summary.figures(index).sqnr_db) is None:
        return Result(check, False, f"not known: {claim.detail} ({against})")
    return Result(check, True, f"{sqnr_clause(sqnr, least)} ({against})")


def _at_most_cycles(index: Index, most: float, *, allows_cpu_ops: bool) -> Result:
    """Ops that leave the NPU lower its cycles, so they pass only where they have a limit too."""
    result = _at_most("cycles", index, "cycles", most, f"limit {_number(most)}")
    if not (result.ok and (left_out := estimates.what_is_left_out(index))):
        return result
    allow = "" if allows_cpu_ops else "; allow those with --max-cpu-ops"
    return Result("cycles", allows_cpu_ops, f"{result.detail}, {left_out}{allow}")


def _at_most_kl(index: Index, most: float) -> Result:
    found = index.record.quantization
    if found is None or not found.measured:
        return Result(
            "kl", False, f"not known, since no quantised program was run (limit {most:g})"
        )
    asked, logits = dataclasses.replace(found, max_kl=most), worst_logits(found.measured)
    if not asked.can_be_judged:
        return Result("kl", False, f"not known: {why_not_judged(asked)}")
    if asked.lacks_tokens or logits is None:
        return Result("kl", False, f"not known: {why_too_few_tokens(asked)}")
    return Result("kl", not asked.misses_kl(asked.measured), kl_clause(logits, most))


def _at_least_metric(index: Index, least: float) -> Result:
    found, against = index.record.quantization, f"limit {_number(least)}"
    if found and not found.can_be_judged:
        return Result("metric", False, f"not known: {why_not_judged(found)} ({against})")
    if (metric := worst_metric(found.measured if found else ())) is None:
        return Result("metric", False, f"not known, since no program was scored ({against})")
    return Result("metric", metric >= least, f"{_number(metric)} ({against})")


def _against_baseline(index: Index, baseline: Index) -> Iterator[Result]:
    """Checks each figure against the baseline's, except for stages that the baseline never ran."""
    old = summary.figures(baseline)
    if all(getattr(old, figure) is None for figure in _STAGE_OF_FIGURE):
        yield Result("baseline", False, "the baseline has no figure to compare with")
        return
    for figure, growth in _ALLOWED_GROWTH.items():
        check, before = f"{figure} against baseline", getattr(old, figure)
        if before is not None:
            yield _at_most(check, index, figure, before * (1 + growth), f"baseline {before:,}")
        elif figure in _ESTIMATED:
            continue
        elif baseline.record.stage(_STAGE_OF_FIGURE[figure]).status == "ok":
            yield Result(check, False, "not known, since the baseline did not observe it")
    if old.sqnr_db is not None and "accuracy" in claims(index):
        against = f"baseline {_number(old.sqnr_db)}"
        least = old.sqnr_db - _ALLOWED_LOSS_DB
        yield _at_least_sqnr("sqnr_db against baseline", index, least, against)
    # Against its own graph, a quantised model's error is zero or a whole quantisation step.
    if (error := old.max_abs_error) is not None and summary.figures(index).sqnr_db is None:
        limit = max(_ERROR_FLOOR, _ERROR_GROWTH * error)
        check = "max_abs_error against baseline"
        yield _at_most(check, index, "max_abs_error", limit, f"baseline {units.number(error)}")


def _latencies(pairing: Pairing) -> Iterator[Result]:
    changes = Judgement(pairing).latencies
    for change in changes:
        check = f"{change.figure} against baseline"
        if change.direction == "unknown":
            yield Result(check, False, f"cannot be judged: {change.text}")
        else:
            yield Result(check, change.direction != "worse", change.text)
    record = pairing.a.record
    if not changes or len(changes) < sum(t.contender == record.contender for t in record.timings):
        yield Result("median_ms against baseline", False, "one of the runs has no timing")


def _number(value: float) -> str:
    return f"{int(value):,}" if float(value).is_integer() else units.number(value)


def _at_most(check: str, index: Index, figure: str, limit: float, against: str) -> Result:
    value = getattr(summary.figures(index), figure)
    if value is not None:
        basis = ", estimated" if figure in _ESTIMATED else ""
        return Result(check, value <= limit, f"{_number(value)}{basis} ({against})")
    reached = index.record.stage(_STAGE_OF_FIGURE[figure]).status == "ok"
    why = "it was not observed" if reached else "the run did not get that far"
    if figure in _ESTIMATED and index.record.stage("codegen").reached:
        why = "no backend estimated it"
    return Result(check, False, f"not known, since {why} ({against})")
