"""`sweep`: many lowerings, in one table."""

import concurrent.futures
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.analysis.index import Index
from explorer.analysis.tables.rows import as_frame, lists_columns
from explorer.analysis.tables.sweep import SweepRow
from explorer.api.progress import ProgressLine
from explorer.api.run import Run
from explorer.api.shown import Shown
from explorer.arguments import Arguments
from explorer.arguments.signatures import passes_on
from explorer.capture.log_capture import silenced
from explorer.errors import WrongType, matching, unknown
from explorer.optimizer import sweeping
from explorer.optimizer.points import Point, PointResult, unfinished_stage
from explorer.plots import style
from explorer.plots.figures.many_runs import SWEEP_AXES, sweep_figure
from explorer.record.redact import without_address, without_source
from explorer.sources import forms
from explorer.util.files import StrPath
from explorer.util.paths import without_paths
from explorer.views.many_runs import sweep_page
from explorer.views.schema import Page

if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure


@passes_on("sweep")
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
    """Explore every combination of model, backend, options and size. Each is called a point.

    A point that fails does not stop the others. The arguments after `progress` go to `explore`.

    Args:
        models: By name: `(model, args)`, "hf:NAME", or a function that returns either.
        backends: The backends to try, each in a form that `explore` takes as `backend`.
        options: A list of option dicts to try, or `{backend: list}`.
        sizes: Each model's function is called with each of these.
        folder: Each finished point is saved here, and is not run again. A point is known by its
            model's name, so use another name or folder after editing a model.
        executor: Where points run; local processes by default.
        progress: Whether to show a line of progress.
    """
    checked = Arguments(None, **arguments)
    # Only a point's own recipe can tell whether a fix quantises.
    checked.refuse_unused(quantizes=checked.quantize is not None or bool(checked.fixes))
    checked.refuse_a_generator_of_inputs()
    points = list(_points(models, backends, options, sizes, arguments))
    saved = None if folder is None else Path(folder).expanduser()
    if saved:
        saved.mkdir(parents=True, exist_ok=True)

    with ProgressLine(progress) as line:

        def report(point: Point, done: int, total: int) -> None:
            # Points that were resumed count as done.
            line.show(f"[{len(points) - total + done}/{len(points)}] {point}")

        return Sweep(points, sweeping.run_points(points, saved, executor, report))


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
        is_builder = forms.is_builder(source)
        if not (is_builder or isinstance(source, tuple | list) or forms.is_name(source)):
            raise WrongType(
                f"models[{name!r}] must be (model, args), a function that returns that, or hf:NAME"
            )
        if sizes is not None and not is_builder:
            raise WrongType(f"with sizes, models[{name!r}] must be a function of the size")
        for backend, own_options in lowerings:
            for size in each_size:
                yield Point(str(name), source, backend, own_options, size, arguments)


def _lowerings(backends: list[Any], options: Any) -> list[tuple[Any, Any]]:
    """Each backend with each of its sets of options, checked."""
    if isinstance(options, Mapping):
        what = "key in options, which is a list or {backend: list}:"
        options = {matching(what, key, map(str, backends)): own for key, own in options.items()}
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


def _row(point: Point, result: PointResult | None) -> SweepRow:
    row = SweepRow(
        model=point.name,
        backend=point.backend_name,
        options=", ".join(f"{name}={value}" for name, value in (point.options or {}).items()),
        size=point.size if isinstance(point.size, int | float | None) else str(point.size),
        status="interrupted",
        detail="",
    )
    if result is None:
        return row
    status, detail = _outcome(result)
    timed_from, timed_to = result.timed or (None, None)
    row = dataclasses.replace(
        row,
        status=status,
        detail=detail,
        resumed=result.resumed,
        timed_from=timed_from,
        timed_to=timed_to,
    )
    return row.with_run(Index(result.record)) if result.record else row


def _outcome(result: PointResult) -> tuple[str, str]:
    """A point's status, and the reason for it."""
    if result.record and (failure := result.record.failure):
        return "failed", f"{failure.stage}: {failure.summary}"
    if result.record and (stage := unfinished_stage(result.record)):
        return stage.status, f"{stage.stage}: {stage.detail}"
    return "ok" if result.record and not result.error else "failed", result.error.partition("\n")[0]


def _without_source(point: Point, result: PointResult | None) -> PointResult | None:
    if result is None:
        return None
    error = result.error
    if address := point.arguments.get("device"):
        error = without_address(without_paths(error), address)
    record = result.record and without_source(result.record)
    return dataclasses.replace(result, record=record, error=error)


class Sweep(Shown):
    """The result of `sweep`: a row and a run for each point."""

    def __init__(self, points: list[Point], results: list[PointResult | None]) -> None:
        self._points, self._results = points, results

    @property
    def runs(self) -> list[Run | None]:
        """One run for each row of the table; None where the point gave no run."""
        return [Run(each.record) if each and each.record else None for each in self._results]

    def _rows(self) -> list[SweepRow]:
        return list(map(_row, self._points, self._results))

    @property
    @lists_columns(SweepRow)
    def table(self) -> "DataFrame":
        """One row for each point."""
        return as_frame(SweepRow, self._rows())

    def plot(self, against: str = "size") -> "Figure":
        """Plot latency against the input's `size`, or against `file_bytes`."""
        if against not in SWEEP_AXES:
            raise unknown("column to plot against:", against, list(SWEEP_AXES))
        figure = sweep_figure(self._rows(), SWEEP_AXES[against])
        return style.as_figure(figure, "No point was timed.")

    def _for_sharing(self, source: bool) -> Shown:
        if source:
            return self
        results = list(map(_without_source, self._points, self._results))
        # A point's name, options and error are in no record.
        return Shown._for_sharing(Sweep(self._points, results), source)

    def _page(self) -> Page:
        return sweep_page(self._rows())
