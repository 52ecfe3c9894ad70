"""Turns a TARGET and the given flags into a call of `explore`, `optimize` or `reduce`."""

import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from explorer.api.exploring import explore
from explorer.api.run import Run, load
from explorer.arguments.declared import arguments_of
from explorer.backends import registry
from explorer.cli import user_code
from explorer.cli.flags import Given
from explorer.cli.target_code import Called, code_of
from explorer.errors import MissingFile, WrongType, WrongValue, unknown
from explorer.pipeline.preparing import is_pte
from explorer.sources import forms
from explorer.sources.seeds import call_seeded, seed_for
from explorer.util.files import real_path

# Any other target brings its own inputs and weights.
_ONLY_FOR_A_PTE = {"args", "data"}
_Result = TypeVar("_Result")


def is_saved_run(target: str) -> bool:
    """Whether a target names an `.etrun`."""
    return target.endswith(".etrun")


def files_of(target: str) -> list[Path]:
    """The files that a target names, found without running any of it."""
    if forms.is_name(target):
        return []
    if is_pte(target):
        return [real_path(target), *map(real_path, real_path(target).parent.glob("*.ptd"))]
    if target.endswith((".etrun", ".pt2", ".py")):
        return [real_path(target)]
    where = target.rpartition(":")[0]
    return [real_path(where)] if where.endswith(".py") else user_code.module_files(where)


def run_of(target: str, given: Given, script: Path | None = None) -> Run:
    """Open a saved run, or explore any other target. `script` is where its script will go."""
    if is_saved_run(target):
        return load(target)
    if not is_pte(target):
        return called_on(explore, target, given, script)
    with user_code.output_on_stderr():
        arguments, _ = with_functions_loaded(_with_backends(given), None, takes_example=True)
        return explore(target, **arguments)


def suited_to(target: str, given: Given) -> Given:
    """The arguments that apply to this target, where two targets share the flags."""
    for_a_pte = {each.name for each in arguments_of(".pte")}
    names = for_a_pte if is_pte(target) else given.keys() - _ONLY_FOR_A_PTE
    return {name: value for name, value in given.items() if name in names}


def called_on(
    function: Callable[..., _Result], target: str, given: Given, script: Path | None = None
) -> _Result:
    """Call `explore`, or a function with its arguments, on the model that a target gives."""
    if given.keys() & _ONLY_FOR_A_PTE:
        raise WrongValue("--args (or --inputs) and --data are for a .pte")
    given, home = _with_backends(given), script and script.parent
    with user_code.output_on_stderr():
        if target.endswith(".pt2") or forms.is_name(target):
            arguments, called = with_functions_loaded(given, None)
            return function(forms.Target(target, code_of(None, called, script), home), **arguments)
        where, name = _place_and_function(target)
        with user_code.as_under_python(where):
            built = _called(target, where, name, role="model")
            model, args, shapes = _unpacked(target, built.value)
            arguments, called = with_functions_loaded(given, where)
            # The function may give a name, a file or a program, of which it is not the source.
            is_built = hasattr(model, "forward")
            code = code_of(built if is_built else None, called, script)
            args = None if "methods" in arguments else args
            return function(
                forms.Target(model, code, home), args, dynamic_shapes=shapes, **arguments
            )


def with_functions_loaded(
    given: Given, beside: str | None, *, takes_example: bool = False
) -> tuple[dict[str, Any], dict[str, Called]]:
    """The arguments, with each name of a user's function replaced by what the function returns.

    The calls that were made are returned too, by argument.

    Args:
        beside: The file or module in which a bare name is looked up.
        takes_example: Whether the inputs that `reference` is built with are the default `args`.
    """
    found, called = dict(given), {}
    for each in arguments_of("explore"):
        if not (each.flag and each.flag.form == "function" and each.name in given):
            continue
        name, typed = each.name, given[each.name]
        if name == "reference" and typed.endswith(".pt2"):
            continue
        if name == "metric" and typed.isidentifier():
            found[name] = _metric(typed, beside)
            continue
        target = f"{beside}:{typed}" if beside and typed.isidentifier() else typed
        if not (":" in target or target.endswith(".py")):
            raise WrongValue(f"{each.flag_names[0]} must be other.py:name here, not {typed!r}")
        where, function = _place_and_function(target)
        with user_code.as_under_python(where):
            called[name] = _called(target, where, function, role=name)
        found[name] = called[name].value
        if name == "reference" and isinstance(found[name], tuple):
            found[name], example, _ = _unpacked(target, found[name])
            if takes_example:
                found.setdefault("args", example)
    return found, called


def _metric(name: str, beside: str | None) -> Any:
    """The function of that name `beside` the model; or else the name, for a built-in metric."""
    if beside is None:
        return name
    with user_code.as_under_python(beside):
        return _called(f"{beside}:{name}", beside, name, role="metric", otherwise=name).value


def _with_backends(given: Given) -> Given:
    """The arguments with `a+b` as a list of backends, and their options sorted by backend."""
    names = given["backend"].split("+") if "backend" in given else []
    for name in names:
        registry.named(name)
    if len(names) < 2:
        return given
    options: dict[str, Any] = {}
    for name, value in given.get("options", {}).items():
        owner, _, option = name.partition(".")
        options.setdefault(owner, {})[option] = value
    return given | {"backend": names, "options": options}


def _place_and_function(target: str) -> tuple[str, str]:
    where, name = (target, "build") if target.endswith(".py") else target.rpartition(":")[::2]
    if not where or not name.isidentifier():
        raise WrongValue(
            f"TARGET must be model.py:build, pkg.mod:build, m.pt2, m.pte, hf:NAME or r.etrun, "
            f"not {target!r}{forms.hint(target)}"
        )
    if where.endswith(".py") and not real_path(where).is_file():
        raise MissingFile(f"there is no file at {where}")
    return where, name


def _called(target: str, where: str, name: str, *, role: str, otherwise: Any = None) -> Called:
    """Load the function `name` from a file or module, and call it for the argument `role`.

    A metric is not called. Where the function does not exist, the value is `otherwise`.
    """
    try:
        # A file may build its model as it is imported.
        seed_for(role)
        with user_code.loaded_as_main(where) as module:
            function, is_random = getattr(module, name, None), False
            made = function
            if role != "metric" and callable(function):
                made, is_random = call_seeded(function, role)
    except SystemExit as exit:
        raise WrongValue(f"{target} called sys.exit({exit.code!r}) and gave no model") from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            raise WrongValue(f"there is no module {where}") from None
        traceback.print_exc()
        raise WrongValue(f"{target} raised {type(error).__name__}: {error}") from None
    if not callable(function):
        if otherwise is not None:
            return Called(where, name, otherwise)
        functions = (key for key, value in vars(module).items() if inspect.isfunction(value))
        raise unknown(f"function in {where}:", name, (key for key in functions if key[0] != "_"))
    return Called(where, name, made, is_random)


def _unpacked(target: str, made: Any) -> tuple[Any, Any, Any]:
    try:
        return forms.unpacked(made)
    except TypeError as error:
        raise WrongType(f"{target} returned something else: {error}") from None
