"""Sorts the events that a delegate logs into kernels, which add up, and figures that do not.

An ETDump does not say in what unit a delegate counts, or which of its events wrap others.
"""

import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from explorer.backends import registry
from explorer.backends.base import EventLabel
from explorer.measure.etdump_calls import Span
from explorer.record.measurements import Event, Figure, FigureKind
from explorer.record.passes import DelegateNode
from explorer.record.program import Instruction
from explorer.record.run import Record

# QNN writes the unit after the name.
_UNIT = re.compile(r"\((us|cycles|bytes|count)\)")


@dataclass(frozen=True)
class Clocks:
    """Ticks a second. `delegate` is for events that are not on the runtime's clock, if known."""

    runtime: float = 1e9
    delegate: float | None = None

    def ms(self, ticks: float) -> float:
        return ticks * 1000 / self.runtime


@dataclass(frozen=True)
class _Logged:
    """An event's medians over the calls. `offset` is from the start of the delegate call."""

    label: str
    ticks: float
    offset: float
    on_runtime_clock: bool
    wraps_others: bool


class Serialised:
    """What the backends wrote, by partition.

    Attributes:
        converted: The ops of each change of layout.
    """

    def __init__(self, record: Record) -> None:
        self.nodes: dict[str | None, list[DelegateNode]] = defaultdict(list)
        self.converted: dict[str | None, set[tuple[int, ...]]] = defaultdict(set)
        for node in record.delegate_nodes:
            self.nodes[node.partition].append(node)
        for each in record.conversions:
            if each.kind == "layout":
                self.converted[each.partition].add(each.op_ids)


class DelegateCalls:
    """The calls of one delegate instruction, each given as its own span and those it logged."""

    def __init__(
        self,
        serialised: Serialised,
        row: Instruction,
        calls: Sequence[tuple[Span, Sequence[Span]]],
        clocks: Clocks,
    ) -> None:
        self._row, self._clocks = row, clocks
        self._backend = registry.for_backend_class(row.name)
        self._nodes = serialised.nodes[row.partition]
        self._converted = serialised.converted[row.partition]
        self._logged = _medians(calls)

    def sorted(self, parent: int, start_ms: float) -> tuple[list[Event], list[Figure]]:
        """`parent` and `start_ms` are the delegate call's place among the events, and its start."""
        known = self._backend.kernel_ops([each.label for each in self._logged], self._nodes)
        events, figures = [], []
        # Where an event from another clock is put.
        next_start = start_ms
        for logged, op_ids in zip(self._logged, known, strict=True):
            label = self._backend.read_label(logged.label)
            if kind := _why_it_does_not_add_up(logged, label, op_ids):
                figures.append(self._figure(logged, label, kind))
                continue
            ms = logged.ticks * 1000 / (self._rate(logged, label) or self._clocks.runtime)
            if logged.on_runtime_clock and not label.ticks_a_second:
                next_start = start_ms + self._clocks.ms(logged.offset)
            converts = self._backend.converts_layout(logged.label) and op_ids in self._converted
            event = Event(
                name=label.name,
                kind="kernel",
                ms=ms,
                start_ms=next_start,
                # One whose ops the backend cannot tell belongs to the whole partition.
                op_ids=() if label.role == "overhead" else op_ids or self._row.op_ids,
                partition=self._row.partition,
                parent=parent,
                converts_layout=converts,
            )
            events.append(event)
            next_start += ms
        return events, figures

    def _rate(self, logged: _Logged, label: EventLabel) -> float | None:
        if label.ticks_a_second:
            return label.ticks_a_second
        return self._clocks.runtime if logged.on_runtime_clock else self._clocks.delegate

    def _figure(self, logged: _Logged, label: EventLabel, kind: FigureKind) -> Figure:
        named = _UNIT.search(label.name)
        unit = named[1] if named else "ticks"
        rate = 1e6 if unit == "us" else self._rate(logged, label)
        if rate and unit not in ("bytes", "count"):
            return Figure(self._row.partition, label.name, kind, logged.ticks * 1000 / rate, "ms")
        return Figure(self._row.partition, label.name, kind, logged.ticks, unit)


def _why_it_does_not_add_up(
    logged: _Logged, label: EventLabel, op_ids: tuple[int, ...]
) -> FigureKind | None:
    if label.role == "estimate":
        return "estimate"
    if label.role == "total":
        return "total"
    if label.ticks_a_second or label.role == "overhead" or op_ids:
        return None
    if not logged.on_runtime_clock:
        return "other clock"
    return "total" if logged.wraps_others else None


def _medians(calls: Sequence[tuple[Span, Sequence[Span]]]) -> list[_Logged]:
    """Events are paired across calls by label, since some are logged in only a few calls."""
    found: dict[tuple[str, int], list[tuple[Span, Span]]] = defaultdict(list)
    wrappers: set[str] = set()
    for outer, spans in calls:
        turns: Counter[str] = Counter()
        for span in spans:
            found[span.name, turns[span.name]].append((outer, span))
            turns[span.name] += 1
        wrappers |= _wrappers([span for span in spans if _is_inside(span, outer)])
    medians = []
    for (label, _), pairs in found.items():
        absent = [0] * (len(calls) - len(pairs))
        logged = _Logged(
            label=label,
            ticks=statistics.median([*(span.ticks for _, span in pairs), *absent]),
            offset=statistics.median(span.start - outer.start for outer, span in pairs),
            on_runtime_clock=all(_is_inside(span, outer) for outer, span in pairs),
            wraps_others=label in wrappers,
        )
        if logged.ticks or not absent:
            medians.append(logged)
    return medians


def _is_inside(span: Span, outer: Span) -> bool:
    """A delegate that knows only durations logs them as starting at 0."""
    return span.start > 0 and outer.start <= span.start <= outer.end


def _wrappers(spans: list[Span]) -> set[str]:
    lasting = sorted((span for span in spans if span.ticks), key=lambda s: (s.start, -s.ticks))
    pairs = itertools.pairwise(lasting)
    return {first.name for first, second in pairs if second.end <= first.end}
