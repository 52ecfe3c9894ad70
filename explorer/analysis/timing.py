"""Reads timings: their statistics, a kernel's roofline bound, and events as a Chrome trace."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from explorer.analysis.index import Index, once_for_each_run
from explorer.record.codegen import Kernel
from explorer.record.measurements import Event, Peaks, Profile, Timing
from explorer.util import ratios
from explorer.util.ratios import Ratio

Limit = Literal["arithmetic", "memory", "neither"]
# The peaks are those of a large matrix product and a large copy, which few kernels come close to.
_NEAR_PEAK = 0.3
_NOISY_SPREAD, _NOISY_DRIFT = 0.5, 0.3


@dataclass(frozen=True)
class Bound:
    """A kernel's estimated rates, each as a share of the machine's peak."""

    arithmetic: float
    memory: float

    @property
    def limit(self) -> Limit:
        """The resource that the kernel comes closest to exhausting, or `neither`."""
        if max(self.arithmetic, self.memory) < _NEAR_PEAK:
            return "neither"
        return "arithmetic" if self.arithmetic >= self.memory else "memory"

    def __str__(self) -> str:
        if self.limit == "arithmetic":
            return f"It is compute-bound, at about {self.arithmetic:.0%} of the machine's peak."
        if self.limit == "neither":
            return (
                f"It reaches about {self.arithmetic:.0%} of the machine's peak FLOP/s and "
                f"{self.memory:.0%} of its memory bandwidth, so it is bound by neither."
            )
        if self.memory > 1:
            return "It is memory-bound, on data that is in the cache."
        return f"It is memory-bound, at about {self.memory:.0%} of the machine's bandwidth."


def median(timing: Timing) -> float:
    """The median latency, in milliseconds."""
    return statistics.median(timing.samples_ms)


def tokens_per_second(timing: Timing) -> float | None:
    """A language model's rate at the median latency, or None for another model."""
    return 1000 * timing.tokens / median(timing) if timing.tokens else None


def percentile(timing: Timing, fraction: float) -> float:
    """The sample at this `fraction` of the sorted latencies."""
    ordered = sorted(timing.samples_ms)
    return ordered[round(fraction * (len(ordered) - 1))]


def is_noisy(timing: Timing) -> bool:
    """Whether the samples are widely spread, or the rounds disagree."""
    middle = median(timing)
    spread = percentile(timing, 0.9) - percentile(timing, 0.1)
    rounds = sorted(timing.round_medians)
    trimmed = rounds[1:-1] if len(rounds) > 4 else rounds
    drift = trimmed[-1] - trimmed[0]
    return spread > _NOISY_SPREAD * middle or drift > _NOISY_DRIFT * middle


def paired_ratio(above: Timing, below: Timing) -> Ratio:
    """The speed-up of `below` over `above`, for two programs that were timed in turn."""
    return ratios.of_pairs(above.round_medians, below.round_medians)


def bound(kernel: Kernel, ms: float | None, peaks: Peaks | None) -> Bound | None:
    """A kernel's rates as shares of the machine's peaks. None if its time or those are unknown."""
    if not ms or not peaks or min(peaks.gflops, peaks.gbytes_per_second) <= 0:
        return None
    return Bound(
        arithmetic=(kernel.flops or 0) / ms / 1e6 / peaks.gflops,
        memory=(kernel.bytes_moved or 0) / ms / 1e6 / peaks.gbytes_per_second,
    )


@once_for_each_run
def instruction_ms(index: Index) -> dict[tuple[str, int], float]:
    """The time of each profiled instruction, by method and position.

    An event does not name its instruction, so those that do the same work are paired in order.
    """
    times: dict[object, list[float]] = defaultdict(list)
    for profile in index.profiles:
        for event in reversed([each for each in profile.events if each.parent is None]):
            times[profile.method, event.partition or (event.name, event.op_ids)].append(event.ms)
    return {
        (each.method, each.index): own.pop()
        for each in (index.record.program.instructions if index.record.program else ())
        if (own := times[each.method, each.partition or (each.name, each.op_ids)])
    }


def starts(profile: Profile) -> list[float]:
    """The start time at which to draw each event. Medians may overlap, so they go end to end."""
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
    """The timed events in Chrome's trace format, with one process for each profile."""
    events = []
    for pid, profile in enumerate(index.record.profiles, 1):
        events.append(_process_name(index, profile, pid))
        for event, start_ms in zip(profile.events, starts(profile), strict=True):
            events.append(_span(index, event, start_ms, pid))
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _process_name(index: Index, profile: Profile, pid: int) -> dict[str, Any]:
    own = index.record.device.in_words if index.record.device else "the host"
    where = own if profile.on_host else "the device"
    name = f"{profile.name} on {where}: median of {profile.calls} calls"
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
