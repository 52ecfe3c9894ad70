"""Cuts a failing graph down to the fewest ops in which the failure remains."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.fx import Node

from explorer.capture.exported import aten_ids
from explorer.capture.failures import names_op
from explorer.diagnose.attempts import Attempts
from explorer.diagnose.case import Case, OutOfTime
from explorer.diagnose.fragment import Cutter, Fragment
from explorer.fx import nodes, quantized
from explorer.measure.call_check import first_wrong
from explorer.record.experiments import Reduction
from explorer.record.run import STATE_CAUSES, Failure, Record
from explorer.sources import input_values
from explorer.util import units

_Item = TypeVar("_Item")
# How far from the suspects each first try extends. An int8 op is two edges from its quantise ops.
_DISTANCES = (0, 2, 8)


@dataclass(frozen=True)
class Smallest:
    """The smallest fragment found that still fails, and the method that it comes from."""

    method: str
    fragment: Fragment


def why_not_reducible(record: Record) -> str | None:
    """Why cutting the graph down cannot help with this run, or None if it can."""
    failure = record.failure
    if failure is None:
        return "nothing failed"
    if failure.stage in ("export", "quantize"):
        return f"{failure.stage} failed, so there is no graph to cut down"
    if failure.kind == "input":
        return "the cause is an input, not an op"
    if failure.cause == "size_guard":
        return "the cause is a guard that export put on a size, not an op"
    if failure.cause in STATE_CAUSES:
        return "it fails only in a sequence of calls"
    if failure.cause == "not_written" or failure.stage == "benchmark":
        return "the program lowers and runs"
    return None


def reduce(case: Case, attempts: Attempts, spare_seconds: float = 0.0) -> Smallest | None:
    """Search for the smallest failing fragment, and note the result in the record.

    It starts no lowering in the budget's last `spare_seconds`. One under way still finishes.
    """
    record, started = case.record, time.monotonic()
    assert record.failure is not None
    search = _Search(case, attempts, record.failure, spare_seconds)
    try:
        search.run()
        finished = True
    except OutOfTime:
        finished = False
    ids = tuple(search.ids[node] for node in search.fewest)
    record.reduction = Reduction(ids, attempts.made, time.monotonic() - started, finished)
    return search.smallest


def first_part(case: Case, attempts: Attempts) -> Smallest | None:
    """The first fragment around the failing op that fails alike. It is not cut down further."""
    assert case.record.failure is not None
    search = _Search(case, attempts, case.record.failure, 0.0, shrinks=False)
    with contextlib.suppress(OutOfTime):
        search.run()
    return search.smallest


class _Search:
    def __init__(
        self,
        case: Case,
        attempts: Attempts,
        failure: Failure,
        spare: float,
        *,
        shrinks: bool = True,
    ) -> None:
        self._spare_seconds, self._shrinks = spare, shrinks
        self._case, self._attempts = case, attempts
        self._failure, self._suspects = failure, _suspects(case.record, failure)
        self.ids = aten_ids(case.artefacts.programs)
        self.fewest: Sequence[Node] = ()
        self.smallest: Smallest | None = None

    def run(self) -> None:
        case, record = self._case, self._case.record
        failed = first_wrong((*record.checks, *record.simulated_checks))
        known = [record.aten[each].method for each in self._suspects]
        for method in [failed.method] if failed else dict.fromkeys(known or case.workload.inputs):
            if case.workload.inputs[method]:
                numbers = (0, max(0, failed.input) if failed else 0)
                given = (_flat_input(case, method, number) for number in numbers)
                self._in_method(method, Cutter(case.artefacts.programs[method], *given))
            if self.smallest:
                return

    def _in_method(self, method: str, cutter: Cutter) -> None:
        tried: set[tuple[Node, ...]] = set()
        every = self._case.artefacts.programs[method].graph.nodes
        suspects = {quantized.host(node) for node in every if self._is_suspect(node)}
        # The wrong op must stay, or any other wrong op would pass for the same failure.
        needs_suspect = self._failure.kind == "wrong_numbers" and bool(
            self._failure.op and suspects
        )

        def fails(calls: Sequence[Node]) -> bool:
            if tuple(calls) in tried or (needs_suspect and suspects.isdisjoint(calls)):
                return False
            self._case.budget.check(self._spare_seconds)
            tried.add(tuple(calls))
            trying = f"cutting the graph down: trying {units.count(len(calls), 'op')}"
            self._case.stages.begin(self._failure.stage, trying)
            fragment = cutter.fragment(set(calls))
            if not self._attempts.fails_alike(self._attempts.on_fragment(method, fragment)):
                return False
            self.fewest, self.smallest = calls, Smallest(method, fragment)
            return True

        *parts, whole = _widening_sets(cutter.calls, suspects)
        start = next(filter(fails, [*parts, whole] if self._shrinks else parts), None)
        if start and self._shrinks:
            fewest(start, fails)

    def _is_suspect(self, call: Node) -> bool:
        inside = (each for _, body in nodes.branches(call) for _, each in nodes.walk(body))
        return any(self.ids.get(each) in self._suspects for each in (call, *inside))


def _flat_input(case: Case, method: str, number: int) -> list[Any]:
    """The example, a check input or a generated one, by the number that its checks have."""
    given = case.workload.inputs[method]
    if number < len(given):
        return case.model.flat(method, given[number])
    generated = next(e for e in case.record.generated if (e.method, e.number) == (method, number))
    return input_values.in_place_of(case.model.flat(method, given[0]), generated)


def fewest(items: Sequence[_Item], holds: Callable[[Sequence[_Item]], bool]) -> Sequence[_Item]:
    """Shrink `items` while `holds` stays true: drop halves, then quarters, down to single items."""
    size = len(items) // 2
    while size:
        at, before = 0, len(items)
        while at < len(items):
            rest = [*items[:at], *items[at + size :]]
            if rest and holds(rest):
                items = rest
            else:
                at += size
        is_settled = size == 1 and len(items) == before
        size = 0 if is_settled else min(max(size // 2, 1), len(items) // 2)
    return items


def _widening_sets(calls: list[Node], suspects: set[Node]) -> Iterator[list[Node]]:
    """Sets of ops to try: the suspects, then ever more of their neighbours, then all ops."""
    near = set(suspects)
    for distance in range(_DISTANCES[-1] + 1 if suspects else 0):
        if distance in _DISTANCES:
            yield [call for call in calls if call in near]
        near |= {each for call in near for each in _neighbours(call)}
    yield calls


def _neighbours(call: Node) -> Iterator[Node]:
    yield from filter(nodes.is_op, map(nodes.producer, call.all_input_nodes))
    for user in call.users:
        yield from filter(nodes.is_op, [user] if nodes.is_op(user) else user.users)


def _suspects(record: Record, failure: Failure) -> set[int]:
    """The ATen calls to try first: those behind the failure's op, message, pass or partition."""
    if record.reduction and record.reduction.aten_ids:
        return set(record.reduction.aten_ids)
    held = [i for p in record.partitions if p.id == failure.partition for i in p.op_ids]
    histories = (
        each for each in record.histories if each.partition and each.partition == failure.partition
    )
    runs = (run for each in histories for run in each.passes if run.name == failure.step)
    lines = (line for run in runs for line in (*run.changed, *(line for _, line in run.added)))
    changed = [op_id for line in lines for op_id in line.ids]
    op_ids = [failure.op_id] if failure.op_id is not None else changed or held
    if origins := {each for i in op_ids if (each := record.ops[i].origin) is not None}:
        return origins
    if failure.line:
        here = (failure.file, failure.line)
        return {call.id for call in record.aten if (call.site.file, call.site.line) == here}
    return {call.id for call in record.aten if names_op(failure.message, call.op)}
