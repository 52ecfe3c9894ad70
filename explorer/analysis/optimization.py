"""A search's trials as rows, and its result in words."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from explorer.analysis import summary, timing
from explorer.analysis.claims import claims
from explorer.analysis.headline import Headline, accuracy_in_words, headline
from explorer.analysis.index import Index
from explorer.analysis.tables.rows import Private
from explorer.record.optimization import InTurn, Search, Trial
from explorer.record.quantization import worst_sqnr
from explorer.record.run import Record
from explorer.util import units
from explorer.util.ratios import Ratio

_ENDINGS = {
    "budget": "The time budget ran out first.",
    "interrupted": "The search was interrupted.",
}
_UNTIMED = (
    "The program cannot run {}, so nothing was verified or timed: candidates were judged by the "
    "ops delegated{} and by size."
)


@dataclass(frozen=True, kw_only=True)
class TrialRow:
    """One trial of a search.

    `speedup` is over the baseline, and `gain` over the best trial before it, each timed in turn.
    """

    fixes: list[str]
    outcome: str
    median_ms: float | None
    speedup: float | None
    speedup_low: float | None
    speedup_high: float | None
    file_bytes: int | None
    arena_bytes: int | None
    sqnr_db: float | None
    added: list[str]
    gain: float | None
    cpu_ops: int | None
    detail: str
    cycles: int | None
    dropped: list[str]
    is_best: Private[bool]
    on_device: Private[bool]


def in_brief(fixes: Iterable[str]) -> list[str]:
    """The fixes' names, with a `keep_float` of several modules shortened to their count."""
    return [
        f"keep_float for {fix.count(',') + 1} modules"
        if fix.startswith("keep_float:") and "," in fix
        else fix
        for fix in fixes
    ]


def change_of(row: TrialRow) -> str:
    """How a trial differs from the best one before it. Empty for the baseline."""
    return f"without {', '.join(row.dropped)}" if row.dropped else ", ".join(in_brief(row.added))


def _ratio(timed: InTurn | None) -> Ratio | None:
    return timing.paired_ratio(timed.before, timed.after) if timed else None


def _baseline_ms(search: Search) -> float | None:
    """The baseline's median when timed in turn with the best trial, or else with the last one."""
    best = [] if search.best is None else [search.trials[search.best]]
    timings = (each.against_baseline for each in (*best, *reversed(search.trials)))
    if timed := next(filter(None, timings), None):
        return timing.median(timed.before)
    return summary.figures(Index(search.trials[search.best or 0].record)).median_ms


def trial_rows(search: Search) -> Iterator[TrialRow]:
    """A row for each trial.

    Each median is the baseline's divided by the trial's speed-up, so that trials that were timed at
    different moments compare.
    """
    baseline_ms = _baseline_ms(search)
    kept = (at for at, each in enumerate(search.trials) if each.outcome == "kept")
    baseline_failed = search.trials[0].record.failure is not None
    first_right = next(kept, None) if baseline_failed else 0
    for at, trial in enumerate(search.trials):
        figures, found = summary.figures(Index(trial.record)), trial.record.quantization
        ratio = (
            Ratio(1, 1, 1) if at == first_right and baseline_ms else _ratio(trial.against_baseline)
        )
        gain = _ratio(trial.against_best)
        yield TrialRow(
            fixes=list(trial.record.fixes),
            outcome=trial.outcome,
            median_ms=baseline_ms / ratio.value if ratio and baseline_ms else None,
            speedup=ratio.value if ratio else None,
            speedup_low=ratio.low if ratio else None,
            speedup_high=ratio.high if ratio else None,
            file_bytes=figures.file_bytes,
            arena_bytes=figures.arena_bytes,
            sqnr_db=worst_sqnr(found.accuracy) if found else None,
            added=list(trial.added),
            gain=gain.value if gain else None,
            cpu_ops=figures.cpu_ops,
            detail=trial.record.failure.summary if trial.record.failure else "",
            cycles=figures.cycles,
            dropped=list(trial.dropped),
            is_best=at == search.best,
            on_device=search.trials[0].record.device is not None,
        )


def verdict(search: Search) -> Headline:
    """The search's result in words: what it gained, and what it left unchecked."""
    ending = [_ENDINGS[search.ending]] if search.ending in _ENDINGS else []
    baseline = search.trials[0]
    if search.fault:
        ending = [f"The search stopped early: {search.fault.rstrip('.')}."]
        if len(search.trials) == 1 and search.best is None:
            return Headline("plain", f"No program was checked. {ending[0]}")
    if search.best is None:
        lead = headline(Index(baseline.record)).text
        on = f" on {baseline.record.device.in_words}" if baseline.record.device else ""
        return Headline("error", " ".join((f"No correct program was found{on}.", *ending, lead)))
    best = search.trials[search.best]
    doubts = [*ending, *_doubts(search, best.record)]
    device = best.record.device
    where = [f"The times are from {device.in_words}."] if device and best.record.timings else []
    if search.best == 0:
        return Headline("plain", " ".join((_nothing_gained(search), *where, *doubts)))
    found, sentences = best.record.quantization, [_what_it_gave(baseline, best), *where]
    sentences += accuracy_in_words(best.record) if found and found.can_be_judged else []
    return Headline("plain" if doubts[len(ending) :] else "good", " ".join((*sentences, *doubts)))


def _doubts(search: Search, best: Record) -> Iterator[str]:
    """Sentences on what was left unchecked, in the best program or among the candidates."""
    claimed = claims(Index(best))
    if software := next((each for each in best.drivers if each.is_software), None):
        yield f"Nothing was timed on {software}: candidates were judged by ops delegated and size."
    elif not best.timings:
        where = f"on {best.device.in_words}" if best.device else "here"
        yield _UNTIMED.format(where, ", by estimated cycles" if best.estimates else "")
    else:
        for claim in claimed.values():
            if claim.status == "unchecked" and claim.claim != "speed":
                yield f"The claim `{claim.claim}` was not checked: {claim.detail}."
    unjudged = (each.record for each in search.trials if each.outcome == "not judged")
    if record := next(unjudged, None):
        why = claims(Index(record))["accuracy"].detail
        yield f"Quantisation was left out, since its accuracy cannot be judged: {why}."


def _nothing_gained(search: Search) -> str:
    outcomes = [each.outcome for each in search.trials[1:] if each.outcome != "interrupted"]
    candidates = units.count(len(outcomes), "candidate")
    if noisy := outcomes.count("too noisy"):
        quieter = (
            "a cooler or idler device" if search.trials[0].record.device else "a quieter machine"
        )
        return (
            f"No gain was shown: the timings of {noisy} of {candidates} were too noisy to tell. "
            f"Try {quieter}, or raise `benchmark_seconds`."
        )
    if not outcomes:
        if search.ending == "finished":
            return "Nothing helps: no fix applies to what this model spends its time on."
        return "No trial of a fix finished." if search.trials[1:] else "No fix was tried."
    if search.ending != "finished" or "not judged" in outcomes:
        return f"No gain was shown by the {candidates} tried so far."
    return f"Nothing helped: of {candidates}, none beat the model as it is."


def _what_it_gave(baseline: Trial, best: Trial) -> str:
    added = (fix for fix in best.record.fixes if fix not in baseline.record.fixes)
    fixes = units.listing(in_brief(added), 8)
    if baseline.record.failure:
        return f"With {fixes} it no longer fails."
    if timed := best.against_baseline:
        before, ratio = timing.median(timed.before), timing.paired_ratio(timed.before, timed.after)
        times = f"{units.duration(before)} → {units.duration(before / ratio.value)}"
        return f"With {fixes}: {times}, {ratio}."
    old, new = (summary.figures(Index(each.record)) for each in (baseline, best))
    sizes = f"{units.size(old.file_bytes or 0)} → {units.size(new.file_bytes or 0)}"
    counts = f"{old.cpu_ops} → {new.cpu_ops} ops not delegated"
    if new.cycles:
        counts += f"; {old.cycles or 0:,} → {new.cycles:,} estimated cycles on the NPU"
    return f"With {fixes}: {counts}; file {sizes}."
