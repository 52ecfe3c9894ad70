"""The backend's dropdown, its options and the passes to skip, which together give a recipe."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from explorer.backends import registry
from explorer.errors import matching
from explorer.panels.controls import OptionsForm, SkipsForm
from explorer.record.quantization import SCHEMES
from explorer.record.run import Record

if TYPE_CHECKING:
    from explorer.backends.base import Backend
    from explorer.recipe.recipe import Recipe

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
    lasts = [each.name for each in backends if each.takes_leftovers]
    firsts = [e.name for e in backends if e.backend_id and not (e.runs_alone or e.takes_leftovers)]
    pairs = {f"{first}+{last}": [first, last] for first in firsts for last in lasts}
    return {**{each.name: each.name for each in backends}, **pairs}
