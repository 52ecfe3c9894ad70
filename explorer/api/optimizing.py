"""`optimize`: tries the fixes that apply, and keeps those that prove a gain."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.analysis import optimization as results
from explorer.analysis.tables.rows import as_frame, lists_columns
from explorer.api.progress import ProgressLine
from explorer.api.run import Run
from explorer.api.shown import Shown
from explorer.arguments.checks import has_generator
from explorer.arguments.declared import Arguments, OptimizeArguments, arguments_of
from explorer.arguments.signatures import takes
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

    from explorer.optimizer.points import Point
    from explorer.recipe.recipe import Recipe
    from explorer.sources.calibration import Calibration
    from explorer.sources.workload import Workload


@takes(OptimizeArguments, "optimize")
def optimize(arguments: OptimizeArguments) -> "Optimization":
    """Find the quickest program that the fixes can make.

    Each candidate is verified, and timed in alternating rounds with the baseline. Ctrl-C keeps the
    best so far. The best program is written to `pte`.

    By default only fixes that keep the model's results are tried. With `min_sqnr_db`, `min_metric`
    or `max_kl`, quantisation is tried too.
    """
    if arguments.executor:
        arguments.refuse_a_generator_of_inputs()
    experiment, recipe = prepare(arguments)
    arguments.refuse_unused(quantizes=bool(recipe.quantizing) or arguments.has_accuracy_goal)
    if arguments.executor and any(backend.runtime() for backend in recipe.backends):
        raise WrongValue(f"{recipe.names[0]}'s programs cannot be sent from an executor")

    from explorer.optimizer.candidates import Lowerer, OnExecutor
    from explorer.optimizer.search import Searcher

    with ProgressLine(arguments.progress) as line:
        lowerer = Lowerer(experiment, recipe, line)
        if arguments.executor:
            baseline = _as_point(arguments, experiment.workload, recipe)
            lowerer = OnExecutor(lowerer, arguments.executor, baseline)
        searcher = Searcher(
            lowerer, arguments.budget_seconds, quantizes=arguments.has_accuracy_goal
        )
        return Optimization(searcher.run(experiment.pte), tuple(model_files(arguments.model)))


def _as_point(arguments: Arguments, workload: "Workload", recipe: "Recipe") -> "Point":
    """The baseline as a sweep's point, which an executor can lower with further fixes."""
    from explorer.optimizer.points import Point

    sent = {each.name: getattr(arguments, each.name) for each in arguments_of("sweep")}
    # Schemes that the search itself tries are lowered here.
    if not recipe.quantizing:
        del sent["calibration"]
    elif has_generator(arguments.calibration):
        sent["calibration"] = _batches(workload.calibration)
    source = (arguments.model, arguments.args)
    return Point(workload.title, source, arguments.backend, arguments.options, None, sent)


def _batches(calibration: Mapping[str, "Calibration"]) -> dict[str, list[Any]]:
    """Each method's batches as a list, since a generator cannot be sent to another process."""
    for each in calibration.values():
        each.keep_for_later_runs()
    return {method: list(each) for method, each in calibration.items()}


class Optimization(Shown):
    """The result of `optimize`: every trial, and the best program.

    Attributes:
        runs: The run of each trial, with the baseline first.
    """

    def __init__(self, search: Search, inputs: tuple[Path, ...] = ()) -> None:
        self._search, self._inputs = search, inputs
        self.runs = [Run(trial.record)._made_from(*inputs) for trial in search.trials]

    @property
    def baseline(self) -> Run:
        """The run of the model as it was given."""
        return self.runs[0]

    @property
    def best(self) -> Run | None:
        """The best run: the baseline if nothing helped, and None if no program is correct."""
        return None if self._search.best is None else self.runs[self._search.best]

    @property
    def verdict(self) -> str:
        """What the search gained, in words."""
        return results.verdict(self._search).text

    @property
    @lists_columns(results.TrialRow)
    def trials(self) -> "DataFrame":
        """One row for the baseline, and one for each candidate."""
        return as_frame(results.TrialRow, results.trial_rows(self._search))

    def script(self) -> str:
        """Plain ExecuTorch code that makes the best program."""
        if self.best is None:
            raise WrongValue("no program passed verification, so there is no script")
        return self.best.script()

    def plot(self, against: str = "file_bytes") -> "Figure":
        """Plot latency against `file_bytes`, or `sqnr_db` (signal-to-quantisation-noise ratio)."""
        if against not in TRIAL_AXES:
            raise unknown("column to plot against:", against, TRIAL_AXES)
        figure = trials_figure(list(results.trial_rows(self._search)), against)
        return style.as_figure(figure, "No trial has both a latency and this figure.")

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
            change = results.change_of(row)
            lines.append(static.printable(f"  {row.outcome:<12}{gain:>7}  {change}"))
        return "\n".join(lines)
