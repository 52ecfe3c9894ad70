"""Times the programs of several runs of one model in turn."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from explorer.capture.data_files import write_program
from explorer.capture.file_parts import write_files
from explorer.errors import WrongValue
from explorer.measure import written
from explorer.measure.in_turn import Rivals
from explorer.measure.load import OtherLoad
from explorer.measure.pte_runner import PteRunner
from explorer.measure.reference import EagerModel
from explorer.measure.worker import Worker
from explorer.measure.written import WrittenProgram
from explorer.pipeline.calls import plans
from explorer.pipeline.settings import Settings
from explorer.pipeline.workload import Workload
from explorer.record.leftovers import temporary_folder
from explorer.record.measurements import Timing
from explorer.record.program import PTE

_MOST_CALLS = 30


class KeptProgram(Protocol):
    """An emitted program that outlives its run."""

    def write(self, folder: Path) -> WrittenProgram:
        """Make it ready to run, inside this folder."""

    def save(self, pte: Path) -> None:
        """Write it, with any `.ptd` beside it."""


@dataclass(frozen=True)
class InMemory:
    manager: Any

    def write(self, folder: Path) -> WrittenProgram:
        return written.write(self.manager, folder)

    def save(self, pte: Path) -> None:
        write_files(self.manager, pte)

    def packed(self) -> "Packed":
        with temporary_folder() as folder:
            program = self.write(folder)
            if program.own_runtime:
                raise WrongValue("this backend's programs cannot be sent from an executor")
            files = {path.name: path.read_bytes() for path in folder.glob("*/*")}
        return Packed(program, files)


@dataclass(frozen=True)
class Packed:
    """As it comes from another process or machine. The paths in `program` are no longer there."""

    program: WrittenProgram
    files: dict[str, bytes]

    def write(self, folder: Path) -> WrittenProgram:
        (own := folder / str(id(self))).mkdir(exist_ok=True)
        self.save(own / PTE)
        data = next((str(own / name) for name in self.files if name != PTE), None)
        assert isinstance(self.program.runner, PteRunner)
        runner = dataclasses.replace(self.program.runner, path=own / PTE, data_path=data)
        return dataclasses.replace(self.program, runner=runner)

    def save(self, pte: Path) -> None:
        data = {name: contents for name, contents in self.files.items() if name != PTE}
        write_program(pte, self.files[PTE], data)


def race(
    programs: Sequence[KeptProgram], workload: Workload, settings: Settings, worker: Worker
) -> list[list[Timing]]:
    """For each program, a timing of each label or example. Raises `ChildFailed`."""
    threads = settings.threads or torch.get_num_threads()
    found: list[list[Timing]] = [[] for _ in programs]
    with temporary_folder() as folder:
        ready = [program.write(folder) for program in programs]
        modules = tuple(module for each in ready for module in each.modules)
        # Which models write to a buffer is not known here, and any other fails again at once.
        host = written.host(threads, modules, has_state=True)
        worker.hold(Rivals, host, [each.runner for each in ready])
        model = EagerModel(None, workload.programs)
        examples = {method: workload.inputs[method][0] for method in workload.examples}
        for cycle in plans.cycles(examples, workload.steps):
            load, limit = OtherLoad(), _MOST_CALLS * settings.timeout
            calls = [cycle.taken_by(each, model) for each in ready]
            rounds = worker.ask("race", calls, settings.benchmark_seconds, timeout=limit)
            share = load.share()
            for (timings, own), places in itertools.product(
                zip(found, rounds, strict=True), cycle.timed
            ):
                samples = tuple(statistics.median(each[at] for at in places) for each in own)
                call, sizes = cycle.calls[places[0]], (1,) * len(samples)
                timings.append(
                    Timing(
                        call.method, "", threads, samples, sizes, other_load=share, label=call.label
                    )
                )
    return found


def in_all(timings: Sequence[Timing]) -> Timing:
    """One call of each method, or of each label."""
    samples = tuple(map(sum, zip(*(each.samples_ms for each in timings), strict=False)))
    return dataclasses.replace(
        timings[0], label=None, samples_ms=samples, round_sizes=(1,) * len(samples)
    )
