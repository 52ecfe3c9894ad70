"""A form for backends' options."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from explorer.panels import kernel

if TYPE_CHECKING:
    from explorer.backends.base import Backend
    from explorer.backends.options import Option

_EXAMPLES = {"ops": "aten.relu.default, …", "names": "name, …", "dict": '{"name": value}'}


def _as_text(option: "Option", value: Any) -> str:
    if value is None:
        return ""
    return json.dumps(value) if option.kind in ("dict", "int") else ", ".join(map(str, value))


def _from_text(option: "Option", text: str) -> Any:
    if option.kind in ("ops", "names", "choices"):
        return text.replace(",", " ").split()
    try:
        return json.loads(f"[{text}]" if option.kind == "triple" else text)
    except ValueError:
        return text  # The option's own check says what was expected.


def _control(option: "Option", value: Any) -> Any:
    if option.kind == "bool":
        return widgets.Checkbox(value=value, indent=False)
    if option.kind == "choice":
        return widgets.Dropdown(options=option.choices, value=value)
    hint = (
        _EXAMPLES.get(option.kind) or ", ".join(option.choices) or _as_text(option, option.default)
    )
    return widgets.Text(value=_as_text(option, value), placeholder=hint, continuous_update=False)


class OptionsForm(widgets.GridBox):
    """`on_change` is told the backend and the option that the user changed."""

    children: Any

    def __init__(self, on_change: Callable[["Backend", str], None]) -> None:
        super().__init__(
            layout={
                "grid_template_columns": "repeat(auto-fill, minmax(390px, 1fr))",
                "grid_gap": "0 24px",
            }
        )
        self._on_change = on_change
        self._fields: list[tuple[str, Option, Any]] = []
        self._given: dict[str, dict[str, Any]] = {}

    def fill(self, backends: list["Backend"], given: dict[str, dict[str, Any]]) -> None:
        old, self._fields, self._given = self.children, [], given
        for backend in backends:
            for option in (each for each in backend.options() if each.kind != "object"):
                value = given.get(backend.name, {}).get(option.name)
                control = _control(
                    option,
                    option.default
                    if value is None and option.kind in ("bool", "choice")
                    else value,
                )
                control.description = (
                    option.name if len(backends) == 1 else f"{backend.name}: {option.name}"
                )
                control.tooltip = option.help
                control.layout.width = "auto"
                control.style.description_width = "210px"
                control.observe(
                    lambda _, b=backend, name=option.name: self._on_change(b, name), "value"
                )
                self._fields.append((backend.name, option, control))
        self.children = [control for _, _, control in self._fields]
        for each in old:
            kernel.close_whole(each)

    def values(self) -> dict[str, dict[str, Any]]:
        """What is not at its default, by backend. Options with no control stay as given."""
        found = {name: dict(options) for name, options in self._given.items()}
        for backend, option, control in self._fields:
            options, value = found.setdefault(backend, {}), control.value
            if isinstance(control, widgets.Text):
                value = _from_text(option, value) if value.strip() else option.default
            options.pop(option.name, None)
            if value != option.default:
                options[option.name] = value
        return found
