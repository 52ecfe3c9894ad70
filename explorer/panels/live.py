"""`Explorer`: the stepper, with controls that lower the model again."""

import functools
import html
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import traitlets

from explorer.analysis.findings import findings
from explorer.analysis.index import Index
from explorer.api.comparing import Comparison
from explorer.api.eager import EagerCache
from explorer.api.exploring import explore
from explorer.api.run import Run
from explorer.capture.stages import no_progress
from explorer.errors import WrongCall, WrongValue
from explorer.panels import kernel
from explorer.panels.cache_controls import CacheControls
from explorer.panels.recipe_controls import NARROW, RecipeControls
from explorer.panels.widget import OpIds, PageWidget
from explorer.pipeline.preparing import checked_stage, prepare
from explorer.record.graph import Op
from explorer.record.run import STAGES, Record
from explorer.views.run import run_page

if TYPE_CHECKING:
    from explorer.backends.base import Backend
    from explorer.recipe.recipe import Recipe

# Until a run has taken this long, the page of the run before says more than its own would.
_WORTH_SHOWING_SECONDS = 0.05
_WRAPPING = {"flex_flow": "row wrap"}


class Explorer(widgets.VBox):
    """Pick a backend and options, run to a stage, and try fixes. Takes `explore`'s arguments.

    With `progress=False`, a run is shown only once it has ended.

    Attributes:
        run: The latest run, or None before the first.
        runs: Every run so far.
        comparison: The latest run against the one before, after a fix or a change of options.
        selection: The ids of the selected ops; it can be read, set and observed.
    """

    selection = OpIds()

    def __init__(self, model: Any, *positional: Any, **keywords: Any) -> None:
        call = inspect.signature(explore).bind(model, *positional, **keywords)
        call.apply_defaults()
        arguments = dict(call.arguments)
        until = checked_stage(arguments.pop("until"))
        self._shows_progress = arguments.pop("progress")
        self._experiment, self._recipe = prepare(**arguments)
        self.runs: list[Run] = []
        self.comparison: Comparison | None = None
        self._fixes, self._busy = self._recipe.fixes, False
        self._shown_progress: object = None
        self._shown_ops: tuple[Op, ...] | None = None
        self._controls = RecipeControls(arguments, self._option_changed, self._skips_changed)
        super().__init__(self._parts(until))
        traitlets.link((self._stepper, "selection"), (self, "selection"))
        kernel.close_when_its_cell_reruns(self)

    def _parts(self, until: str) -> list[Any]:
        backend = self._controls.dropdown
        backend.observe(lambda _: self._guarded(self._backend_changed), "value")
        self._until = widgets.Dropdown(description="Run to", options=STAGES, value=until, **NARROW)
        self._run_button = self._button("Run", self.start, button_style="primary")
        self._cache_controls = CacheControls(self._button, self._selected_op, self._show_cache)
        self._fix_bar = widgets.HBox(layout=_WRAPPING)
        self._status = widgets.HTML("Press Run to lower the model.")
        self._changes, self._stepper = PageWidget(None), PageWidget(None)
        bar = widgets.HBox([backend, self._until, self._run_button], layout=_WRAPPING)
        drawers = widgets.Accordion(
            [self._controls.form, self._controls.skips, self._cache_controls.box],
            titles=["Options", "Skip passes", "Eager kernel cache"],
        )
        return [bar, drawers, self._fix_bar, self._status, self._changes, self._stepper]

    @property
    def op_count(self) -> int:
        return self._stepper.op_count

    @property
    def run(self) -> Run | None:
        return self.runs[-1] if self.runs else None

    def start(
        self,
        until: str | None = None,
        *,
        backend: str | None = None,
        options: dict[str, Any] | None = None,
        skip_passes: Sequence[str] | None = None,
    ) -> Run:
        """What the Run button does. The keyword arguments set the controls first."""
        last = checked_stage(until or self._until.value)
        if backend is not None:
            self._controls.set_backend(backend)
        if options is not None:
            self._controls.set_options(options)
        if skip_passes is not None:
            self._controls.set_skips(skip_passes)
        recipe, earlier = self._controls.recipe(self._fixes), self._recipe
        only_options_changed = (
            recipe.names == earlier.names and recipe.options_shown() != earlier.options_shown()
        )
        return self._lower(recipe, last, against=self.run if only_options_changed else None)

    def try_fix(self, fix: str) -> Comparison:
        """Lower again with this fix, and compare.

        The fix stays on, unless it made things worse or its run could not be judged.
        """
        plain = self._controls.recipe(self._fixes)
        fixed = self._controls.recipe((*self._fixes, fix))
        before = self.run
        if before is None or not _is_finished_run_of(before._index.record, plain):
            before = self._lower(plain, STAGES[-1])
        if before._index.record.interrupted:
            self._say(f"Interrupted before {fix} was tried.")
            return Comparison(before, before)
        self._lower(fixed, STAGES[-1], against=before)
        assert self.comparison is not None
        if objection := _objection(self.comparison):
            self._say(f"{fix} {objection}, and is left out of later runs.")
        else:
            self._fixes = fixed.fixes
        self._offer_fixes()
        return self.comparison

    def _lower(self, recipe: "Recipe", until: str, against: Run | None = None) -> Run:
        self._set_busy(True)
        try:
            self._shown_progress, self.comparison = None, None
            self._changes.show(None)
            progress = self._progress if self._shows_progress else no_progress
            run = Run(self._experiment.run(recipe, until, progress))
        finally:
            self._set_busy(False)
        self._recipe = recipe
        self.runs.append(run)
        self._show(run._index)
        run.selection = self.selection
        self._stepper.share_selection(run._shared)
        if against:
            self.comparison = Comparison(against, run)
            self._changes.show(self.comparison._brief_page())
            self._changes.share_selection(run._shared)
        self._offer_fixes()
        self._controls.offer_passes(run._index.record)
        self._say("")
        return run

    def _progress(self, record: Record, activity: str) -> None:
        # A stage that has just ended is shown with the start of the next.
        if not activity:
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
        """An op keeps its id only while the edge graph stays the same."""
        if index.record.ops != self._shown_ops:
            self._changes.share_selection(None)
            self._stepper.share_selection(None)
            self.selection = []
        self._shown_ops = index.record.ops
        self._stepper.show(run_page(index))

    def _offer_fixes(self) -> None:
        offered = (finding.remedy.fix for finding in findings(self.runs[-1]._index))
        buttons = [
            self._button(
                f"Try it: {fix}", functools.partial(self.try_fix, fix), button_style="info"
            )
            for fix in dict.fromkeys(offered)
            if fix and fix not in self._fixes
        ]
        if self._fixes:
            buttons.append(self._button(f"Undo: {', '.join(self._fixes)}", self._undo_fixes))
        old, self._fix_bar.children = self._fix_bar.children, buttons
        for button in old:
            kernel.close_whole(button)

    def _undo_fixes(self) -> None:
        self._fixes = ()
        self.start()

    def _backend_changed(self) -> None:
        self._fixes = ()
        self._controls.set_options(None)
        self._controls.set_skips(())

    def _option_changed(self, backend: "Backend", option: str) -> None:
        if self.run and option in backend.tagging_options and backend.name in self._recipe.names:
            self._in_background(lambda: self.start("tag"))
        else:
            self._say("Press Run to use these options.")
            self._guarded(lambda: self._controls.recipe(self._fixes))

    def _skips_changed(self) -> None:
        self._say("Press Run to lower it without these passes.")

    def _selected_op(self) -> tuple[Run, int]:
        if not (self.run and self.selection):
            raise WrongValue("select an op first")
        self._say(f"Working on {self.run._index.record.ops[self.selection[0]].op}")
        return self.run, self.selection[0]

    def _show_cache(self, cache: EagerCache, outcome: str) -> None:
        self._changes.share_selection(None)
        self._changes.show(cache._page())
        self._say(outcome)

    def _button(self, label: str, action: Callable[[], Any], **look: Any) -> Any:
        button = widgets.Button(description=label, layout={"width": "auto"}, **look)
        button.on_click(lambda _: self._in_background(action))
        return button

    def _in_background(self, action: Callable[[], Any]) -> None:
        if not self._busy:
            kernel.on_main_thread(lambda: self._guarded(action))

    def _guarded(self, action: Callable[[], Any]) -> None:
        """An exception in a widget's callback would never reach the user."""
        try:
            action()
        except WrongCall as error:
            self._say(str(error), alarm=True)
        except Exception as error:
            self._say(f"{type(error).__name__}: {error}", alarm=True)

    def _say(self, text: str, *, alarm: bool = False) -> None:
        style = "color: var(--jp-error-color1, #bd2f16)" if alarm else ""
        self._status.value = text and f'<span style="{style}">{html.escape(text)}</span>'
        self._status.layout.display = None if text else "none"

    def _set_busy(self, busy: bool) -> None:
        self._busy = busy
        buttons = (self._run_button, *self._cache_controls.inputs, *self._fix_bar.children)
        for control in (*self._controls.inputs, self._until, *buttons):
            control.disabled = busy

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        summary = self._stepper.summary_html or "<p>An Explorer. Run this notebook to use it.</p>"
        return {
            **super()._repr_mimebundle_(**kwargs),
            "text/plain": "Explorer()",
            "text/html": summary,
        }


def _is_finished_run_of(record: Record, recipe: "Recipe") -> bool:
    """Whether the record is this recipe taken as far as it goes, to compare a fix with."""
    made_with = (record.backends, record.options, record.fixes)
    if record.interrupted or made_with != (recipe.names, recipe.options_shown(), recipe.fixes):
        return False
    return record.failure is not None or record.stage("benchmark").reached


def _objection(comparison: Comparison) -> str | None:
    """Why a fix should not stay on, given the run without it and the run with it."""
    if comparison.b._index.record.interrupted:
        return "was interrupted"
    if comparison.outcome == "worse":
        return "made things worse"
    if comparison._judgement.result.direction == "unknown":
        return "could not be judged"
    return None
