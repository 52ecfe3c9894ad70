"""A run's timed events in Chrome's trace format, which Perfetto opens."""

from typing import Any

from explorer.analysis.index import Index
from explorer.record.measurements import Event, Profile


def starts(profile: Profile) -> list[float]:
    """Where to draw each event. Medians may overlap, so they are laid end to end."""
    placed: list[float] = []
    # Where the next event inside each parent begins.
    next_start: dict[int | None, float] = {None: 0.0}
    for at, event in enumerate(profile.events):
        start = next_start.get(event.parent, 0.0)
        placed.append(start)
        next_start[event.parent] = start + event.ms
        next_start[at] = start
    return placed


def chrome_trace(index: Index) -> dict[str, Any]:
    """A trace with one process for each profile."""
    events = []
    for pid, profile in enumerate(index.record.profiles, 1):
        events.append(_process_name(profile, pid))
        for event, start_ms in zip(profile.events, starts(profile), strict=True):
            events.append(_span(index, event, start_ms, pid))
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _process_name(profile: Profile, pid: int) -> dict[str, Any]:
    where = "host" if profile.on_host else "device"
    name = f"{profile.name} on the {where}: median of {profile.calls} calls"
    return {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}


def _span(index: Index, event: Event, start_ms: float, pid: int) -> dict[str, Any]:
    site = index.first_site(event.op_ids)
    return {
        "ph": "X",
        "name": event.name,
        "cat": event.kind,
        "pid": pid,
        "tid": 1 if event.parent is None else 2,
        "ts": start_ms * 1000,
        "dur": event.ms * 1000,
        "args": {"op_ids": list(event.op_ids), "source": site.describe(), "module": site.module},
    }
