"""Gives a lowering's failure its place, its cause, and a fix that was tried."""

from explorer.capture.hooks import observing
from explorer.capture.log_capture import silenced
from explorer.diagnose import export, families, reduction
from explorer.diagnose.attempts import Attempts, is_same_error
from explorer.diagnose.case import Case
from explorer.lower import observed
from explorer.recipe import fixes
from explorer.recipe.fixes.keep_on_cpu import KeepOnCpu, op_to_keep
from explorer.record.run import Failure, Record

# More calls than this, left when the time ran out, are not yet a place.
_FEW_CALLS = 5
_MOST_KINDS_KEPT = 4


def diagnose(case: Case) -> None:
    """Find the place and the cause of the run's failure, if it has one, and try a fix."""
    record = case.record
    if (failure := record.failure) is None:
        return
    with (
        observed.ending_in_the_record(case.observation),
        observing(record, "export", "Other ways to export"),
        silenced(),
    ):
        if explained := export.explained(case):
            record.revise_failure(failure := explained)
    is_hung = families.explained(failure).cause == "hung"
    searches = case.settings.search_seconds > 0 and not (
        record.interrupted or is_hung or reduction.why_not_reducible(record)
    )
    with case.stages.working(failure.stage, "looking into the failure"):
        if searches and _has_no_place(failure):
            with observing(record, failure.stage, "The search for the fewest ops that fail"):
                reduction.reduce(case, Attempts(case, failure))
                record.revise_failure(_at_fewest_calls(record, failure))
        _explain(case)
        if searches and failure.kind == "error":
            with observing(record, failure.stage, "A trial of the fix"):
                _try_keeping_on_cpu(case, Attempts(case, failure), failure)


def _has_no_place(failure: Failure) -> bool:
    """Wrong numbers in a runtime have had a search of their own."""
    return failure.op is None and (failure.kind == "error" or failure.cause == "faulty_pass")


def _at_fewest_calls(record: Record, failure: Failure) -> Failure:
    """At the last of them, which is where they meet."""
    found = record.reduction
    if found and found.aten_ids and (found.finished or len(found.aten_ids) <= _FEW_CALLS):
        return record.failure_at_call(failure, found.aten_ids[-1])
    return failure


def _explain(case: Case) -> None:
    record = case.record
    assert record.failure is not None
    for backend in case.recipe.backends:
        with observing(record, record.failure.stage, f"What {backend.name} knows of it"):
            known = backend.known_fault(record, record.failure)
            record.revise_failure(known or backend.explain_failure(record.failure))
    record.revise_failure(families.explained(record.failure))


def _try_keeping_on_cpu(case: Case, attempts: Attempts, failure: Failure) -> None:
    """Where the error only moves to an op of another kind, that kind is kept there too."""
    record = case.record
    kept: list[str] = []
    op = op_to_keep(case.recipe, record)
    # A fix is offered only once it has been tried, so the first try needs no time to be left.
    while op and op not in kept and len(kept) < _MOST_KINDS_KEPT:
        if kept and not case.budget.has_time():
            return
        kept.append(op)
        fix = str(KeepOnCpu(",".join(kept)))
        case.stages.begin(failure.stage, f"trying {fix}")
        trial = attempts.on_whole(fixes.applied(attempts.recipe, [fix]))
        if trial.failure is None or not is_same_error(failure, trial.failure):
            record.tried_fixes[fix] = "fails otherwise" if trial.failure else "cures"
            return
        record.tried_fixes[fix] = "fails alike"
        op = op_to_keep(case.recipe, trial)
