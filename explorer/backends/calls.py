"""A call kept as data, so that the explorer runs exactly the code that it shows."""

import ast
import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from executorch.exir.dialects.edge._ops import EdgeOpOverload

from explorer.capture.nodes import op_name

_CURES = "explorer.backends.cures."


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Given:
    """An object of the user's own. The shown code takes it as a parameter."""

    name: str
    value: Any


def evaluate(value: Any) -> Any:
    if isinstance(value, Call):
        return value.function(*evaluate(value.args), **evaluate(value.kwargs))
    if isinstance(value, Given):
        return value.value
    if type(value) in (list, tuple):
        return type(value)(map(evaluate, value))
    if type(value) is dict:
        return {key: evaluate(item) for key, item in value.items()}
    return value


class Writer:
    """Writes values as Python source, and collects what that source needs."""

    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.definitions: dict[str, None] = {}
        self.parameters: dict[str, None] = {}

    def source(self, value: Any) -> str:
        if isinstance(value, Call):
            keywords = (f"{key}={self.source(item)}" for key, item in value.kwargs.items())
            arguments = ", ".join((*map(self.source, value.args), *keywords))
            return f"{self.name(value.function)}({arguments})"
        if isinstance(value, Given):
            self.parameters[value.name] = None
            return value.name
        if isinstance(value, enum.Enum):
            return f"{self.name(type(value))}.{value.name}"
        if isinstance(value, EdgeOpOverload):
            self.imports["from executorch.exir.dialects._ops import ops as exir_ops"] = None
            return f"exir_ops.edge.{op_name(value)}"
        if isinstance(value, list):
            return f"[{', '.join(map(self.source, value))}]"
        if isinstance(value, dict):
            return (
                "{"
                + ", ".join(f"{key!r}: {self.source(item)}" for key, item in value.items())
                + "}"
            )
        return repr(value)

    def name(self, defined: Any) -> str:
        module = inspect.getmodule(defined)
        if module and module.__name__.startswith(_CURES):
            self._paste(inspect.getsource(module))
        else:
            self.imports[f"from {defined.__module__} import {defined.__name__}"] = None
        return str(defined.__name__)

    def _paste(self, text: str) -> None:
        """A cure is shown whole, so that the user's script does not depend on the explorer."""
        for statement in ast.parse(text).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self.imports[ast.unparse(statement)] = None
            elif not isinstance(statement, ast.Expr):
                self.definitions[ast.get_source_segment(text, statement) or ""] = None
