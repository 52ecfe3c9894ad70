"""`sweep`: many lowerings, in one table."""

import concurrent.futures
import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from explorer import backends as known_backends
from explorer.analysis.tables.columns import as_frame
from explorer.analysis.tables.sweep import SweepRow
from explorer.api import sweep_point
from explorer.api.exploring import checked_stage, explore
from explorer.api.run import Run
from explorer.api.shown import Shown
from explorer.api.sweep_point import Outcome, Point
from explorer.measure import machine
from explorer.plots import style
from explorer.plots.figures.sweep import SWEEP_AXES, sweep_figure
from explorer.record import etrun
from explorer.record.files import StrPath
from explorer.views.schema import Page
from explorer.views.sweep import sweep_page

if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure

_SET_BY_THE_SWEEP = ("model", "args", "backend", "options", "pte", "progress")


def sweep(
    models: Mapping[str, Any],
    backends: Sequence[Any] = ("xnnpack",),
    options: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    sizes: Iterable[Any] | None = None,
    *,
    folder: StrPath | None = None,
    executor: concurrent.futures.Executor | None = None,
    progress: bool = True,
    **arguments: Any,
) -> "Sweep":
    """Explore every combination. A point that fails does not stop the others.

    Args:
        models: Names to `(model, args)`, or to a function that returns that. With `sizes`, the
            function is called with each size.
        options: A list of option dicts to try, or `{backend: list}`.
        folder: Each finished point is saved here, and is not run again. A point is known by its
            model's name, so use another name or folder after editing a model.
        executor: Where points run; local processes by default.
        arguments: Passed on to `explore`.
    """
    points = list(_points(models, backends, options, sizes, arguments))
    saved = None if folder is None else Path(folder).expanduser()
    if saved:
        saved.mkdir(parents=True, exist_ok=True)
    result = Sweep(points)
    waiting = {
        at: cloudpickle.dumps(point)
        for at, point in enumerate(points)
        if not result._resume(at, saved)
    }
    # A lowering takes about a gigabyte, and an AOTI build a core or two.
    pool = executor or concurrent.futures.ThreadPoolExecutor(
        min(4, max(1, (os.cpu_count() or 2) // 2))
    )
    futures = {pool.submit(sweep_point.attempt, pickled): at for at, pickled in waiting.items()}
    try:
        for done, future in enumerate(concurrent.futures.as_completed(futures), 1):
            error = future.exception()
            result._finish(
                futures[future],
                Outcome(None, f"{type(error).__name__}: {error}") if error else future.result(),
                saved,
            )
            if progress:
                print(f"[{done}/{len(futures)}] {_label(points[futures[future]])}", file=sys.stderr)
    except KeyboardInterrupt:
        for future in futures:
            future.cancel()
        for worker in list(sweep_point.running):
            worker.kill()
    finally:
        if executor is None:
            pool.shutdown(cancel_futures=True)
    return result


def _points(
    models: Any, backends: Any, options: Any, sizes: Any, arguments: dict[str, Any]
) -> Iterator[Point]:
    if not isinstance(models, Mapping) or not models:
        raise TypeError(
            "models must be a dict of names to (model, args), or to functions that return that"
        )
    valid = [
        name for name in inspect.signature(explore).parameters if name not in _SET_BY_THE_SWEEP
    ]
    for name in set(arguments) - set(valid):
        raise known_backends.unknown("argument", name, valid)
    checked_stage(arguments.get("until"))
    backends, lengths = (
        [backends] if isinstance(backends, str) else list(backends),
        [None] if sizes is None else list(sizes),
    )
    for name in (
        set(options) - {each for each in backends if isinstance(each, str)}
        if isinstance(options, Mapping)
        else ()
    ):
        raise known_backends.unknown(
            "key in options, which is a list or {backend: list}:", name, [str(b) for b in backends]
        )
    from explorer.capture.noise import silenced

    with silenced():
        from explorer.backends.recipe import choices
    for name, source in models.items():
        if not isinstance(source, tuple | list) and not (
            inspect.isroutine(source) or hasattr(source, "func")
        ):
            raise TypeError(
                f"models[{name!r}] must be (model, args) or a function that returns that"
            )
        if sizes is not None and isinstance(source, tuple | list):
            raise TypeError(f"with sizes, models[{name!r}] must be a function of the size")
        for backend in backends:
            tried = (
                options.get(backend)
                if isinstance(options, Mapping) and isinstance(backend, str)
                else options
                if not isinstance(options, Mapping)
                else None
            )
            for each in [tried] if isinstance(tried, Mapping) else tried or [None]:
                choices(backend, each)
                yield from (
                    Point(str(name), source, backend, each, size, arguments) for size in lengths
                )


def _backend_name(backend: Any) -> str:
    listed = backend if isinstance(backend, list | tuple) else [backend]
    return "+".join(each if isinstance(each, str) else type(each).__name__ for each in listed)


def _label(point: Point) -> str:
    return " ".join(
        str(part)
        for part in (point.name, _backend_name(point.backend), point.options, point.size)
        if part
    )


def _file(point: Point, folder: Path) -> Path:
    def opaque(value: Any) -> str:
        return (
            hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
            if " at 0x" in repr(value)
            else repr(value)
        )

    identity = json.dumps(
        [point.name, point.backend, point.options, point.size, point.arguments, machine.versions()],
        default=opaque,
        skipkeys=True,
        sort_keys=False,
    )
    stem = re.sub(r"[^\w+]+", "-", f"{point.name} {_backend_name(point.backend)}")[:60]
    return folder / f"{stem}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.etrun"


class Sweep(Shown):
    def __init__(self, points: list[Point]) -> None:
        self._points = points
        self._outcomes: dict[int, Outcome] = {}
        self._resumed: set[int] = set()

    def _resume(self, at: int, folder: Path | None) -> bool:
        try:
            if folder:
                self._outcomes[at] = Outcome(etrun.read(_file(self._points[at], folder)))
                self._resumed.add(at)
        except (FileNotFoundError, etrun.RunFileError):
            return False
        return at in self._resumed

    def _finish(self, at: int, outcome: Outcome, folder: Path | None) -> None:
        self._outcomes[at] = outcome
        if folder and outcome.record:
            etrun.write(outcome.record, _file(self._points[at], folder))

    @property
    def runs(self) -> list[Run | None]:
        """One for each row of the table; None where the point gave no run."""
        records = (
            self._outcomes[at].record if at in self._outcomes else None
            for at in range(len(self._points))
        )
        return [Run(record) if record else None for record in records]

    def _rows(self) -> list[SweepRow]:
        return [self._row(at, run) for at, run in enumerate(self.runs)]

    def _row(self, at: int, run: Run | None) -> SweepRow:
        point, outcome = self._points[at], self._outcomes.get(at)
        status, detail = "interrupted", ""
        if outcome:
            failure = run.failure if run else None
            detail = f"{failure.stage}: {failure.message}" if failure else outcome.error
            status = "failed" if detail else "ok"
        timed_from, timed_to = outcome.timed if outcome and outcome.timed else (None, None)
        row = SweepRow(
            model=point.name,
            backend=_backend_name(point.backend),
            options=", ".join(f"{name}={value}" for name, value in (point.options or {}).items()),
            size=point.size if isinstance(point.size, int | float | None) else str(point.size),
            status=status,
            detail=detail.partition("\n")[0],
            resumed=at in self._resumed,
            timed_from=timed_from,
            timed_to=timed_to,
        )
        return row.with_run(run._index) if run else row

    @property
    def table(self) -> "DataFrame":
        """One row for each point."""
        return as_frame(SweepRow, self._rows())

    def plot(self, against: str = "size") -> "Figure":
        """Latency against the input's `size`, or against `file_bytes`."""
        if against not in SWEEP_AXES:
            raise known_backends.unknown("column to plot against:", against, list(SWEEP_AXES))
        figure = sweep_figure(self._rows(), SWEEP_AXES[against])
        return style.as_figure(figure, "No point was timed.")

    def _page(self) -> Page:
        return sweep_page(self._rows())
