"""Splits a delegate's profiling events into kernels, whose times add up, and other figures.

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
    """The rates of an ETDump's clocks, in ticks a second.

    Attributes:
        runtime: The rate of the runtime's own clock.
        delegate: The rate for a delegate's events that are on another clock, if it is known.
    """

    runtime: float = 1e9
    delegate: float | None = None

    def ms(self, ticks: float) -> float:
        """Convert ticks of the runtime's clock to milliseconds."""
        return ticks * 1000 / self.runtime


@dataclass(frozen=True)
class _Logged:
    """One delegate event's medians over the calls. `offset` is from the delegate call's start."""

    label: str
    ticks: float
    offset: float
    on_runtime_clock: bool
    wraps_others: bool


class DelegateGraphs:
    """The graphs that the backends serialised, by partition.

    Attributes:
        nodes: Each partition's serialised nodes.
        converted: The op ids of each layout conversion in each partition.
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
    """The profiled calls of one delegate instruction.

    Each of `calls` is the span of the delegate call, with the spans that the backend logged in it.
    """

    def __init__(
        self,
        graphs: DelegateGraphs,
        row: Instruction,
        calls: Sequence[tuple[Span, Sequence[Span]]],
        clocks: Clocks,
    ) -> None:
        self._row, self._clocks = row, clocks
        self._backend = registry.for_backend_class(row.name)
        self._nodes = graphs.nodes[row.partition]
        self._converted = graphs.converted[row.partition]
        self._logged = _medians(calls)

    def split(self, parent: int, start_ms: float) -> tuple[list[Event], list[Figure]]:
        """The delegate's kernel events, and the figures that cannot be added to them.

        `parent` is the delegate call's index among the profile's events, and `start_ms` its start.
        """
        known = self._backend.kernel_ops([each.label for each in self._logged], self._nodes)
        events, figures = [], []
        # An event on another clock has no usable start, so it is put after the one before.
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
                # A kernel whose ops are not known belongs to the whole partition.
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
    """Each event's medians. Events are paired by label, since some calls do not log them all."""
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
    """Whether a span starts inside another. One with only a duration is logged as starting at 0."""
    return span.start > 0 and outer.start <= span.start <= outer.end


def _wrappers(spans: list[Span]) -> set[str]:
    lasting = sorted((span for span in spans if span.ticks), key=lambda s: (s.start, -s.ticks))
    pairs = itertools.pairwise(lasting)
    return {first.name for first, second in pairs if second.end <= first.end}
