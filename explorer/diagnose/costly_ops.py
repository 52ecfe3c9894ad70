"""Looks for a change that has a costly op delegated, where no fix is known for it.

A change is tried on the op alone, as far as `tag`. The whole model must then be right with it,
and quicker on that op's lines if the run was timed.
"""

import dataclasses
from collections.abc import Collection, Iterator

from explorer.analysis.findings.speed import non_delegated_ops
from explorer.analysis.index import Index
from explorer.capture.hooks import observing
from explorer.diagnose.attempts import Lowerings
from explorer.diagnose.case import Case
from explorer.diagnose.changes import (
    Change,
    can_fix_sizes,
    to_plain_dtypes,
    to_switches,
)
from explorer.diagnose.fragment import Cutter
from explorer.recipe import fixes
from explorer.recipe.fixes.decompose import Decompose, can_decompose
from explorer.recipe.fixes.fix import undelegated_ops
from explorer.record.experiments import FIXED_SIZES, DelegationOutcome, DelegationTry, LineCost
from explorer.record.graph import Frame, Op, Suggestion
from explorer.record.run import Record
from explorer.util import units

_MOST_OPS, _DEEPEST_DECOMPOSITION = 3, 2
# The two profiles are not taken in turn, so a smaller gain may be noise.
_LEAST_SPEED_UP = 1.3
_Lines = Collection[tuple[Frame, ...]]


def cost_of_lines(record: Record, lines: _Lines) -> LineCost | None:
    """The profiled time of the ops from these Python stacks, or None if they have none."""
    index = Index(record)
    ms = index.ms(op.id for op in record.ops if op.site.frames in lines)
    return None if ms is None else LineCost(ms, min(1.0, ms / index.total_ms))


def seek_delegation(case: Case) -> None:
    """Try changes on the costliest ops that a finding warns of and has no fix for."""
    record = case.record
    warnings = (each for each in non_delegated_ops(Index(record)) if each.severity == "warning")
    unfixed = [e for e in warnings if e.cost and e.named_op_id is not None and not e.advice.fix]
    unfixed.sort(key=lambda each: each.cost.share if each.cost else 0, reverse=True)
    for finding in unfixed[:_MOST_OPS]:
        op = record.ops[finding.named_op_id or 0]
        lines = {record.ops[each].site.frames for each in finding.op_ids}
        if not (op.branch or op.quantisation or op.moves_data) and case.budget.has_time():
            with observing(record, "tag", f"The search for a way to delegate {op.op}"):
                _Search(case, op, lines).run()


class _Search:
    def __init__(self, case: Case, op: Op, lines: _Lines) -> None:
        self._case, self._record, self._op, self._lines = case, case.record, op, lines
        self._lowerings, self._call = Lowerings(case), case.call_of(op.origin)
        own = (each for each in case.record.refusals if each.op_id == op.id)
        # No dtype, option or size helps with a backend that does not have the op at all.
        self._choosy = [each.partitioner for each in own if each.obstacle != "no_support"]
        self._left: list[str] = []

    def run(self) -> None:
        case, call, method = self._case, self._call, self._op.method
        if call is None or not case.workload.inputs[method]:
            return
        if self._was_left_in_float():
            self._try_before_quantising()
            return
        if not (self._choosy or self._decomposable([self._op.op])):
            return
        example = case.model.flat(method, case.workload.inputs[method][0])
        self._part = Cutter(case.artefacts.programs[method], example, example).fragment([call])
        for change in self._changes():
            if not case.budget.has_time() or self._helps(change):
                return
        if self._choosy and can_fix_sizes(case) and any(self._part.axes.values()):
            self._try_fixed_sizes()

    def _decomposable(self, edge_ops: list[str]) -> list[str]:
        assert self._op.origin is not None
        own = self._record.aten[self._op.origin].op
        names = [each for each in edge_ops if can_decompose(each)]
        return names and list(dict.fromkeys(filter(can_decompose, (own, *names))))

    def _changes(self) -> Iterator[Change]:
        assert self._call is not None
        if self._choosy:
            yield from to_plain_dtypes(self._call, self._record)
            yield from to_switches(self._case.recipe, self._choosy, for_tagging=True)
        names: list[str] = []
        self._left = [self._op.op]
        for _ in range(_DEEPEST_DECOMPOSITION):
            # Each try shows which of the new ops are not delegated either.
            if not all(map(can_decompose, self._left)):
                return
            if not (new := [each for each in self._decomposable(self._left) if each not in names]):
                return
            names += new
            yield Change(Decompose.of(names), "as one op", "", "The fix writes it with other ops")

    def _helps(self, change: Change) -> bool:
        case, name = self._case, str(change.fix)
        if name in self._record.fixes:
            return False
        case.stages.progress(self._record, f"trying {name} on {self._op.describe()}")
        recipe = fixes.applied(self._lowerings.recipe, [name])
        part = self._lowerings.of_fragment(self._op.method, self._part, recipe, "tag")
        if self._noted(name, self._on_part(part), on_whole=False) != "delegated":
            return False
        result = "tried on that op alone: it is delegated"
        if self._has_time_for_whole():
            whole = self._lowerings.of_whole(recipe, case.until)
            outcome, result = self._on_whole(whole)
            if self._noted(name, outcome, on_whole=True) != "delegated":
                return False
        advice = f"{change.advice} ({result}). {change.by_hand}".strip()
        self._conclude(change.only_if, Suggestion(change.by_hand, name, advice, tried=True))
        return True

    def _try_before_quantising(self) -> None:
        """See whether the quantiser takes the op once it is decomposed.

        That needs the whole model, since a quantiser's rule for an op may look at its neighbours.
        """
        case, record = self._case, self._record
        own = record.aten[self._op.origin or 0].op
        name = str(Decompose.of([own]))
        seconds = sum(record.stage(each).seconds for each in ("quantize", "decompose", "tag"))
        if name in record.fixes or not (can_decompose(own) and case.budget.has_time(seconds)):
            return
        case.stages.progress(record, f"trying {name} before quantising")
        whole = self._lowerings.quantized_anew(name)
        outcome: DelegationOutcome = "fails"
        if whole.stage("tag").status == "ok":
            is_fewer = self._left_in(whole) < self._left_in(record)
            outcome = "delegated" if is_fewer else "still not delegated"
        if self._noted(name, outcome, on_whole=True) == "delegated":
            advice = (
                "The fix writes it with other ops before the quantiser sees it (tried: it is then "
                "quantised, and delegated)."
            )
            self._conclude(f"as `{units.short_op(own)}`", Suggestion("", name, advice, tried=True))

    def _was_left_in_float(self) -> bool:
        """Whether the op is declined for its dtype, and a PT2E quantiser passed it over."""
        scheme, op = self._case.recipe.quantizing, self._op
        own = (each for each in self._record.refusals if each.op_id == op.id)
        is_for_dtype = op.out_dtype == "float32" and any(each.obstacle == "dtype" for each in own)
        return bool(scheme and scheme.quantizer and is_for_dtype)

    def _try_fixed_sizes(self) -> None:
        fixed = dataclasses.replace(self._part, axes={name: {} for name in self._part.axes})
        part = self._lowerings.of_fragment(self._op.method, fixed, self._lowerings.recipe, "tag")
        if self._noted(FIXED_SIZES, self._on_part(part), on_whole=False) == "delegated":
            advice = (
                "Export at fixed sizes, and pad the input or export a method for each size (tried "
                "on that op alone: it is delegated)."
            )
            self._conclude("with dynamic sizes", Suggestion(advice, tried=True))

    def _has_time_for_whole(self) -> bool:
        """Unlike a failure, a cost is not worth a lowering that would overrun the budget."""
        stages = self._record.stages.values()
        seconds = sum(each.seconds for each in stages if each.stage not in ("export", "quantize"))
        return self._case.budget.has_time(seconds)

    def _on_part(self, part: Record) -> DelegationOutcome:
        if part.failure or not part.ops:
            self._left = []
            return "fails"
        left = [op.op for op in undelegated_ops(part) if _computes(op)]
        self._left = left if part.partitions else []
        return "still not delegated" if left or not part.partitions else "delegated"

    def _on_whole(self, whole: Record) -> tuple[DelegationOutcome, str]:
        """The outcome in the whole model, and the words for it if the change helps."""
        if whole.failure or whole.stage("emit").status != "ok":
            return "fails", ""
        if self._left_in(whole) >= self._left_in(self._record):
            return "still not delegated", ""
        before, after = (cost_of_lines(each, self._lines) for each in (self._record, whole))
        if not (before and after):
            return "delegated", "tried: it is delegated; its time was not measured"
        times = f"its lines take {units.duration(after.ms)} in place of {units.duration(before.ms)}"
        is_quicker = before.ms >= _LEAST_SPEED_UP * after.ms
        return "delegated" if is_quicker else "no quicker", f"tried: it is delegated, and {times}"

    def _left_in(self, record: Record) -> int:
        ops = filter(_computes, undelegated_ops(record))
        return sum(op.site.frames in self._lines for op in ops)

    def _noted(self, change: str, outcome: DelegationOutcome, *, on_whole: bool) -> str:
        self._record.delegation_tries += (DelegationTry(self._op.id, change, on_whole, outcome),)
        return outcome

    def _conclude(self, only_if: str, suggestion: Suggestion) -> None:
        *earlier, last = self._record.delegation_tries
        shown = f"It is declined only {only_if}."
        concluded = dataclasses.replace(last, shown=shown, suggestion=suggestion)
        self._record.delegation_tries = (*earlier, concluded)


def _computes(op: Op) -> bool:
    """Whether an op does work of its own, beyond moving or converting values."""
    is_cast = units.short_op(op.op) in ("_to_dim_order_copy", "_to_copy")
    return op.out_shape is not None and not (op.moves_data or op.constant or op.converts or is_cast)
