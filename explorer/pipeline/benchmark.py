"""End-to-end timings. Each contender has its own process, and they take turns in rounds."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

from explorer.capture.hooks import observing
from explorer.fx.programs import detached, to_pt2
from explorer.measure import contenders, etdump, runtime_errors, written
from explorer.measure.load import OtherLoad
from explorer.measure.worker import ChildFailed, Worker
from explorer.pipeline.harness import Harness
from explorer.record import units
from explorer.record.measurements import Peaks, Timing
from explorer.record.run import Gap, Record

_ROUNDS, _FEWEST_ROUNDS = 10, 3
_MOST_SAMPLES_A_ROUND = 100
# Thread pools spin for a while after their work, and would slow the next contender.
_SETTLE_SECONDS = 0.02
_PROFILE_SECONDS, _MOST_PROFILED_CALLS, _FEWEST_PROFILED_CALLS = 0.5, 20, 3
_COMPILE_SECONDS = 900.0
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
    entrants = _entrants(harness)
    for method in harness.methods_that_ran:
        stages.begin("benchmark", f"timing {method}")
        try:
            record.timings += _Race(harness, method, entrants).run()
        except ChildFailed as error:
            step = "repeated calls"
            record.fail(runtime_errors.describe(record, "benchmark", step, method, error))
            return
    if harness.settings.profile:
        for method in (each for each in harness.methods_that_ran if _has_work(record, each)):
            stages.begin("benchmark", f"profiling {method}")
            with observing(record, "benchmark", "Time per op"):
                _profile(harness, method)
    stages.end("benchmark", _outcome(harness))


def _has_work(record: Record, method: str) -> bool:
    """A method that only returns its input or a constant has no instruction to time."""
    return not record.program or any(row.method == method for row in record.program.instructions)


def _outcome(harness: Harness) -> str:
    record = harness.record
    timings = [each for each in record.timings if each.method == harness.methods_that_ran[0]]
    medians = (f"{t.contender} {units.duration(statistics.median(t.samples_ms))}" for t in timings)
    detail = f"{', '.join(medians)}, on this host"
    if any(timing.busy for timing in record.timings):
        detail += " while it was busy"
    wrong = any(check.ok is False and check.input == 0 for check in record.checks)
    return f"{detail}; the outputs are wrong" if wrong else detail


def _entrants(harness: Harness) -> list[_Entrant]:
    record, wanted, program = harness.record, harness.settings.contenders, harness.program
    for role in ("eager", *wanted):
        harness.worker(role)
    note = program.own_runtime.title if program.own_runtime else ""
    entrants = [_Entrant(record.contender, harness.holding("program", program), True, note)]
    if "portable" in wanted and record.partitions:
        with observing(record, "benchmark", "The undelegated program"):
            worker = harness.holding("portable", harness.undelegated)
            entrants.append(_Entrant("portable", worker, True, _UNDELEGATED))
    for name in ("eager", *(each for each in wanted if each == "torch.compile")):
        with observing(record, "benchmark", f"The time of {name}"):
            entrants.append(_eager(harness, name))
    return entrants


def _eager(harness: Harness, name: str) -> _Entrant:
    """A quantised model is timed against its float form, since eager only simulates integers."""
    in_float, device = harness.in_float, harness.program.device
    model = in_float.eager if in_float else harness.eager
    notes = ["the float model"] if in_float else []
    where = [f"on {device}"] if harness.program.uses_gpu else []

    def entrant(sources: dict[str, bytes], *why: str) -> _Entrant:
        modules = _QUANTIZE_OPS if harness.record.quantization and not in_float else ()
        worker, host = harness.worker(name), written.host(harness.threads, modules)
        worker.hold(contenders.Eager, host, sources, name == "torch.compile", device)
        return _Entrant(name, worker, False, "; ".join((*notes, *why, *where)))

    why = "the exported graph, since the module is not known"
    if model.module is not None:
        try:
            return entrant(model.pickled())
        except Exception:
            why = "the exported graph, since the module cannot be pickled"
    programs = in_float.programs if in_float else model.programs
    return entrant({method: to_pt2(program) for method, program in programs.items()}, why)


class _Race:
    """One method's timed rounds."""

    def __init__(self, harness: Harness, method: str, entrants: list[_Entrant]) -> None:
        self._harness, self._record, self._method = harness, harness.record, method
        self._entrants = [entrant for entrant in entrants if entrant.worker.alive]
        self._budget = harness.settings.benchmark_seconds
        self._turn_seconds = self._budget / _ROUNDS / len(self._entrants)
        self._limit = harness.settings.timeout + self._turn_seconds

    def run(self) -> tuple[Timing, ...]:
        startup = {entrant.name: self._warm_up(entrant) for entrant in list(self._entrants)}
        load = OtherLoad()
        rounds = self._rounds()
        other_load = load.share()
        gpu_ms = {}
        if self._harness.program.device == "cuda":
            on_gpu = [each for each in self._entrants if each.name != "portable"]
            gpu_ms = {each.name: self._ask(each, self._limit, "gpu_activity_ms") for each in on_gpu}
        timings = []
        for entrant in self._entrants:
            (load_ms, first_ms), own = startup[entrant.name], rounds[entrant.name]
            timing = Timing(
                method=self._method,
                contender=entrant.name,
                threads=self._harness.threads,
                samples_ms=tuple(float(f"{ms:.5g}") for samples in own for ms in samples),
                round_sizes=tuple(map(len, own)),
                load_ms=load_ms if entrant.is_lowered else None,
                first_call_ms=first_ms,
                note=entrant.note,
                other_load=other_load,
                gpu_ms=gpu_ms.get(entrant.name),
            )
            timings.append(timing)
        return tuple(timings)

    def _warm_up(self, entrant: _Entrant) -> Any:
        inputs: Any = self._harness.inputs[self._method][0]
        if entrant.is_lowered:
            inputs = _flat_example(self._harness, self._method)
        timeout = 2 * self._limit + (_COMPILE_SECONDS if entrant.name == "torch.compile" else 0)
        return self._ask(entrant, timeout, "prepare", self._method, inputs, self._turn_seconds)

    def _rounds(self) -> dict[str, list[list[float]]]:
        rounds: dict[str, list[list[float]]] = {entrant.name: [] for entrant in self._entrants}
        deadline = time.perf_counter() + self._budget
        for number in range(_ROUNDS):
            if number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for entrant in self._entrants[:: -1 if number % 2 else 1]:
                time.sleep(_SETTLE_SECONDS)
                deadline += _SETTLE_SECONDS
                request = ("sample", self._turn_seconds, _MOST_SAMPLES_A_ROUND)
                rounds[entrant.name].append(self._ask(entrant, self._limit, *request))
        return rounds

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


def _flat_example(harness: Harness, method: str) -> list[Any]:
    return harness.program.taken(harness.eager.flat(method, harness.inputs[method][0]))


def _profile(harness: Harness, method: str) -> None:
    record = harness.record
    own = next(t for t in record.timings if (t.method, t.contender) == (method, record.contender))
    affordable = int(_PROFILE_SECONDS * 1000 / statistics.median(own.samples_ms))
    calls = max(_FEWEST_PROFILED_CALLS, min(_MOST_PROFILED_CALLS, affordable))
    values = _flat_example(harness, method)
    timeout = calls * harness.settings.timeout
    if (runtime := harness.program.own_runtime) is None:
        worker = harness.holding("program", harness.program)
        dump = worker.ask("trace", method, values, calls, timeout=timeout)
        record.profiles += (etdump.host_profile(record, dump, method),)
        return
    with runtime.instrumenting():
        program = harness.relowered({method: detached(harness.edge.programs[method])})
    worker = harness.holding("program", program)
    # The first call warms up.
    trace = worker.ask("trace", method, values, calls + 1, timeout=timeout)
    record.profiles += (runtime.profile(record, method, trace),)
    record.peaks = record.peaks or Peaks(*worker.call(contenders.measure_peaks))
