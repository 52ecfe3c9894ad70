"""A run's timed events in Chrome's trace format, which Perfetto opens."""

from typing import Any

from explorer.analysis.index import Index
from explorer.record.measurements import Profile


def starts(profile: Profile) -> list[float]:
    """Where to draw each event. Medians may overlap, so they are laid end to end."""
    placed: list[float] = []
    ends: dict[int | None, float] = {None: 0.0}
    for at, event in enumerate(profile.events):
        placed.append(ends.get(event.parent, 0.0))
        ends[event.parent], ends[at] = placed[at] + event.ms, placed[at]
    return placed


def chrome_trace(index: Index) -> dict[str, Any]:
    events: list[dict[str, Any]] = []
    for pid, profile in enumerate(index.record.profiles, 1):
        where = "host" if profile.on_host else "device"
        events.append(
            {
                "ph": "M",
                "name": "process_name",
                "pid": pid,
                "args": {
                    "name": f"{profile.method} on the {where}: median of {profile.calls} calls"
                },
            }
        )
        for event, start in zip(profile.events, starts(profile), strict=True):
            site = index.first_site(event.op_ids)
            events.append(
                {
                    "ph": "X",
                    "name": event.name,
                    "cat": event.kind,
                    "pid": pid,
                    "tid": 1 if event.parent is None else 2,
                    "ts": start * 1000,
                    "dur": event.ms * 1000,
                    "args": {
                        "op_ids": list(event.op_ids),
                        "source": site.describe(),
                        "module": site.module,
                    },
                }
            )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
