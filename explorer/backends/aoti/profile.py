"""Time per AOTI kernel, from a second build with `cpp.enable_kernel_profile`."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from explorer.backends.aoti.runner import CALL_EVENT, DELEGATE_EVENT, OP_EVENT, Span
from explorer.record.measurements import Event, Profile
from explorer.record.run import Record

_PREFIX = re.compile(r"^graph_\d+_")
# An event's place: which delegate call, and which launch in it (None for the call itself). An op
# outside the delegates has None, and its id.
_Place = tuple[int | None, int | None]


def join(record: Record, method: str, spans: list[Span], picked: Sequence[int]) -> Profile:
    """Fallback events repeat their names, so events are matched to launches in order."""
    rows = record.program.instructions if record.program else ()
    partitions = [row for row in rows if row.method == method and row.partition]
    launches = {codegen.partition: codegen.kernels for codegen in record.codegen}
    totals: list[float] = []
    per_call: list[dict[_Place, list[float]]] = []
    delegate, at, began, busy_until = -1, 0, 0.0, 0.0
    for name, start, ms in _of_calls(spans, picked):
        place: _Place | None = None
        if name == CALL_EVENT:
            totals.append(ms)
            per_call.append({})
            delegate, began = -1, start
        elif name == DELEGATE_EVENT:
            delegate, at = delegate + 1, 0
            place = (delegate, None)
        elif name.startswith(OP_EVENT):
            place = (None, int(name.removeprefix(OP_EVENT)))
        elif start >= busy_until and delegate >= 0:
            kernels, event = launches[partitions[delegate].partition or ""], _PREFIX.sub("", name)
            # A loop's body launches its kernels again, so the search wraps around.
            order = (*range(at, len(kernels)), *range(at))
            if (found := next((n for n in order if kernels[n].event == event), None)) is not None:
                place, at, busy_until = (delegate, found), found + 1, start + ms - 1e-6
        if place:
            per_call[-1].setdefault(place, [0.0, start - began])[0] += ms
    samples = defaultdict(list)
    for call in per_call:
        for place, timing in call.items():
            samples[place].append(timing)
    events: list[Event] = []
    parent = None
    for (number, launch), timings in samples.items():
        ms, start = (statistics.median(column) for column in zip(*timings, strict=True))
        if number is None:
            op = record.ops[launch or 0]
            events.append(Event(op.op, "op", ms, start, (op.id,)))
            continue
        row = partitions[number]
        if launch is None:
            parent = len(events)
            events.append(
                Event(row.partition or "", "delegate", ms, start, row.op_ids, row.partition)
            )
        else:
            kernel = launches[row.partition or ""][launch]
            events.append(
                Event(
                    kernel.name, "kernel", ms, start, kernel.op_ids, row.partition, parent, launch
                )
            )
    source = "torch.profiler, on a second build with cpp.enable_kernel_profile"
    return Profile(method, source, True, len(totals), statistics.median(totals), tuple(events))


def _of_calls(spans: list[Span], picked: Sequence[int]) -> Iterator[Span]:
    number = -1
    for span in spans:
        number += span[0] == CALL_EVENT
        if number in picked:
            yield span
