"""`Explorer`: the stepper, with controls that lower the model again."""

import contextlib
import functools
import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import traitlets

from explorer.analysis.index import Index
from explorer.api.comparing import Comparison
from explorer.api.eager import EagerCache
from explorer.api.optimizing import Optimization
from explorer.api.run import Run
from explorer.arguments import checks
from explorer.arguments.declared import Arguments, OptimizeArguments
from explorer.arguments.signatures import init_takes
from explorer.capture.log_capture import silenced
from explorer.devices.device import RunFailed
from explorer.errors import MachineFault, WrongValue
from explorer.notebook import kernel
from explorer.notebook.selection import OpIds
from explorer.notebook.widget import PageWidget, Snapshot
from explorer.panels.actions import Actions
from explorer.panels.cache_controls import CacheControls
from explorer.panels.recipe_controls import NARROW, RecipeControls
from explorer.record.graph import Op
from explorer.record.optimization import InTurn
from explorer.record.run import ALL_STAGES, STAGES, Record
from explorer.views.run import run_page
from explorer.views.schema import Page

if TYPE_CHECKING:
    from explorer.backends.base import Backend
    from explorer.recipe.recipe import Recipe

# The previous run's page stays up until a stage of the new run has taken this long.
_WORTH_SHOWING_SECONDS = 0.05
_NO_RUN = "<p>An Explorer with no saved run.</p>"
# Outside JupyterLab and Notebook, an output cannot be replaced after a reload.
_REMARK = "A saved summary, which may be out of date. Run this cell to explore the model."


class Explorer(widgets.VBox):
    """A widget in which to pick a backend and options, run to a stage, and try fixes.

    It takes `explore`'s arguments, and exports the model once. Changing an option that decides
    tagging tags again, and shows which ops moved. Changing the backend or the quantisation scheme
    turns off the fixes that were on. With `progress=False`, a run is shown only once it has ended.

    It accepts `calibration` without `quantize`, and `pte` with an early `until`, since its controls
    can change both.

    Attributes:
        runs: Every run so far.
        comparison: The latest run against the one before, after a fix or a change of options.
        selection: The ids of the selected ops; it can be read, set and observed.
    """

    selection = OpIds()

    @init_takes(Arguments, "Explorer")
    def __init__(self, arguments: Arguments) -> None:
        """Set the controls to `explore`'s arguments. Nothing is lowered until Run is pressed."""
        with silenced():
            from explorer.pipeline.preparing import prepare

        # `calibration` and `pte` are never unused: the controls can quantise later, or run further.
        self._shows_progress = arguments.progress
        self._experiment, self._recipe = prepare(arguments)
        for calibration in self._experiment.workload.calibration.values():
            calibration.keep_for_later_runs()
        self._experiment.keeps_programs = True
        self.runs: list[Run] = []
        self.comparison: Comparison | None = None
        self._fixes = self._recipe.fixes
        self._shown_progress: object = None
        self._shown_ops: tuple[Op, ...] | None = None
        # While the latest run is only a re-tag: the run that its options are a change from.
        self._before_retag: Run | None = None
        self._actions = Actions("Press Run to lower the model.")
        self._status, self._say = self._actions.status, self._actions.say
        self._controls = RecipeControls(arguments, self._option_changed, self._skips_changed)
        self._shown_choice = self._choice
        live_class = f"etx-live-{uuid.uuid4().hex}"
        super().__init__(
            self._parts(arguments.last_stage), _dom_classes=["etx-explorer", live_class]
        )
        self._snapshot = Snapshot(live_class, _REMARK)
        self._show_beside(None)
        self._show_fixes()
        self._set_busy(False)
        traitlets.link((self._stepper, "selection"), (self, "selection"))
        kernel.close_when_its_cell_reruns(self)

    def _parts(self, until: str) -> list[Any]:
        actions, backend = self._actions, self._controls.dropdown
        backend.observe(lambda _: actions.guarded(self._backend_changed), "value")
        self._controls.scheme.observe(lambda _: self._scheme_changed(), "value")
        self._until = widgets.Dropdown(
            description="Run to", options=ALL_STAGES, value=until, **NARROW
        )
        self._run_button = actions.button("Run", self.start, button_style="primary")
        self._optimize_button = actions.button("Optimise", self.optimize)
        self._undo = actions.button("Undo", self._undo_fixes)
        self._cache_controls = CacheControls(actions.button, self._selected_op, self._show_cache)
        self._changes, self._stepper = PageWidget(None), PageWidget(None)
        self._stepper.on_try = lambda fix: actions.clicked(
            fix, functools.partial(self.try_fix, fix)
        )
        close = widgets.Button(description="Close", layout={"width": "auto"})
        close.on_click(lambda _: self._show_beside(None))
        self._beside = widgets.VBox([close, self._changes], _dom_classes=["etx-beside"])
        bar = widgets.HBox(
            [
                backend,
                self._controls.scheme,
                self._until,
                self._run_button,
                self._optimize_button,
                self._undo,
            ],
            layout={"flex_flow": "row wrap"},
        )
        drawers = widgets.Accordion(
            [self._controls.form, self._controls.skips, self._cache_controls.box],
            titles=["Options", "Skip passes", "Eager kernel cache"],
        )
        return [bar, drawers, self._status, self._beside, self._stepper]

    @property
    def op_count(self) -> int:
        """The number of ops on show, which bounds `selection`."""
        return self._stepper.op_count

    @property
    def run(self) -> Run | None:
        """The latest run, or None before the first."""
        return self.runs[-1] if self.runs else None

    def start(
        self,
        until: str | None = None,
        *,
        backend: str | None = None,
        options: dict[str, Any] | None = None,
        skip_passes: Sequence[str] | None = None,
    ) -> Run:
        """Lower the model, as the Run button does, and return the run.

        The keywords set the controls first. If the options or the skipped passes differ from the
        last run's, `comparison` has the before and after.
        """
        last = checks.stage("until", until or self._until.value)
        if backend is not None:
            self._controls.set_backend(backend)
        if options is not None:
            self._controls.set_options(options)
        if skip_passes is not None:
            self._controls.set_skips(skip_passes)
        recipe = self._controls.recipe(self._fixes)
        earlier = self._before_retag or self.run
        against = (
            earlier if earlier and _differs_in_options(earlier._index.record, recipe) else None
        )
        return self._lower(recipe, last, against)

    def try_fix(self, fix: str) -> Comparison:
        """Lower again with this fix, as the Try it button does, and return the before and after.

        The fix stays on, unless it made things worse, was interrupted, or could not be judged.
        """
        from explorer.optimizer.interleaved import last_program

        plain = self._controls.recipe(self._fixes)
        fixed = self._controls.recipe((*self._fixes, fix))
        before = self.run
        if before is None or not _is_finished_run_of(before._index.record, plain):
            before = self._lower(plain, STAGES[-1])
        if before._index.record.interrupted:
            self._say(f"Interrupted before {fix} was tried.")
            return Comparison(before, before)
        self._lower(fixed, STAGES[-1], against=before, earlier=last_program(self._experiment))
        assert self.comparison is not None
        if objection := _objection(self.comparison):
            self._say(f"{fix} {objection}, and is left out of later runs.")
        else:
            self._fixes = fixed.fixes
        self._show_fixes()
        return self.comparison

    def optimize(self, budget_seconds: float = OptimizeArguments.budget_seconds) -> Optimization:
        """Search for the best fixes and leave them on, as the Optimise button does.

        It quantises too, if `min_sqnr_db`, `min_metric` or `max_kl` was given.
        """
        from explorer.optimizer.candidates import Lowerer
        from explorer.optimizer.search import Searcher

        def progress(record: Record, activity: str) -> None:
            if activity:
                trying = ", ".join(record.fixes) or "the baseline"
                self._say(
                    f"Trying {trying}: {activity}. Interrupt the kernel to keep the best so far."
                )

        lowerer = Lowerer(self._experiment, self._controls.recipe(self._fixes), progress)
        searcher = Searcher(
            lowerer, budget_seconds, quantizes=self._experiment.settings.has_accuracy_goal
        )
        with self._busy():
            result = Optimization(searcher.run(self._experiment.pte))
        run = result.best or result.baseline
        self._fixes, self._before_retag = run._index.record.fixes, None
        self._experiment.last_emitted, self.comparison = None, None
        self._recipe = self._controls.recipe(self._fixes)
        self._adopt(run)
        self._show_beside(result._page())
        self._show_fixes()
        return result

    def _retag(self) -> None:
        before, baseline = self.run, self._before_retag or self.run
        self._lower(self._controls.recipe(self._fixes), "tag", against=before)
        self._before_retag = baseline

    def _lower(
        self, recipe: "Recipe", until: str, against: Run | None = None, earlier: Any = None
    ) -> Run:
        """Run a recipe and show it, compared with `against`, whose program is `earlier`."""
        with self._busy():
            self._shown_progress, self.comparison, self._before_retag = None, None, None
            self._show_beside(None)
            run = Run(self._experiment.run(recipe, until, self._progress))
            in_turn = self._in_turn(earlier) if against and _both_timed(against, run) else []
        self._recipe = recipe
        self._adopt(run)
        if against:
            self.comparison = Comparison(against, run, in_turn)
            self._show_beside(self.comparison._brief_page())
            self._changes.share_selection(run._shared)
        return run

    def _in_turn(self, earlier: Any) -> list[InTurn]:
        """Time `earlier` and the latest program in turn. If empty, each run's own times serve."""
        from explorer.optimizer.interleaved import last_program, time_in_turn

        if earlier is None or (latest := last_program(self._experiment)) is None:
            return []
        self._say("Timing the program with the fix and without it, in turn.")
        try:
            return list(map(InTurn, *time_in_turn(self._experiment, [earlier, latest])))
        except (RunFailed, MachineFault, KeyboardInterrupt):
            return []

    def _adopt(self, run: Run) -> None:
        self.runs.append(run)
        self._show(run._index)
        run.selection = self.selection
        self._stepper.share_selection(run._shared)
        self._controls.offer_passes(run._index.record)
        self._snapshot.update(self._stepper.summary_html, repr(run), self._stepper)
        self._offer_tries()
        self._say("")

    def _progress(self, record: Record, activity: str) -> None:
        # A stage that has just ended is shown with the start of the next.
        if not (activity and self._shows_progress):
            return
        stages = record.stages.values()
        # Kernels can be read during the long C++ build.
        progress = [s.status for s in stages], [bool(each.kernels) for each in record.codegen]
        if progress != self._shown_progress:
            self._shown_progress = progress
            if any(stage.seconds > _WORTH_SHOWING_SECONDS for stage in stages):
                self._show(Index(record.copy()))
        self._say(f"Working: {activity}. Interrupt the kernel to stop.")

    def _show(self, index: Index) -> None:
        """Show a run. A new edge graph clears the selection, since its ops have other ids."""
        if index.record.ops != self._shown_ops:
            self._stepper.share_selection(None)
            self.selection = []
        self._shown_ops = index.record.ops
        self._shown_choice = self._choice
        self._stepper.show(run_page(index))

    def _show_beside(self, page: Page | None) -> None:
        """Show a comparison, a search or the eager cache above the stepper; for None, nothing."""
        self._changes.share_selection(None)
        self._changes.selection = []
        self._changes.show(page)
        self._beside.layout.display = None if page else "none"

    def _show_fixes(self) -> None:
        self._undo.description = f"Undo: {', '.join(self._fixes)}"
        self._undo.layout.display = None if self._fixes else "none"

    def _undo_fixes(self) -> None:
        self._fixes = ()
        self._show_fixes()
        self.start()

    def _backend_changed(self) -> None:
        self._controls.set_options(None)
        self._controls.set_skips(())
        self._start_afresh("backend")

    def _scheme_changed(self) -> None:
        self._start_afresh("scheme")

    def _start_afresh(self, changed: str) -> None:
        dropped, self._fixes = self._fixes, ()
        self._show_fixes()
        self._offer_tries()
        without = f" The next run starts without {', '.join(dropped)}." if dropped else ""
        self._say(f"Press Run to use this {changed}.{without}")

    def _option_changed(self, backend: "Backend", option: str) -> None:
        if self.run and option in backend.tagging_options and backend.name in self._recipe.names:
            self._actions.unless_a_click_follows(self._retag)
        else:
            self._say("Press Run to use these options.")
            self._actions.guarded(lambda: self._controls.recipe(self._fixes))

    def _skips_changed(self) -> None:
        self._say("Press Run to lower the model without the ticked passes.")

    @contextlib.contextmanager
    def _selected_op(self) -> Iterator[tuple[Run, int]]:
        if not (self.run and self.selection):
            raise WrongValue("select an op first")
        op = self.run._index.record.ops[self.selection[0]]
        self._say(f"Working on {op.op}. Interrupt the kernel to stop.")
        with self._busy():
            yield self.run, op.id

    def _show_cache(self, cache: EagerCache, outcome: str) -> None:
        self._show_beside(cache._page())
        self._say(outcome)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._set_busy(True)
        try:
            yield
        finally:
            self._set_busy(False)

    def _set_busy(self, busy: bool) -> None:
        self._offer_tries(busy=busy)
        own = (self._until, self._run_button, self._optimize_button, self._undo)
        for control in (*self._controls.inputs, *self._cache_controls.inputs, *own):
            control.disabled = busy

    def _offer_tries(self, *, busy: bool = False) -> None:
        """A finding's fix is for the backend and the scheme that the run on show was made with."""
        is_stale = self._shown_choice != self._choice
        if busy:
            self._stepper.set_tries("waiting")
        else:
            self._stepper.set_tries("stale" if is_stale else "allowed")

    @property
    def _choice(self) -> tuple[str, str]:
        return self._controls.dropdown.value, self._controls.scheme.value

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        return {
            **super()._repr_mimebundle_(**kwargs),
            "text/plain": "Explorer()",
            "text/html": self._stepper.summary_html or _NO_RUN,
        }

    def _ipython_display_(self) -> None:
        text = repr(self.run) if self.run else "Explorer()"
        self._snapshot.display(self, self._stepper.summary_html or _NO_RUN, text)


def _both_timed(*runs: Run) -> bool:
    return all(run._index.record.timings and not run._index.record.interrupted for run in runs)


def _differs_in_options(record: Record, recipe: "Recipe") -> bool:
    return record.backends == recipe.names and record.options != recipe.options_shown()


def _is_finished_run_of(record: Record, recipe: "Recipe") -> bool:
    """Whether the record is a complete run of this recipe, and so a baseline for a fix."""
    made_with = (record.backends, record.options, record.fixes)
    if record.interrupted or made_with != (recipe.names, recipe.options_shown(), recipe.fixes):
        return False
    return record.failure is not None or record.stage("benchmark").reached


def _objection(comparison: Comparison) -> str | None:
    """The reason to turn a fix off again, from the runs without and with it; None to keep it."""
    if comparison.b._index.record.interrupted:
        return "was interrupted"
    if comparison.outcome == "worse":
        return "made things worse"
    if comparison._judgement.result.direction == "unknown":
        return "could not be judged"
    return None
