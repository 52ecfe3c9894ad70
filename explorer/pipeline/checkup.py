"""Checks the installed torch and ExecuTorch for `doctor`. Importing this module imports both."""

import ast
from collections.abc import Iterator
from pathlib import Path

import torch

from explorer.backends import registry
from explorer.backends.base import Ability
from explorer.capture import targets
from explorer.devices.host.pte_runner import runtime_backends
from explorer.fx.model_state import generators_restored
from explorer.lower import lowering
from explorer.lower import shortcuts as lowering_shortcuts
from explorer.recipe.from_arguments import make_recipe

_PACKAGE = Path(__file__).parents[1]
_UPSTREAM = ("torch.", "torchao.", "executorch.")


def backends() -> dict[str, Ability]:
    """What each installed backend can do on this machine."""
    in_runtime = runtime_backends()
    found = {name: backend.ability(in_runtime) for name, backend in registry.installed().items()}
    return found | {name: Ability(False, why) for name, why in registry.broken().items()}


def hook_targets() -> list[targets.Target]:
    """Every upstream function that capture or an installed backend hooks."""
    usable = (each for each in registry.installed().values() if not each.lacks_packages())
    theirs = (each for backend in usable for each in backend.hook_targets)
    return list(dict.fromkeys((*targets.ALL, *theirs)))


def hooks() -> Ability:
    """Whether every hooked function is as its hook assumes."""
    listed = hook_targets()
    if problems := [problem for target in listed if (problem := target.problem())]:
        return Ability(False, f"runs will have gaps: {'; '.join(problems)}")
    return Ability(True, f"all {len(listed)} upstream functions are as the explorer expects")


def imports() -> Ability:
    """Whether every private name that the explorer imports from upstream exists."""
    names = sorted({name for file in _PACKAGE.rglob("*.py") for name in private_imports(file)})
    if gone := [name for name in names if not _exists(name)]:
        return Ability(False, f"runs will have gaps: this version has no {', '.join(gone)}")
    return Ability(True, f"all {len(names)} private upstream names that the explorer imports exist")


def private_imports(file: Path) -> Iterator[str]:
    """The dotted name of each private thing that a source file imports from upstream."""
    statements = ast.walk(ast.parse(file.read_bytes()))
    for statement in (each for each in statements if isinstance(each, ast.ImportFrom)):
        names = (f"{statement.module}.{alias.name}" for alias in statement.names)
        yield from (name for name in names if name.startswith(_UPSTREAM) and "._" in name)


def _exists(name: str) -> bool:
    module, _, attribute = name.rpartition(".")
    try:
        # With a `fromlist`, a submodule is imported as `from` would import it.
        return hasattr(__import__(module, fromlist=[attribute]), attribute)
    except ImportError:
        return False


def shortcuts() -> Ability:
    """Whether the shortcuts fit upstream, and leave a small model's `.pte` as it is.

    They are tried on any version, to show whether a new one could have them.
    """
    every = lowering_shortcuts.for_backends(registry.installed().values())
    if problems := [f"{each.name}: {why}" for each in every if (why := each.problem())]:
        return Ability(False, f"lowerings will be slower, without {'; '.join(problems)}")
    plain = _small_program()
    try:
        with lowering_shortcuts.taking(every):
            fault = "" if _small_program() == plain else "change the .pte of"
    except Exception as error:
        fault = f"raise {type(error).__name__} on"
    if not lowering_shortcuts.versions_are_known():
        would = f"would {fault}" if fault else "would not change"
        return Ability(not fault, f"none is taken on these versions; they {would} a small model")
    if fault:
        return Ability(False, f"they {fault} a small model: pass `shortcuts=False`")
    return Ability(True, f"all {len(every)} fit, and leave a small model's .pte the same")


def _small_program() -> bytes:
    with generators_restored():
        torch.manual_seed(0)
        layers = (torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.Softplus())
        model = torch.nn.Sequential(*layers).eval()
    programs = {"forward": torch.export.export(model, (torch.ones(1, 1, 2, 2),))}
    recipe = make_recipe("xnnpack")
    manager = lowering.lower(recipe, programs, lowering.entry_arguments(recipe, list(programs)))
    return bytes(lowering.emit(recipe, manager).buffer)
