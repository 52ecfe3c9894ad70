"""`Explorer`: the stepper, with controls that lower the model again."""

import functools
import html
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import traitlets

from explorer.analysis.findings import findings
from explorer.analysis.index import Index
from explorer.api.comparing import Comparison
from explorer.api.run import Run
from explorer.backends import registry
from explorer.errors import unknown
from explorer.panels import kernel
from explorer.panels.controls import OptionsForm
from explorer.panels.widget import OpIds, PageWidget
from explorer.pipeline.preparing import checked_stage, prepare
from explorer.record.run import STAGES, Record
from explorer.views.run import run_page

if TYPE_CHECKING:
    from explorer.backends.base import Backend
    from explorer.recipe.recipe import Recipe

_BOTH = "vulkan+xnnpack"


class Explorer(widgets.VBox):
    """Pick a backend and options, run to a stage, and try fixes. Takes `explore`'s arguments.

    Attributes:
        run: The latest run, or None before the first.
        runs: Every run so far.
        comparison: The latest run against the one before, after a re-tag or a fix.
        selection: The ids of the selected ops; it can be read, set and observed.
    """

    selection = OpIds()

    def __init__(
        self,
        model: Any,
        args: Any = None,
        kwargs: Any = None,
        *,
        until: str | None = None,
        **arguments: Any,
    ) -> None:
        last = checked_stage(until)
        self._experiment, self._recipe = prepare(model, args, kwargs, **arguments)
        self._make_recipe = _remaker(arguments)
        self.runs: list[Run] = []
        self.comparison: Comparison | None = None
        self._fixes, self._busy, self._statuses = self._recipe.fixes, False, ""
        self._given_backend = arguments.get("backend", "xnnpack")
        self._build(last)
        super().__init__(
            [
                self._bar,
                self._options_box,
                self._fix_bar,
                self._status,
                self._changes,
                self._stepper,
            ]
        )
        traitlets.link((self._stepper, "selection"), (self, "selection"))
        kernel.close_when_its_cell_reruns(self)

    def _build(self, until: str) -> None:
        custom = any(choice.given for choice in self._recipe.choices)
        self._first_name = "+".join(
            choice.backend.name
            for choice in self._make_recipe(self._given_backend, None, ()).choices
        )
        self._first_name += " (yours)" * custom
        narrow = {"layout": {"width": "230px"}, "style": {"description_width": "initial"}}
        names = dict.fromkeys((*registry.installed(), _BOTH, self._first_name))
        self._backend = widgets.Dropdown(
            description="Backend", options=list(names), value=self._first_name, **narrow
        )
        self._until = widgets.Dropdown(description="Run to", options=STAGES, value=until, **narrow)
        self._start = self._button("Run", self.start, button_style="primary")
        self._cache = self._button(
            "Compile the selected op",
            self._compile_selected,
            tooltip="Into Inductor's eager kernel cache",
        )
        self._bar = widgets.HBox(
            [self._backend, self._until, self._start, self._cache],
            layout={"flex_flow": "row wrap"},
        )
        self._form = OptionsForm(self._option_changed)
        self._options_box = widgets.Accordion([self._form], titles=["Options"])
        self._fix_bar = widgets.HBox(layout={"flex_flow": "row wrap"})
        self._status = widgets.HTML("Press Run to lower the model.")
        self._changes, self._stepper = PageWidget(None), PageWidget(None)
        self._fill_form({c.backend.name: c.options for c in self._recipe.choices})
        self._backend.observe(lambda _: self._guarded(self._backend_changed), "value")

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
    ) -> Run:
        """What the Run button does. `backend` and `options` set the controls first."""
        last = checked_stage(until or self._until.value)
        if backend is not None:
            if backend not in self._backend.options:
                raise unknown("backend", backend, list(self._backend.options))
            self._backend.value = backend
        if options is not None:
            self._fill_form(
                {
                    c.backend.name: c.options
                    for c in self._make_recipe(self._chosen(), options, ()).choices
                }
            )
        recipe = self._current_recipe(self._fixes)
        changed = (
            self.run
            and recipe.names == self._recipe.names
            and recipe.options_shown() != self._recipe.options_shown()
        )
        return self._lower(recipe, last, against=self.run if changed else None)

    def try_fix(self, fix: str) -> Comparison:
        """Lower again with this fix, and compare. The fix stays on unless it made things worse."""
        recipe = self._current_recipe((*self._fixes, fix))
        before = self.run
        if before is None or not self._is_complete(before):
            before = self._lower(self._current_recipe(self._fixes), STAGES[-1])
        self._lower(recipe, STAGES[-1], against=before)
        assert self.comparison is not None
        if self.comparison.outcome != "worse":
            self._fixes = recipe.fixes
        self._offer_fixes()
        self._say(
            f"{fix} made things worse, and is left out of later runs."
            if self.comparison.outcome == "worse"
            else ""
        )
        return self.comparison

    def _is_complete(self, run: Run) -> bool:
        """Whether `run` is the controls' recipe taken to its end, to compare a fix with."""
        record, recipe = run._index.record, self._current_recipe(self._fixes)
        same = (record.backends, record.options, record.fixes) == (
            recipe.names,
            recipe.options_shown(),
            recipe.fixes,
        )
        return same and bool(
            record.failure or record.stage("benchmark").status in ("ok", "unavailable")
        )

    def _chosen(self) -> Any:
        name = self._backend.value
        return (
            self._given_backend
            if name == self._first_name
            else name.split("+")
            if "+" in name
            else name
        )

    def _fill_form(self, given: dict[str, dict[str, Any]]) -> None:
        named = [
            choice.backend
            for choice in self._make_recipe(self._chosen(), None, ()).choices
            if not choice.given
        ]
        self._form.fill(named, {backend.name: given.get(backend.name, {}) for backend in named})
        self._options_box.layout.display = None if self._form.children else "none"

    def _current_recipe(self, fixes: Sequence[str]) -> "Recipe":
        chosen, values = self._chosen(), self._form.values()
        return self._make_recipe(
            chosen,
            values if isinstance(chosen, list | tuple) else next(iter(values.values()), None),
            fixes,
        )

    def _lower(self, recipe: "Recipe", until: str, against: Run | None = None) -> Run:
        self._set_busy(True)
        try:
            self._statuses, self.comparison = "", None
            self._changes.show(None)
            run = Run(self._experiment.run(recipe, until, self._progress))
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
        self._say("")
        return run

    def _progress(self, record: Record, activity: str) -> None:
        statuses = repr(
            [s.status for s in record.stages.values()] + [bool(c.kernels) for c in record.codegen]
        )
        # A stage that has just ended is shown with the start of the next.
        if activity and statuses != self._statuses:
            self._statuses = statuses
            if any(stage.seconds > 0.05 for stage in record.stages.values()):
                self._show(Index(record.copy()))
        if activity:
            self._say(f"Working: {activity}. Interrupt the kernel to stop.")

    def _show(self, index: Index) -> None:
        """An op keeps its id only while the edge graph stays the same."""
        ops = index.record.ops
        if ops != getattr(self, "_shown_ops", None):
            self._changes.share_selection(None)
            self._stepper.share_selection(None)
            self.selection = []
        self._shown_ops = ops
        self._stepper.show(run_page(index))

    def _offer_fixes(self) -> None:
        offered = dict.fromkeys(
            f.fix for f in findings(self.runs[-1]._index) if f.fix and f.fix not in self._fixes
        )
        buttons = [
            self._button(
                f"Try it: {fix}", functools.partial(self.try_fix, fix), button_style="info"
            )
            for fix in offered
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
        self._fill_form({})

    def _option_changed(self, backend: "Backend", option: str) -> None:
        if self.run and option in backend.tagging_options and backend.name in self._recipe.names:
            self._in_background(lambda: self.start("tag"))
        else:
            self._say("Press Run to use these options.")
            self._guarded(lambda: self._current_recipe(self._fixes))

    def _compile_selected(self) -> None:
        from explorer.api.eager import eager_cache

        if not (self.run and self.selection):
            raise ValueError("select an op first")
        self._say(f"Working: compiling {self.run._index.record.ops[self.selection[0]].op}")
        cache = eager_cache()
        trial = cache.compile_op(self.run, self.selection[0])
        self._changes.share_selection(None)
        self._changes.show(cache._page())
        self._say(str(trial))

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
        except Exception as error:
            self._say(
                str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}",
                alarm=True,
            )

    def _say(self, text: str, *, alarm: bool = False) -> None:
        style = "color: var(--jp-error-color1, #bd2f16)" if alarm else ""
        self._status.value = text and f'<span style="{style}">{html.escape(text)}</span>'
        self._status.layout.display = None if text else "none"

    def _set_busy(self, busy: bool) -> None:
        self._busy = busy
        for control in (
            self._backend,
            self._until,
            self._start,
            self._cache,
            *self._form.children,
            *self._fix_bar.children,
        ):
            control.disabled = busy

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        summary = self._stepper.summary_html or "<p>An Explorer. Run this notebook to use it.</p>"
        return {
            **super()._repr_mimebundle_(**kwargs),
            "text/plain": "Explorer()",
            "text/html": summary,
        }


def _remaker(arguments: dict[str, Any]) -> Callable[[Any, Any, Sequence[str]], "Recipe"]:
    from explorer.recipe.from_arguments import make_recipe

    configs = {
        name: arguments.get(name)
        for name in ("compile_config", "transform_passes", "backend_config")
    }
    return lambda backend, options, fixes: make_recipe(backend, options, fixes, **configs)
