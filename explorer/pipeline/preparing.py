"""From `explore`'s arguments to an experiment and a recipe.

What can be checked before ExecuTorch's slow import is checked first.
"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.arguments import Settings
from explorer.backends import registry
from explorer.capture.log_capture import silenced
from explorer.devices import machine
from explorer.errors import WrongType, WrongValue, matching
from explorer.record.run import ALL_STAGES, STAGES
from explorer.sources import forms
from explorer.util.files import StrPath, check_writable, real_path

if TYPE_CHECKING:
    from explorer.pipeline.experiment import Experiment
    from explorer.recipe.recipe import Recipe


def checked_stage(until: str | None) -> str:
    return STAGES[-1] if until is None else matching("stage for until:", until, ALL_STAGES)


def is_pte(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".pte"


def model_files(model: Any) -> list[Path]:
    """The file that a model is read from, or that its class is written in."""
    if forms.is_name(model):
        return []
    if isinstance(model, str | os.PathLike):
        return [real_path(model)]
    file = getattr(sys.modules.get(type(model).__module__), "__file__", None)
    return [real_path(file)] if file else []


def checked_settings(contenders: Any = (), **settings: Any) -> Settings:
    listed = (contenders,) if isinstance(contenders, str) else tuple(contenders)
    return Settings(contenders=listed, **settings)


def prepare(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    backend: Any = "xnnpack",
    options: Any = None,
    dynamic_shapes: Any = None,
    check_inputs: Any = (),
    fixes: Any = (),
    pte: StrPath | None = None,
    compile_config: Any = None,
    transform_passes: Any = None,
    backend_config: Any = None,
    skip_passes: Any = (),
    quantize: Any = None,
    calibration: Any = (),
    reference: Any = None,
    calls: Any = (),
    strict: Any = None,
    constant_methods: Any = None,
    title: Any = None,
    length: Any = None,
    layers: Any = None,
    data: Any = (),
    **settings: Any,
) -> tuple["Experiment", "Recipe"]:
    if data:
        raise WrongValue("data is for a model that is given as a .pte")
    for name in backend if isinstance(backend, list | tuple) else [backend]:
        if isinstance(name, str):
            registry.named(name)
    if not isinstance(title, str | None):
        raise WrongType(f"title must be a string, not {title!r}")
    _check_for_a_name(
        model, {"args": args, "kwargs": kwargs, "dynamic_shapes": dynamic_shapes}, length, layers
    )
    measuring = checked_settings(**settings)
    target = None if pte is None else check_writable(pte, "pte", model_files(model)).absolute()
    machine.warn_about_pair()
    with silenced():
        from explorer.fx.model_state import generators_restored
        from explorer.pipeline.experiment import Experiment
        from explorer.recipe.from_arguments import make_recipe
        from explorer.sources.workload import Workload

        recipe = make_recipe(
            backend,
            options,
            fixes,
            compile_config=compile_config,
            transform_passes=transform_passes,
            backend_config=backend_config,
            skip_passes=skip_passes,
            quantize=quantize,
            strict=strict,
            constant_methods=constant_methods,
        )
        more = (check_inputs, calibration, reference, calls)
        with generators_restored():
            if forms.is_name(model):
                workload = Workload.of_pretrained(forms.load(model, length, layers), *more)
            else:
                workload = Workload(model, args, kwargs, dynamic_shapes, *more)
    if workload.module is None and strict is not None:
        raise WrongValue("strict has no effect on a model that is already exported")
    if both := [name for name in constant_methods or () if name in workload.inputs]:
        raise WrongValue(f"constant_methods has {both[0]!r}, which is a method of the model")
    workload.title = title or workload.title
    return Experiment(workload, measuring, target), recipe


def _check_for_a_name(model: Any, inputs: dict[str, Any], length: Any, layers: Any) -> None:
    if not forms.is_name(model):
        if length is not None or layers is not None:
            raise WrongValue("length and layers are for a model that is given as hf:NAME")
    elif given := [name for name, value in inputs.items() if value is not None]:
        raise WrongValue(
            f"{model} gets its own inputs. To give {given[0]}, load the model yourself and pass it."
        )
