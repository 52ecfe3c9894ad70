"""The lines by which a script makes a model and its inputs. This imports nothing slow."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

IMPORT_PATH = "from pathlib import Path"


@dataclass(frozen=True)
class ModelCode:
    """How a script gets the model that was explored.

    Attributes:
        lines: Statements that set `model` and its inputs; or `program`, for one that is exported.
        examples: For each method, the code of the `args` and any `kwargs` to export it with. Empty
            for a model that is exported.
        shapes: The code of each method's `dynamic_shapes`. None to have their values written out.
        calibration: Statements that set `calibration`, where its source is known.
        imports, pasted, kernels: The import lines, the explorer's own definitions and the modules
            of kernels that the lines need.
    """

    title: str
    lines: tuple[str, ...] = ()
    examples: Mapping[str, str] = field(default_factory=dict)
    shapes: Mapping[str, str] | None = None
    calibration: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    pasted: tuple[Callable[..., Any], ...] = ()
    kernels: tuple[str, ...] = ()

    def calibrated_as(self, other: "ModelCode") -> "ModelCode":
        """This code, with the other's lines for calibration."""
        imports = (*self.imports, *other.imports)
        return dataclasses.replace(self, calibration=other.calibration, imports=imports)


def quoted(text: str) -> str:
    """A string literal, in double quotes."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def path_code(path: Path, home: Path | None) -> str:
    """An expression for a `Path`: from the script's own folder, if it is known to be `home`."""
    if home is None:
        return f"Path({quoted(str(path.absolute()))})"
    relative = os.path.relpath(path.resolve(), home.resolve())
    return "Path(__file__).resolve().parent" + (f" / {quoted(relative)}" if relative != "." else "")
