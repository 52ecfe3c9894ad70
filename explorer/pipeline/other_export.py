"""When a module fails early, tries the other ways to export it, and says which gets through."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from explorer.capture.exporting import sharing_weights
from explorer.pipeline.workload import Workload
from explorer.recipe.recipe import Recipe
from explorer.record.graph import Suggestion
from explorer.record.run import Failure, Record

_WITHOUT_CACHE = Suggestion(
    'Set `model.config.use_cache = False`. To keep a cache, `explore("hf:NAME")` sets up '
    "transformers' static one."
)


def explained(
    record: Record, workload: Workload, recipe: Recipe, run: Callable[[Workload, Recipe], Record]
) -> Failure | None:
    """The failure with what was learnt, if anything was. `run` goes as far as `decompose`."""
    failure = record.failure
    if workload.module is None or not failure or failure.stage not in ("export", "decompose"):
        return None
    if failure.suggestion or failure.cause:
        return None
    for other, its_recipe, lead, advice in _other_ways(workload, recipe):
        if run(other, its_recipe).stage("decompose").status == "ok":
            message = f"{lead}\n{failure.message}"
            return dataclasses.replace(
                failure, message=message, suggestion=advice, cause="other_export"
            )
    return None


def _other_ways(
    workload: Workload, recipe: Recipe
) -> Iterator[tuple[Workload, Recipe, str, Suggestion]]:
    if without := _without_cache(workload):
        lead = "It fails only with `use_cache` on: tried with that off, it exports and decomposes."
        yield without, recipe, lead, _WITHOUT_CACHE
    was, other = bool(recipe.strict), not recipe.strict
    lead = f"It fails only with strict={was}: tried with strict={other}, it exports and decomposes."
    advice = Suggestion(f"Pass `strict={other}`, to `explore` or to `torch.export.export`.")
    yield _unexported(workload), dataclasses.replace(recipe, strict=other), lead, advice


def _unexported(workload: Workload) -> Workload:
    twin = copy.copy(workload)
    twin.programs, twin.calibration = {}, {}
    return twin


def _without_cache(workload: Workload) -> Workload | None:
    assert workload.module is not None
    args, kwargs = workload.examples["forward"]
    if not (kwargs.get("use_cache") or _caching_configs(workload.module)):
        return None
    twin = _unexported(workload)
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
