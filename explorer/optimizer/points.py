"""One point of a sweep. It runs in a process of its own, whichever executor it is handed to."""

import concurrent.futures
import contextlib
import importlib
import pickle
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from explorer.arguments import Arguments
from explorer.backends import registry
from explorer.devices.device import RunFailed
from explorer.devices.host import pickling
from explorer.devices.host.worker import Worker
from explorer.devices.machine import MachineLock
from explorer.errors import MachineFault
from explorer.pipeline.preparing import prepare
from explorer.record.run import Record, Stage
from explorer.sources import forms

# The limit on one point, which is a whole lowering and also waits its turn to be timed.
_SECONDS = 24 * 3600.0
# This process's children that are at work on a point, each with the key of its `Batch`.
_running: dict[Worker, uuid.UUID] = {}
_MEASURING = ("verify", "benchmark")


@dataclass(frozen=True)
class Point:
    """One combination of a model, a backend, its options and a size.

    Attributes:
        source: `(model, args)`, `hf:NAME`, or a function that returns either.
        arguments: Further arguments of `explore`.
        keeps_program: Whether the result holds the emitted program.
    """

    name: str
    source: Any
    backend: Any
    options: Any
    size: Any
    arguments: dict[str, Any]
    keeps_program: bool = False

    @property
    def backend_name(self) -> str:
        """The backend's name, or several joined by `+`."""
        listed = self.backend if isinstance(self.backend, list | tuple) else [self.backend]
        return "+".join(map(_name_of, listed))

    def __str__(self) -> str:
        parts = (self.name, self.backend_name, self.options, self.size)
        return " ".join(str(part) for part in parts if part)

    def built(self) -> Any:
        """The source, or what it returns for this size if it is a function."""
        if not forms.is_builder(self.source):
            return self.source
        return self.source() if self.size is None else self.source(self.size)


def _name_of(backend: Any) -> str:
    return registry.named(backend).name if isinstance(backend, str) else type(backend).__name__


@dataclass(frozen=True)
class PointResult:
    """The outcome of running one point.

    Attributes:
        error: Why there is no record, or why it could not be saved.
        timed: When its benchmark began and ended, in seconds since the epoch.
        resumed: Whether it was read from the sweep's folder.
        program: The emitted program, if the point `keeps_program`.
    """

    record: Record | None
    error: str = ""
    timed: tuple[float, float] | None = None
    resumed: bool = False
    program: Any = None


def unfinished_stage(record: Record) -> Stage | None:
    """The stage at which Ctrl-C, this machine or a fault of the explorer's cut a run short, if any.

    A run whose program was emitted and only lacks a runtime here is finished. It has no gap.
    """
    has_gap = {gap.stage for gap in record.gaps}
    unavailable = (
        each
        for each in record.stages_that_are("unavailable")
        if each.stage in has_gap or each.stage not in _MEASURING
    )
    return next(iter(record.stages_that_are("interrupted")), None) or next(unavailable, None)


class Batch:
    """The points that one sweep or search has handed to an executor."""

    def __init__(self, executor: concurrent.futures.Executor) -> None:
        self._executor, self._key = executor, uuid.uuid4()

    def submit(self, point: Point) -> concurrent.futures.Future[PointResult]:
        """Hand a point to the executor, which runs it in a child process."""
        return self._executor.submit(_attempt, pickling.dumps(point), self._key)

    def kill(self) -> None:
        """Kill the children of this process that run this batch's points, and no others."""
        for worker, key in _running.copy().items():
            if key == self._key:
                worker.kill()


def _attempt(pickled: bytes, key: uuid.UUID) -> PointResult:
    with contextlib.ExitStack() as stack:
        try:
            with MachineLock():
                worker = stack.enter_context(Worker(_SECONDS))
                _running[worker] = key
                stack.callback(_running.pop, worker)
                worker.call(_import_pipeline)
            result: PointResult = worker.call(_explore, pickled)
        except (RunFailed, MachineFault) as error:
            return PointResult(None, str(error))
    return result


def _import_pipeline() -> None:
    importlib.import_module("explorer.pipeline.experiment")


def _explore(pickled: bytes) -> PointResult:
    from explorer.optimizer.interleaved import last_program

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
        model, args, shapes = forms.unpacked(point.built())
        keywords = {"dynamic_shapes": shapes, **point.arguments}
        arguments = Arguments(model, args, backend=point.backend, options=point.options, **keywords)
        experiment, recipe = prepare(arguments)
        experiment.workload.title, experiment.timing_turn = point.name, alone
        experiment.keeps_programs = point.keeps_program
        record = experiment.run(recipe, arguments.last_stage)
        kept = last_program(experiment)
        program = kept and kept.packed()
    return PointResult(record, timed=(times[0], times[1]) if times else None, program=program)
