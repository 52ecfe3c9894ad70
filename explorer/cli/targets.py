"""From a TARGET on the command line to a run."""

import argparse
import inspect
import traceback
from pathlib import Path
from typing import Any

from explorer.api.exploring import explore
from explorer.api.run import Run, load
from explorer.backends import registry
from explorer.cli import user_code
from explorer.errors import MissingFile, WrongType, WrongValue, unknown
from explorer.pipeline import builders
from explorer.record.files import real_path


def files_of(target: str) -> list[Path]:
    """The file that a target names, found without running any of it."""
    if target.endswith((".etrun", ".pt2", ".py")):
        return [real_path(target)]
    where = target.rpartition(":")[0]
    return [real_path(where)] if where.endswith(".py") else user_code.module_files(where)


def run_of(target: str, flags: argparse.Namespace) -> Run:
    if target.endswith(".etrun"):
        return load(target)
    arguments = _arguments(flags)
    with user_code.output_on_stderr():
        if target.endswith(".pt2"):
            return explore(target, **arguments)
        where, name = _place_and_function(target)
        with user_code.as_under_python(where):
            model, args, shapes = _build(target, where, name)
            return explore(model, args, dynamic_shapes=shapes, **arguments)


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
        "until": flags.until,
        "fixes": flags.fix,
        "skip_passes": flags.skip_pass,
    }


def _place_and_function(target: str) -> tuple[str, str]:
    where, name = (target, "build") if target.endswith(".py") else target.rpartition(":")[::2]
    if not where or not name.isidentifier():
        raise WrongValue(
            f"TARGET must be model.py:build, pkg.mod:build, m.pt2 or r.etrun, not {target!r}"
        )
    if where.endswith(".py") and not real_path(where).is_file():
        raise MissingFile(f"there is no file at {where}")
    return where, name


def _build(target: str, where: str, name: str) -> tuple[Any, Any, Any]:
    try:
        with user_code.loaded_as_main(where) as module:
            function = getattr(module, name, None)
            made = function() if callable(function) else None
    except SystemExit as exit:
        raise WrongValue(f"{target} called sys.exit({exit.code!r}) and gave no model") from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            raise WrongValue(f"there is no module {where}") from None
        traceback.print_exc()
        raise WrongValue(f"{target} raised {type(error).__name__}: {error}") from None
    if not callable(function):
        functions = (key for key, value in vars(module).items() if inspect.isfunction(value))
        raise unknown(f"function in {where}:", name, (key for key in functions if key[0] != "_"))
    try:
        return builders.unpacked(made)
    except TypeError as error:
        raise WrongType(f"{target} returned something else: {error}") from None
