"""The controls for the backend, its options and the passes to skip."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from explorer.backends import registry
from explorer.backends.options import typed_value
from explorer.errors import matching
from explorer.panels import kernel
from explorer.record.quantization import SCHEMES
from explorer.record.run import Record

if TYPE_CHECKING:
    from explorer.backends.base import Backend
    from explorer.backends.options import Option
    from explorer.recipe.recipe import Recipe

_EXAMPLES = {"ops": "aten.relu.default, …", "names": "name, …", "dict": '{"name": value}'}


def _as_text(option: "Option", value: Any) -> str:
    if value is None:
        return ""
    if option.kind == "text":
        return str(value)
    return json.dumps(value) if option.kind in ("dict", "int") else ", ".join(map(str, value))


def _from_text(option: "Option", text: str) -> Any:
    if option.kind == "text":
        return text.strip()
    if option.kind in ("ops", "names", "choices"):
        return re.findall(r"[^\s,\[\]()'\"]+", text)
    return typed_value(text)


def _control(option: "Option", value: Any) -> Any:
    """A control showing `value`. With None, a text box stays empty and others show the default."""
    if value is None and option.kind in ("bool", "choice"):
        value = option.default
    if option.kind == "bool":
        return widgets.Checkbox(value=value, indent=False)
    if option.kind == "choice":
        unset = [("default", None)] if option.default is None else []
        choices = [*unset, *((each, each) for each in option.choices)]
        dropdown = widgets.Dropdown(options=choices)
        dropdown.index = [each for _, each in choices].index(value)
        return dropdown
    hint = (
        _EXAMPLES.get(option.kind) or ", ".join(option.choices) or _as_text(option, option.default)
    )
    return widgets.Text(value=_as_text(option, value), placeholder=hint, continuous_update=False)


def _grid(column_pixels: int) -> dict[str, str]:
    columns = f"repeat(auto-fill, minmax({column_pixels}px, 1fr))"
    return {"grid_template_columns": columns, "grid_gap": "0 24px"}


@dataclass(frozen=True, kw_only=True)
class _Field:
    backend: str
    option: "Option"
    control: Any

    @property
    def value(self) -> Any:
        if not isinstance(self.control, widgets.Text):
            return self.control.value
        text = self.control.value
        return _from_text(self.option, text) if text.strip() else self.option.default


class OptionsForm(widgets.GridBox):
    """A control for each option of the chosen backends.

    `on_change` is told the backend and the option that the user changed.
    """

    children: Any

    def __init__(self, on_change: Callable[["Backend", str], None]) -> None:
        super().__init__(layout=_grid(270), _dom_classes=["etx-options"])
        self._on_change = on_change
        self._fields: list[_Field] = []
        self._given: dict[str, dict[str, Any]] = {}

    @property
    def controls(self) -> list[Any]:
        return [field.control for field in self._fields]

    def fill(self, backends: list["Backend"], given: dict[str, dict[str, Any]]) -> None:
        """Replace the controls with those of these backends, set to the values `given` for each."""
        old_controls = self.children
        self._given = given
        self._fields = [
            self._field(backend, option, name_backend=len(backends) > 1)
            for backend in backends
            for option in backend.options()
            if option.kind != "object"
        ]
        # Boxes to tick have no label above them, so they line up in rows of their own.
        in_order = sorted(self.controls, key=lambda each: isinstance(each, widgets.Checkbox))
        self.children = in_order or [widgets.Label("This backend has no options to set here.")]
        for control in old_controls:
            kernel.close_whole(control)

    def _field(self, backend: "Backend", option: "Option", *, name_backend: bool) -> _Field:
        control = _control(option, self._given.get(backend.name, {}).get(option.name))
        control.description = f"{backend.name}: {option.name}" if name_backend else option.name
        control.tooltip = option.help
        if option.no_effect:
            control.description += " (no effect)"
            control.tooltip += f". It does not change the lowering: {option.no_effect}."
        control.layout.width = "auto"
        control.style.description_width = "initial"
        control.observe(lambda _: self._on_change(backend, option.name), "value")
        return _Field(backend=backend.name, option=option, control=control)

    def values(self) -> dict[str, dict[str, Any]]:
        """What is not at its default, by backend. Options with no control stay as given."""
        found = {name: dict(options) for name, options in self._given.items()}
        for field in self._fields:
            options = found.setdefault(field.backend, {})
            options.pop(field.option.name, None)
            if field.value != field.option.default:
                options[field.option.name] = field.value
        return found


class SkipsForm(widgets.GridBox):
    """A box to tick for each pass of the backends' preprocess.

    Attributes:
        boxes: Each is described by its pass's name.
    """

    children: Any

    def __init__(self, on_change: Callable[[], None]) -> None:
        super().__init__(layout=_grid(270))
        self._on_change = on_change
        self.boxes: list[Any] = []

    @property
    def chosen(self) -> list[str]:
        return [box.description for box in self.boxes if box.value]

    def fill(self, names: Iterable[str], chosen: Iterable[str]) -> None:
        old_children, ticked = self.children, {name.lower(): name for name in chosen}
        listed = ticked | {name.lower(): name for name in names}
        self.boxes = [
            widgets.Checkbox(
                key in ticked, description=name, indent=False, layout={"width": "auto"}
            )
            for key, name in listed.items()
        ]
        for box in self.boxes:
            box.observe(lambda _: self._on_change(), "value")
        self.children = self.boxes or [widgets.Label("Run to preprocess, to list its passes.")]
        for child in old_children:
            kernel.close_whole(child)


NARROW = {"layout": {"width": "210px"}, "style": {"description_width": "initial"}}
_CONFIGS = ("compile_config", "transform_passes", "backend_config", "strict", "constant_methods")


class RecipeControls:
    """Starts at the backend and options among `explore`'s `arguments`, and keeps their configs.

    Attributes:
        dropdown, scheme, form, skips: The widgets to show.
    """

    def __init__(
        self,
        arguments: Mapping[str, Any],
        on_option: Callable[["Backend", str], None],
        on_skips: Callable[[], None],
    ) -> None:
        self._configs = {name: arguments.get(name) for name in _CONFIGS}
        given = arguments["backend"]
        choices = self._made(given).choices
        first = "+".join(choice.backend.name for choice in choices)
        if any(choice.given for choice in choices):
            first += " (yours)"
        self._backends = {**_on_offer(), first: given}
        self.dropdown = widgets.Dropdown(
            description="Backend", options=list(self._backends), value=first, **NARROW
        )
        self._schemes = {"no": None, **{name: name for name in SCHEMES}}
        own = self._made(given, quantize=arguments["quantize"]).quantizing
        self._schemes |= {own.name: arguments["quantize"]} if own else {}
        self.scheme = widgets.Dropdown(
            description="Quantise",
            options=list(self._schemes),
            value=own.name if own else "no",
            **NARROW,
        )
        self.form = OptionsForm(on_option)
        self.skips = SkipsForm(on_skips)
        self.set_options(arguments["options"])
        self.set_skips(arguments["skip_passes"])

    @property
    def inputs(self) -> list[Any]:
        """Every control, to disable while a run is under way."""
        return [self.dropdown, self.scheme, *self.form.controls, *self.skips.boxes]

    def set_backend(self, name: str) -> None:
        self.dropdown.value = matching("backend", name, self._backends)

    def set_options(self, options: Any) -> None:
        """Fill the form for the chosen backend, from `explore`'s `options`."""
        choices = self._made(self._backends[self.dropdown.value], options).choices
        named = [choice for choice in choices if not choice.given]
        given = {choice.backend.name: choice.options for choice in named}
        self.form.fill([choice.backend for choice in named], given)

    def set_skips(self, passes: Any) -> None:
        """From `explore`'s `skip_passes`."""
        self.skips.fill([], self._made("portable", skipped=passes).skipped_passes)

    def offer_passes(self, record: Record) -> None:
        """A run that stopped before its passes leaves those of the last one on offer."""
        histories = (each for each in record.histories if each.stage == "preprocess")
        runs = (run for each in histories for run in each.passes if run.status != "between")
        if names := [run.name for run in runs]:
            self.skips.fill(names, self.skips.chosen)

    def recipe(self, fixes: Sequence[str]) -> "Recipe":
        backend, by_name = self._backends[self.dropdown.value], self.form.values()
        options = (
            by_name if isinstance(backend, list | tuple) else next(iter(by_name.values()), None)
        )
        quantize = self._schemes[self.scheme.value]
        return self._made(backend, options, fixes, self.skips.chosen, quantize)

    def _made(
        self,
        backend: Any,
        options: Any = None,
        fixes: Sequence[str] = (),
        skipped: Any = (),
        quantize: Any = None,
    ) -> "Recipe":
        from explorer.recipe.from_arguments import make_recipe

        return make_recipe(
            backend, options, fixes, skip_passes=skipped, quantize=quantize, **self._configs
        )


def _on_offer() -> dict[str, Any]:
    """Each backend alone; then each that can share a program, before one that takes the rest."""
    backends = registry.installed().values()
    lasts = [each.name for each in backends if each.is_fallback]
    firsts = [e.name for e in backends if e.backend_id and not (e.runs_alone or e.is_fallback)]
    pairs = {f"{first}+{last}": [first, last] for first in firsts for last in lasts}
    return {**{each.name: each.name for each in backends}, **pairs}
