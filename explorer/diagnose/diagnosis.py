"""Finds where and why a lowering failed, and tries the fixes that may cure it."""

import dataclasses
import functools
from collections.abc import Callable

from explorer.capture.hooks import observing
from explorer.capture.log_capture import silenced
from explorer.capture.source import site_of
from explorer.diagnose import export, families, reduction
from explorer.diagnose.attempts import Attempts, is_same_error
from explorer.diagnose.case import Case
from explorer.diagnose.experiments import Experiments, can_be_repeated, is_cured
from explorer.diagnose.kernels import lacks_kernel, try_decomposing
from explorer.fx import nodes
from explorer.lower import observed
from explorer.recipe import fixes
from explorer.recipe.fixes.keep_on_cpu import KeepOnCpu, op_to_keep
from explorer.record.run import Failure, Record
from explorer.util import units

# If the time runs out with more ops left than this, the failure is not placed at any of them.
_FEW_CALLS = 5
_MOST_KINDS_KEPT = 4
# Cutting the graph down leaves this share of the budget.
_SHARE_FOR_THE_CURE = 0.25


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
    smallest, spare = None, _SHARE_FOR_THE_CURE * case.budget.seconds
    with case.stages.working(failure.stage, "looking into the failure"):
        if searches and _has_no_place(failure):
            with observing(record, failure.stage, "The search for the fewest ops that fail"):
                smallest = reduction.reduce(case, Attempts(case, failure), spare)
                record.revise_failure(_at_fewest_calls(record, failure))
        _explain(case)
        if searches and can_be_repeated(case, failure):
            _seek_a_cure(case, failure, Experiments(case, smallest))


def _seek_a_cure(case: Case, failure: Failure, experiments: Experiments) -> None:
    """Try changes until one cures, from the one that alters the least."""
    record = case.record
    assert record.failure is not None

    def keep_on_cpu() -> None:
        _try_keeping_on_cpu(case, Attempts(case, failure), failure)

    searches: dict[str, Callable[[], None]] = {
        "rewrites of the op": experiments.try_rewrites,
        "the keep_on_cpu fix": keep_on_cpu,
        "the decompose fix": functools.partial(try_decomposing, case),
        "other settings": experiments.try_settings,
    }
    # On a large model there is time for one try, and little else gives an op a kernel.
    first = "the decompose fix" if lacks_kernel(record.failure) else None
    for what in sorted(searches, key=lambda each: each != first):
        if not is_cured(record) and case.budget.has_time():
            with observing(record, failure.stage, f"The test of {what}"):
                searches[what]()


def _has_no_place(failure: Failure) -> bool:
    """Whether the failure needs the graph cut down to find its op.

    Wrong numbers do not, unless a simulation showed them, since they have had their own search.
    """
    is_the_backends = failure.cause in ("faulty_pass", "wrong_delegate")
    return failure.op is None and (failure.kind == "error" or is_the_backends)


def _at_fewest_calls(record: Record, failure: Failure) -> Failure:
    """The failure placed at the last op of the smallest failing fragment, if that is small."""
    found = record.reduction
    if found and found.aten_ids and (found.finished or len(found.aten_ids) <= _FEW_CALLS):
        # The ops outside the failing partition may only keep the others alive.
        held = next((p.op_ids for p in record.partitions if p.id == failure.partition), ())
        inside = [each for each in found.aten_ids if each in {record.ops[i].origin for i in held}]
        return record.failure_at_call(failure, (inside or found.aten_ids)[-1])
    return failure


def _explain(case: Case) -> None:
    """Add what the backends and the known error families say about the failure."""
    record = case.record
    assert record.failure is not None
    for backend in case.recipe.backends:
        with observing(record, record.failure.stage, f"The explanation from {backend.name}"):
            known = backend.known_fault(record, record.failure)
            record.revise_failure(known or backend.explain_failure(record.failure))
    record.revise_failure(families.explained(record.failure))
    with observing(record, record.failure.stage, "The line that makes a size depend on data"):
        record.revise_failure(_with_origin_of_size(case, record.failure))


def _with_origin_of_size(case: Case, failure: Failure) -> Failure:
    """The failure with the call that first made its op's sizes depend on data, if one did."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    call = case.call_at(failure) if failure.cause in ("data_dependent", "unbounded_size") else None
    if call is None:
        return failure
    values = [each.meta["val"] for each in (call, *call.all_input_nodes) if "val" in each.meta]
    symbols = set(free_unbacked_symbols(values))
    makers = (n for n in call.graph.nodes if symbols & set(n.meta.get("unbacked_bindings") or ()))
    if (maker := next(makers, call)) is call:
        return failure
    origin = f"`{units.short_op(nodes.op_name(maker.target))}` at {site_of(maker).describe()}"
    lead = f"{failure.explanation} That value comes from {origin}, and reaches this op."
    return dataclasses.replace(failure, explanation=lead)


def _try_keeping_on_cpu(case: Case, attempts: Attempts, failure: Failure) -> None:
    """Lower again with the failing op not delegated, and record whether that helps.

    If the error only moves to an op of another kind, that kind is left out of the delegate too.
    """
    record = case.record
    kept: list[str] = []
    op = op_to_keep(case.recipe, record)
    while op and op not in kept and len(kept) < _MOST_KINDS_KEPT:
        if not case.budget.has_time():
            return
        kept.append(op)
        fix = str(KeepOnCpu(",".join(kept)))
        case.stages.begin(failure.stage, f"trying {fix}")
        attempt = attempts.on_whole(fixes.applied(attempts.recipe, [fix]))
        if attempts.says_nothing(attempt):
            return
        if attempt.failure is None or not is_same_error(failure, attempt.failure):
            record.tried_fixes[fix] = "fails otherwise" if attempt.failure else "cures"
            return
        record.tried_fixes[fix] = "fails alike"
        op = op_to_keep(case.recipe, attempt)
