"""`option:NAME=VALUE`: sets a backend's option. The value is JSON or a bare word."""

import dataclasses
from collections.abc import Iterator

from explorer.backends import registry
from explorer.errors import unknown
from explorer.recipe.fixes.fix import Fix, name_and_value
from explorer.recipe.quantizing import retargeted
from explorer.recipe.recipe import BackendChoice, Recipe
from explorer.record.run import Record


class SetOption(Fix):
    """Sets an option on the first backend that has it and was given by name."""

    name, example = "option", "force_fp16=true"
    changes = ("backend options",)

    @property
    def exact(self) -> bool:
        """True only for an option that its backend lists in `exact_options`."""
        return any(self._option in each.exact_options for each in registry.installed().values())

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """The options that a backend advised. A user's own partitioner takes no options."""
        suggestions = [refusal.suggestion for refusal in record.refusals]
        suggestions += [record.failure.suggestion] if record.failure else []
        suggestions += [fault.suggestion for fault in record.delegate_faults]
        suggestions += [each.shortage.suggestion for each in record.estimates if each.shortage]
        suggestions += [record.replay.in_float32] if record.replay else []
        for spelling in dict.fromkeys(each.fix for each in suggestions if each and each.fix):
            name, _, argument = spelling.partition(":")
            fix = cls(argument)
            if name == cls.name and fix._option in _owners(recipe) and fix.apply(recipe) != recipe:
                yield fix

    @property
    def _option(self) -> str:
        return name_and_value(self.argument)[0]

    def apply(self, recipe: Recipe) -> Recipe:
        owners = _owners(recipe)
        if self._option not in owners:
            raise unknown("option in a fix:", self._option, sorted(owners))
        owner = owners[self._option]
        options = owner.backend.checked(owner.options | dict([name_and_value(self.argument)]))
        changed = dataclasses.replace(owner, options=options)
        choices = tuple(changed if choice is owner else choice for choice in recipe.choices)
        scheme = retargeted(recipe.quantizing, choices)
        return dataclasses.replace(recipe, choices=choices, quantizing=scheme)


def _owners(recipe: Recipe) -> dict[str, BackendChoice]:
    """For each option's name, the first backend given by name that has it."""
    named = [choice for choice in recipe.choices if not choice.given]
    return {option.name: choice for choice in named[::-1] for option in choice.backend.options()}
