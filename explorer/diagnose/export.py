"""Explains a failed export, by calling the model in eager and trying other ways to export it."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from explorer.capture import export_lines, source
from explorer.capture.exporting import sharing_weights
from explorer.diagnose import dynamic_axes, families
from explorer.diagnose.attempts import is_same_error
from explorer.diagnose.case import Case
from explorer.recipe.recipe import Recipe
from explorer.record.graph import Frame, Suggestion
from explorer.record.run import Failure, Record
from explorer.sources.eager import EagerModel
from explorer.sources.workload import Workload

_RUN_IN_EAGER_FIRST = Suggestion(
    "Make the model run on the example first: check its shapes and dtypes."
)
_WITHOUT_CACHE = Suggestion(
    'Set `model.config.use_cache = False`. To keep a cache, `explore("hf:NAME")` sets up '
    "transformers' static one. Tried with it off: the model exports.",
    tried=True,
)
# Another way to export cannot help with the other families of errors.
_WORTH_ANOTHER_WAY = (None, "not_flattened", "untraceable")


def explained(case: Case) -> Failure | None:
    """The run's failure, with what other exports of the module showed. None if none was tried."""
    record, workload, failure = case.record, case.workload, case.record.failure
    recipe = dataclasses.replace(case.recipe, quantizing=None)

    def run(change: str, other: Workload, its_recipe: Recipe, until: str) -> Record:
        assert failure is not None
        case.stages.progress(record, f"trying {change}")
        attempt = case.lower(other, its_recipe, until, case.settings)
        if left := attempt.failure:
            is_alike = is_same_error(failure, left)
            record.tried_fixes[change] = "fails alike" if is_alike else "fails otherwise"
        elif attempt.stage(until).status == "ok":
            record.tried_fixes[change] = "cures"
        return attempt

    # A failure after export may come from quantisation, which these attempts leave out.
    if case.recipe.quantizing and record.stage("export").status == "ok":
        return None
    if workload.module is None or not failure or failure.stage not in ("export", "decompose"):
        return None
    if failure.suggestion or failure.cause:
        return None
    if failure.stage == "export":
        workload = workload.alone(workload.last_exported)
    in_family = families.explained(failure)
    cause = in_family.cause
    if failure.stage == "export":
        export = functools.partial(run, its_recipe=recipe, until="export")
        found = dynamic_axes.explained(failure, workload, export)
        if found := found or (None if cause else _own_error(failure, workload)):
            return found
    if cause == "not_flattened" and failure.stage == "export":
        failure = _at_model_boundary(record, failure, workload)
    if cause in _WORTH_ANOTHER_WAY:
        for change, other, its_recipe, lead, advice in _other_ways(workload, recipe):
            if run(change, other, its_recipe, "decompose").stage("decompose").status == "ok":
                known = f" {in_family.explanation}" if cause else ""
                return failure.restated(lead + known, "other_export", advice, in_family.named_ops)
    return failure


def _other_ways(
    workload: Workload, recipe: Recipe
) -> Iterator[tuple[str, Workload, Recipe, str, Suggestion]]:
    """Each other way to export by name, with the explanation and the advice to give if it works."""
    if without := _without_cache(workload):
        lead = "The model fails only with `use_cache` on: with that off, it exports and decomposes."
        yield "use_cache=False", without, recipe, lead, _WITHOUT_CACHE
    was, other = bool(recipe.strict), not recipe.strict
    lead = f"The model fails only with strict={was}: with strict={other} it exports and decomposes."
    change = f"strict={other}"
    advice = Suggestion(f"Pass `{change}`, to `explore` or to `torch.export.export`.", tried=True)
    yield change, workload.variant(), dataclasses.replace(recipe, strict=other), lead, advice


def _without_cache(workload: Workload) -> Workload | None:
    assert workload.module is not None
    asked = (kwargs.get("use_cache") for _, kwargs in workload.examples.values())
    if not (any(asked) or _caching_configs(workload.module)):
        return None
    variant = workload.variant(module=sharing_weights(workload.module), stand_in=None)
    if variant.module is workload.module or variant.module is None:
        return None
    for config in _caching_configs(variant.module):
        config.use_cache = False
    variant.examples = {
        method: (args, kwargs | {"use_cache": False} if "use_cache" in kwargs else kwargs)
        for method, (args, kwargs) in workload.examples.items()
    }
    return variant


def _caching_configs(model: Any) -> list[Any]:
    configs = (getattr(module, "config", None) for module in model.modules())
    return [each for each in configs if getattr(each, "use_cache", None) is True]


def _own_error(failure: Failure, workload: Workload) -> Failure | None:
    """The failure blamed on the model itself, if it does not run on its example in eager."""
    if (said := workload.error_on_example()) is None:
        return None
    return failure.restated(
        f"The model fails on the example in eager mode too: {said}",
        "fails_in_eager",
        _RUN_IN_EAGER_FIRST,
    )


def _at_model_boundary(record: Record, failure: Failure, workload: Workload) -> Failure:
    """Place a failure to flatten: an output's at its `return`, and an input's at `forward`."""
    assert workload.module is not None
    if " in output" in failure.message:
        return export_lines.at_frame(record, failure, _returning_line(workload))
    code = getattr(inspect.unwrap(workload.module.forward), "__code__", None)
    if code is None or source.in_library(code.co_filename):
        return failure
    frame = Frame(code.co_filename, code.co_firstlineno, code.co_name)
    return export_lines.at_frame(record, failure, frame)


def _returning_line(workload: Workload) -> Frame | None:
    """The innermost line that returns the object which ends up as the model's output."""
    if sys.getprofile() is not None:  # A profiler owns the slot, and cannot be put back.
        return None
    latest: list[tuple[Any, Frame]] = []

    def returned(frame: FrameType, event: str, value: Any) -> None:
        file = frame.f_code.co_filename
        is_models = not source.in_library(file) and not file.startswith(source.PACKAGE_FOLDER)
        if event == "return" and is_models and not (latest and latest[0][0] is value):
            latest[:] = [(value, Frame(file, frame.f_lineno, frame.f_code.co_name))]

    sys.setprofile(returned)
    try:
        EagerModel(workload.module, {}).outputs("forward", workload.examples["forward"])
    finally:
        sys.setprofile(None)
    return latest[0][1] if latest else None
