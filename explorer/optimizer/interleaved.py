"""Keeps the programs of several runs of one model, and times them in turn."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from explorer.capture.data_files import write_files, write_program
from explorer.capture.log_capture import silenced
from explorer.devices import program_files
from explorer.devices.machine import OtherLoad
from explorer.devices.program_files import ProgramFiles
from explorer.errors import WrongValue
from explorer.pipeline.experiment import Experiment
from explorer.record.measurements import Timing
from explorer.record.program import PTE
from explorer.sources.calls import cycles, flat_calls
from explorer.sources.eager import EagerModel
from explorer.util.tempfiles import temporary_folder


class KeptProgram(Protocol):
    """An emitted program that outlives its run."""

    def write(self, folder: Path) -> ProgramFiles:
        """Write the program inside this folder, ready to run."""

    def save(self, pte: Path) -> None:
        """Save the program as this `.pte`, with any `.ptd` beside it."""


@dataclass(frozen=True)
class InMemory:
    """A `KeptProgram` of this process, held as its `ExecutorchProgramManager`."""

    manager: Any

    def write(self, folder: Path) -> ProgramFiles:
        """Write the program inside this folder, ready to run."""
        return program_files.write(self.manager, folder)

    def save(self, pte: Path) -> None:
        """Save the program as this `.pte`, with any `.ptd` beside it."""
        write_files(self.manager, pte)

    def packed(self) -> "Packed":
        """The program as bytes, to be sent from an executor."""
        with temporary_folder() as folder:
            program = self.write(folder)
            if program.own_runtime:
                raise WrongValue("this backend's programs cannot be sent from an executor")
            files = {path.name: path.read_bytes() for path in folder.glob("*/*")}
        return Packed(program, files)


@dataclass(frozen=True)
class Packed:
    """A `KeptProgram` from another process or machine, held as its files' bytes by name.

    The paths in `program` are the sender's, and no longer exist.
    """

    program: ProgramFiles
    files: dict[str, bytes]

    def write(self, folder: Path) -> ProgramFiles:
        """Write the program inside this folder, ready to run."""
        (own := folder / str(id(self))).mkdir(exist_ok=True)
        self.save(own / PTE)
        files = self.program.pte
        data = tuple(own / name for name in self.files if name != PTE)
        return dataclasses.replace(
            self.program, files=dataclasses.replace(files, path=own / PTE, data=data)
        )

    def save(self, pte: Path) -> None:
        """Save the program as this `.pte`, with any `.ptd` beside it."""
        data = {name: contents for name, contents in self.files.items() if name != PTE}
        write_program(pte, self.files[PTE], data)


def last_program(experiment: Experiment) -> InMemory | None:
    """The program of the experiment's latest run, if it emitted one and `keeps_programs`."""
    return InMemory(experiment.last_emitted) if experiment.last_emitted else None


def time_in_turn(experiment: Experiment, programs: Sequence[KeptProgram]) -> list[list[Timing]]:
    """Time an experiment's programs in alternate calls. Raises `RunFailed` if one fails.

    Each program gets one timing for each method's example, or for each label of a sequence.
    """
    workload, seconds = experiment.workload, experiment.settings.benchmark_seconds
    model = EagerModel(None, workload.programs)
    examples = {method: workload.inputs[method][0] for method in workload.examples}
    found: list[list[Timing]] = [[] for _ in programs]
    with experiment.on_its_device() as device, silenced(), temporary_folder() as folder:
        device.wait_until_idle()
        written = [program.write(folder) for program in programs]
        for cycle in cycles(examples, workload.steps):
            load = OtherLoad()
            rounds = device.time_in_turn(written, flat_calls(model, cycle.calls), seconds)
            share = None if experiment.settings.is_remote else load.share()
            for (timings, own), places in itertools.product(
                zip(found, rounds, strict=True), cycle.timed
            ):
                samples = tuple(statistics.median(each[at] for at in places) for each in own)
                call, sizes = cycle.calls[places[0]], (1,) * len(samples)
                timing = Timing(call.method, "", device.threads, samples, sizes)
                timings.append(dataclasses.replace(timing, other_load=share, label=call.label))
    return found


def summed(timings: Sequence[Timing]) -> Timing:
    """The timing of one call of each method or label together, summed round by round."""
    samples = tuple(map(sum, zip(*(each.samples_ms for each in timings), strict=False)))
    return dataclasses.replace(
        timings[0], label=None, samples_ms=samples, round_sizes=(1,) * len(samples)
    )
