"""Whether run b is better than run a: figure by figure, and as a whole."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from explorer.analysis import differences, estimates, summary
from explorer.analysis.claims import ClaimName, claims
from explorer.analysis.index import Index
from explorer.analysis.pairing import Pairing
from explorer.analysis.quantization import SQNR
from explorer.analysis.tables.comparison import TimingChangeRow, timing_change_rows
from explorer.record.measurements import Check
from explorer.record.quantization import worst_sqnr
from explorer.record.run import ALL_STAGES, Record
from explorer.util import units

Outcome = Literal["better", "worse", "mixed", "same", "unknown"]
# How run b compares with run a on one figure.
Direction = Literal["better", "worse", "same", "unknown"]
_IN_ORDER: tuple[ClaimName, ...] = ("lowers", "runs", "matches")
_UNCHECKED = {
    "lowers": "was not lowered to the end",
    "runs": "was not executed",
    "matches": "was not compared with the model",
}
_FIGURES = ("cpu_ops", "partitions", "file_bytes", "arena_bytes", "max_abs_error", "ops")
_NAMES = {
    "cpu_ops": "ops not delegated",
    "file_bytes": "file",
    "arena_bytes": "arena",
    "cycles": "estimated cycles",
    "sram_bytes": "estimated SRAM",
    "sqnr_db": f"{SQNR}, where higher is better,",
}
_NOTABLE_SHARE, _NOTABLE_BYTES, _NOTABLE_DB = 0.02, 4096, 1.0
# The slow-down that a busy machine can explain: other programs may take half the cores, and a
# thread pool waits for its slowest thread.
_MOST_LOST_TO_LOAD = 4.0
_LEADS: dict[Outcome, str] = {
    "better": "Better",
    "worse": "Worse",
    "mixed": "Better in some ways and worse in others",
    "same": "No clear change",
    "unknown": "Cannot be judged",
}


@dataclass(frozen=True, kw_only=True)
class Change:
    """One figure in both runs, with words for the difference."""

    figure: str
    a: int | float | str | None
    b: int | float | str | None
    direction: Direction = "same"
    text: str = ""


@dataclass(frozen=True, kw_only=True)
class SummaryRow:
    """A row of a comparison's `summary`: one figure in both runs."""

    figure: str
    a: int | float | str | None
    b: int | float | str | None
    change: str
    note: str


class Judgement:
    """Weighs the differences between two runs. It credits b with nothing that was not checked."""

    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing

    @cached_property
    def result(self) -> Change:
        """Whether b lowers, runs and is right where a is not, or the reverse."""
        a, b = self.pairing.a, self.pairing.b
        direction, text = _compare_results(a, b)
        return Change(figure="result", a=_ending(a), b=_ending(b), direction=direction, text=text)

    @cached_property
    def latencies(self) -> list[Change]:
        """The change in latency of each method that both runs timed."""
        return [
            _latency_change(
                "median_ms" if at == 0 else f"median_ms of {row.label or row.method}",
                row,
                self.pairing,
            )
            for at, row in enumerate(timing_change_rows(self.pairing))
        ]

    @cached_property
    def figures(self) -> list[Change]:
        """The changes in SQNR, estimates, counts, sizes and largest error."""
        old, new = summary.figures(self.pairing.a), summary.figures(self.pairing.b)
        found = [_figure_change(name, getattr(old, name), getattr(new, name)) for name in _FIGURES]
        if len({each.record.quantization is None for each in (self.pairing.a, self.pairing.b)}) > 1:
            # One error is against the float model, and the other against the quantised one.
            found = [each for each in found if each.figure != "max_abs_error"]
        if old.cycles is not None or new.cycles is not None:
            sram = _figure_change("sram_bytes", old.sram_bytes, new.sram_bytes)
            found = [_cycles_change(self.pairing), sram, *found]
        sqnrs = [_sqnr(index) for index in (self.pairing.a, self.pairing.b)]
        return found if sqnrs == [None, None] else [_sqnr_change(*sqnrs), *found]

    @property
    def b_was_run(self) -> bool:
        """Whether it is known if run b's program runs."""
        return claims(self.pairing.b)["runs"].status != "unchecked"

    def summary_rows(self) -> Iterator[SummaryRow]:
        """The result, the latencies and the other figures, as rows."""
        for each in (self.result, *self.latencies, *self.figures):
            change = "" if each.direction == "same" else each.direction
            yield SummaryRow(figure=each.figure, a=each.a, b=each.b, change=change, note=each.text)

    @cached_property
    def outcome(self) -> Outcome:
        """How run b compares as a whole.

        Lowering, running and being right come first. The count of non-delegated ops decides only
        where nothing was timed.
        """
        if self.result.direction != "same":
            return self.result.direction
        deciding = [c for c in self.figures if not (self.latencies and c.figure == "cpu_ops")]
        directions = {change.direction for change in (*self.latencies, *deciding)}
        if {"better", "worse"} <= directions:
            return "mixed"
        for direction in ("worse", "unknown", "better"):
            if direction in directions:
                return direction
        return "same"

    def reasons(self) -> list[str]:
        """Sentences on where the size and the time differ, for each that clearly does."""
        decided = ("better", "worse")
        is_resized = any(c.figure == "file_bytes" and c.direction in decided for c in self.figures)
        is_retimed = any(change.direction in decided for change in self.latencies)
        found = (
            differences.of_bytes(self.pairing) if is_resized else "",
            differences.of_time(self.pairing) if is_retimed else "",
        )
        return list(filter(None, found))

    def verdict(self) -> str:
        """The outcome in words, with the changes that decided it."""
        result, parts = self.result, []
        has_failure = self.pairing.a.record.failure or self.pairing.b.record.failure
        # That one run was asked to go further than the other is no reason for the outcome.
        if result.a != result.b and (result.direction != "same" or has_failure):
            parts.append(f"{result.a} → {result.b}")
        elif self.pairing.b.record.failure:
            parts.append(f"{result.b} in both")
        if result.direction == "unknown":
            parts.append(result.text)
        for row, change in zip(timing_change_rows(self.pairing), self.latencies, strict=True):
            if not row.same_device:
                parts.append(change.text)
                break
            before, after = units.duration(row.a_median_ms), units.duration(row.b_median_ms)
            parts.append(f"{row.label or ''} {before} → {after} ({change.text})".lstrip())
        parts += (f"{_NAMES[c.figure]} {c.text}" for c in self.figures if c.direction != "same")
        if not self.pairing.a.record.quantization and (sqnr := _sqnr(self.pairing.b)) is not None:
            parts.append(f"{_NAMES['sqnr_db']} {units.decibels(sqnr)}")
        lead = _LEADS[self.outcome]
        text = f"{lead}: {'; '.join(parts)}." if parts else f"{lead}."
        cuts = [set(each.record.cut_outputs) for each in (self.pairing.a, self.pairing.b)]
        for name, own in (("a", cuts[0] - cuts[1]), ("b", cuts[1] - cuts[0])):
            text += "".join(f" In run {name}, {each}." for each in sorted(own, key=str))
        if self.outcome != "unknown" and not self.b_was_run and not self.pairing.b.record.failure:
            return f"{text} Run b was not executed, so its numbers and speed are unchecked."
        return text


def _compare_results(a: Index, b: Index) -> tuple[Direction, str]:
    for name, index in (("a", a), ("b", b)):
        if index.record.interrupted or index.record.stages_that_are("running"):
            return "unknown", f"run {name} did not finish"
        if not index.record.failure and not index.record.stages_that_are("ok"):
            return "unknown", f"run {name} finished no stage"
    fits = [estimates.fatal_shortage(each) is None for each in (a, b)]
    if a.record.estimates and b.record.estimates and fits[0] != fits[1] and not b.record.failure:
        return ("better", "fits in SRAM") if fits[1] else ("worse", "does not fit in SRAM")
    for claim in _IN_ORDER:
        before, after = claims(a)[claim].status, claims(b)[claim].status
        if before == after == "no":
            return _compare_failures(a, b)
        if after == "no":
            if before == "yes" or _got_past_the_failure(a, b):
                return "worse", "fails earlier"
            return "unknown", f"run a {_UNCHECKED[claim]}"
        if after == "unchecked" and before != "unchecked":
            return "unknown", f"run b {_UNCHECKED[claim]}"
        if before == "no":
            if _inputs(each for each in a.own_checks if each.ok is False) - _inputs(b.own_checks):
                return "unknown", "run b was not given the input that run a failed on"
            return "better", "gets further"
    if across_calls := _compare_states(a, b):
        return across_calls
    for name, index in (("a", a), ("b", b)):
        if index.record.stage("tag").status == "ok" and not index.tagging_is_known:
            return "unknown", f"the tagging of run {name} was not observed"
    return _compare_accuracy(a, b)


def _compare_states(a: Index, b: Index) -> tuple[Direction, str] | None:
    """Compares the `state` claims; None if they decide nothing. A stateless model cannot fail."""
    before, after = (
        claim.status if (claim := claims(each).get("state")) else None for each in (a, b)
    )
    if before == after or "no" not in (before, after):
        is_lost = (before, after) == ("yes", "unchecked")
        return ("unknown", "run b was not checked across calls") if is_lost else None
    if after == "no":
        if before == "unchecked":
            return "unknown", "run a was not checked across calls"
        return "worse", "wrong across calls"
    steps = [len(each.record.calls.steps) if each.record.calls else 0 for each in (a, b)]
    failed_at = max(check.step or 0 for check in a.step_checks)
    if after == "unchecked" or (after == "yes" and steps[1] <= failed_at):
        return "unknown", "run b did not reach the step at which run a failed"
    return "better", "right across calls"


def _compare_accuracy(a: Index, b: Index) -> tuple[Direction, str]:
    """Compares accuracy. A float model counts as accurate, and an unrun one goes by eager."""
    before, after = _is_accurate(a), _is_accurate(b)
    if before == after:
        return "same", ""
    if after is None:
        return "unknown", _why_unjudged("b", b)
    if before is None:
        return ("same", "") if after else ("unknown", _why_unjudged("a", a))
    return ("better", "accurate enough") if after else ("worse", "not accurate enough")


def _why_unjudged(name: str, index: Index) -> str:
    if _sqnr(index) is None:
        return f"run {name} was not compared with the float model"
    return f"the inputs of run {name} cannot decide its accuracy"


def _is_accurate(index: Index) -> bool | None:
    claim = claims(index).get("accuracy")
    if claim is None or claim.status != "unchecked":
        return claim is None or claim.status == "yes"
    found = index.record.quantization
    return True if found and not found.lacks_evidence and _sqnr(index) is not None else None


def _sqnr(index: Index) -> float | None:
    found = index.record.quantization
    return worst_sqnr(found.accuracy) if found else None


def _sqnr_change(before: float | None, after: float | None) -> Change:
    if before is None or after is None:
        return Change(figure="sqnr_db", a=before, b=after)
    direction: Direction = "same"
    if abs(gain := after - before) >= _NOTABLE_DB:
        direction = "better" if gain > 0 else "worse"
    text = f"{'+' if gain > 0 else ''}{units.decibels(gain)}"
    return Change(figure="sqnr_db", a=before, b=after, direction=direction, text=text)


def _compare_failures(a: Index, b: Index) -> tuple[Direction, str]:
    before, after = _failed_at(a), _failed_at(b)
    if before == after:
        return "same", ""
    return ("better", "gets further") if after > before else ("worse", "fails earlier")


def _failed_at(index: Index) -> int:
    failure = index.record.failure
    return ALL_STAGES.index(failure.stage if failure else "verify")


def _got_past_the_failure(a: Index, b: Index) -> bool:
    """Whether run a finished the stage in which run b failed. `tag` and `verify` never count."""
    # Upstream checks the tagging again after preprocess.
    failure = b.record.failure
    if failure is None or failure.stage in ("tag", "verify"):
        return False
    return a.record.stage(failure.stage).status == "ok"


def _inputs(checks: Iterable[Check]) -> set[tuple[str, int | None]]:
    """The inputs that were checked. Generated ones count as one, since each run makes its own."""
    return {(check.method, None if check.generated else check.input) for check in checks}


def _ending(index: Index) -> str:
    """A few words for how a run ended."""
    record, claimed = index.record, claims(index)
    if failure := record.failure:
        return "wrong numbers" if failure.kind == "wrong_numbers" else f"{failure.stage} failed"
    if record.interrupted:
        return "interrupted"
    if estimates.fatal_shortage(index):
        return "too large for SRAM"
    if _is_accurate(index) is False:
        return "not accurate enough"
    if claimed["matches"].status == "yes":
        return "correct"
    if claimed["runs"].status == "yes":
        return "not compared"
    if claimed["lowers"].status == "yes":
        return "not run"
    done = record.stages_that_are("ok")
    return f"stopped after {done[-1].stage}" if done else "not started"


def _runtime(record: Record, other: Record) -> str:
    """Where a run was timed: by name alone, if that tells it from the other run's device."""
    if record.device is None:
        return "the host's Python runtime"
    return str(record.device) if record.device_name == other.device_name else record.device.in_words


def _latency_change(figure: str, row: TimingChangeRow, pairing: Pairing) -> Change:
    if row.speedup is None:
        a, b = pairing.a.record, pairing.b.record
        text = f"{row.note} (a ran on {_runtime(a, b)}, and b on {_runtime(b, a)})"
        return Change(
            figure=figure, a=row.a_median_ms, b=row.b_median_ms, direction="unknown", text=text
        )
    is_faster = row.speedup >= 1
    factor = row.speedup if is_faster else 1 / row.speedup
    slower_one_was_busy = row.a_busy if is_faster else row.b_busy
    direction: Direction = "better" if is_faster else "worse"
    if not row.same_machine:
        direction = "unknown"
    elif row.within_noise:
        direction = "same"
    elif slower_one_was_busy and factor < _MOST_LOST_TO_LOAD:
        direction = "unknown"
    pace = f"{units.number(factor)}x {'faster' if is_faster else 'slower'}"
    text = f"{pace}, {row.note}" if row.note else pace
    return Change(
        figure=figure, a=row.a_median_ms, b=row.b_median_ms, direction=direction, text=text
    )


def _cycles_change(pairing: Pairing) -> Change:
    """Cycles are judged as time, and only if no work has moved on or off the NPU to explain it."""
    a, b = estimates.total(pairing.a), estimates.total(pairing.b)
    if a is None or b is None or not (a.cycles and b.cycles):
        return Change(figure="cycles", a=a.cycles if a else None, b=b.cycles if b else None)
    text = f"{a.cycles:,} → {b.cycles:,}"
    if not math.isclose(a.ms / a.cycles, b.ms / b.cycles):
        text += f", or {units.duration(a.ms)} → {units.duration(b.ms)} at their clocks"
    direction: Direction = "same"
    if abs(b.ms - a.ms) > _NOTABLE_SHARE * a.ms:
        direction = "better" if b.ms < a.ms else "worse"
    moved_off = estimates.uncounted_work(pairing.b) - estimates.uncounted_work(pairing.a)
    if direction == "better" and moved_off > 0:
        direction, text = "unknown", f"{text}, but run b leaves more work off the NPU"
    elif direction == "worse" and moved_off < 0:
        direction, text = "same", f"{text}, since run b does more of its work on the NPU"
    return Change(figure="cycles", a=a.cycles, b=b.cycles, direction=direction, text=text)


def _figure_change(figure: str, before: float | None, after: float | None) -> Change:
    if before is None or after is None or before == after:
        return Change(figure=figure, a=before, b=after)
    growth = after - before
    if figure in ("file_bytes", "arena_bytes", "sram_bytes"):
        amount = units.size(growth)
        notable = abs(growth) > max(_NOTABLE_BYTES, _NOTABLE_SHARE * before)
    else:
        amount = units.number(growth) if figure == "max_abs_error" else f"{growth:,}"
        notable = figure == "cpu_ops"
    direction: Direction = "same"
    if notable:
        direction = "worse" if growth > 0 else "better"
    text = f"+{amount}" if growth > 0 else amount
    return Change(figure=figure, a=before, b=after, direction=direction, text=text)
