"""A finding, and the helpers with which rules give it advice and a cost."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from explorer.analysis.causes import rough_work
from explorer.analysis.index import Index, once_for_each_run
from explorer.record.graph import Op, Suggestion
from explorer.util import units

Severity = Literal["error", "warning", "info"]
# These change what the program returns, or trade time for size. Only its own finding offers each.
LAST_LOGITS, STORE_ONCE = "last_logits", "store_once"
FOLD_CONSTANTS = Suggestion(
    by_hand="Compute the value once, before exporting, and keep it in a buffer.",
    fix="fold_constants",
    advice="The fix computes the value once, at export time.",
)


@dataclass(frozen=True)
class Advice:
    """What to do about a finding, in words, with the name of a fix where one is offered."""

    text: str = ""
    fix: str | None = None


@dataclass(frozen=True)
class Cost:
    """The time that a finding costs, as a share of the whole.

    `ms` is None for an estimate, which is of an NPU's `cycles`, or else only a share of the
    model's work.

    Attributes:
        whole: What `ms` is a part of. That is never the latency, which is timed with profiling off.
        step: The kind of step that was profiled, where there are several.
    """

    share: float
    ms: float | None = None
    whole: str = ""
    step: str | None = None
    cycles: int | None = None

    @property
    def is_minor(self) -> bool:
        """Whether the cost is under 1%."""
        return self.share < 0.01

    def __str__(self) -> str:
        percent = "under 1%" if self.is_minor else f"{self.share:.0%}"
        if self.cycles is not None:
            return f"{units.count(self.cycles, 'cycle')}, {percent} of the NPU's (estimated)"
        if self.ms is None:
            return f"{percent} of the arithmetic and memory traffic (estimated)"
        if not self.ms:
            return "too little for the profiler to measure"
        return f"{units.duration(self.ms)}, {percent} of {self.whole}"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing worth acting on, at the line that causes it.

    Attributes:
        named_op_id: The op that the message names, if that is not the first of `op_ids`.
        evidence: What the message rests on, in the partitioner's or the code's own terms.
        ranks_first: Whether it comes before the others of its severity, whatever they cost. It is
            for a risk to the results, which has no cost to measure.
        byte_share: The share of the file or of the memory at stake, which ranks it as a share
            of the time would.
        layer: The number of the quantised layer that the message names.
    """

    kind: str
    severity: Severity
    message: str
    advice: Advice
    op_ids: tuple[int, ...] = ()
    file: str | None = None
    line: int | None = None
    cost: Cost | None = None
    named_op_id: int | None = None
    evidence: str = ""
    ranks_first: bool = False
    byte_share: float = 0.0
    layer: int | None = None


def at_op(
    op: Op,
    kind: str,
    severity: Severity,
    message: str,
    advice: Advice,
    op_ids: tuple[int, ...],
    cost: Cost | None = None,
    byte_share: float = 0.0,
) -> Finding:
    """A finding about `op_ids`, at the source line of `op`, which its message names."""
    return Finding(
        kind=kind,
        severity=severity,
        message=message,
        advice=advice,
        op_ids=op_ids,
        file=op.site.file,
        line=op.site.line,
        cost=cost,
        named_op_id=op.id,
        byte_share=byte_share,
    )


def advice_for(index: Index, suggestion: Suggestion) -> Advice:
    """The advice with its fix if the run can offer that fix, and otherwise what to do by hand."""
    record = index.record
    if suggestion.fix and suggestion.fix in record.scripts:
        return Advice(suggestion.advice, suggestion.fix)
    if suggestion.fix in record.fixes:
        return Advice(f"{suggestion.fix} is already applied, but did not solve this.")
    return Advice(suggestion.by_hand)


def rewrite_for(index: Index, op_ids: Collection[int], least_share: float = 0.5) -> Advice | None:
    """The fix that rewrites most of these ops, by their time or else their number.

    It is None unless that comes to `least_share` of them.
    """

    def weight(ids: Collection[int]) -> float:
        return (index.ms(ids) or 0) if index.ms(op_ids) else len(ids)

    cures = index.record.cures.items()
    effects = ((fix, each) for fix, each in cures if not (each.cuts_outputs or fix == STORE_ONCE))
    covered = {fix: set(op_ids) & set(each.op_ids) for fix, each in effects}
    best = max(covered, key=lambda fix: weight(covered[fix]), default=None)
    if best and covered[best] and weight(covered[best]) >= least_share * weight(op_ids):
        return Advice(index.record.cures[best].advice, best)
    return None


def backend_on_offer(index: Index) -> tuple[str, str] | None:
    """The fix that adds a backend to this run, and that backend's title."""
    for fix in index.record.scripts:
        name, _, backend = fix.partition(":")
        if name == "add_backend":
            label = index.record.labels.get(backend)
            return fix, label.title if label else backend
    return None


@once_for_each_run
def _all_work(index: Index) -> float:
    return sum(map(rough_work, index.record.ops)) or 1.0


class Costs:
    """Puts a cost on ops: their time where they were timed, and otherwise their rough work."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def measured(self, ms_in: Callable[[Index], float | None]) -> Cost:
        """The cost of a profiled time, in the kind of step where its share is largest."""
        return max(self._in_each_step(ms_in), key=lambda cost: cost.share)

    def estimated(self, work: float) -> Cost:
        """The cost of an amount of `rough_work`."""
        return Cost(min(1.0, work / _all_work(self._index)))

    def of_ops(self, op_ids: tuple[int, ...]) -> Cost:
        """The cost of these ops, in the kind of step where their share is largest."""
        return max(self.in_each_step(op_ids), key=lambda cost: cost.share)

    def in_each_step(self, op_ids: tuple[int, ...]) -> list[Cost]:
        """The cost of these ops in each kind of step that was profiled apart, or in the call."""
        index = self._index
        if index.total_ms <= 0:
            return [self.estimated(sum(rough_work(index.record.ops[op_id]) for op_id in op_ids))]
        return self._in_each_step(lambda own: own.ms(op_ids))

    def _in_each_step(self, ms_in: Callable[[Index], float | None]) -> list[Cost]:
        costs = []
        for step, own in self._index.by_label.items() or [(None, self._index)]:
            if own.total_ms:
                # The medians of the parts may add up to more than the median of the whole.
                ms = min(ms_in(own) or 0.0, own.total_ms)
                costs.append(Cost(ms / own.total_ms, ms, _profiled(own, step), step))
        return costs


def _profiled(index: Index, step: str | None) -> str:
    total = units.duration(index.total_ms)
    if len(index.profiles) > 1:
        return f"one profiled call of each method ({total} in all)"
    return f"a profiled {f'{step} step' if step else 'call'} of {total}"
