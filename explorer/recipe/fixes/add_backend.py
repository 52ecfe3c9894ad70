"""`add_backend:NAME`: offers the non-delegated ops to one more partitioner."""

import dataclasses
from collections.abc import Iterator

from explorer.backends import registry
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import BackendChoice, Recipe, ToBackend
from explorer.record.run import Record


class AddBackend(Fix):
    """Appends a backend's partitioner, with its default options, to the recipe."""

    name, example = "add_backend", "xnnpack"
    changes = ("partitioning",)

    @property
    def exact(self) -> bool:
        """True for a CPU fallback such as XNNPACK. Other backends may narrow dtypes."""
        return registry.named(self.argument).is_fallback

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        # The CPU beside an NPU is a microcontroller, which no fallback is made for.
        if not record.refusals or any(each.runs_alone or each.is_npu for each in recipe.backends):
            return
        used = {*recipe.names, *(partition.backend for partition in record.partitions)}
        for name, backend in registry.installed().items():
            if backend.is_fallback and name not in used:
                yield cls(name)

    def apply(self, recipe: Recipe) -> Recipe:
        backend = registry.named(self.argument)
        if backend.name in recipe.names:
            return recipe
        later_calls = recipe.later_calls
        # The new partitioner must come last, and `to_edge` takes no partitioner.
        if later_calls or recipe.entry == "to_edge":
            later_calls += (ToBackend((len(recipe.choices),)),)
        choices = (*recipe.choices, BackendChoice(backend))
        return dataclasses.replace(recipe, choices=choices, later_calls=later_calls)

    def add_labels(self, record: Record) -> None:
        registry.named(self.argument).add_label(record)
