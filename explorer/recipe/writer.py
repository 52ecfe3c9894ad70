"""Writes values and calls as Python source, with the imports and definitions that they need."""

import ast
import dataclasses
import enum
import functools
import inspect
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import sympy
import torch
from torch.export import Dim

from explorer.backends.calls import Call, UserObject
from explorer.fx.nodes import op_name
from explorer.recipe.model_code import quoted

# A script imports what these packages define, and pastes any other class or function.
_IMPORTED_PACKAGES = ("torch", "torchao", "executorch", "explorer")
_WIDTH, INDENT = 100, "    "


class Code(str):
    """A string that is written into the script as code, with no quotes."""

    def __repr__(self) -> str:
        return str(self)


class Writer:
    """Writes values as Python source, and collects the imports and definitions that it needs.

    Args:
        makes_objects: Construct the user's objects from their classes, in place of taking each as
            a parameter.
        writes_data: Write out a user's object that is plain data, such as a dict of numbers.

    Attributes:
        kernels: The modules to import for the kernels that they register, in their order.
        dims: The variable for each named `Dim`, by the `Dim`'s own name.
    """

    def __init__(self, *, makes_objects: bool = False, writes_data: bool = False) -> None:
        self._makes_objects, self._writes_data = makes_objects, writes_data
        self.imports: dict[str, None] = {}
        self.definitions: dict[str, None] = {}
        self.kernels: dict[str, None] = {}
        self.dims: dict[str, str] = {}
        self.objects: dict[str, Any] = {}

    def source(self, value: Any) -> str:
        """A Python expression for a value, a `Call` or a `UserObject`."""
        if isinstance(value, Code):
            return value
        if isinstance(value, Call):
            keywords = (f"{key}={self.source(item)}" for key, item in value.kwargs.items())
            arguments = ", ".join((*map(self.source, value.args), *keywords))
            name = self.pasted if value.pasted else self.imported
            return f"{name(value.function)}({arguments})"
        if isinstance(value, UserObject):
            return self._users(value)
        if isinstance(value, type):
            return self.imported(value)
        if inspect.isfunction(value):
            return self.pasted(value)
        if isinstance(value, enum.Enum):
            return f"{self.imported(type(value))}.{value.name}"
        if isinstance(value, list):
            return f"[{', '.join(map(self.source, value))}]"
        if type(value) is tuple:
            inside = ", ".join(map(self.source, value))
            return f"({inside},)" if len(value) == 1 else f"({inside})"
        if isinstance(value, dict):
            items = (f"{self.source(key)}: {self.source(item)}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"
        if isinstance(value, str) and self._writes_data:
            return quoted(value)
        return self._of_torch(value) or repr(value)

    def _users(self, given: UserObject) -> str:
        if self._makes_objects:
            return self.source(self._made_anew(given.value))
        if self._writes_data and isinstance(given.value, dict) and _is_data(given.value):
            return self.source(given.value)
        self.objects[given.name] = given.value
        return given.name

    def _of_torch(self, value: Any) -> str | None:
        """The expression for an op, a dtype or a dynamic axis. None for any other value."""
        if _is_edge_op(value):
            self.imports["from executorch.exir.dialects._ops import ops as exir_ops"] = None
            return f"exir_ops.edge.{op_name(value)}"
        if isinstance(value, torch._ops.OpOverload | torch.dtype):
            self.imports["import torch"] = None
            return str(value) if isinstance(value, torch.dtype) else f"torch.ops.{value}"
        if isinstance(value, type(Dim.AUTO)):
            ends = (("min", value.min), ("max", value.max))
            given = ", ".join(f"{name}={end}" for name, end in ends if end is not None)
            return f"{self.imported(Dim)}.{value.type.name}" + (given and f"({given})")
        if isinstance(value, Dim):
            root = sympy.Symbol(self.dims[root_of(value).__name__])
            return str(getattr(value, "fn", lambda each: each)(root))
        return None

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
            return Code(self.pasted(value) if is_own else self.imported(value))
        changed = {name: self._made_anew(each) for name, each in _changed_fields(value).items()}
        return Call(defined, (), changed, pasted=is_own)

    def imported(self, defined: Any) -> str:
        """Import a function or class from the shortest path that has it. Returns its name."""
        name, module = defined.__name__, defined.__module__
        owner = getattr(defined, "__qualname__", name).rpartition(".")[0]
        if inspect.isclass(holder := vars(sys.modules[module]).get(owner)):
            return f"{self.imported(holder)}.{name}"
        if not module.startswith("explorer."):
            # A package may export a private module's class under another name.
            is_private = "._" in module and inspect.isclass(defined)
            found = (
                (package, alias)
                for package in itertools.accumulate(module.split("."), "{}.{}".format)
                for alias, value in vars(sys.modules[package]).items()
                if value is defined and (alias == name or is_private)
            )
            module, name = next(found, (module, name))
        self.imports[f"from {module} import {name}"] = None
        return str(name)

    def pasted(self, defined: Any) -> str:
        """Copy a function or class into the script, with all that it uses. Returns its name."""
        module = inspect.getmodule(defined)
        self._paste(module, inspect.getsource(module or defined), defined.__name__)
        return str(defined.__name__)

    def _paste(self, module: ModuleType | None, text: str, wanted: str) -> None:
        statements = _statements(text)
        defines = {name: each for each in statements if (name := _name_defined(each))}
        used, waiting = set(), [wanted]
        while waiting:
            used.add(name := waiting.pop())
            if name in defines:
                waiting += _names_from_outside(defines[name]) - used
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement, used, module)
            elif _name_defined(statement) in used:
                written = ast.get_source_segment(text, statement) or ""
                self.definitions[re.sub(r"  # (type: ignore|noqa).*", "", written)] = None

    def _import(
        self, statement: ast.Import | ast.ImportFrom, used: set[str], module: ModuleType | None
    ) -> None:
        origin = getattr(statement, "module", None)
        for alias in (a for a in statement.names if (a.asname or a.name) in used):
            if origin and origin.startswith("explorer."):
                self.pasted(getattr(module, alias.name))
            else:
                lead = f"from {origin} " if origin else ""
                self.imports[f"{lead}import {ast.unparse(alias)}"] = None

    def kernel_imports(self) -> list[str]:
        """The lines that import `kernels`."""
        return [f"import {module}  # registers kernels" for module in self.kernels]

    def import_block(self) -> str:
        """The imports, merged and sorted: the standard library's, the others, and `kernels`."""
        names = defaultdict(list)
        for line in self.imports:
            lead, _, name = line.partition("import ")
            names[lead or name].append(name)
        groups: list[list[str]] = [[], [], self.kernel_imports()]
        for lead in sorted(names, key=lambda each: (each.startswith("from "), each)):
            is_from, listed = lead.startswith("from "), sorted(names[lead])
            line = f"{lead * is_from}import {', '.join(listed)}"
            if len(line) > _WIDTH:
                line = f"{lead}import (\n{''.join(f'{INDENT}{n},{chr(10)}' for n in listed)})"
            package = re.split(r"[. ]", lead.removeprefix("from "))[0]
            groups[package not in sys.stdlib_module_names].append(line)
        return "\n\n".join("\n".join(group) for group in groups if group)


def root_of(dim: Dim) -> Dim:
    """The named `Dim` that this one is derived from, or is."""
    root: Dim = getattr(dim, "root", dim)
    return root


def block(header: str, lines: Iterable[str]) -> list[str]:
    """A compound statement's lines."""
    return [header, *(line and INDENT + line for line in lines)]


def laid_out(lines: Iterable[str]) -> str:
    """These lines as text, with each long call or literal broken as a formatter would."""
    return "\n".join(map(_fitted, lines))


def _fitted(line: str) -> str:
    text = line.lstrip()
    if len(line) <= _WIDTH or text.endswith(":") or text.startswith("#"):
        return line
    value = getattr(ast.parse(text).body[0], "value", None)
    if value is None:
        return line
    lead = text.encode()[: value.col_offset].decode()
    return _broken(text, value, line[: -len(text)], lead, "")


def _broken(text: str, node: Any, margin: str, before: str, after: str) -> str:
    """A node of `text` between `before` and `after`, on as many lines as it needs."""

    def source(part: ast.AST) -> str:
        return ast.get_source_segment(text, part) or ""

    whole, items = source(node), []
    if len(margin + before + whole + after) <= _WIDTH:
        return margin + before + whole + after
    if isinstance(node, ast.Call):
        opening = f"{source(node.func)}("
        items = [("", each) for each in node.args]
        items += [(f"{each.arg}=" if each.arg else "**", each.value) for each in node.keywords]
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        opening, items = "{", [(f"{source(key)}: " if key else "**", each) for key, each in pairs]
    elif isinstance(node, ast.List):
        opening, items = "[", [("", each) for each in node.elts]
    elif isinstance(node, ast.DictComp):
        return f"{margin}{before}{{\n{margin}{INDENT}{whole[1:-1]}\n{margin}}}{after}"
    if not items:
        return margin + before + whole + after
    inner = [margin + INDENT + whole[len(opening) : -1]]
    if len(inner[0]) > _WIDTH or not isinstance(node, ast.Call):
        inner = [_broken(text, each, margin + INDENT, lead, ",") for lead, each in items]
    return "\n".join((margin + before + opening, *inner, margin + whole[-1] + after))


@functools.lru_cache(maxsize=32)
def _statements(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def _name_defined(statement: ast.stmt) -> str | None:
    """The name of the function, class or constant that a module's statement defines."""
    if isinstance(statement, ast.Assign):
        return getattr(statement.targets[0], "id", None)
    return getattr(statement, "name", None)


def _names_from_outside(definition: ast.stmt) -> set[str]:
    nodes = list(ast.walk(definition))
    parameters = {each.arg for each in nodes if isinstance(each, ast.arg)}
    return {each.id for each in nodes if isinstance(each, ast.Name)} - parameters


def _is_data(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_data, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    return type(value) in (bool, int, str) or (type(value) is float and value - value == 0)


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


def _is_edge_op(value: Any) -> bool:
    from executorch.exir.dialects.edge._ops import EdgeOpOverload

    return isinstance(value, EdgeOpOverload)
