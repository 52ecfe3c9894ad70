"""`inductor:NAME=VALUE`: adds one setting to an AOTI backend's `inductor_options`."""

import dataclasses
from collections.abc import Iterator

from explorer.errors import WrongValue
from explorer.recipe.fixes.fix import Fix, name_and_value
from explorer.recipe.recipe import BackendChoice, Recipe
from explorer.record.run import Record

_OPTION = "inductor_options"
# These only decide what is computed ahead of time. Inductor has hundreds of other settings, of
# which some allow fast maths or narrower dtypes.
_EXACT_SETTINGS = ("freezing", "joint_graph_constant_folding")


class SetInductorOption(Fix):
    """Sets one Inductor setting on every AOTI backend that was given by name."""

    name, example = "inductor", "freezing=true"
    changes = ("backend options",)

    @property
    def exact(self) -> bool:
        return name_and_value(self.argument)[0] in _EXACT_SETTINGS

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """Freezing, for a model with weights; and any setting that the run's failure calls for.

        Freezing is offered only on the CPU, since its gain has been measured nowhere else.
        """
        has_weights = any(each.weights and each.device == "cpu" for each in record.codegen)
        owners = list(filter(_takes_options, recipe.choices))
        is_set = any("freezing" in (each.options.get(_OPTION) or {}) for each in owners)
        if has_weights and owners and not is_set:
            yield cls("freezing=true")
        advised = record.failure and record.failure.suggestion and record.failure.suggestion.fix
        if owners and advised and advised.startswith(f"{cls.name}:"):
            yield cls(advised.partition(":")[2])

    def apply(self, recipe: Recipe) -> Recipe:
        if not any(map(_takes_options, recipe.choices)):
            raise WrongValue(
                "the fix inductor needs the aoti, cuda or metal backend, given by name"
            )
        return dataclasses.replace(recipe, choices=tuple(map(self._changed, recipe.choices)))

    def _changed(self, choice: BackendChoice) -> BackendChoice:
        if not _takes_options(choice):
            return choice
        name, value = name_and_value(self.argument)
        settings = {**(choice.options.get(_OPTION) or {}), name: value}
        options = choice.options | choice.backend.checked({_OPTION: settings})
        return dataclasses.replace(choice, options=options)


def _takes_options(choice: BackendChoice) -> bool:
    return not choice.given and any(each.name == _OPTION for each in choice.backend.options())
