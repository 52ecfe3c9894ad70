"""Records the model's guards on dynamic sizes, and tries them where an input breaks one."""

import dataclasses
import linecache
from dataclasses import dataclass
from typing import Any

from explorer.capture import source
from explorer.fx.interpreting import outputs_of
from explorer.measure.harness import Harness
from explorer.measure.judge import Judge
from explorer.record.generated import SizeGuard
from explorer.record.graph import Frame, short_path
from explorer.record.run import Failure, Record
from explorer.sources.eager import EagerModel, Inputs


@dataclass(frozen=True)
class BrokenGuard:
    """A size guard that an input breaks, so that the exported graph differs from the model.

    `expected` holds the model's own outputs for that input.
    """

    guard: SizeGuard
    expected: list[Any]

    def explained(self, record: Record, failure: Failure) -> Failure:
        """The failure, with this guard as its cause and its place."""
        guard = dataclasses.replace(self.guard, outcome="wrong")
        others = (each for each in record.size_guards if not _is_same(each, guard))
        _keep(record, (guard, *others))
        lead = str(guard)
        if guard.file:
            lead = f"At {short_path(guard.file)}:{guard.line}, {lead[0].lower()}{lead[1:]}"
        return dataclasses.replace(
            failure.restated(lead, "size_guard", None),
            op=None, op_id=None, module=None, partition=None, file=guard.file, line=guard.line,
        )  # fmt: skip


def record_guards(harness: Harness) -> None:
    """Record each of the model's own guards that some accepted size breaks, running nothing."""
    methods = ((method, harness.lengths(method)) for method in harness.workload.programs)
    found = (guard for method, own in methods if own for guard in own.unproven_guards(method))
    _keep(harness.record, tuple(found))


def try_guards(harness: Harness, method: str, given: Inputs, judge: Judge) -> BrokenGuard | None:
    """Compare the model with its exported graph, if this input breaks a guard.

    The guards that it breaks are harmless where the two agree, or where the model refuses it too.
    """
    workload, lengths = harness.workload, harness.lengths(method)
    if lengths is None or workload.module is None:
        return None
    flat = harness.eager.flat(method, given)
    point = lengths.sizes.point_of(flat)
    if point is None or not (broken := lengths.broken_at(point)):
        return None
    model = EagerModel(workload.module, workload.programs)
    try:
        expected = harness.as_emitted(method, model.outputs(method, given))
    except (Exception, SystemExit):
        expected = None
    if model.reference.kind != "model":
        return None
    if expected is not None:
        beyond = [e for e in lengths.sizes.symbols.values() if e.bound < point[e.name] <= e.high]
        if beyond or not _graph_gives(harness, method, flat, expected, judge):
            guard = lengths.described(method, broken[0], lengths.moved_in(broken[0], point))
            return BrokenGuard(guard, expected)
    conditions = {(method, lengths.sizes.in_words(each.code)) for each in broken}
    harness.record.size_guards = tuple(
        dataclasses.replace(each, outcome="harmless")
        if (each.method, each.condition) in conditions and each.outcome == "untried"
        else each
        for each in harness.record.size_guards
    )
    return None


def _graph_gives(
    harness: Harness, method: str, flat: list[Any], expected: list[Any], judge: Judge
) -> bool:
    try:
        outputs = outputs_of(harness.workload.programs[method], flat)
    except Exception:
        return False
    return judge.agrees(harness.as_emitted(method, outputs), expected)


def _is_same(one: SizeGuard, other: SizeGuard) -> bool:
    return (one.method, one.condition) == (other.method, other.condition)


def _keep(record: Record, guards: tuple[SizeGuard, ...]) -> None:
    record.size_guards = guards
    frames = [Frame(each.file, each.line or 0, "") for each in guards if each.file]
    texts = ((frame, linecache.getline(frame.file, frame.line)) for frame in frames)
    source.keep_frames(record.sources, ((frame, text) for frame, text in texts if text))
