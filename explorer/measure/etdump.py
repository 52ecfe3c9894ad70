"""Joins an ETDump to the record's instruction table, by each event's instruction id."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

from explorer.backends import registry
from explorer.errors import WrongValue
from explorer.record.files import StrPath
from explorer.record.measurements import Event, Profile
from explorer.record.program import Instruction
from explorer.record.run import Record

_Key = tuple[int, int | None]
_OUTER = ("OPERATOR_CALL", "DELEGATE_CALL")


class DumpMismatch(WrongValue):
    """The ETDump was not recorded from this run's program."""


def profile(record: Record, path: StrPath, method: str | None, *, on_host: bool) -> Profile:
    """With no `method`, the one whose instructions fit the dump."""
    calls = _calls(Path(path))
    rows = record.program.instructions if record.program else ()
    if not rows:
        raise DumpMismatch("this run has no emitted program to join an ETDump to")
    problem = f"the run has no method {method!r}"
    for name in dict.fromkeys(row.method for row in rows if method in (None, row.method)):
        table = {row.index: row for row in rows if row.method == name}
        if not (
            problem := next(filter(None, (_mismatch(record, table, call) for call in calls)), "")
        ):
            return _join(record, name, table, calls[1:] or calls, on_host, Path(path).name)
    raise DumpMismatch(f"{Path(path).name} was not recorded from this run's program: {problem}")


def _calls(path: Path) -> list[list[Any]]:
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    data = path.read_bytes()
    if data[8:10] != b"ED":
        raise DumpMismatch(f"{path.name} is not an ETDump")
    try:
        runs = deserialize_from_etdump_flatcc(data).run_data
    except Exception as error:
        raise DumpMismatch(f"{path.name} is a damaged ETDump ({type(error).__name__})") from None
    timed = ([e.profile_event for e in run.events or () if e.profile_event] for run in runs)
    calls = [events for events in timed if any(event.name == "Method::execute" for event in events)]
    if not calls:
        raise DumpMismatch(
            f"{path.name} holds no timed call: build the runtime with its event tracer"
        )
    return calls


def _mismatch(record: Record, table: dict[int, Instruction], events: list[Any]) -> str:
    for event in events:
        name, row = event.name or "", table.get(event.instruction_id)
        if name not in _OUTER and not name.startswith("native_call_"):
            continue
        if row is None:
            return f"it has an instruction {event.instruction_id}, and the program has {len(table)}"
        kernel = name.removeprefix("native_call_")
        if (row.kind == "kernel") == (name == "DELEGATE_CALL") or (
            kernel != name and not _same_kernel(kernel, row.name)
        ):
            return f"its instruction {row.index} is {kernel}, and the program's is {row.name}"
    if not any(op.branch for op in record.ops):
        seen = {event.instruction_id for event in events if event.name in _OUTER}
        for row in table.values():
            if row.index not in seen and row.kind != "other":
                return f"it never ran instruction {row.index}, {row.name}"
    return ""


def _same_kernel(event: str, kernel: str) -> bool:
    return (
        event.rpartition("::")[2].partition(".")[0] == kernel.rpartition("::")[2].partition(".")[0]
    )


def _join(
    record: Record,
    method: str,
    table: dict[int, Instruction],
    calls: list[list[Any]],
    on_host: bool,
    file: str,
) -> Profile:
    samples: dict[_Key, list[list[float]]] = defaultdict(list)
    names: dict[_Key, Any] = {}
    totals = []
    for events in calls:
        whole = next(event for event in events if event.name == "Method::execute")
        totals.append((whole.end_time - whole.start_time) / 1e6)
        this_call: dict[_Key, list[float]] = {}
        counts: dict[int, int] = defaultdict(int)
        # A kernel's event is written before that of the delegate call which wraps it.
        for event in events:
            inner = event.delegate_debug_id_str or (
                event.delegate_debug_id_int if not event.name else None
            )
            key: _Key = (event.instruction_id, None)
            if event.name in _OUTER:
                counts.pop(event.instruction_id, None)
            elif inner is not None and event.instruction_id in table:
                key = (event.instruction_id, counts[event.instruction_id])
                counts[event.instruction_id] += 1
                names[key] = inner
            else:
                continue
            timing = this_call.setdefault(key, [0.0, (event.start_time - whole.start_time) / 1e6])
            timing[0] += (event.end_time - event.start_time) / 1e6
        for key, timing in this_call.items():
            samples[key].append(timing)

    def medians(key: _Key) -> list[float]:
        return [statistics.median(column) for column in zip(*samples[key], strict=True)]

    inside = defaultdict(list)
    for key in names:
        inside[key[0]].append(key)
    joined: list[Event] = []
    for index in sorted(index for index, inner in samples if inner is None):
        row, parent = table[index], len(joined)
        kind: Literal["op", "delegate"] = "op" if row.kind == "kernel" else "delegate"
        ms, start = medians((index, None))
        joined.append(Event(row.partition or row.name, kind, ms, start, row.op_ids, row.partition))
        kernels = [(str(names[key]), *medians(key)) for key in inside[index]]
        joined += _kernel_events(record, row, parent, kernels)
    source = "ETDump" if on_host else f"ETDump {file}"
    return Profile(method, source, on_host, len(calls), statistics.median(totals), tuple(joined))


def _kernel_events(
    record: Record, row: Instruction, parent: int, kernels: list[tuple[Any, ...]]
) -> list[Event]:
    """A delegate call's events, each given as its label, time and start.

    One whose ops the backend cannot tell belongs to the whole partition.
    """
    if not kernels:
        return []
    backend = registry.for_backend_class(row.name)
    serialised = [node for node in record.delegate_nodes if node.partition == row.partition]
    converted = {
        each.op_ids
        for each in record.conversions
        if (each.partition, each.kind) == (row.partition, "layout")
    }
    known = backend.kernel_ops([label for label, _, _ in kernels], serialised)
    return [
        Event(
            name=label,
            kind="kernel",
            ms=ms,
            start_ms=start,
            op_ids=op_ids or row.op_ids,
            partition=row.partition,
            parent=parent,
            converts_layout=backend.converts_layout(label) and op_ids in converted,
        )
        for (label, ms, start), op_ids in zip(kernels, known, strict=True)
    ]
