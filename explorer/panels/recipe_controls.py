"""`Explorer`'s controls for the backend, its options, the scheme and the passes to skip."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from explorer.arguments import Arguments
from explorer.backends import registry
from explorer.backends.options import typed_value
from explorer.errors import matching
from explorer.notebook import kernel
from explorer.record.run import Record

if TYPE_CHECKING:
    from explorer.backends.base import Backend
    from explorer.backends.options import Option
    from explorer.recipe.recipe import Recipe

# The look of a dropdown in the top bar.
NARROW = {"layout": {"width": "210px"}, "style": {"description_width": "initial"}}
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

    `on_change` is called with the backend and the option that the user changed.
    """

    children: Any

    def __init__(self, on_change: Callable[["Backend", str], None]) -> None:
        super().__init__(layout=_grid(270), _dom_classes=["etx-options"])
        self._on_change = on_change
        self._fields: list[_Field] = []
        self._given: dict[str, dict[str, Any]] = {}

    @property
    def controls(self) -> list[Any]:
        """Each option's control."""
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
        """The options that are not at their default, by backend. Those with no control stay."""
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
        super().__init__(layout=_grid(270), _dom_classes=["etx-options"])
        self._on_change = on_change
        self.boxes: list[Any] = []

    @property
    def chosen(self) -> list[str]:
        """The names of the ticked passes."""
        return [box.description for box in self.boxes if box.value]

    def fill(self, names: Iterable[str], chosen: Iterable[str]) -> None:
        """Replace the boxes with one for each of `names` and `chosen`, and tick the latter."""
        old_children, ticked = self.children, {name.lower(): name for name in chosen}
        listed = {name.lower(): name for name in names}
        listed |= {key: name for key, name in ticked.items() if key not in listed}
        self.boxes = [
            widgets.Checkbox(
                key in ticked, description=name, indent=False, layout={"width": "auto"}
            )
            for key, name in listed.items()
        ]
        for box in self.boxes:
            box.observe(lambda _: self._on_change(), "value")
        self.children = self.boxes or [
            widgets.Label(
                "The backend's passes are listed here after a run that reaches preprocess."
            )
        ]
        for child in old_children:
            kernel.close_whole(child)


class RecipeControls:
    """The controls that make a recipe, set at first to the caller's arguments.

    An argument that has no control goes into every recipe as it was given.

    Attributes:
        dropdown, scheme, form, skips: The widgets to show.
    """

    def __init__(
        self,
        arguments: Arguments,
        on_option: Callable[["Backend", str], None],
        on_skips: Callable[[], None],
    ) -> None:
        self._uncontrolled = dataclasses.replace(
            arguments, options=None, fixes=(), skip_passes=(), quantize=None
        )
        choices = self._recipe_with().choices
        first = "+".join(choice.backend.name for choice in choices)
        if any(choice.given for choice in choices):
            first += " (yours)"
        self._backends = {**_on_offer(), first: arguments.backend}
        self.dropdown = widgets.Dropdown(
            description="Backend", options=list(self._backends), value=first, **NARROW
        )
        self._schemes = {"no": None, **{name: name for name in registry.schemes()}}
        own = self._recipe_with(quantize=arguments.quantize).quantizing
        self._schemes |= {own.name: arguments.quantize} if own else {}
        self.scheme = widgets.Dropdown(
            description="Quantise",
            options=list(self._schemes),
            value=own.name if own else "no",
            **NARROW,
        )
        self.form = OptionsForm(on_option)
        self.skips = SkipsForm(on_skips)
        self.set_options(arguments.options)
        self.set_skips(arguments.skip_passes)

    @property
    def inputs(self) -> list[Any]:
        """Every control, to disable while a run is under way."""
        return [self.dropdown, self.scheme, *self.form.controls, *self.skips.boxes]

    def set_backend(self, name: str) -> None:
        """Choose one of the dropdown's backends, in any letter case."""
        self.dropdown.value = matching("backend", name, self._backends)

    def set_options(self, options: Any) -> None:
        """Fill the form for the chosen backend, from `explore`'s `options`."""
        choices = self._recipe_with(
            backend=self._backends[self.dropdown.value], options=options
        ).choices
        named = [choice for choice in choices if not choice.given]
        given = {choice.backend.name: choice.options for choice in named}
        self.form.fill([choice.backend for choice in named], given)

    def set_skips(self, passes: Any) -> None:
        """Tick these passes, which are given as for `explore`'s `skip_passes`."""
        self.skips.fill([], self._recipe_with(skip_passes=passes).skipped_passes)

    def offer_passes(self, record: Record) -> None:
        """Offer a box for each preprocess pass of this run. If it ran none, the boxes stay."""
        histories = (each for each in record.histories if each.stage == "preprocess")
        runs = (run for each in histories for run in each.passes if run.status != "between")
        if names := [run.name for run in runs]:
            self.skips.fill(names, self.skips.chosen)

    def recipe(self, fixes: Sequence[str]) -> "Recipe":
        """The recipe that the controls describe, with these fixes."""
        backend, by_name = self._backends[self.dropdown.value], self.form.values()
        options = (
            by_name if isinstance(backend, list | tuple) else next(iter(by_name.values()), None)
        )
        return self._recipe_with(
            backend=backend,
            options=options,
            fixes=fixes,
            skip_passes=self.skips.chosen,
            quantize=self._schemes[self.scheme.value],
        )

    def _recipe_with(self, **changes: Any) -> "Recipe":
        from explorer.recipe.from_arguments import recipe_from

        return recipe_from(dataclasses.replace(self._uncontrolled, **changes))


def _on_offer() -> dict[str, Any]:
    """The dropdown's entries: each backend alone, then pairs whose second takes the ops left."""
    backends = registry.installed().values()
    lasts = [each.name for each in backends if each.is_fallback]
    firsts = [e.name for e in backends if e.backend_id and not (e.runs_alone or e.is_fallback)]
    pairs = {f"{first}+{last}": [first, last] for first in firsts for last in lasts}
    return {**{each.name: each.name for each in backends}, **pairs}
