"""Joins an ETDump to the record's instruction table, by each event's instruction id."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from explorer.devices.device import Dump
from explorer.errors import WrongValue, unknown
from explorer.measure.delegate_events import Clocks, DelegateCalls, DelegateGraphs
from explorer.measure.etdump_calls import (
    INSTRUCTION_EVENTS,
    DumpedCall,
    DumpMismatch,
    Span,
    read_calls,
)
from explorer.record.measurements import Event, Figure, Profile
from explorer.record.program import Instruction
from explorer.record.run import Record
from explorer.util import units

_Table = dict[int, Instruction]
# Kernels that add up to this many times their call have the wrong unit. Less is possible, since
# shaders may overlap and medians need not add up.
_IMPOSSIBLE_SHARE = 2


def host_profiles(
    record: Record, dumps: dict[str, Dump], methods: Sequence[str], picks: Sequence[Sequence[int]]
) -> Iterator[Profile]:
    """Profiles from the ETDumps of the explorer's own traced calls.

    Args:
        dumps: The dump of each method.
        methods: The method of each traced call, in order.
        picks: For each profile to make, the positions of its calls.
    """
    read = functools.cache(read_calls)
    for picked in picks:
        dump = dumps[method := methods[picked[0]]]
        places = (at for at in dump.calls if has_instructions(record, methods[at]))
        calls = dict(zip(places, read(dump.data, "the runtime's dump"), strict=True))
        yield _join(record, method, [calls[at] for at in picked], Clocks(), "ETDump", on_host=True)


def has_instructions(record: Record, method: str) -> bool:
    """Whether a method has anything to profile. One that only returns its input has not."""
    return not record.program or bool(_table(record, method))


def device_profiles(
    record: Record, path: Path, method: str | None, numbers: Iterable[int] | None, clocks: Clocks
) -> tuple[Profile, ...]:
    """Profiles from a device's ETDump file: one for each method in it, or for `method` alone.

    `numbers` selects calls by their position in the dump.
    """
    calls = read_calls(path.read_bytes(), path.name)
    if numbers is not None:
        calls = _picked(calls, numbers, path.name)
    profiles = []
    for name, own in _by_method(record, calls, method, path.name).items():
        kept, remarks = (own, []) if numbers is not None else _comparable(own, clocks)
        source = f"ETDump {path.name}"
        profiles.append(_join(record, name, kept, clocks, source, on_host=False, remarks=remarks))
    return tuple(profiles)


def _picked(calls: list[DumpedCall], numbers: Iterable[int], file: str) -> list[DumpedCall]:
    wanted = list(numbers) if isinstance(numbers, Iterable) else [numbers]
    if not wanted or not all(type(each) is int and 0 <= each < len(calls) for each in wanted):
        raise WrongValue(
            f"calls must be numbers from 0 to {len(calls) - 1}, since {file} holds "
            f"{units.count(len(calls), 'call')}; not {numbers!r}"
        )
    return [call for call in calls if call.number in wanted]


def _table(record: Record, method: str) -> _Table:
    rows = record.program.instructions if record.program else ()
    return {row.index: row for row in rows if row.method == method}


def _by_method(
    record: Record, calls: list[DumpedCall], method: str | None, file: str
) -> dict[str, list[DumpedCall]]:
    """Group the calls by the method whose instructions they ran, since a dump names no method."""
    rows = record.program.instructions if record.program else ()
    if not rows:
        raise DumpMismatch("this run has no emitted program to join an ETDump to")
    tables = {name: _table(record, name) for name in dict.fromkeys(row.method for row in rows)}
    if method is not None and method not in tables:
        raise unknown("method", method, tables)
    has_branches = any(op.branch for op in record.ops) or any(
        r.name == "JumpFalseCall" for r in rows
    )
    found: dict[str, list[DumpedCall]] = defaultdict(list)
    for call in calls:
        problems = {name: _mismatch(table, call, has_branches) for name, table in tables.items()}
        fitting = [name for name, problem in problems.items() if not problem]
        if not fitting:
            problem = problems[method or next(iter(tables))]
            raise DumpMismatch(f"{file} was not recorded from this run's program: {problem}")
        if method is None and len(fitting) > 1:
            raise WrongValue(
                f"call {call.number} of {file} fits {units.listing(fitting)} alike. Name its "
                "`method`, and if the dump holds several methods, that one's `calls`."
            )
        if method is None or method in fitting:
            found[method or fitting[0]].append(call)
    if not found:
        raise DumpMismatch(f"{file} holds no call of {method}")
    return found


def _mismatch(table: _Table, call: DumpedCall, has_branches: bool) -> str:
    """Why this call cannot have run these instructions, or an empty string if it can."""
    for span in (each for each in call.spans if not each.by_delegate):
        name, row = span.name, table.get(span.instruction)
        if name not in INSTRUCTION_EVENTS and not name.startswith("native_call_"):
            continue
        if row is None:
            return f"it has an instruction {span.instruction}, and the program has {len(table)}"
        kernel = name.removeprefix("native_call_")
        if (row.kind == "kernel") == (name == "DELEGATE_CALL") or (
            kernel != name and not _same_kernel(kernel, row.name)
        ):
            return f"its instruction {row.index} is {kernel}, and the program's is {row.name}"
    if not has_branches:
        seen = {span.instruction for span in call.spans if span.name in INSTRUCTION_EVENTS}
        for row in table.values():
            if row.index not in seen and row.kind != "other":
                return f"it never ran instruction {row.index}, {row.name}"
    return ""


def _same_kernel(event: str, kernel: str) -> bool:
    return (
        event.rpartition("::")[2].partition(".")[0] == kernel.rpartition("::")[2].partition(".")[0]
    )


def _comparable(calls: list[DumpedCall], clocks: Clocks) -> tuple[list[DumpedCall], list[str]]:
    """The calls to take medians over, with notes on those that are left out."""
    remarks = []
    kept = [call for call in calls if call.input == calls[0].input]
    if others := [str(call.number) for call in calls if call.input != calls[0].input]:
        remarks.append(f"Calls on other bundled inputs are left out: {units.listing(others)}.")
    if len(kept) > 1:
        first = kept.pop(0)
        remarks.append(
            f"The first call, which is a warm-up or a prefill, took "
            f"{units.duration(clocks.ms(first.ticks))} and is left out; `calls=[{first.number}]` "
            "shows it."
        )
    return kept, remarks


def _join(
    record: Record,
    method: str,
    calls: list[DumpedCall],
    clocks: Clocks,
    source: str,
    *,
    on_host: bool,
    remarks: Sequence[str] = (),
) -> Profile:
    table, graphs = _table(record, method), DelegateGraphs(record)
    timings: dict[int, list[tuple[int, int]]] = defaultdict(list)
    logged: dict[int, list[tuple[Span, list[Span]]]] = defaultdict(list)
    for call in calls:
        for index, (whole, inside) in _instructions(call).items():
            timings[index].append((whole.ticks, (whole.start - call.start)))
            logged[index].append((whole, inside))
    events: list[Event] = []
    figures: list[Figure] = []
    for index in sorted(timings):
        row, parent = table[index], len(events)
        ms, start = (clocks.ms(statistics.median(c)) for c in zip(*timings[index], strict=True))
        if row.kind == "kernel":
            events.append(Event(row.name, "op", ms, start, row.op_ids, writes_back=row.writes_back))
            continue
        name = row.partition or row.name
        events.append(Event(name, "delegate", ms, start, row.op_ids, row.partition))
        calls_of_it = DelegateCalls(graphs, row, logged[index], clocks)
        kernels, others = calls_of_it.split(parent, start)
        events += kernels
        figures += others
    total_ms = clocks.ms(statistics.median(call.ticks for call in calls))
    kernel_ms = sum(event.ms for event in events if event.kind == "kernel")
    if not on_host and kernel_ms > _IMPOSSIBLE_SHARE * total_ms:
        raise WrongValue(
            f"the kernels in {source} add up to {units.duration(kernel_ms)}, in a call of "
            f"{units.duration(total_ms)}: give the units with `time_scale` or `delegate_time_scale`"
        )
    note = " ".join(remarks)
    return Profile(
        method, source, on_host, len(calls), total_ms, tuple(events), tuple(figures), note
    )


def _instructions(call: DumpedCall) -> dict[int, tuple[Span, list[Span]]]:
    """Each instruction's span and its delegate's spans. A loop's iterations are added together."""
    found: dict[int, tuple[Span, list[Span]]] = {}
    inside: list[Span] = []
    for span in call.spans:
        if span.by_delegate:
            inside.append(span)
        elif span.name in INSTRUCTION_EVENTS:
            earlier = found.get(span.instruction)
            found[span.instruction] = _added(*earlier, span, inside) if earlier else (span, inside)
            inside = []
    return found


def _added(
    whole: Span, inside: list[Span], again: Span, inside_again: list[Span]
) -> tuple[Span, list[Span]]:
    if [span.name for span in inside] != [span.name for span in inside_again]:
        return whole.longer_by(again), [*inside, *inside_again]
    return whole.longer_by(again), list(map(Span.longer_by, inside, inside_again))
