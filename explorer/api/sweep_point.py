"""One point of a sweep. It runs in a process of its own, whichever executor it is handed to."""

import contextlib
import importlib
import inspect
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from explorer.api.exploring import checked_stage, prepare
from explorer.measure.machine_lock import MachineLock
from explorer.measure.worker import ChildFailed, Worker
from explorer.record.run import Record

# A point is a whole lowering, and waits its turn to be timed.
_SECONDS = 24 * 3600.0
# This process's children that are at work on a point.
running: set[Worker] = set()


@dataclass(frozen=True)
class Point:
    name: str
    source: Any
    backend: Any
    options: Any
    size: Any
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """`timed` is when its benchmark began and ended, in seconds since the epoch."""

    record: Record | None
    error: str = ""
    timed: tuple[float, float] | None = None


def attempt(pickled: bytes) -> Outcome:
    with contextlib.ExitStack() as stack:
        try:
            with MachineLock():
                worker = stack.enter_context(Worker(_SECONDS))
                running.add(worker)
                stack.callback(running.discard, worker)
                worker.call(_import_pipeline)
            outcome: Outcome = worker.call(_explore, pickled)
        except ChildFailed as error:
            return Outcome(None, str(error))
    return outcome


def _import_pipeline() -> None:
    importlib.import_module("explorer.api.job")


def built(source: Any, size: Any = None) -> tuple[Any, Any, Any]:
    """The model, its inputs and its dynamic shapes, from a tuple or a function that gives one."""
    made = (
        source
        if not inspect.isroutine(source) and not hasattr(source, "func")
        else source()
        if size is None
        else source(size)
    )
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        raise TypeError(
            f"expected (model, args) or (model, args, dynamic_shapes), not {type(made).__name__}"
        )
    return made[0], made[1], made[2] if len(made) == 3 else None


def _explore(pickled: bytes) -> Outcome:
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
        model, args, shapes = built(point.source, point.size)
        arguments = {"dynamic_shapes": shapes, **point.arguments}
        until = checked_stage(arguments.pop("until", None))
        job, recipe = prepare(
            model, args, backend=point.backend, options=point.options, **arguments
        )
        job.subject.title, job.quiet_machine = point.name, alone
        record = job.run(recipe, until, lambda *_: None)
    return Outcome(record, timed=(times[0], times[1]) if times else None)
