"""Writes a recipe as plain ExecuTorch code that gives the same `.pte`."""

import ast
import dataclasses
import enum
import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch

from explorer.backends.calls import Call, UserObject
from explorer.fx.nodes import op_name
from explorer.recipe.recipe import QUANTIZED_KERNELS, Recipe
from explorer.recipe.shared_state import with_shared_state_marked

# A script imports what these packages define, and pastes any other class or function.
_IMPORTED_PACKAGES = ("torch", "torchao", "executorch", "explorer")


def script(
    recipe: Recipe, methods: Sequence[str], *, is_quantized: bool = False, whole: bool = False
) -> str:
    """The source of a module that defines `lower(program, ...)` for this recipe.

    The user's own objects, such as a partitioner or a config, are parameters of `lower`. With
    `whole`, the script constructs them itself, so that it runs alone.
    """
    writer = Writer(makes_objects=whole)
    writer.imports[f"from executorch.exir import {recipe.entry}"] = None
    program = "program" if list(methods) == ["forward"] else "programs"
    body = [_on_each(program, step) for step in _preparing(recipe, writer, program)]
    if recipe.folds and methods[1:]:
        body.insert(0, f"programs = {writer.pasted(with_shared_state_marked)}(programs)")
    calls = [f"edge = {recipe.entry}(", f"    {program},"]
    for name, value in recipe.entry_arguments(methods).items():
        calls.append(f"    {name}={writer.source(value)},")
    calls.append(")")
    for call in recipe.manager_calls(methods):
        calls.append(f"edge = edge.{call.name}({', '.join(map(writer.source, call.args))})")
    if contexts := ", ".join(map(writer.source, recipe.contexts())):
        calls = [f"with {contexts}:", *(f"    {line}" for line in calls)]
    body += calls
    config = recipe.emit_config()
    emitting = [f"return edge.to_executorch({writer.source(config) if config else ''})"]
    if recipe.emits_without_grad:
        writer.imports["import torch"] = None
        emitting = ["with torch.no_grad():", f"    {emitting[0]}"]
    body += emitting
    signature = f"def lower({', '.join((program, *writer.parameters()))}):"
    imports = sorted(writer.imports, key=lambda line: (line.startswith("from"), line))
    modules = dict.fromkeys(
        (*recipe.modules, *(QUANTIZED_KERNELS if is_quantized and recipe.may_need_kernels else ()))
    )
    imports += [f"import {module}  # registers kernels" for module in modules]
    function = "\n    ".join((signature, *body))
    return "\n\n\n".join(("\n".join(imports), *writer.definitions, function)) + "\n"


def _preparing(recipe: Recipe, writer: "Writer", parameter: str) -> list[str]:
    """The steps before lowering, as expressions that each give a new `program`.

    torchao starts again from the model, so it comes before the rewrites; PT2E comes after them.
    """
    steps = [f"{writer.pasted(rewrite)}(program)" for rewrite in recipe.rewrites]
    if (scheme := recipe.quantizing) is None:
        return steps
    calibration: Any = UserObject("calibration", None)
    if parameter == "programs" and scheme.quantizer:
        calibration = _Code(f"({writer.source(calibration)} or {{}}).get(name)")
    model = UserObject("model", ...)
    flow = writer.source(scheme.flow(_Code("program"), model, calibration, recipe.strict))
    return [flow, *steps] if scheme.config else [*steps, flow]


def _on_each(parameter: str, step: str) -> str:
    if parameter == "program":
        return f"program = {step}"
    return f"programs = {{name: {step} for name, program in programs.items()}}"


def _changed_fields(value: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their default."""
    if not dataclasses.is_dataclass(value):
        return {}
    given = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
    return {
        field.name: own
        for field, own in given
        if (own and isinstance(own, list)) or field.default not in (dataclasses.MISSING, own)
    }


class _Code(str):
    """A string that is written into the script as code, with no quotes."""

    def __repr__(self) -> str:
        return str(self)


class Writer:
    """Writes values as Python source, and collects the imports and definitions that it needs."""

    def __init__(self, *, makes_objects: bool = False) -> None:
        self._makes_objects = makes_objects
        self.imports: dict[str, None] = {}
        self.definitions: dict[str, None] = {}
        self._objects: dict[str, Any] = {}

    def parameters(self) -> list[str]:
        """A parameter for each of the user's objects. From the first None on, all are optional."""
        written, optional = [], False
        for name, value in sorted(self._objects.items(), key=lambda item: item[0] == "calibration"):
            optional = optional or value is None
            written.append(f"{name}=None" if optional else name)
        return written

    def source(self, value: Any) -> str:
        """A Python expression for a value, a `Call` or a `UserObject`."""
        if isinstance(value, Call):
            keywords = (f"{key}={self.source(item)}" for key, item in value.kwargs.items())
            arguments = ", ".join((*map(self.source, value.args), *keywords))
            name = self.pasted if value.pasted else self._imported
            return f"{name(value.function)}({arguments})"
        if isinstance(value, UserObject) and self._makes_objects:
            return self.source(self._made_anew(value.value))
        if isinstance(value, UserObject):
            self._objects[value.name] = value.value
            return value.name
        if isinstance(value, type):
            return self._imported(value)
        if isinstance(value, enum.Enum):
            return f"{self._imported(type(value))}.{value.name}"
        if _is_edge_op(value):
            self.imports["from executorch.exir.dialects._ops import ops as exir_ops"] = None
            return f"exir_ops.edge.{op_name(value)}"
        if isinstance(value, torch._ops.OpOverload):
            self.imports["import torch"] = None
            return f"torch.ops.{value}"
        if isinstance(value, list):
            return f"[{', '.join(map(self.source, value))}]"
        if isinstance(value, dict):
            items = (f"{key!r}: {self.source(item)}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"
        return repr(value)

    def _made_anew(self, value: Any) -> Any:
        """A `Call` that rebuilds a config from its changed fields, or an object from its class."""
        if isinstance(value, list | tuple):
            return list(map(self._made_anew, value))
        if isinstance(value, dict):
            return {key: self._made_anew(each) for key, each in value.items()}
        if isinstance(
            value, int | float | str | enum.Enum | torch._ops.OpOverload | None
        ) or _is_edge_op(value):
            return value
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        defined = value if is_definition else type(value)
        is_own = defined.__module__.partition(".")[0] not in _IMPORTED_PACKAGES
        if is_definition:
            return _Code(self.pasted(value) if is_own else self._imported(value))
        changed = {name: self._made_anew(each) for name, each in _changed_fields(value).items()}
        return Call(defined, (), changed, pasted=is_own)

    def _imported(self, defined: Any) -> str:
        self.imports[f"from {defined.__module__} import {defined.__name__}"] = None
        return str(defined.__name__)

    def pasted(self, defined: Any) -> str:
        """Copy a function or class into the script, with all that it uses. Returns its name."""
        module = inspect.getmodule(defined)
        text = inspect.getsource(module or defined)
        statements = ast.parse(text).body
        defines = {s.name: s for s in statements if isinstance(s, ast.FunctionDef | ast.ClassDef)}
        used, waiting = set(), [defined.__name__]
        while waiting:
            used.add(name := waiting.pop())
            if name in defines:
                names = {n.id for n in ast.walk(defines[name]) if isinstance(n, ast.Name)}
                waiting += names - used
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                statement.names = [a for a in statement.names if (a.asname or a.name) in used]
                if (getattr(statement, "module", None) or "").startswith("explorer."):
                    for alias in statement.names:
                        self.pasted(getattr(module, alias.name))
                elif statement.names:
                    self.imports[ast.unparse(statement)] = None
            elif getattr(statement, "name", None) in used:
                written = ast.get_source_segment(text, statement) or ""
                self.definitions[re.sub(r"  # type: ignore.*", "", written)] = None
        return str(defined.__name__)


def _is_edge_op(value: Any) -> bool:
    from executorch.exir.dialects.edge._ops import EdgeOpOverload

    return isinstance(value, EdgeOpOverload)
