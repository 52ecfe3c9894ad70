"""What is said of timings that are noisy, and of a candidate that is less exact."""

import dataclasses
import itertools
from types import SimpleNamespace

import pytest
from records import Lowered

from explorer.analysis.optimization import verdict
from explorer.arguments import Settings
from explorer.devices.device import RunFailed
from explorer.devices.in_turn import Rounds, in_turn, medians_in_turn
from explorer.measure import benchmark, profiling
from explorer.optimizer import choices
from explorer.record.generated import GeneratedInput
from explorer.record.measurements import Check, Profile, Timing
from explorer.record.optimization import InTurn, Search, Trial
from explorer.sources.calls import Cycle, PlannedCall


def timed(contender, *rounds):
    return Timing("forward", contender, 1, rounds, (1,) * len(rounds))


@pytest.mark.parametrize(
    ("own", "eager", "status"),
    [
        ((5300, 3500, 5400), (3600, 3500, 3700), "unchecked"),
        ((35, 35, 0.9), (1, 1, 1), "unchecked"),
        ((1, 1, 1), (2, 2, 2), "unchecked"),
        ((1, 1.3, 0.8, 1.4, 0.7, 1.2), (1,) * 6, "unchecked"),
        ((35, 35, 0.9, *[35] * 7), (1,) * 10, "no"),
        ((1.02,) * 5, (1,) * 5, "yes"),
    ],
)
def test_speed_is_yes_only_when_the_interval_shows_it(own, eager, status):
    run = Lowered().set(timings=(timed("xnnpack", *own), timed("eager", *eager))).run()
    assert run.claims.set_index("claim").status["speed"] == status
    assert ("Nothing needs attention" in repr(run)) == (status == "yes")


def test_a_close_result_gets_more_rounds_and_each_side_goes_first_in_turn():
    count = itertools.count()
    turns, rounds = [lambda: next(count)] * 2, Rounds(seconds=60, fewest=3, most=4)
    assert in_turn(turns, rounds) == [[0, 3, 4, 7], [1, 2, 5, 6]]
    assert len(in_turn(turns, rounds, lambda results: len(results[0]) >= 10)[0]) == 10
    assert len(in_turn(turns, Rounds(0, 3, 4), lambda _: False)[0]) >= 3


@pytest.mark.parametrize(
    ("after", "ending", "says_nothing_helped"),
    [
        ((1, 1.01, 0.99, 1, 1, 1, 1), "finished", True),
        ((1, 1.01, 0.99, 1, 1, 1, 1), "interrupted", False),
        ((1, 1.01, 0.99, 1, 1, 1, 1), "budget", False),
        ((0.5, 1.5, 0.6, 1.4, 0.5, 1.1, 0.7), "finished", False),
    ],
)
def test_only_a_finished_and_clear_search_says_that_nothing_helped(
    after, ending, says_nothing_helped
):
    record, pair = Lowered().record, InTurn(timed("", *[1] * 7), timed("", *after))
    outcome = choices.by_time(record, record, pair, pair)
    trials = (Trial((), record, "baseline"), Trial(("a_fix",), record, outcome, pair, pair))
    assert ("Nothing helped" in verdict(Search(trials, 0, ending, 1)).text) == says_nothing_helped


@pytest.mark.parametrize(("db", "outcome"), [(62, None), (50, None), (30, "inaccurate")])
def test_a_candidate_is_held_to_the_baselines_error_on_generated_inputs(db, outcome):
    def in_half(on_generated):
        example = Check("forward", 0, "xnnpack", 0, True, 1e-3, 66, rounding=2e-3)
        other = dataclasses.replace(example, input=1, sqnr_db=on_generated, generated=True)
        generated = (GeneratedInput("forward", 1, 1, ()),)
        return Lowered().set(checks=(example, other), generated=generated).record

    assert choices.changes_the_numbers(in_half(60), in_half(db)) == outcome


def test_an_error_of_the_gpu_profiler_is_a_gap_and_loses_no_timing():
    def fail():
        raise RunFailed("Failed to capture any CUDA events", "")

    record, settings = Lowered().record, Settings()
    harness = SimpleNamespace(
        record=record, settings=settings, program=SimpleNamespace(torch_device="cuda")
    )
    contenders = [benchmark._Contender("xnnpack", SimpleNamespace(gpu_activity_ms=fail), True)]
    timer = benchmark._CycleTimer(
        harness, Cycle([PlannedCall("forward", ((), {}))], [[0]]), contenders
    )
    assert timer._gpu_ms() == {}
    assert [gap.what for gap in record.gaps] == ["The GPU activity of xnnpack"]
    assert record.failure is None


@pytest.mark.parametrize(
    ("own", "eager", "rounds"),
    [([1], [2], 5), ([3], [2], 5), ([1], [1.08], 8), ([1, 1, 1, 2.1], [2], 8), ([1], None, 8)],
    ids=["faster", "slower", "near", "one round behind", "no eager"],
)
def test_five_rounds_do_only_where_all_of_them_are_far_apart(monkeypatch, own, eager, rounds):
    def contender(name, times):
        turns = itertools.cycle(times)
        return benchmark._Contender(name, SimpleNamespace(time=lambda *_: [[next(turns)]]), True)

    monkeypatch.setattr(benchmark, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(benchmark, "_needs_no_more_rounds", lambda *_: True)
    harness = SimpleNamespace(
        record=Lowered().record,
        settings=Settings(benchmark_seconds=600),
        device=SimpleNamespace(threads=1),
    )
    contenders = [contender("xnnpack", own), *([contender("eager", eager)] if eager else [])]
    cycle = Cycle([PlannedCall("forward", ((), {}))], [[0]])
    [(_, timing), *_] = benchmark._CycleTimer(harness, cycle, contenders)._rounds()
    assert len(timing.round_sizes) == rounds


@pytest.mark.parametrize(
    ("after", "rounds"),
    [([0.5, 0.51], 15), ([1.0], 15), ([0.97, 0.99], 300), ([0.3, 0.7], 300)],
    ids=["clear", "the same", "a small gain", "noisy"],
)
def test_two_programs_are_timed_until_their_ratio_is_precise(after, rounds):
    turns = itertools.cycle(after)
    timers = [lambda *_: [[1.0]], lambda *_: [[next(turns)]]]
    assert len(medians_in_turn(timers, 600)[0]) == rounds


@pytest.mark.parametrize(
    ("timed_ms", "other_load", "traces", "kept", "is_noted"),
    [
        (1, 0.5, [1.2], 1.2, False),
        (1, 0.5, [4, 1.2], 1.2, False),
        (1, 0.5, [4, 3, 5], 3, True),
        # The profiler's own cost is no stall, on a quiet machine or in a very short call.
        (1, 0.0, [4], 4, False),
        (0.02, 0.5, [0.1], 0.1, False),
    ],
)
def test_calls_that_other_programs_stalled_are_profiled_again(
    timed_ms, other_load, traces, kept, is_noted
):
    timing = dataclasses.replace(timed("xnnpack", timed_ms, 3 * timed_ms), other_load=other_load)
    left = iter(traces)
    (found,) = profiling.least_disturbed(
        lambda: [Profile("forward", "ETDump", True, 19, next(left), ())], [timing]
    )
    assert (found.total_ms, "busy" in found.note, list(left)) == (kept, is_noted, [])
