"""End-to-end timings. Each contender has its own process, and they take turns in rounds."""

import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from explorer.capture.hooks import observing
from explorer.measure import aoti_profile, bundle, contenders, etdump, runtime_errors
from explorer.measure.session import Session
from explorer.measure.worker import ChildFailed, Worker
from explorer.record import units
from explorer.record.measurements import Peaks, Timing
from explorer.record.run import Gap

_ROUNDS, _FEWEST_ROUNDS = 10, 3
_MOST_SAMPLES_A_ROUND = 100
# Thread pools spin for a while after their work, and would slow the next contender.
_SETTLE_SECONDS = 0.02
_PROFILE_SECONDS, _MOST_PROFILED_CALLS, _FEWEST_PROFILED_CALLS = 0.5, 20, 3
_COMPILE_SECONDS = 900.0


@dataclass
class _Entry:
    name: str
    worker: Worker
    takes_flat_inputs: bool
    note: str = ""
    rounds: list[list[float]] = field(default_factory=list)


def benchmark(session: Session) -> None:
    lowering, record = session.lowering, session.record
    lowering.begin("benchmark", "starting the contenders")
    entries = _entries(session)
    for method in session.ran:
        try:
            lowering.begin("benchmark", f"timing {method}")
            _time(session, method, [entry for entry in entries if entry.worker.alive])
        except ChildFailed as error:
            record.fail(
                runtime_errors.describe(record, "benchmark", "repeated calls", method, error)
            )
            return
    for method in session.ran if session.settings.profile else ():
        lowering.begin("benchmark", f"profiling {method}")
        with observing(record, "benchmark", "Time per op"):
            _profile(session, method)
    medians = {
        t.contender: statistics.median(t.samples_ms)
        for t in record.timings
        if t.method == session.ran[0]
    }
    detail = (
        ", ".join(f"{name} {units.duration(ms)}" for name, ms in medians.items()) + ", on this host"
    )
    wrong = any(check.ok is False and check.input == 0 for check in record.checks)
    lowering.end("benchmark", f"{detail}; the outputs are wrong" if wrong else detail)


def _entries(session: Session) -> list[_Entry]:
    record, wanted = session.record, session.settings.contenders
    for role in ("eager", *wanted):
        session.worker(role)
    runner = "libtorch's AOTI runner" if session.program.is_aoti else ""
    entries = [_Entry(record.contender, session.holding("program", session.program), True, runner)]
    if "portable" in wanted and record.partitions:
        with observing(record, "benchmark", "The undelegated program"):
            entries.append(
                _Entry("portable", session.holding("portable", session.undelegated), True)
            )
    for name in ("eager", *(each for each in wanted if each == "torch.compile")):
        with observing(record, "benchmark", f"The time of {name}"):
            entries.append(_eager(session, name))
    return entries


def _eager(session: Session, name: str) -> _Entry:
    reference = session.reference
    rest = (name == "torch.compile", "CudaBackend" in session.program.backends)
    note = "the exported graph, since the module is not known"
    if reference.module is not None:
        try:
            session.worker(name).hold(
                contenders.Eager, bundle.host(session.threads), reference.pickled(), *rest
            )
            return _Entry(name, session.worker(name), False)
        except Exception:
            note = "the exported graph, since the module cannot be pickled"
    session.worker(name).hold(
        contenders.Eager, bundle.host(session.threads), reference.saved_graphs(), *rest
    )
    return _Entry(name, session.worker(name), False, note)


def _time(session: Session, method: str, entries: list[_Entry]) -> None:
    record, given = session.record, session.inputs[method][0]
    budget = session.settings.benchmark_seconds
    turn = budget / _ROUNDS / len(entries)
    startup: dict[str, Any] = {}

    def attempt(entry: _Entry, *request: Any, timeout: float) -> Any:
        """Only the lowered program's failure is the run's."""
        try:
            return entry.worker.ask(*request, timeout=timeout)
        except ChildFailed as error:
            if entry.name == record.contender:
                raise
            why = runtime_errors.summary(error)
            record.note_gap(Gap("benchmark", f"The time of {entry.name}", why))
            entries.remove(entry)
            return None

    limit = session.settings.timeout + turn
    for entry in list(entries):
        inputs = session.reference.flat(method, given) if entry.takes_flat_inputs else given
        first = _COMPILE_SECONDS if entry.name == "torch.compile" else 0
        startup[entry.name] = attempt(
            entry, "prepare", method, inputs, turn, timeout=first + 2 * limit
        )
        entry.rounds = []
    deadline = time.perf_counter() + budget
    for number in range(_ROUNDS):
        if (
            number >= _FEWEST_ROUNDS
            and time.perf_counter() > deadline + number * len(entries) * _SETTLE_SECONDS
        ):
            break
        for entry in entries[:: -1 if number % 2 else 1]:
            time.sleep(_SETTLE_SECONDS)
            entry.rounds.append(
                attempt(entry, "sample", turn, _MOST_SAMPLES_A_ROUND, timeout=limit)
            )
    for entry in entries:
        load_ms, first_ms = startup[entry.name]
        samples = tuple(float(f"{ms:.5g}") for each in entry.rounds for ms in each)
        sizes = tuple(map(len, entry.rounds))
        load = load_ms if entry.takes_flat_inputs else None
        record.timings += (
            Timing(method, entry.name, session.threads, samples, sizes, load, first_ms, entry.note),
        )


def _profile(session: Session, method: str) -> None:
    record = session.record
    timing = next(
        t for t in record.timings if (t.method, t.contender) == (method, record.contender)
    )
    affordable = int(_PROFILE_SECONDS * 1000 / statistics.median(timing.samples_ms))
    calls = max(_FEWEST_PROFILED_CALLS, min(_MOST_PROFILED_CALLS, affordable))
    values = session.reference.flat(method, session.inputs[method][0])
    if session.program.is_aoti:
        record.profiles += (aoti_profile.measure(session, method, values, calls),)
        record.peaks = record.peaks or Peaks(
            *session.worker("program").call(contenders.measure_peaks)
        )
        return
    worker = session.holding("program", session.program)
    path = worker.ask(
        "trace",
        method,
        values,
        calls,
        str(session.folder),
        timeout=calls * session.settings.timeout,
    )
    record.profiles += (etdump.profile(record, path, method, on_host=True),)
