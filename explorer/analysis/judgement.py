"""Whether run b is better than run a: figure by figure, and as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from explorer.analysis import summary
from explorer.analysis.index import Index
from explorer.analysis.pairing import Pairing
from explorer.analysis.tables.comparison import TimingChangeRow, timing_change_rows
from explorer.record import units
from explorer.record.run import STAGES

Outcome = Literal["better", "worse", "mixed", "same"]
_NOTABLE_BYTES = 0.02
_FIGURES = ("cpu_ops", "partitions", "file_bytes", "arena_bytes", "max_abs_error", "ops")


@dataclass(frozen=True, kw_only=True)
class Change:
    """One figure in both runs. `direction` is 1 where b is better, and -1 where it is worse."""

    figure: str
    a: Any
    b: Any
    direction: int
    text: str


@dataclass(frozen=True, kw_only=True)
class SummaryRow:
    figure: str
    a: int | float | str | None
    b: int | float | str | None
    change: str
    note: str


class Judgement:
    """Weighs the differences between two runs."""

    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing

    @cached_property
    def changes(self) -> list[Change]:
        """The result first, then each method's latency, then the other figures."""
        found = [self._outcome_change()]
        for at, row in enumerate(timing_change_rows(self.pairing)):
            figure = "median_ms" if at == 0 else f"median_ms of {row.method}"
            found.append(_latency_change(figure, row))
        old, new = summary.figures(self.pairing.a), summary.figures(self.pairing.b)
        for figure in _FIGURES:
            found.append(_figure_change(figure, getattr(old, figure), getattr(new, figure)))
        return found

    def _outcome_change(self) -> Change:
        before, was = _reach(self.pairing.a)
        after, now = _reach(self.pairing.b)
        direction = (after > before) - (after < before)
        text = {1: "gets further", -1: "fails earlier", 0: ""}[direction]
        return Change(figure="result", a=was, b=now, direction=direction, text=text)

    def summary_rows(self) -> Iterator[SummaryRow]:
        words = {1: "better", -1: "worse", 0: ""}
        for each in self.changes:
            yield SummaryRow(
                figure=each.figure, a=each.a, b=each.b, change=words[each.direction], note=each.text
            )

    @cached_property
    def outcome(self) -> Outcome:
        """Running and being right come first. Counts of ops decide only where nothing was timed."""
        timed = any(change.figure == "median_ms" for change in self.changes)
        directions = {
            c.direction for c in self.changes[1:] if not (timed and c.figure == "cpu_ops")
        } - {0}
        if self.changes[0].direction:
            directions = {self.changes[0].direction}
        if len(directions) > 1:
            return "mixed"
        if not directions:
            return "same"
        return "better" if 1 in directions else "worse"

    def verdict(self) -> str:
        names = {"cpu_ops": "CPU ops", "file_bytes": "file", "arena_bytes": "arena"}
        first, parts = self.changes[0], []
        if first.a != first.b:
            parts.append(f"{first.a} → {first.b}")
        for c in self.changes[1:]:
            if c.figure.startswith("median_ms"):
                parts.append(f"{units.duration(c.a)} → {units.duration(c.b)} ({c.text})")
            elif c.direction:
                parts.append(f"{names[c.figure]} {c.text}")
        lead = {
            "better": "Better",
            "worse": "Worse",
            "mixed": "Better in some ways and worse in others",
            "same": "No clear change",
        }
        return lead[self.outcome] + (f": {'; '.join(parts)}." if parts else ".")


def _reach(index: Index) -> tuple[int, str]:
    """How many stages a run got through, and words for how it ended."""
    failure = index.record.failure
    if failure is None:
        return len(STAGES), "correct" if summary.figures(index).correct else "no failure"
    words = "wrong numbers" if failure.kind == "wrong_numbers" else f"{failure.stage} failed"
    return STAGES.index(failure.stage), words


def _latency_change(figure: str, row: TimingChangeRow) -> Change:
    gain = row.speedup
    pace = f"{gain:.3g}x faster" if gain >= 1 else f"{1 / gain:.3g}x slower"
    direction = 0
    if row.same_machine and not row.within_noise:
        direction = 1 if gain > 1 else -1
    text = f"{pace}, {row.note}" if row.note else pace
    return Change(
        figure=figure, a=row.a_median_ms, b=row.b_median_ms, direction=direction, text=text
    )


def _figure_change(figure: str, before: float | None, after: float | None) -> Change:
    if before is None or after is None or before == after:
        return Change(figure=figure, a=before, b=after, direction=0, text="")
    growth = after - before
    if "bytes" in figure:
        amount = units.size(growth)
        notable = abs(growth) > max(4096, _NOTABLE_BYTES * before)
    else:
        amount = f"{growth:.4g}"
        notable = figure == "cpu_ops"
    direction = 0
    if notable:
        direction = -1 if growth > 0 else 1
    text = f"+{amount}" if growth > 0 else amount
    return Change(figure=figure, a=before, b=after, direction=direction, text=text)
