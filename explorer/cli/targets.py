"""From a TARGET on the command line to a run."""

import argparse
import contextlib
import importlib
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from explorer.api.exploring import explore
from explorer.api.run import Run, load
from explorer.backends import registry
from explorer.errors import MissingFile, WrongType, WrongValue, unknown
from explorer.pipeline import builders


def run_of(target: str, flags: argparse.Namespace) -> Run:
    if target.endswith(".etrun"):
        return load(target)
    arguments = _arguments(flags)
    if target.endswith(".pt2"):
        return explore(target, **arguments)
    # Standard output is for the verdict, which a program may be reading.
    with contextlib.redirect_stdout(sys.stderr):
        model, args, shapes = _build(target)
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
    }


def _build(target: str) -> tuple[Any, Any, Any]:
    where, colon, name = target.rpartition(":")
    if not colon and target.endswith(".py"):
        where, name = target, "build"
    if not where or not name.isidentifier():
        raise WrongValue(
            f"TARGET must be model.py:build, pkg.mod:build, m.pt2 or r.etrun, not {target!r}"
        )
    if where.endswith(".py") and not Path(where).is_file():
        raise MissingFile(f"there is no file at {where}")
    sys.path.insert(0, str(Path(where).resolve().parent) if where.endswith(".py") else os.getcwd())
    try:
        # Run by path, its classes are sent to the timing process whole, and it is not run again.
        names = (
            runpy.run_path(os.path.abspath(where))
            if where.endswith(".py")
            else vars(importlib.import_module(where))
        )
        made = names[name]() if callable(names.get(name)) else None
    except SystemExit as exit:
        raise WrongValue(f"{target} called sys.exit({exit.code!r}) and gave no model") from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            raise WrongValue(f"there is no module {where}") from None
        traceback.print_exc()
        raise WrongValue(f"{target} raised {type(error).__name__}: {error}") from None
    if not callable(names.get(name)):
        functions = [
            key
            for key, value in names.items()
            if type(value).__name__ == "function" and key[0] != "_"
        ]
        raise unknown(f"function in {where}:", name, functions)
    try:
        return builders.unpacked(made)
    except TypeError as error:
        raise WrongType(f"{target} returned something else: {error}") from None
