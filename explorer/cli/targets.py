"""From a TARGET on the command line to a run."""

import argparse
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from explorer.api.exploring import FOR_A_PTE, explore
from explorer.api.run import Run, load
from explorer.backends import registry
from explorer.cli import user_code
from explorer.errors import MissingFile, WrongType, WrongValue, unknown
from explorer.pipeline.preparing import is_pte
from explorer.sources import forms
from explorer.util.files import real_path

_OF_A_MODEL = ("calibration", "check_inputs", "calls", "reference", "metric")
# The flags that say how to measure and judge, each with its argument's name.
SETTINGS = {
    name: name
    for name in (
        "timeout", "threads", "tolerance", "benchmark_seconds", "contenders", "profile",
        "generated_inputs", "min_metric", "search_seconds",
    )
} | {"min_sqnr": "min_sqnr_db"}  # fmt: skip
_Result = TypeVar("_Result")


def files_of(target: str) -> list[Path]:
    """The file that a target names, found without running any of it."""
    if _is_hub_name(target):
        return []
    if is_pte(target):
        return [real_path(target), *map(real_path, real_path(target).parent.glob("*.ptd"))]
    if target.endswith((".etrun", ".pt2", ".py")):
        return [real_path(target)]
    where = target.rpartition(":")[0]
    return [real_path(where)] if where.endswith(".py") else user_code.module_files(where)


def _is_hub_name(target: str) -> bool:
    """`hf:build` was a target before names were, and still is where `hf.py` is at hand."""
    is_function = target.partition(":")[2].isidentifier() and Path("hf.py").is_file()
    return forms.is_name(target) and not is_function


def run_of(target: str, flags: argparse.Namespace, **more: Any) -> Run:
    """`more` are further arguments of `explore`."""
    if target.endswith(".etrun"):
        return load(target)
    if is_pte(target):
        return _opened(target, flags, more)
    return called_on(explore, target, flags, until=flags.until, **more)


def _opened(target: str, flags: argparse.Namespace, more: dict[str, Any]) -> Run:
    """A model that it is compared with may need flags that mean nothing for it."""
    with user_code.output_on_stderr():
        arguments = _arguments(flags) | _from_functions(flags, None, ("inputs", *_OF_A_MODEL))
        arguments["args"] = arguments.pop("inputs", arguments.get("args"))
        if flags.command == "compare":
            arguments = {name: value for name, value in arguments.items() if name in FOR_A_PTE}
        return explore(target, until=flags.until, data=flags.data, **arguments, **more)


def called_on(
    function: Callable[..., _Result], target: str, flags: argparse.Namespace, **more: Any
) -> _Result:
    """Call `explore`, or a function with its arguments, on the model that a target gives."""
    if is_pte(target):
        raise WrongValue(f"{flags.command} lowers the model, which a .pte does not hold")
    if flags.command != "compare" and (flags.inputs or flags.data):
        raise WrongValue("--inputs and --data are for a .pte")
    arguments = _arguments(flags) | more
    with user_code.output_on_stderr():
        if target.endswith(".pt2") or _is_hub_name(target):
            return function(target, **arguments, **_from_functions(flags, None, _OF_A_MODEL))
        where, name = _place_and_function(target)
        with user_code.as_under_python(where):
            model, args, shapes = _unpacked(target, _called(target, where, name))
            arguments |= _from_functions(flags, where, _OF_A_MODEL)
            return function(model, args, dynamic_shapes=shapes, **arguments)


def watch_settings(flags: argparse.Namespace) -> dict[str, Any]:
    return _settings(flags) | _from_functions(flags, None, ("metric",))


def _settings(flags: argparse.Namespace) -> dict[str, Any]:
    given = ((name, getattr(flags, flag, None)) for flag, name in SETTINGS.items())
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in given
        if value is not None
    }


def _from_functions(
    flags: argparse.Namespace, beside: str | None, names: tuple[str, ...]
) -> dict[str, Any]:
    """The arguments that a function of the user's gives. A bare name is one `beside` the model."""
    found: dict[str, Any] = {}
    for argument in names:
        if not (target := getattr(flags, argument)):
            continue
        if argument == "reference" and target.endswith(".pt2"):
            found[argument] = target
            continue
        if argument == "metric" and target.isidentifier():
            found[argument] = _metric(target, beside)
            continue
        target = f"{beside}:{target}" if beside and target.isidentifier() else target
        where, name = _place_and_function(target)
        with user_code.as_under_python(where):
            found[argument] = made = _called(target, where, name, calls=argument != "metric")
        if argument == "reference" and isinstance(made, tuple):
            found[argument], example, _ = _unpacked(target, made)
            if "inputs" in names:
                found["args"] = example
    return found


def _metric(name: str, beside: str | None) -> Any:
    """The function of that name `beside` the model; or else the name, for a metric of ours."""
    if beside is None:
        return name
    with user_code.as_under_python(beside):
        return _called(f"{beside}:{name}", beside, name, calls=False, otherwise=name)


def _arguments(flags: argparse.Namespace) -> dict[str, Any]:
    names = (flags.backend or "xnnpack").replace(",", "+").split("+")
    for name in names:
        registry.named(name)
    options: dict[str, Any] = dict(flags.option)
    if len(names) > 1:
        options = {}
        for name, value in flags.option:
            owner, _, option = name.partition(".")
            options.setdefault(owner, {})[option] = value
    return {
        "backend": names if len(names) > 1 else names[0],
        "options": options,
        "fixes": flags.fix,
        "skip_passes": flags.skip_pass,
        "quantize": flags.quantize,
        "constant_methods": dict(flags.constant_method) or None,
        **{name: getattr(flags, name) for name in ("strict", "title", "length", "layers")},
        **_settings(flags),
    }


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


def _called(
    target: str, where: str, name: str, *, calls: bool = True, otherwise: Any = None
) -> Any:
    """What the function returns; or without `calls`, the function; or with none, `otherwise`."""
    try:
        with user_code.loaded_as_main(where) as module:
            function = getattr(module, name, None)
            made = function() if calls and callable(function) else function
    except SystemExit as exit:
        raise WrongValue(f"{target} called sys.exit({exit.code!r}) and gave no model") from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            raise WrongValue(f"there is no module {where}") from None
        traceback.print_exc()
        raise WrongValue(f"{target} raised {type(error).__name__}: {error}") from None
    if not callable(function):
        if otherwise is not None:
            return otherwise
        functions = (key for key, value in vars(module).items() if inspect.isfunction(value))
        raise unknown(f"function in {where}:", name, (key for key in functions if key[0] != "_"))
    return made


def _unpacked(target: str, made: Any) -> tuple[Any, Any, Any]:
    try:
        return forms.unpacked(made)
    except TypeError as error:
        raise WrongType(f"{target} returned something else: {error}") from None
