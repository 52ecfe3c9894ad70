"""The time of each op, from instrumented calls that follow the timed ones."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence

from explorer.fx.programs import detached
from explorer.lower.variants import Variant
from explorer.measure import etdump
from explorer.measure.harness import Harness
from explorer.record.measurements import Profile, Timing
from explorer.sources.calls import Cycle, flat_calls

# A cycle is profiled for about this long, with at most so many calls and at least so many repeats.
_SECONDS, _MOST_CALLS, _FEWEST_REPEATS = 0.5, 20, 3
# On a busy machine, a call that is slower than the timed one by this factor and by this much has
# waited for a thread. The profiler charges that wait to whichever kernel was running.
_STALLED_FACTOR, _STALLED_MS = 1.5, 0.5
_MOST_TRIES, _PAUSE_SECONDS = 3, 0.05
_STALLED = "The machine was busy, so an op's time may include waiting for a core."

_Timings = dict[tuple[str, str | None], Timing]


def profile(harness: Harness, cycle: Cycle, most_on_one_load: int) -> None:
    """Record a profile of each kind of call in the cycle."""
    record, length = harness.record, len(cycle.calls)
    timed = [
        each for each in cycle.timed if etdump.has_instructions(record, cycle.calls[each[0]].method)
    ]
    if not timed:
        return
    timings = record.timings_of(record.contender)
    times = _repeats(cycle, timings)
    if record.writes_buffers:
        times = min(times, most_on_one_load)
    # The first repeat is a warm-up.
    turns = range(1, times) or range(1)
    picks = [[turn * length + at for turn in turns for at in places] for places in timed]
    own = [timings[call.method, call.label] for call in (cycle.calls[each[0]] for each in timed)]
    profiles = least_disturbed(_tracer(harness, cycle, times, picks), own)
    if harness.program.own_runtime:
        record.peaks = record.peaks or harness.device.peaks()
    for timing, found in zip(own, profiles, strict=True):
        record.profiles += (dataclasses.replace(found, label=timing.label),)


def least_disturbed(trace: Callable[[], list[Profile]], timings: Sequence[Timing]) -> list[Profile]:
    """Trace again while other programs stall the calls, and keep each call's quickest profile."""
    profiles = trace()
    for _ in range(_MOST_TRIES - 1):
        if not any(map(_is_stalled, profiles, timings)):
            break
        time.sleep(_PAUSE_SECONDS)
        pairs = zip(profiles, trace(), strict=True)
        profiles = [min(pair, key=lambda each: each.total_ms) for pair in pairs]
    return [
        dataclasses.replace(found, note=_STALLED) if _is_stalled(found, timing) else found
        for found, timing in zip(profiles, timings, strict=True)
    ]


def _is_stalled(found: Profile, timing: Timing) -> bool:
    # The timed calls were disturbed too, so their quickest round is nearest to the truth.
    ms = min(timing.round_medians)
    return timing.busy and found.total_ms > max(_STALLED_FACTOR * ms, ms + _STALLED_MS)


def _tracer(
    harness: Harness, cycle: Cycle, times: int, picks: list[list[int]]
) -> Callable[[], list[Profile]]:
    """A function that runs the cycle `times` over, and makes a profile of each list of calls."""
    record, program, runtime = harness.record, harness.program, harness.program.own_runtime
    if runtime:
        with runtime.instrumenting():
            methods = dict.fromkeys(call.method for call in cycle.calls)
            program = harness.files_of(
                Variant({m: detached(harness.edge.programs[m]) for m in methods})
            )
    calls = flat_calls(harness.eager, cycle.calls) * times
    loaded, names = harness.device.load(program), [method for method, _ in calls]

    def trace() -> list[Profile]:
        traced = loaded.trace(calls)
        if runtime:
            return [runtime.profile(record, names[each[0]], traced, each) for each in picks]
        return list(etdump.host_profiles(record, traced, names, picks))

    return trace


def _repeats(cycle: Cycle, timings: _Timings) -> int:
    medians = {subject: statistics.median(each.samples_ms) for subject, each in timings.items()}
    ms = sum(medians.get((call.method, call.label), 0) for call in cycle.calls)
    return max(_FEWEST_REPEATS, min(_MOST_CALLS // len(cycle.calls), int(_SECONDS * 1000 / ms)))
