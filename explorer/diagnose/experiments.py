"""Looks for the smallest general change that makes a failure go away.

A change is tried on the fewest ops that fail, where a try is cheap, and then on the whole model.
"""

import dataclasses
from collections.abc import Iterable, Iterator

from explorer.diagnose import reduction
from explorer.diagnose.attempts import Attempts
from explorer.diagnose.case import Case
from explorer.diagnose.changes import (
    Change,
    can_fix_sizes,
    to_contiguous,
    to_plain_dtypes,
    to_switches,
)
from explorer.fx import marks, nodes
from explorer.recipe import fixes
from explorer.recipe.fixes.fold_constants import FoldConstantsFix
from explorer.recipe.fixes.plain_outputs import PlainOutputs
from explorer.record.experiments import FIXED_SIZES
from explorer.record.graph import Suggestion
from explorer.record.run import Failure, FixOutcome, Record

# In a model of no more calls than this, cutting a part out costs more than it saves.
_FEW_CALLS = 20


class Experiments:
    """Tries changes on a run's failure, and notes each outcome in the record.

    Args:
        smallest: The fewest ops that fail, if they have been searched for already.
    """

    def __init__(self, case: Case, smallest: reduction.Smallest | None) -> None:
        assert case.record.failure is not None
        self._case, self._record, self._failure = case, case.record, case.record.failure
        self._attempts = Attempts(case, self._failure)
        self._smallest = smallest
        self._wants_a_part = smallest is None and len(case.record.aten) > _FEW_CALLS

    def try_rewrites(self) -> None:
        """Try each change to the failing op's arguments, and each fix that would rewrite it."""
        call = self._case.call_at(self._failure)
        of_call = (*to_contiguous(call), *to_plain_dtypes(call, self._record)) if call else ()
        self._try_in_turn((*self._of_the_explanation(), *of_call, *self._of_the_graph()))

    def try_settings(self) -> None:
        """Try the other value of each of the backend's switches, and then fixed sizes."""
        case, failure = self._case, self._failure
        holder = self._record.partition_of(failure.op_id)
        self._try_in_turn(to_switches(case.recipe, [holder.backend] if holder else []))
        # In the runtime, fixed sizes would only avoid the input that fails.
        can_help = failure.op and can_fix_sizes(case) and failure.stage != "verify"
        if not can_help or is_cured(self._record) or not case.budget.has_time():
            return
        case.stages.begin(failure.stage, f"trying {FIXED_SIZES}")
        self._note(self._record.tried_fixes, FIXED_SIZES, self._attempts.with_fixed_sizes())
        if is_cured(self._record):
            by_hand = "Export at fixed sizes and pad the input (tried: the failure is gone)."
            suggestion = failure.suggestion or Suggestion(by_hand, tried=True)
            self._conclude("It fails only with dynamic sizes.", suggestion)

    def _try_in_turn(self, changes: Iterable[Change]) -> None:
        case, record = self._case, self._record
        for change in changes:
            if is_cured(record) or not case.budget.has_time():
                return
            name = str(change.fix)
            if name in (*record.tried_fixes, *record.tried_on_part, *record.fixes):
                continue
            recipe = fixes.applied(self._attempts.recipe, [name])
            if self._wants_a_part and self._failure.op:
                self._wants_a_part = False
                self._smallest = reduction.first_part(case, self._attempts)
            case.stages.begin(self._failure.stage, f"trying {name}")
            if part := self._smallest:
                found = self._attempts.on_fragment(part.method, part.fragment, recipe=recipe)
                self._note(record.tried_on_part, name, found)
                if found.failure:
                    continue
            self._note(record.tried_fixes, name, self._attempts.on_whole(recipe))
            if is_cured(record):
                known = self._failure.suggestion
                by_hand = known.by_hand if known else change.by_hand
                advice = f"{change.advice.rstrip('.')} (tried: the failure is gone). {by_hand}"
                shown = change.only_if and f"It fails only {change.only_if}."
                self._conclude(shown, Suggestion(by_hand, name, advice.strip(), tried=True))

    def _note(self, outcomes: dict[str, FixOutcome], change: str, attempt: Record) -> None:
        if attempt.failure:
            is_alike = self._attempts.fails_alike(attempt)
            outcomes[change] = "fails alike" if is_alike else "fails otherwise"
        elif not self._attempts.says_nothing(attempt):
            outcomes[change] = "cures"

    def _conclude(self, shown: str, suggestion: Suggestion) -> None:
        revised = dataclasses.replace(self._failure, shown=shown, suggestion=suggestion)
        self._record.revise_failure(revised)

    def _of_the_explanation(self) -> Iterator[Change]:
        known = self._failure.suggestion
        if self._failure.cause == "not_flattened":
            yield Change(PlainOutputs(), "", "", "The fix returns a flat tuple")
        # In the runtime, a later search finds which ops to keep on the CPU.
        is_for_later = self._failure.stage != "preprocess"
        if known and known.fix and not (is_for_later and known.fix.startswith("keep_on_cpu")):
            yield Change(fixes.parsed(known.fix), "", "", known.advice)

    def _of_the_graph(self) -> Iterator[Change]:
        record, failure, edge = self._record, self._failure, self._case.artefacts.edge
        if failure.op_id is None or edge is None:
            return
        if record.ops[failure.op_id].constant and FoldConstantsFix.name not in record.fixes:
            yield Change(
                FoldConstantsFix(),
                "while work on constants is left in the graph",
                "By hand, compute that value once, in `__init__`.",
                "The fix computes it at export time",
            )
        every = (
            node for each in edge.programs.values() for _, node in nodes.walk(each.graph_module)
        )
        for node in (
            each for each in every if nodes.is_op(each) and marks.op_id(each) == failure.op_id
        ):
            for fix in fixes.on_offer(self._case.recipe, record):
                is_for_it = fix.advice and fix.exact and failure.op_id in fix.works_on(record)
                if is_for_it and fix.fits(node, record):
                    yield Change(fix, "", "", fix.advice_for(node))


def is_cured(record: Record) -> bool:
    """Whether some change has been seen to remove the run's failure."""
    return "cures" in record.tried_fixes.values()


def can_be_repeated(case: Case, failure: Failure) -> bool:
    """Whether an attempt would meet this failure. A quantised model's makes no sequence."""
    is_in_a_step = failure.stage == "verify" and case.workload.steps
    return not (is_in_a_step and "quantize" in case.record.stages)
