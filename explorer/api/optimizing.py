"""`optimize`: tries the fixes that apply, and keeps those that prove a gain."""

import concurrent.futures
import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.analysis import optimization as results
from explorer.analysis.tables.rows import as_frame
from explorer.api.exploring import explore
from explorer.api.progress import ProgressLine
from explorer.api.run import Run
from explorer.api.shown import Shown
from explorer.errors import WrongValue, unknown
from explorer.pipeline.preparing import model_files, prepare
from explorer.plots import style
from explorer.plots.figures.many_runs import TRIAL_AXES, trials_figure
from explorer.record.optimization import Search
from explorer.record.redact import without_source
from explorer.views import static
from explorer.views.many_runs import search_page
from explorer.views.schema import Page

if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure

    from explorer.sources.calibration import Calibration

DEFAULT_BUDGET_SECONDS = 600.0
# A sweep's point has these apart from its other arguments, or does without them.
_NOT_SENT = ("model", "args", "backend", "options", "pte")


def optimize(
    model: Any,
    *positional: Any,
    min_sqnr_db: float | None = None,
    budget_seconds: float = DEFAULT_BUDGET_SECONDS,
    executor: concurrent.futures.Executor | None = None,
    **keywords: Any,
) -> "Optimization":
    """Find the quickest program that the fixes can make. It takes `explore`'s arguments.

    Each candidate is verified, and timed in turn with the baseline. Ctrl-C keeps the best so far.

    Args:
        min_sqnr_db: With it or `min_metric`, quantisation is tried too. Without, the numbers stay.
        budget_seconds: No candidate is begun that would end later than this.
        executor: Where candidates are lowered, as for `sweep`. They are timed here.
        keywords: `pte` gets the best program.
    """
    if not isinstance(budget_seconds, int | float) or not 0 <= budget_seconds <= math.inf:
        raise WrongValue(f"budget_seconds must be a number of seconds, not {budget_seconds!r}")
    arguments = dict(inspect.signature(explore).bind(model, *positional, **keywords).arguments)
    if arguments.pop("until", None):
        raise WrongValue("optimize runs every stage, and takes no until")
    shows_progress = arguments.pop("progress", True)
    arguments["min_sqnr_db"] = min_sqnr_db
    experiment, recipe = prepare(**arguments)
    if executor and any(backend.runtime() for backend in recipe.backends):
        raise WrongValue(f"{recipe.names[0]}'s programs cannot be sent from an executor")

    from explorer.optimizer.candidates import Lowerer, OnExecutor
    from explorer.optimizer.points import Point
    from explorer.optimizer.search import Searcher

    with ProgressLine(shows_progress) as line:
        lowerer = Lowerer(experiment, recipe, line)
        if executor:
            sent = {name: value for name, value in arguments.items() if name not in _NOT_SENT}
            # Schemes that the search itself tries are lowered here.
            if not recipe.quantizing:
                sent.pop("calibration", None)
            elif _has_generator(sent.get("calibration")):
                sent["calibration"] = _batches(experiment.workload.calibration)
            source, backend = (model, arguments.get("args")), arguments.get("backend", "xnnpack")
            title, options = experiment.workload.title, arguments.get("options")
            lowerer = OnExecutor(
                lowerer, executor, Point(title, source, backend, options, None, sent)
            )
        searcher = Searcher(
            lowerer, budget_seconds, quantizes=experiment.settings.has_accuracy_goal
        )
        return Optimization(searcher.run(experiment.pte), tuple(model_files(model)))


def _has_generator(calibration: Any) -> bool:
    parts = calibration.values() if isinstance(calibration, Mapping) else [calibration]
    return any(isinstance(each, Iterator) for each in parts)


def _batches(calibration: Mapping[str, "Calibration"]) -> dict[str, list[Any]]:
    """Each method's batches as a list, since a generator cannot be sent to another process."""
    for each in calibration.values():
        each.keep_for_later_runs()
    return {method: list(each) for method, each in calibration.items()}


class Optimization(Shown):
    """What `optimize` returns.

    Attributes:
        runs: One for each trial, with the baseline first.
    """

    def __init__(self, search: Search, inputs: tuple[Path, ...] = ()) -> None:
        self._search, self._inputs = search, inputs
        self.runs = [Run(trial.record)._made_from(*inputs) for trial in search.trials]

    @property
    def baseline(self) -> Run:
        return self.runs[0]

    @property
    def best(self) -> Run | None:
        """The baseline, if nothing helped. None if neither that nor any candidate is right."""
        return None if self._search.best is None else self.runs[self._search.best]

    @property
    def verdict(self) -> str:
        return results.verdict(self._search).text

    @property
    def trials(self) -> "DataFrame":
        """One row for the baseline, and one for each candidate."""
        return as_frame(results.TrialRow, results.trial_rows(self._search))

    def script(self) -> str:
        """Plain ExecuTorch code that makes the best program."""
        if self.best is None:
            raise WrongValue("no program that is right was found, so there is no code for one")
        return self.best.script()

    def plot(self, against: str = "file_bytes") -> "Figure":
        """Latency against `file_bytes` or `sqnr_db`."""
        if against not in TRIAL_AXES:
            raise unknown("column to plot against:", against, TRIAL_AXES)
        figure = trials_figure(list(results.trial_rows(self._search)), against)
        return style.as_figure(figure, "No trial has both figures.")

    def _for_sharing(self, source: bool) -> "Optimization":
        if source:
            return self
        trials = (
            dataclasses.replace(each, record=without_source(each.record))
            for each in self._search.trials
        )
        return Optimization(dataclasses.replace(self._search, trials=tuple(trials)), self._inputs)

    def _page(self) -> Page:
        return search_page(self._search)

    def __repr__(self) -> str:
        lines = [super().__repr__()]
        for row in list(results.trial_rows(self._search))[1:]:
            gain = "" if row.gain is None else f"{row.gain:.2f}x"
            added = ", ".join(results.in_brief(row.added))
            lines.append(static.printable(f"  {row.outcome:<12}{gain:>7}  {added}"))
        return "\n".join(lines)
