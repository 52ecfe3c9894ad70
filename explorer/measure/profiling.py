"""Time per op, from instrumented calls that follow the timed ones."""

import dataclasses
import statistics

from explorer.fx.programs import detached
from explorer.lower.variants import Variant
from explorer.measure import etdump
from explorer.measure.harness import Harness
from explorer.sources.calls import Cycle, flat_calls

_SECONDS, _MOST_CALLS, _FEWEST_TIMES = 0.5, 20, 3


def profile(harness: Harness, cycle: Cycle, most_on_one_load: int) -> None:
    record, length = harness.record, len(cycle.calls)
    timed = [
        each for each in cycle.timed if etdump.has_instructions(record, cycle.calls[each[0]].method)
    ]
    if not timed:
        return
    times = _times_round(harness, cycle)
    if record.writes_buffers:
        times = min(times, most_on_one_load)
    # The first time round warms up.
    turns = range(1, times) or range(1)
    picks = [[turn * length + at for turn in turns for at in places] for places in timed]
    program, runtime = harness.program, harness.program.own_runtime
    if runtime:
        with runtime.instrumenting():
            methods = dict.fromkeys(call.method for call in cycle.calls)
            program = harness.files_of(
                Variant({m: detached(harness.edge.programs[m]) for m in methods})
            )
    calls = flat_calls(harness.eager, cycle.calls) * times
    trace, names = harness.device.load(program).trace(calls), [method for method, _ in calls]
    if runtime:
        profiles = [runtime.profile(record, names[each[0]], trace, each) for each in picks]
        record.peaks = record.peaks or harness.device.peaks()
    else:
        profiles = list(etdump.host_profiles(record, trace, names, picks))
    for places, found in zip(timed, profiles, strict=True):
        record.profiles += (dataclasses.replace(found, label=cycle.calls[places[0]].label),)


def _times_round(harness: Harness, cycle: Cycle) -> int:
    record = harness.record
    medians = {
        each.subject: statistics.median(each.samples_ms)
        for each in record.timings
        if each.contender == record.contender
    }
    ms = sum(medians.get((call.method, call.label), 0) for call in cycle.calls)
    return max(_FEWEST_TIMES, min(_MOST_CALLS // len(cycle.calls), int(_SECONDS * 1000 / ms)))
