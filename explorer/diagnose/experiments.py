"""Looks for the smallest general change that makes a failure go away.

A change is tried on the fewest ops that fail, where a try is cheap, and then on the whole model.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from explorer.capture.exported import aten_ids
from explorer.diagnose import reduction
from explorer.diagnose.attempts import Attempts
from explorer.diagnose.case import Case
from explorer.fx import marks, nodes
from explorer.recipe import fixes
from explorer.recipe.editing import tensor_arguments
from explorer.recipe.fixes.contiguous import Contiguous
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.fixes.fold_constants import FoldConstantsFix
from explorer.recipe.fixes.plain_dtypes import PlainDtypes, plain_dtype
from explorer.recipe.fixes.set_option import SetOption
from explorer.record.graph import Suggestion
from explorer.record.run import Failure, FixOutcome, Record
from explorer.util import units

# In a model of no more calls than this, cutting a part out costs more than it saves.
_FEW_CALLS = 20
_FIXED_SIZES = "fixed sizes"


@dataclass(frozen=True)
class Change:
    """A fix to try, with what to say if it cures.

    Attributes:
        shown: What the cure shows about the failure.
        by_hand: The same change, as the user would make it in the model or the script.
    """

    fix: Fix
    shown: str
    by_hand: str
    advice: str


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
        self._try_in_turn((*self._of_arguments(), *self._of_the_graph()))

    def try_settings(self) -> None:
        """Try the other value of each of the backend's switches, and then fixed sizes."""
        self._try_in_turn(self._of_options())
        case, failure, programs = self._case, self._failure, self._case.artefacts.programs
        is_dynamic = any(each.range_constraints for each in programs.values())
        has_examples = programs.keys() <= case.workload.examples.keys()
        # In the runtime, fixed sizes would only avoid the input that fails.
        can_help = is_dynamic and has_examples and failure.stage != "verify"
        if not can_help or is_cured(self._record) or not case.budget.has_time():
            return
        case.stages.begin(failure.stage, f"trying {_FIXED_SIZES}")
        self._note(self._record.tried_fixes, _FIXED_SIZES, self._attempts.with_fixed_sizes())
        if is_cured(self._record):
            by_hand = "Export at fixed sizes and pad the input (tried: the failure is gone)."
            suggestion = failure.suggestion or Suggestion(by_hand)
            self._conclude("It fails only with dynamic sizes.", suggestion)

    def _try_in_turn(self, changes: Iterable[Change]) -> None:
        case, record = self._case, self._record
        for change in changes:
            if is_cured(record) or not case.budget.has_time():
                return
            name = str(change.fix)
            recipe = fixes.applied(self._attempts.recipe, [name])
            if self._wants_a_part:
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
                self._conclude(change.shown, Suggestion(by_hand, name, advice.strip()))

    def _note(self, outcomes: dict[str, FixOutcome], change: str, attempt: Record) -> None:
        if attempt.failure:
            is_alike = self._attempts.fails_alike(attempt)
            outcomes[change] = "fails alike" if is_alike else "fails otherwise"
        elif not self._attempts.says_nothing(attempt):
            outcomes[change] = "cures"

    def _conclude(self, shown: str, suggestion: Suggestion) -> None:
        revised = dataclasses.replace(self._failure, shown=shown, suggestion=suggestion)
        self._record.revise_failure(revised)

    def _call(self) -> Node | None:
        """The exported graph's call at which the failure is placed."""
        record, failure = self._record, self._failure
        ids = aten_ids(self._case.artefacts.programs)
        if failure.op_id is not None:
            return next(
                (n for n, at in ids.items() if at == record.ops[failure.op_id].origin), None
            )
        here = (failure.op, failure.file, failure.line)
        calls = ((node, record.aten[at]) for node, at in ids.items())
        return next((node for node, e in calls if (e.op, e.site.file, e.site.line) == here), None)

    def _of_arguments(self) -> Iterator[Change]:
        call = self._call()
        if call is None or not (op := nodes.op_name(call.target)).startswith("aten."):
            return
        names = nodes.argument_names(call)
        given = {names.get(each, "input"): each.meta["val"] for each in tensor_arguments(call)}
        if strided := {name: each for name, each in given.items() if not each.is_contiguous()}:
            which = units.listing(
                [f"`{n}` is {_memory_order(each)}" for n, each in strided.items()]
            )
            yield Change(
                Contiguous.of([op]),
                f"It fails only when its {which}.",
                f"By hand, call `.contiguous()` on {'them' if len(strided) > 1 else 'it'} there.",
                "The fix gives that op contiguous tensors",
            )
        unusual = {e.dtype for e in given.values() if e.dtype != plain_dtype(e.dtype)}
        if unusual and not self._record.quantization:
            old = units.listing(sorted(map(nodes.dtype_name, unusual)))
            new = sorted({nodes.dtype_name(plain_dtype(each)) for each in unusual})
            casts = " or ".join(f"`.to(torch.{each})`" for each in new)
            yield Change(
                PlainDtypes.of([op]),
                f"It fails only in {old}.",
                f"By hand, convert its inputs with {casts}, and its result back.",
                f"The fix computes that op in {units.listing(new)}",
            )

    def _of_the_graph(self) -> Iterator[Change]:
        record, failure, edge = self._record, self._failure, self._case.artefacts.edge
        if failure.op_id is None or edge is None:
            return
        if record.ops[failure.op_id].constant and FoldConstantsFix.name not in record.fixes:
            yield Change(
                FoldConstantsFix(),
                "It fails only while work on constants is left in the graph.",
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

    def _of_options(self) -> Iterator[Change]:
        record, failure = self._record, self._failure
        holder = record.partitions_by_op().get(-1 if failure.op_id is None else failure.op_id)
        for choice in self._case.recipe.choices:
            if choice.given or holder is None or holder.backend != choice.backend.name:
                continue
            for option in choice.backend.options():
                if option.kind == "bool" and not option.no_effect:
                    was = bool(choice.options.get(option.name, option.default))
                    yield Change(
                        SetOption(f"{option.name}={str(not was).lower()}"),
                        f"It fails only with `{option.name}={was}`.",
                        "",
                        f"The fix sets that option to {not was}",
                    )


def is_cured(record: Record) -> bool:
    """Whether some change has been seen to remove the run's failure."""
    return "cures" in record.tried_fixes.values()


def can_be_repeated(case: Case, failure: Failure) -> bool:
    """Whether an attempt would meet this failure. It has no eager model, and makes no sequence."""
    return bool(failure.op) and not (failure.stage == "verify" and case.workload.steps)


def _memory_order(tensor: torch.Tensor) -> str:
    is_last = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return "channels-last" if is_last else "not contiguous"
