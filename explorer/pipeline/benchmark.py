"""End-to-end timings. Each contender has its own process, and they take turns in rounds."""

import dataclasses
import functools
import itertools
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from explorer.capture.hooks import observing
from explorer.fx.programs import container_modules
from explorer.measure import contenders, runtime_errors, written
from explorer.measure.in_turn import Rounds, in_turn
from explorer.measure.load import OtherLoad
from explorer.measure.worker import ChildFailed, Worker
from explorer.pipeline.calls import plans
from explorer.pipeline.calls.plans import Cycle
from explorer.pipeline.harness import Harness
from explorer.pipeline.profiling import profile
from explorer.record import units
from explorer.record.measurements import Timing
from explorer.record.run import Gap

# `benchmark_seconds` holds ten rounds. Eight settle a clear race.
_ROUNDS, _USUAL_ROUNDS, _FEWEST_ROUNDS = 10, 8, 3
# Where the interval's ends are closer than this, the two are about level, and more rounds would
# seldom say which is ahead.
_LEVEL = 1.5
_MOST_SAMPLES_A_ROUND = 100
# Thread pools spin for a while after their work, and would slow the next contender.
_SETTLE_SECONDS = 0.02
_LOAD_SECONDS, _COMPILE_SECONDS = 300.0, 900.0
# These register the ops that a quantised graph calls.
_QUANTIZE_OPS = ("torch.ao.quantization.fx._decomposed", "torchao.quantization")
_UNDELEGATED = "no delegate; this runtime's kernels, which may be the optimized ones"


@dataclass(frozen=True)
class _Entrant:
    """A contender, open in its child. A lowered one takes flat inputs, and has a load time."""

    name: str
    worker: Worker
    is_lowered: bool
    note: str = ""


def benchmark(harness: Harness) -> None:
    record, stages = harness.record, harness.stages
    stages.begin("benchmark", "starting the contenders")
    harness.unload()
    entrants = _entrants(harness)
    examples = {method: harness.inputs[method][0] for method in harness.methods_that_ran}
    races = [
        _Race(harness, cycle, entrants)
        for cycle in plans.cycles(examples, harness.steps if harness.steps_ran else ())
    ]
    for race in races:
        stages.begin("benchmark", f"timing {race.name}")
        try:
            record.timings += race.run()
        except ChildFailed as error:
            method = race.cycle.calls[0].method
            record.fail(
                runtime_errors.describe(record, "benchmark", "repeated calls", method, error)
            )
            return
    for race in races if harness.settings.profile else ():
        stages.begin("benchmark", f"profiling {race.name}")
        with observing(record, "benchmark", "Time per op"):
            harness.unload()
            profile(harness, race.cycle, race.most_on_one_load)
    stages.end("benchmark", _outcome(harness))


def _outcome(harness: Harness) -> str:
    record = harness.record
    first = record.timings[0]
    timings = [each for each in record.timings if each.subject == first.subject]
    medians = (f"{t.contender} {units.duration(statistics.median(t.samples_ms))}" for t in timings)
    detail = f"{', '.join(medians)}, on this host"
    if first.label:
        detail = f"{first.label}: {detail}"
    if any(timing.busy for timing in record.timings):
        detail += " while it was busy"
    wrong = any(check.ok is False and check.input == 0 for check in record.checks)
    return f"{detail}; the outputs are wrong" if wrong else detail


def _entrants(harness: Harness) -> list[_Entrant]:
    record, wanted, program = harness.record, harness.settings.contenders, harness.program
    in_torch = ("eager", *(each for each in wanted if each == "torch.compile"))
    note = program.own_runtime.title if program.own_runtime else ""
    entrants = [_Entrant(record.contender, harness.holding("program", program), True, note)]
    if "portable" in wanted and record.partitions:
        with observing(record, "benchmark", "The undelegated program"):
            worker = harness.holding("portable", harness.undelegated)
            entrants.append(_Entrant("portable", worker, True, _UNDELEGATED))
    for name in in_torch if harness.has_eager else ():
        with observing(record, "benchmark", f"The time of {name}"):
            entrants.append(_eager(harness, name))
    return entrants


def _eager(harness: Harness, name: str) -> _Entrant:
    """A quantised model is timed against its float form, since eager only simulates integers."""
    in_float, device = harness.in_float, harness.program.device
    model = in_float.eager if in_float else harness.eager
    notes = ["the float model"] if in_float else []
    where = [f"on {device}"] if harness.program.uses_gpu else []

    def entrant(sources: dict[str, Path], *why: str, needs: tuple[str, ...] = ()) -> _Entrant:
        modules = _QUANTIZE_OPS if harness.record.quantization and not in_float else ()
        worker = harness.worker(name)
        host = written.host(harness.threads, modules + needs, has_state=harness.has_state)
        worker.hold(contenders.Eager, host, sources, name == "torch.compile", device)
        return _Entrant(name, worker, False, "; ".join((*notes, *why, *where)))

    folder, why = harness.folder, "the exported graph, since the module is not known"
    if model.module is not None:
        try:
            return entrant(model.save_module(folder))
        except Exception:
            why = "the exported graph, since the module cannot be pickled"
    programs = in_float.programs if in_float else model.programs
    saved = {method: folder / f"{at}.pt2" for at, method in enumerate(programs)}
    for method, path in saved.items():
        torch.export.save(programs[method], path)
    return entrant(saved, why, needs=container_modules(programs))


def _needs_no_more_rounds(own: Timing, eager: Timing) -> bool:
    speedup = eager.over(own)
    is_level = len(own.round_sizes) >= _ROUNDS and speedup.high < _LEVEL * speedup.low
    return is_level or own.keeps_up_with(eager) is not None


class _Race:
    """One cycle's timed rounds.

    Attributes:
        most_on_one_load: How often the program went round without being loaded again.
    """

    def __init__(self, harness: Harness, cycle: Cycle, entrants: list[_Entrant]) -> None:
        self._harness, self._record, self.cycle = harness, harness.record, cycle
        self._entrants, self._budget = entrants, harness.settings.benchmark_seconds
        self._turn_seconds = self._budget / _ROUNDS / len(entrants)
        self._limit = harness.settings.timeout * len(cycle.calls) + self._turn_seconds
        self.name = cycle.calls[0].method if len(cycle.calls) == 1 else "the steps"
        self.most_on_one_load = 0

    def run(self) -> tuple[Timing, ...]:
        self._entrants = [entrant for entrant in self._entrants if entrant.worker.alive]
        startup = {entrant.name: self._warm_up(entrant) for entrant in list(self._entrants)}
        load = OtherLoad()
        timings = self._rounds()
        other_load = load.share()
        self.most_on_one_load = self._ask(self._entrants[0], self._limit, "most_on_one_load")
        gpu_ms, lowered = self._gpu_ms(), {each.name for each in self._entrants if each.is_lowered}
        return tuple(
            dataclasses.replace(
                timing,
                load_ms=startup[timing.contender][0] if timing.contender in lowered else None,
                first_call_ms=startup[timing.contender][1][first],
                other_load=other_load,
                gpu_ms=gpu_ms.get(timing.contender),
            )
            for first, timing in timings
        )

    def _gpu_ms(self) -> dict[str, float]:
        """The profiler needs CUPTI, which many machines lack. The timings stand without it."""
        found = {}
        if self._harness.program.device == "cuda" and len(self.cycle.calls) == 1:
            for each in (each for each in self._entrants if each.name != "portable"):
                with observing(self._record, "benchmark", f"The GPU activity of {each.name}"):
                    found[each.name] = each.worker.ask("gpu_activity_ms", timeout=self._limit)
        return found

    def _warm_up(self, entrant: _Entrant) -> Any:
        calls = [(call.method, call.inputs) for call in self.cycle.calls]
        if entrant.is_lowered:
            calls = self.cycle.taken_by(self._harness.program, self._harness.eager)
        else:
            self._ask(entrant, _LOAD_SECONDS, "load_only", *dict(calls))
        if entrant not in self._entrants:
            return None
        timeout = 2 * self._limit + (_COMPILE_SECONDS if entrant.name == "torch.compile" else 0)
        return self._ask(entrant, timeout, "prepare", calls, self._turn_seconds)

    def _rounds(self) -> list[tuple[int, Timing]]:
        """Each timing, with the place of its first call. A close race gets more rounds."""
        entrants = list(self._entrants)
        most = max(1, _MOST_SAMPLES_A_ROUND // len(self.cycle.calls))

        def turn(entrant: _Entrant) -> Any:
            if entrant not in self._entrants:
                return None
            time.sleep(_SETTLE_SECONDS)
            return self._ask(entrant, self._limit, "sample", self._turn_seconds, most)

        def timings(results: list[list[Any]]) -> list[tuple[int, Timing]]:
            left = [
                pair for pair in zip(entrants, results, strict=True) if pair[0] in self._entrants
            ]
            return [
                (places[0], self._timing(entrant, places, rounds))
                for places, (entrant, rounds) in itertools.product(self.cycle.timed, left)
            ]

        def is_settled(results: list[list[Any]]) -> bool:
            found = {(first, each.contender): each for first, each in timings(results)}
            return all(
                _needs_no_more_rounds(found[first, self._record.contender], eager)
                for (first, name), eager in found.items()
                if name == "eager"
            )

        seconds = self._budget + _ROUNDS * len(entrants) * _SETTLE_SECONDS
        turns = [functools.partial(turn, each) for each in entrants]
        return timings(in_turn(turns, Rounds(seconds, _FEWEST_ROUNDS, _USUAL_ROUNDS), is_settled))

    def _timing(self, entrant: _Entrant, places: list[int], rounds: list[Any]) -> Timing:
        """`rounds` has what `Contender.sample` gave in each."""
        call = self.cycle.calls[places[0]]
        own = [[times[at] for times in each for at in places] for each in rounds]
        return Timing(
            method=call.method,
            contender=entrant.name,
            threads=self._harness.threads,
            samples_ms=tuple(float(f"{ms:.5g}") for samples in own for ms in samples),
            round_sizes=tuple(map(len, own)),
            note=entrant.note,
            label=call.label,
            tokens=call.tokens,
        )

    def _ask(self, entrant: _Entrant, timeout: float, *request: Any) -> Any:
        """Only the lowered program's failure is the run's. Another contender just drops out."""
        try:
            return entrant.worker.ask(*request, timeout=timeout)
        except ChildFailed as error:
            if entrant.name == self._record.contender:
                raise
            why = runtime_errors.summary(error)
            self._record.note_gap(Gap("benchmark", f"The time of {entrant.name}", why))
            self._entrants.remove(entrant)
            return None
