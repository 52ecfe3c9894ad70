"""The forms for backends' options, and for the passes to skip."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from explorer.backends.options import typed_value
from explorer.panels import kernel

if TYPE_CHECKING:
    from explorer.backends.base import Backend
    from explorer.backends.options import Option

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
