"""Writes the lines by which a script gets a model from the user's own functions."""

import importlib
import keyword
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explorer.recipe.model_code import IMPORT_PATH, ModelCode, path_code, quoted
from explorer.sources.seeds import SEEDS
from explorer.util.files import real_path

# A function of one of these names would hide one of the script's own.
_TAKEN = ("args", "lower", "methods", "model", "path", "program", "programs", "shapes", "torch")


@dataclass(frozen=True)
class Called:
    """One of the user's functions, in its file or module, and what it returned.

    Attributes:
        is_random: Whether it drew from torch's generator.
    """

    where: str
    name: str
    value: Any
    is_random: bool = False


def code_of(built: Called | None, further: Mapping[str, Called], script: Path | None) -> ModelCode:
    """The code for a target that a function `built`; with None, only for its calibration.

    Args:
        further: By argument, the functions that gave `methods` and `calibration`.
        script: Where the script will be written, if that is known.
    """
    calls = _Calls(script)
    lines, examples, shapes = [], {}, {}
    if built:
        _, args, *declared = built.value
        lines = calls.lines(
            built, ", ".join(("model", "args", "shapes")[: len(built.value)]), "model"
        )
        examples = {"forward": _example("args", args)}
        if methods := further.get("methods"):
            lines += calls.lines(methods, "methods", "methods")
            given = methods.value if isinstance(methods.value, Mapping) else {}
            examples = {m: _example(f"methods[{quoted(str(m))}]", e) for m, e in given.items()}
        if declared and declared[0] is not None:
            is_keyed = len(examples) > 1 or (
                isinstance(declared[0], Mapping) and [*declared[0]] == [*examples]
            )
            named = (m for m in examples if not is_keyed or m in declared[0])
            shapes = {m: f"shapes[{quoted(m)}]" if is_keyed else "shapes" for m in named}
    calibration = further.get("calibration")
    return ModelCode(
        f"{Path(built.where).name}:{built.name}" if built else "",
        tuple(lines),
        examples,
        shapes,
        tuple(calls.lines(calibration, "calibration", "calibration")) if calibration else (),
        tuple(calls.imports),
        tuple(calls.pasted),
    )


def _example(code: str, value: Any) -> str:
    """The `args` and any `kwargs` for export, from an example in any form that `explore` takes."""
    if isinstance(value, Mapping):
        return f"(), dict({code})"
    if type(value) is tuple:
        return code
    return f"tuple({code})" if isinstance(value, list | tuple) else f"({code},)"


class _Calls:
    """Writes the lines that import and call the user's functions."""

    def __init__(self, script: Path | None) -> None:
        self._home = script and script.parent
        self._on_path = {real_path(script).parent} if script else set()
        self.imports: list[str] = []
        self.pasted: list[Any] = []

    def lines(self, called: Called, variables: str, role: str) -> list[str]:
        """The lines that set `variables` to what a function returns."""
        name = f"make_{called.name}" if called.name in (*_TAKEN, "calibration") else called.name
        if called.where.startswith("explorer."):
            self.pasted.append(getattr(importlib.import_module(called.where), name := called.name))
            importing = []
        else:
            importing = [*self._importing(called, name)]
        call, seeding = f"{name}()", [f"torch.manual_seed({SEEDS[role]})"] * called.is_random
        if seeding:
            self.imports.append("import torch")
            # Exporting may draw numbers too, so a generator is run to its end first.
            call = f"list({call})" if isinstance(called.value, Iterator) else call
        # A file may build its model as it is imported.
        before = [*seeding, *importing] if role == "model" else [*importing, *seeding]
        return [*before, f"{variables} = {call}"]

    def _importing(self, called: Called, name: str) -> Iterator[str]:
        is_file, module = called.where.endswith(".py"), called.where
        path = real_path(called.where)
        folder = path.parent if is_file else Path.cwd()
        top = folder / module.partition(".")[0]
        if folder not in self._on_path and (
            is_file or top.is_dir() or top.with_suffix(".py").is_file()
        ):
            self._on_path.add(folder)
            self.imports += ("import sys", IMPORT_PATH)
            yield f"sys.path.insert(0, str({path_code(folder, self._home)}))"
        if is_file and not self._can_import(module := path.stem):
            self.imports += ("import runpy", IMPORT_PATH)
            names = f"runpy.run_path(str({path_code(path, self._home)}))"
            yield f"{name} = {names}[{quoted(called.name)}]"
            return
        alias = "" if name == called.name else f" as {name}"
        yield f"from {module} import {called.name}{alias}"
        yield ""

    def _can_import(self, stem: str) -> bool:
        """Whether a file of this name is what `import` would find, after torch's own imports."""
        is_taken = stem in sys.stdlib_module_names or stem in (
            "torch",
            "executorch",
            "torchao",
            "transformers",
        )
        return stem.isidentifier() and not (keyword.iskeyword(stem) or is_taken)
