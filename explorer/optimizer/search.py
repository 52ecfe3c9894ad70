"""`optimize`'s search: adds fixes to the best program so far, and keeps each proven gain."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

from explorer.devices.device import DeviceFault, RunFailed
from explorer.devices.machine import MachineLock
from explorer.errors import MachineFault
from explorer.optimizer import choices, interleaved
from explorer.optimizer.candidates import Attempt, Fixes, Lowerer
from explorer.optimizer.points import unfinished_stage
from explorer.recipe import fixes
from explorer.recipe.fixes.products_as_linear import ProductsAsLinear
from explorer.recipe.fixes.set_scheme import SetScheme
from explorer.record.optimization import Ending, InTurn, Search, Trial, TrialOutcome
from explorer.record.run import Failure, Record


class _OutOfTime(Exception):
    """The next lowering would end after the budget."""


class Searcher:
    """One greedy search over a model's fixes, within a time budget.

    The exact fixes are tried first, and the rewrites among them all at once. Then, with
    `quantizes`, so is each named quantisation scheme.
    """

    def __init__(self, lowerer: Lowerer, budget_seconds: float, *, quantizes: bool) -> None:
        self._lowerer, self._experiment, self._quantizes = lowerer, lowerer.experiment, quantizes
        self._started = time.monotonic()
        self._deadline, self._longest = self._started + budget_seconds, 0.0
        self._trials: list[Trial] = []
        self._tried: set[str] = set()
        self._tried_together: set[str] = set()
        # The first correct program, which is the baseline unless that failed or was wrong.
        self._first: Attempt | None = None
        self._best: Attempt | None = None
        self._best_at: int | None = None

    def run(self, pte: Path | None) -> Search:
        """Search until the fixes or the budget run out, or Ctrl-C. `pte` gets the best program."""
        ending: Ending = "finished"
        fault = ""
        with contextlib.closing(self._lowerer), self._experiment.searching():
            try:
                self._exact_fixes()
                if self._quantizes and self._best:
                    self._schemes(self._best.fixes)
            except _OutOfTime:
                ending = "budget"
            except DeviceFault as error:
                ending, fault = "device fault", str(error)
            except KeyboardInterrupt:
                if not self._trials:
                    raise
                ending = "interrupted"
        if pte and self._best and self._best.program:
            self._best.program.save(pte)
        seconds = time.monotonic() - self._started
        return Search(tuple(self._trials), self._best_at, ending, seconds, fault)

    def _exact_fixes(self) -> None:
        """Lower the baseline, and then try each exact fix that the best run so far offers."""
        latest = self._try((), ())
        while waiting := [f for f in choices.worth_trying(latest.record) if f not in self._tried]:
            if self._best and self._together(self._best):
                latest = self._best
                continue
            chains = itertools.accumulate(((fix,) for fix in waiting), initial=latest.fixes)
            self._lowerer.expect([fixes.in_order(each) for each in chains][1:])
            self._tried.add(waiting[0])
            attempt = self._try(latest.fixes, (waiting[0],))
            if attempt is self._best:
                # What broke an earlier candidate may be gone now.
                failed = (trial.added for trial in self._trials if trial.outcome == "failed")
                self._tried.difference_update(each[0] for each in failed if len(each) == 1)
            # Until a program is correct, build on the latest: a fix may only uncover another fault.
            latest = self._best or attempt

    def _together(self, best: Attempt) -> bool:
        """Try all the new rewrites at once, however little each gains. Returns whether that won.

        If it did, each one that might cost time is then left out in turn.
        """
        offered = choices.worth_trying(best.record, least_share=0)
        new = (fix for fix in offered if fix not in self._tried | self._tried_together)
        rewrites = fixes.in_order(fix for fix in new if fixes.parsed(fix).is_rewrite)
        if len(rewrites) < 2:
            return False
        self._tried_together.update(rewrites)
        self._lowerer.expect([fixes.in_order((*best.fixes, *rewrites))])
        if self._try(best.fixes, rewrites) is not self._best:
            return False
        self._tried.update(rewrites)
        for fix in (each for each in rewrites if not fixes.parsed(each).only_removes_work):
            assert self._best is not None
            rest = tuple(each for each in self._best.fixes if each != fix)
            if set(rest) != set(best.fixes):
                self._try(rest, (), dropped=(fix,))
        return True

    def _schemes(self, exact: Fixes) -> None:
        """Try each usable scheme on top of the `exact` fixes, unless the model is quantised."""
        workload, recipe = self._experiment.workload, self._lowerer.recipe
        if self._best and "quantize" in self._best.record.stages:
            return
        offered = {scheme for backend in recipe.backends for scheme in backend.schemes}
        # Static scales from the example alone would pass here, and fail in use.
        usable = {"int8_dynamic": True, "int8": bool(workload.calibration), "8da4w": True}
        for scheme in (name for name, is_usable in usable.items() if is_usable and name in offered):
            self._scheme(exact, scheme)

    def _scheme(self, exact: Fixes, scheme: str) -> None:
        """Try one scheme. The quantise stage alone shows which layers to leave in float."""
        added: Fixes = (str(SetScheme(scheme)),)
        quantized = self._lower((*exact, *added), "quantize").record
        if scheme != "8da4w" and choices.has_float_products(quantized):
            added = (ProductsAsLinear.name, *added)
            quantized = self._lower((*exact, *added), "quantize").record
        found = quantized.quantization
        if found and not any(layer.quantized for layer in found.layers):
            return
        if found and found.lacks_evidence:
            self._trials.append(Trial(added, quantized, "not judged"))
            return
        keep_float = choices.recovery_fix(quantized)
        if not (found and choices.is_too_lossy(quantized)):
            if choices.fault(self._try(exact, added).record) != "inaccurate":
                return
        elif keep_float is None:
            self._trials.append(Trial(added, quantized, "inaccurate"))
        if keep_float:
            self._try(exact, (*added, keep_float))

    def _lower(self, candidate: Fixes, until: str = "benchmark") -> Attempt:
        """Lower a candidate, unless that would overrun the budget. The baseline always is."""
        started = time.monotonic()
        if self._trials and started + self._longest > self._deadline:
            raise _OutOfTime
        try:
            attempt = self._lowerer.lower(fixes.in_order(candidate), until)
        except MachineFault as error:
            failure = Failure("export", "the executor", str(error))
            attempt = Attempt(candidate, Record(fixes=candidate, failure=failure), None)
        self._longest = max(self._longest, time.monotonic() - started)
        if attempt.record.interrupted and until != "benchmark":
            raise KeyboardInterrupt
        return attempt

    def _try(self, on: Fixes, added: Fixes, dropped: Fixes = ()) -> Attempt:
        """Lower and judge `added` on top of the fixes `on`, and update the best so far.

        `dropped` are the best one's fixes that `on` lacks.
        """
        attempt, is_baseline = self._lower((*on, *added)), not self._trials
        stage = attempt.record.device and unfinished_stage(attempt.record)
        if stage and stage.status == "unavailable":
            # Later candidates could not be judged either, and this one is not to blame.
            self._trials += [Trial(added, attempt.record, "baseline")] if is_baseline else []
            raise DeviceFault(stage.detail)
        trial = dataclasses.replace(self._judged(attempt, added), dropped=dropped)
        self._trials.append(trial)
        if trial.outcome == "interrupted":
            raise KeyboardInterrupt
        if trial.outcome == "kept" or (is_baseline and choices.fault(attempt.record) is None):
            self._first, self._best = self._first or attempt, attempt
            self._best_at = len(self._trials) - 1
        return attempt

    def _judged(self, attempt: Attempt, added: Fixes) -> Trial:
        record, best = attempt.record, self._best
        outcome = choices.fault(record)
        if not self._trials:
            return Trial(added, record, "interrupted" if record.interrupted else "baseline")
        is_exact = all(fixes.parsed(fix).exact for fix in added)
        if self._first and is_exact:
            outcome = outcome or choices.changes_the_numbers(self._first.record, record)
        if outcome or best is None or self._first is None:
            return Trial(added, record, outcome or "kept")
        if not (record.timings and best.record.timings):
            return Trial(added, record, self._untimed(best, record, is_exact=is_exact))
        try:
            against_first, against_best = self._in_turn([self._first, best, attempt])
        except RunFailed:
            return Trial(added, record, "failed")
        outcome = choices.by_time(best.record, record, against_best, against_first)
        return Trial(added, record, outcome, against_first, against_best)

    def _untimed(self, best: Attempt, record: Record, *, is_exact: bool) -> TrialOutcome:
        if best.record.timings:
            return "failed"
        if not is_exact and not choices.is_accurate_in_eager(record):
            return "inaccurate"
        return choices.by_counts(best.record, record)

    def _in_turn(self, attempts: Sequence[Attempt]) -> tuple[InTurn, InTurn]:
        """Time three attempts in turn: the last against the first, and against the second."""
        experiment = self._experiment
        programs = {id(each): each.program for each in attempts if each.program}
        # Candidates that are being lowered on this machine wait meanwhile.
        with MachineLock() as lock, lock.alone():
            timings = interleaved.time_in_turn(experiment, list(programs.values()))
        first, best, last = (
            interleaved.summed(timings[list(programs).index(id(each))]) for each in attempts
        )
        return InTurn(first, last), InTurn(best, last)
