"""The `benchmark` stage: end-to-end times of the contenders, and then the time of each op."""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from explorer.backends.runtime import CannotRun
from explorer.capture.hooks import observing
from explorer.devices.device import EagerFiles, RunFailed, Samples, Timed, WarmUp
from explorer.devices.in_turn import Rounds, in_turn
from explorer.devices.machine import OtherLoad
from explorer.fx.programs import container_modules
from explorer.lower.variants import UNDELEGATED
from explorer.measure import runtime_errors
from explorer.measure.harness import Harness
from explorer.measure.profiling import profile
from explorer.record.calls import TokenTime
from explorer.record.measurements import Timing
from explorer.record.run import Gap
from explorer.sources.calls import Cycle, cycles, flat_calls
from explorer.sources.generation import Generation
from explorer.util import units

# `benchmark_seconds` holds ten rounds. Eight settle most differences.
# Turns are not cut to save time: a quarter of the length made a program look 18% better.
_ROUNDS, _USUAL_ROUNDS, _FEWEST_ROUNDS = 10, 8, 3
# Where the ends of the speed-up's interval differ by less than this factor, the program and eager
# are about level, and more rounds would seldom say which is ahead.
_LEVEL = 1.5
# Five rounds will do where the contenders' rounds are apart by this factor.
_FAR_APART = 1.1
_MOST_SAMPLES_A_ROUND, _POSITIONS = 100, 9
# Thread pools spin for a while after their work, and would slow the next contender.
_SETTLE_SECONDS = 0.02
# These register the ops that a quantised graph calls.
_QUANTIZE_OPS = ("torch.ao.quantization.fx._decomposed", "torchao.quantization")
_UNDELEGATED = "no delegate; this runtime's kernels, which may be the optimized ones"


@dataclass(frozen=True)
class _Contender:
    """A program or an eager model to time. A lowered one takes flat inputs, and has a load time."""

    name: str
    loaded: Timed
    is_lowered: bool
    note: str = ""


def benchmark(harness: Harness) -> None:
    """Time the program in turn with eager and any other contenders, and then profile it."""
    record, stages = harness.record, harness.stages
    stages.begin("benchmark", "starting the contenders")
    harness.device.unload()
    contenders = _contenders(harness)
    examples = {method: harness.inputs[method][0] for method in harness.methods_that_ran}
    timers = [
        _CycleTimer(harness, cycle, contenders)
        for cycle in cycles(examples, harness.steps if harness.steps_ran else ())
    ]
    left_out: dict[_CycleTimer, str] = {}
    for timer in timers:
        stages.begin("benchmark", f"timing {timer.name}")
        try:
            record.timings += timer.run()
        except CannotRun as reason:
            left_out[timer] = f"{timer.name} could not be timed: {reason}"
        except RunFailed as error:
            method = timer.cycle.calls[0].method
            record.fail(
                runtime_errors.describe(record, "benchmark", "repeated calls", method, error)
            )
            return
    if not record.timings:
        stages.end("benchmark", "; ".join(left_out.values()), "unavailable")
        return
    if harness.generation and harness.steps_ran and not left_out:
        stages.begin("benchmark", "timing a token at each position")
        with observing(record, "benchmark", "The time for a token by its position"):
            record.token_times = _token_times(harness, harness.generation, contenders[0].loaded)
    for timer in [each for each in timers if harness.settings.profile and each not in left_out]:
        stages.begin("benchmark", f"profiling {timer.name}")
        with observing(record, "benchmark", "Time per op"):
            harness.device.unload()
            try:
                profile(harness, timer.cycle, timer.most_on_one_load)
            except CannotRun as reason:
                left_out[timer] = f"no time per op: {reason}"
    stages.end("benchmark", "; ".join((_outcome(harness), *dict.fromkeys(left_out.values()))))


def _token_times(harness: Harness, generation: Generation, program: Timed) -> tuple[TokenTime, ...]:
    """Time a decode step at positions across the cache. What it holds makes no difference."""
    last, token = generation.context - 1, torch.zeros(1, 1, dtype=torch.long)
    positions = sorted({last * at // (_POSITIONS - 1) for at in range(_POSITIONS)})
    calls = flat_calls(harness.eager, (generation.step(token, each) for each in positions))
    program.warm_up(calls, 0, has_state=False)
    seconds = harness.settings.benchmark_seconds / _ROUNDS
    samples = [each for _ in range(_FEWEST_ROUNDS) for each in program.time(seconds, _ROUNDS)]
    medians = map(statistics.median, zip(*samples, strict=True))
    return tuple(
        TokenTime(at, float(f"{ms:.5g}")) for at, ms in zip(positions, medians, strict=True)
    )


def _outcome(harness: Harness) -> str:
    record = harness.record
    first = record.timings[0]
    timings = [each for each in record.timings if each.subject == first.subject]
    medians = (f"{t.contender} {units.duration(statistics.median(t.samples_ms))}" for t in timings)
    detail = f"{', '.join(medians)}, on {record.device.in_words if record.device else 'this host'}"
    if first.label:
        detail = f"{first.label}: {detail}"
    if any(timing.busy for timing in record.timings):
        detail += " while it was busy"
    wrong = any(check.ok is False and check.input == 0 for check in record.checks)
    return f"{detail}; the outputs are wrong" if wrong else detail


def _contenders(harness: Harness) -> list[_Contender]:
    record, wanted, program = harness.record, harness.settings.contenders, harness.program
    in_torch = ("eager", *(each for each in wanted if each == "torch.compile"))
    note = program.own_runtime.title if program.own_runtime else ""
    found = [_Contender(record.contender, harness.device.load(program), True, note)]
    if "portable" in wanted and record.partitions:
        with observing(record, "benchmark", "The non-delegated program"):
            loaded = harness.device.load(harness.files_of(UNDELEGATED), "portable")
            found.append(_Contender("portable", loaded, True, _UNDELEGATED))
    # Eager's time on this machine says nothing of a program's on a device.
    for name in in_torch if harness.has_eager and not harness.settings.device else ():
        with observing(record, "benchmark", f"The time of {name}"):
            found.append(_eager(harness, name))
    return found


def _eager(harness: Harness, name: str) -> _Contender:
    """The contender that torch runs. For a quantised model it is the float model, if known.

    Eager mode only simulates integer arithmetic, so the quantised graph's time would mean little.
    """
    in_float, torch_device = harness.in_float, harness.program.torch_device
    model = in_float.eager if in_float else harness.eager
    notes = ["the float model"] if in_float else []
    if harness.workload.stand_in is not None:
        notes.append("in plain ops, which read the whole cache")
    where = [f"on {torch_device}"] if harness.program.uses_gpu else []

    def contender(sources: dict[str, Path], *why: str, needs: tuple[str, ...] = ()) -> _Contender:
        modules = _QUANTIZE_OPS if harness.record.quantization and not in_float else ()
        files = EagerFiles(sources, modules + needs, name == "torch.compile", torch_device)
        loaded = harness.device.load_eager(files, name)
        return _Contender(name, loaded, False, "; ".join((*notes, *why, *where)))

    folder, why = harness.folder, "the exported graph, since the module is not known"
    if model.module is not None:
        try:
            return contender(model.save_module(folder))
        except Exception:
            why = "the exported graph, since the module cannot be pickled"
    programs = in_float.programs if in_float else model.programs
    saved = {method: folder / f"{at}.pt2" for at, method in enumerate(programs)}
    for method, path in saved.items():
        torch.export.save(programs[method], path)
    return contender(saved, why, needs=(*container_modules(programs), *harness.program.modules))


def _needs_no_more_rounds(own: Timing, eager: Timing) -> bool:
    speedup = eager.over(own)
    is_level = len(own.round_sizes) >= _ROUNDS and speedup.high < _LEVEL * speedup.low
    return is_level or own.keeps_up_with(eager) is not None


def _are_far_apart(one: Timing, other: Timing) -> bool:
    """Whether every round of one is well ahead of every round of the other."""
    quick, slow = sorted((one.round_medians, other.round_medians))
    return _FAR_APART * max(quick) < min(slow)


class _CycleTimer:
    """Times one cycle of calls on each contender, in alternating rounds.

    Args:
        contenders: Shared by every cycle's timer. One whose process dies is taken out for good.

    Attributes:
        most_on_one_load: How many cycles in a row the program ran without being loaded again.
    """

    def __init__(self, harness: Harness, cycle: Cycle, contenders: list[_Contender]) -> None:
        self._harness, self._record, self.cycle = harness, harness.record, cycle
        self._living, self._budget = contenders, harness.settings.benchmark_seconds
        self._contenders = list(contenders)
        self._turn_seconds = self._budget / _ROUNDS / len(contenders)
        self.name = cycle.calls[0].method if len(cycle.calls) == 1 else "the steps"
        self.most_on_one_load = 0

    def run(self) -> tuple[Timing, ...]:
        self._contenders = list(self._living)
        warm = {each.name: self._unless_it_fails(each, self._warm_up) for each in [*self._living]}
        load = OtherLoad()
        timings = self._rounds()
        other_load = None if self._harness.settings.is_remote else load.share()
        self.most_on_one_load = self._contenders[0].loaded.most_on_one_load()
        gpu_ms = self._gpu_ms()
        lowered = {each.name for each in self._contenders if each.is_lowered}
        return tuple(
            dataclasses.replace(
                timing,
                load_ms=warm[timing.contender].load_ms if timing.contender in lowered else None,
                first_call_ms=warm[timing.contender].first_call_ms[first],
                peak_bytes=warm[timing.contender].peak_bytes,
                other_load=other_load,
                gpu_ms=gpu_ms.get(timing.contender),
            )
            for first, timing in timings
        )

    def _gpu_ms(self) -> dict[str, float]:
        """Each contender's CUDA activity.

        An error is only a gap, since many machines lack CUPTI.
        """
        found = {}
        is_cuda = self._harness.program.torch_device == "cuda"
        if is_cuda and len(self.cycle.calls) == 1 and not self._harness.settings.device:
            for each in (each for each in self._contenders if each.name != "portable"):
                with observing(self._record, "benchmark", f"The GPU activity of {each.name}"):
                    found[each.name] = each.loaded.gpu_activity_ms()
        return found

    def _warm_up(self, contender: _Contender) -> WarmUp:
        if contender.is_lowered:
            calls = flat_calls(self._harness.eager, self.cycle.calls)
            has_state = self._record.writes_buffers
        else:
            calls = [(call.method, call.inputs) for call in self.cycle.calls]
            has_state = self._harness.has_state
        return contender.loaded.warm_up(calls, self._turn_seconds, has_state=has_state)

    def _turn(self, contender: _Contender) -> Samples:
        time.sleep(_SETTLE_SECONDS)
        most = max(1, _MOST_SAMPLES_A_ROUND // len(self.cycle.calls))
        return contender.loaded.time(self._turn_seconds, most)

    def _rounds(self) -> list[tuple[int, Timing]]:
        """Time the rounds, and return each timing with the position of its first call."""
        contenders = list(self._contenders)

        def timings(results: list[list[Samples]]) -> list[tuple[int, Timing]]:
            pairs = zip(contenders, results, strict=True)
            left = [pair for pair in pairs if pair[0] in self._contenders]
            return [
                (places[0], self._timing(contender, places, rounds))
                for places, (contender, rounds) in itertools.product(self.cycle.timed, left)
            ]

        def against_own(results: list[list[Samples]]) -> list[tuple[Timing, Timing]]:
            found = {(first, each.contender): each for first, each in timings(results)}
            own = self._record.contender
            return [(found[first, own], e) for (first, name), e in found.items() if name != own]

        def is_settled(results: list[list[Samples]]) -> bool:
            pairs = (pair for pair in against_own(results) if pair[1].contender == "eager")
            return all(itertools.starmap(_needs_no_more_rounds, pairs))

        def is_clear(results: list[list[Samples]]) -> bool:
            pairs = against_own(results)
            return bool(pairs) and all(itertools.starmap(_are_far_apart, pairs))

        seconds = self._budget + _ROUNDS * len(contenders) * _SETTLE_SECONDS
        turns = [functools.partial(self._unless_it_fails, each, self._turn) for each in contenders]
        rounds = Rounds(seconds, _FEWEST_ROUNDS, _USUAL_ROUNDS)
        return timings(in_turn(turns, rounds, is_settled, is_clear))

    def _timing(self, contender: _Contender, places: list[int], rounds: list[Samples]) -> Timing:
        call = self.cycle.calls[places[0]]
        own = [[times[at] for times in each for at in places] for each in rounds]
        return Timing(
            method=call.method,
            contender=contender.name,
            threads=self._harness.device.threads,
            samples_ms=tuple(float(f"{ms:.5g}") for samples in own for ms in samples),
            round_sizes=tuple(map(len, own)),
            note=contender.note,
            label=call.label,
            tokens=call.tokens,
        )

    def _unless_it_fails(self, contender: _Contender, request: Callable[[_Contender], Any]) -> Any:
        """Make a request. A contender that fails drops out, unless it is the run's own program."""
        try:
            return request(contender) if contender in self._contenders else None
        except CannotRun as reason:
            if contender.name == self._record.contender:
                raise
            self._record.note_gap(Gap("benchmark", f"The time of {contender.name}", str(reason)))
            self._contenders.remove(contender)
            return None
        except RunFailed as error:
            if contender.name == self._record.contender:
                raise
            why = runtime_errors.summary(error)
            self._record.note_gap(Gap("benchmark", f"The time of {contender.name}", why))
            self._contenders.remove(contender)
            if error.died:
                self._living.remove(contender)
            return None
