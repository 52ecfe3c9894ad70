"""Joins an ETDump to the record's instruction table, by each event's instruction id."""

import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from explorer.capture import marks
from explorer.record.files import StrPath
from explorer.record.measurements import Event, Profile
from explorer.record.program import Instruction
from explorer.record.run import Record

_Key = tuple[int, int | None]
_OUTER = ("OPERATOR_CALL", "DELEGATE_CALL")
# XNNPACK's events carry only its name for the operator. These are the serialised nodes that each
# can come from, where the two names differ; it may run a 1x1 convolution as a matrix product.
_UNARY = (
    "abs|ceiling|clamp|convert|cos|sin|elu|exp|floor|gelu|hardswish|leakyrelu|log|negate|sigmoid|"
    "square|squareroot|reciprocalsquareroot|tanh"
)
_NODES_BY_EVENT = {
    "convolution": ("conv2d|depthwiseconv2d", "conv2d|depthwiseconv2d|pointwiseconv2d"),
    "fullyconnected": ("fullyconnected", "fullyconnected|pointwiseconv2d"),
    "divide": ("div",),
    "deconvolution": ("convtranspose2d",),
    "binaryelementwise": ("add|subtract|multiply|div|minimum|maximum|prelu",),
    "unaryelementwise": (_UNARY,),
    "averagepooling": ("avgpooling2d",),
    "mean": ("globalavgpooling2d",),
    "copy": (r"staticreshape|concatenate\d|copy",),
}


class DumpMismatch(ValueError):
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
        is_kernel = "::" in row.name
        kernel = name.removeprefix("native_call_")
        if is_kernel == (name == "DELEGATE_CALL") or (
            kernel != name and not _same_kernel(kernel, row.name)
        ):
            return f"its instruction {row.index} is {kernel}, and the program's is {row.name}"
    if not any(op.branch for op in record.ops):
        seen = {event.instruction_id for event in events if event.name in _OUTER}
        for row in table.values():
            if row.index not in seen and (row.partition or "::" in row.name):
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
        kind: Any = "op" if "::" in row.name else "delegate"
        ms, start = medians((index, None))
        joined.append(Event(row.partition or row.name, kind, ms, start, row.op_ids, row.partition))
        labels = [str(names[key]) for key in inside[index]]
        for key, label, op_ids in zip(
            inside[index], labels, _kernel_ops(record, row, labels), strict=True
        ):
            ms, start = medians(key)
            converts = "Transpose" in label and any(
                (c.partition, c.kind, c.op_ids) == (row.partition, "layout", op_ids)
                for c in record.conversions
            )
            joined.append(
                Event(label, "kernel", ms, start, op_ids, row.partition, parent, None, converts)
            )
    source = "ETDump" if on_host else f"ETDump {file}"
    return Profile(method, source, on_host, len(calls), statistics.median(totals), tuple(joined))


def _kernel_ops(record: Record, row: Instruction, labels: list[str]) -> list[tuple[int, ...]]:
    """Kernels and serialised nodes of one kind pair off in order, if there are as many of each.

    Otherwise a kernel belongs to all the nodes of its kind, or to the whole partition.
    """
    serialised = [node for node in record.delegate_nodes if node.partition == row.partition]
    if "Vulkan" in row.name:
        # Vulkan names an event after its shader, and may add the call's place in the chain.
        found = (re.search(r'"operator_id": *(\d+)|^(\d+)$', label) for label in labels)
        chain = (int(match[1] or match[2]) if match else len(serialised) for match in found)
        return [serialised[at].op_ids if at < len(serialised) else row.op_ids for at in chain]
    kinds = [re.sub(r"\(.*|[^a-z]", "", label.lower()) for label in labels]
    result: list[tuple[int, ...]] = [row.op_ids] * len(labels)
    for kind in set(kinds):
        places = [at for at, each in enumerate(kinds) if each == kind]
        for pattern in _NODES_BY_EVENT.get(kind, (f"(static)?{kind}(2d)?",)):
            sources = [
                n.op_ids for n in serialised if re.fullmatch(f"xnn({pattern})", n.kind.lower())
            ]
            if len(sources) == len(places):
                break
        for turn, at in enumerate(places if sources else ()):
            paired = len(places) == len(sources)
            result[at] = (
                sources[turn] if paired else marks.unique(op for ids in sources for op in ids)
            )
    return result
