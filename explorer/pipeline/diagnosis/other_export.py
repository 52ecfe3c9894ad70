"""When a module fails early, tries other ways to export it, and says which gets through."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from explorer.capture.exporting import sharing_weights
from explorer.pipeline.diagnosis import dynamic_axes, families, in_eager
from explorer.pipeline.workload import Workload
from explorer.recipe.recipe import Recipe
from explorer.record.graph import Suggestion
from explorer.record.run import Failure, Record

_WITHOUT_CACHE = Suggestion(
    'Set `model.config.use_cache = False`. To keep a cache, `explore("hf:NAME")` sets up '
    "transformers' static one."
)
# For the other families, no other way to export is a cure.
_WORTH_ANOTHER_WAY = (None, "not_flattened", "untraceable")
# Lowers a workload as far as a stage.
Lower = Callable[[Workload, Recipe, str], Record]


def explained(record: Record, workload: Workload, recipe: Recipe, run: Lower) -> Failure | None:
    """The failure with what was learnt, if anything was."""
    failure = record.failure
    if workload.module is None or not failure or failure.stage not in ("export", "decompose"):
        return None
    if failure.suggestion or failure.cause:
        return None
    in_family = families.explained(failure)
    cause = in_family.cause
    if failure.stage == "export":
        found = dynamic_axes.explained(failure, workload, lambda each: run(each, recipe, "export"))
        if found := found or (None if cause else in_eager.own_error(failure, workload)):
            return found
    if cause == "not_flattened":
        failure = in_eager.at_the_models_edge(record, failure, workload)
    if cause in _WORTH_ANOTHER_WAY:
        for other, its_recipe, lead, advice in _other_ways(workload, recipe):
            if run(other, its_recipe, "decompose").stage("decompose").status == "ok":
                known = f" {in_family.explanation}" if cause else ""
                found = failure.restated(lead + known, "other_export", advice, in_family.named_ops)
                return found.led_by_explanation()
    return failure


def _other_ways(
    workload: Workload, recipe: Recipe
) -> Iterator[tuple[Workload, Recipe, str, Suggestion]]:
    if without := _without_cache(workload):
        lead = "It fails only with `use_cache` on: tried with that off, it exports and decomposes."
        yield without, recipe, lead, _WITHOUT_CACHE
    was, other = bool(recipe.strict), not recipe.strict
    lead = f"It fails only with strict={was}: tried with strict={other}, it exports and decomposes."
    advice = Suggestion(f"Pass `strict={other}`, to `explore` or to `torch.export.export`.")
    yield workload.variant(), dataclasses.replace(recipe, strict=other), lead, advice


def _without_cache(workload: Workload) -> Workload | None:
    assert workload.module is not None
    args, kwargs = workload.examples["forward"]
    if not (kwargs.get("use_cache") or _caching_configs(workload.module)):
        return None
    twin = workload.variant()
    twin.module = sharing_weights(workload.module)
    if twin.module is workload.module:
        return None
    for config in _caching_configs(twin.module):
        config.use_cache = False
    if "use_cache" in kwargs:
        twin.examples = {"forward": (args, kwargs | {"use_cache": False})}
    return twin


def _caching_configs(model: Any) -> list[Any]:
    configs = (getattr(module, "config", None) for module in model.modules())
    return [each for each in configs if getattr(each, "use_cache", None) is True]
