"""`sweep`: many lowerings, in one table."""

import concurrent.futures
import dataclasses
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.analysis import summary, tables
from explorer.api.exploring import explore
from explorer.api.run import Run
from explorer.api.shown import Shown
from explorer.capture.noise import silenced
from explorer.errors import WrongType, unknown
from explorer.pipeline import builders, sweeping
from explorer.pipeline.preparing import checked_stage
from explorer.pipeline.sweep_point import Point, PointResult
from explorer.plots import across_runs, style
from explorer.record.files import StrPath
from explorer.views import collections
from explorer.views.blocks import Block

if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure

_FIGURES = tuple(field.name for field in dataclasses.fields(summary.Figures))
_COLUMNS = (
    "model",
    "backend",
    "options",
    "size",
    "status",
    "detail",
    *_FIGURES,
    "resumed",
    "timed_from",
    "timed_to",
)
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
    _check_arguments(arguments)
    points = list(_points(models, backends, options, sizes, arguments))
    saved = None if folder is None else Path(folder).expanduser()
    if saved:
        saved.mkdir(parents=True, exist_ok=True)

    def report(point: Point, done: int, total: int) -> None:
        if progress:
            print(f"[{done}/{total}] {point}", file=sys.stderr)

    return Sweep(points, sweeping.run_points(points, saved, executor, report))


def _check_arguments(arguments: dict[str, Any]) -> None:
    valid = [
        name for name in inspect.signature(explore).parameters if name not in _SET_BY_THE_SWEEP
    ]
    if strangers := [name for name in arguments if name not in valid]:
        raise unknown("argument", strangers[0], valid)
    checked_stage(arguments.get("until"))


def _points(
    models: Any, backends: Any, options: Any, sizes: Any, arguments: dict[str, Any]
) -> Iterator[Point]:
    if not isinstance(models, Mapping) or not models:
        raise WrongType(
            "models must be a dict of names to (model, args), or to functions that return that"
        )
    lowerings = _lowerings([backends] if isinstance(backends, str) else list(backends), options)
    each_size = [None] if sizes is None else list(sizes)
    for name, source in models.items():
        is_builder = builders.is_builder(source)
        if not is_builder and not isinstance(source, tuple | list):
            raise WrongType(
                f"models[{name!r}] must be (model, args) or a function that returns that"
            )
        if sizes is not None and not is_builder:
            raise WrongType(f"with sizes, models[{name!r}] must be a function of the size")
        for backend, own_options in lowerings:
            for size in each_size:
                yield Point(str(name), source, backend, own_options, size, arguments)


def _lowerings(backends: list[Any], options: Any) -> list[tuple[Any, Any]]:
    """Each backend with each of its sets of options, checked."""
    if isinstance(options, Mapping) and (strangers := [k for k in options if k not in backends]):
        what = "key in options, which is a list or {backend: list}:"
        raise unknown(what, strangers[0], map(str, backends))
    with silenced():
        from explorer.recipe.from_arguments import make_recipe

        found = [(each, own) for each in backends for own in _options_to_try(each, options)]
        for backend, own in found:
            make_recipe(backend, own)
    return found


def _options_to_try(backend: Any, options: Any) -> Sequence[Any]:
    if isinstance(options, Mapping):
        options = options.get(backend) if isinstance(backend, str) else None
    return [options] if isinstance(options, Mapping) else options or [None]


class Sweep(Shown):
    """What `sweep` returns."""

    def __init__(self, points: list[Point], results: list[PointResult | None]) -> None:
        self._points, self._results = points, results

    @property
    def runs(self) -> list[Run | None]:
        """One for each row of the table; None where the point gave no run."""
        return [Run(each.record) if each and each.record else None for each in self._results]

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for at, (point, run) in enumerate(zip(self._points, self.runs, strict=True)):
            outcome = self._results[at]
            figures = (
                dataclasses.astuple(summary.figures(run._index)) if run else (None,) * len(_FIGURES)
            )
            detail = (
                f"{run.failure.stage}: {run.failure.message}"
                if run and run.failure
                else outcome.error
                if outcome
                else ""
            )
            status = "interrupted" if outcome is None else "failed" if detail else "ok"
            options = ", ".join(f"{name}={value}" for name, value in (point.options or {}).items())
            size = point.size if isinstance(point.size, int | float | None) else str(point.size)
            timed = (outcome and outcome.timed) or (None, None)
            values = (
                point.name,
                point.backend_name,
                options,
                size,
                status,
                detail.partition("\n")[0],
                *figures,
                bool(outcome and outcome.resumed),
                *timed,
            )
            rows.append(dict(zip(_COLUMNS, values, strict=True)))
        return rows

    @property
    def table(self) -> "DataFrame":
        """One row for each point."""
        return tables.frame(_COLUMNS, (row.values() for row in self._rows()))

    def plot(self, against: str = "size") -> "Figure":
        """Latency against the input's `size`, or against `file_bytes`."""
        if against not in collections.SWEEP_PLOTS:
            raise unknown("column to plot against:", against, list(collections.SWEEP_PLOTS))
        return style.as_figure(
            across_runs.latency_against(self._rows(), against, collections.SWEEP_PLOTS[against]),
            "No point was timed.",
        )

    def _page(self) -> Block:
        return collections.sweep(self._rows())
