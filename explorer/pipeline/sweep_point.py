"""One point of a sweep. It runs in a process of its own, whichever executor it is handed to."""

import contextlib
import importlib
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from explorer.backends import registry
from explorer.errors import MachineFault
from explorer.measure.machine_lock import MachineLock
from explorer.measure.worker import ChildFailed, Worker
from explorer.pipeline import builders
from explorer.pipeline.preparing import checked_stage, prepare
from explorer.record.run import Record

# A point is a whole lowering, and waits its turn to be timed.
_SECONDS = 24 * 3600.0
# This process's children that are at work on a point.
running: set[Worker] = set()


@dataclass(frozen=True)
class Point:
    """One combination. `source` is `(model, args)` or a builder; `arguments` are `explore`'s."""

    name: str
    source: Any
    backend: Any
    options: Any
    size: Any
    arguments: dict[str, Any]
    keeps_program: bool = False

    @property
    def backend_name(self) -> str:
        listed = self.backend if isinstance(self.backend, list | tuple) else [self.backend]
        return "+".join(map(_name_of, listed))

    def __str__(self) -> str:
        parts = (self.name, self.backend_name, self.options, self.size)
        return " ".join(str(part) for part in parts if part)

    def built(self) -> Any:
        if not builders.is_builder(self.source):
            return self.source
        return self.source() if self.size is None else self.source(self.size)


def _name_of(backend: Any) -> str:
    return registry.named(backend).name if isinstance(backend, str) else type(backend).__name__


@dataclass(frozen=True)
class PointResult:
    """What became of a point.

    Attributes:
        error: Why there is no record, or why it could not be saved.
        timed: When its benchmark began and ended, in seconds since the epoch.
        resumed: It was read from the sweep's folder.
        program: What it emitted, if the point `keeps_program`.
    """

    record: Record | None
    error: str = ""
    timed: tuple[float, float] | None = None
    resumed: bool = False
    program: Any = None


def attempt(pickled: bytes) -> PointResult:
    with contextlib.ExitStack() as stack:
        try:
            with MachineLock():
                worker = stack.enter_context(Worker(_SECONDS))
                running.add(worker)
                stack.callback(running.discard, worker)
                worker.call(_import_pipeline)
            result: PointResult = worker.call(_explore, pickled)
        except (ChildFailed, MachineFault) as error:
            return PointResult(None, str(error))
    return result


def _import_pipeline() -> None:
    importlib.import_module("explorer.pipeline.experiment")


def _explore(pickled: bytes) -> PointResult:
    times: list[float] = []
    with MachineLock() as lock:

        @contextlib.contextmanager
        def alone() -> Iterator[None]:
            with lock.alone():
                times.append(time.time())
                try:
                    yield
                finally:
                    times.append(time.time())

        point: Point = pickle.loads(pickled)
        model, args, shapes = builders.unpacked(point.built())
        arguments = {"dynamic_shapes": shapes, **point.arguments}
        until = checked_stage(arguments.pop("until", None))
        experiment, recipe = prepare(
            model, args, backend=point.backend, options=point.options, **arguments
        )
        experiment.workload.title, experiment.timing_turn = point.name, alone
        experiment.keeps_programs = point.keeps_program
        record = experiment.run(recipe, until)
        program = experiment.last_program and experiment.last_program.packed()
    return PointResult(record, timed=(times[0], times[1]) if times else None, program=program)
