"""Turns `explore`'s arguments into an experiment and a recipe.

What can be checked before ExecuTorch's slow import is checked first.
"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.arguments import Arguments
from explorer.backends import registry
from explorer.capture.log_capture import silenced
from explorer.devices import machine
from explorer.errors import WrongValue
from explorer.recipe.model_code import IMPORT_PATH, ModelCode, path_code
from explorer.sources import forms, hub
from explorer.util.files import check_writable, real_path

if TYPE_CHECKING:
    from explorer.pipeline.experiment import Experiment
    from explorer.recipe.recipe import Recipe
    from explorer.sources.workload import Workload


def is_pte(model: Any) -> bool:
    """Whether a model is given as the path of a `.pte`."""
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".pte"


def model_files(model: Any) -> list[Path]:
    """The file that a model is read from, or that its class is written in."""
    if forms.is_name(model := forms.model_in(model)):
        return []
    if isinstance(model, str | os.PathLike):
        return [real_path(model)]
    file = getattr(sys.modules.get(type(model).__module__), "__file__", None)
    return [real_path(file)] if file else []


def prepare(arguments: Arguments) -> tuple["Experiment", "Recipe"]:
    """The experiment that holds the model and its settings, and the recipe to lower it with."""
    model, backend, pte = arguments.model, arguments.backend, arguments.pte
    for name in backend if isinstance(backend, list | tuple) else [backend]:
        if isinstance(name, str):
            registry.named(name)
    _refuse_those_for_another_form(arguments)
    target = None if pte is None else check_writable(pte, "pte", model_files(model)).absolute()
    machine.warn_about_pair()
    with silenced():
        from explorer.fx.model_state import generators_restored
        from explorer.pipeline.experiment import Experiment
        from explorer.recipe.from_arguments import recipe_from

        recipe = recipe_from(arguments)
        with generators_restored():
            workload = _workload(arguments)
    if workload.module is None and arguments.strict is not None:
        raise WrongValue("strict has no effect on a model that is already exported")
    if both := [name for name in arguments.constant_methods or () if name in workload.inputs]:
        raise WrongValue(f"constant_methods has {both[0]!r}, which is a method of the model")
    workload.step_as_a_runner(recipe.constant_methods)
    workload.title = arguments.title or workload.title
    return Experiment(workload, arguments.settings, target), recipe


def _workload(arguments: Arguments) -> "Workload":
    from explorer.sources.workload import Workload

    target = arguments.model
    if not isinstance(target, forms.Target):
        target = forms.Target(target, ModelCode(""))
    model, given = target.model, target.code
    more = (arguments.check_inputs, arguments.calibration, arguments.reference, arguments.calls)
    if forms.is_name(model):
        request = hub.Request(
            arguments.length, arguments.layers, arguments.context, arguments.text, target.home
        )
        workload = Workload.of_pretrained(hub.load(model, request), *more)
    else:
        inputs = (arguments.args, arguments.kwargs, arguments.dynamic_shapes)
        workload = Workload(model, *inputs, *more, arguments.methods)
        workload.code = given if given.lines else None
        if isinstance(model, str | os.PathLike) and arguments.args is arguments.kwargs is None:
            workload.code = _code_of_pt2(Path(model).expanduser(), target.home)
    if workload.code:
        workload.code = workload.code.calibrated_as(given)
    return workload


def _code_of_pt2(path: Path, home: Path | None) -> ModelCode:
    line = f"program = torch.export.load({path_code(path, home)})"
    return ModelCode(path.name, (line,), imports=("import torch", IMPORT_PATH))


def _refuse_those_for_another_form(arguments: Arguments) -> None:
    """Raise for an argument that suits only a model which is given in some other way."""
    if arguments.data:
        raise WrongValue("data is for a model that is given as a .pte")
    if forms.is_name(model := forms.model_in(arguments.model)):
        for name in ("args", "kwargs", "dynamic_shapes", "methods"):
            if getattr(arguments, name) is not None:
                raise WrongValue(
                    f"{model} gets its own inputs. To give {name}, load the model yourself and "
                    "pass it."
                )
    elif arguments.length or arguments.layers:
        raise WrongValue("length and layers are for a model that is given as hf:NAME")
    elif arguments.context or arguments.text is not None:
        raise WrongValue("context and text are for a language model that is given as hf:NAME")
