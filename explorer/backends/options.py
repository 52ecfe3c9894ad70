"""A backend's options, described once for validation, for the controls and for the docs."""

import ast
import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from explorer.errors import WrongValue, matching

# "object" options hold Python objects, so they have no control.
Kind = Literal[
    "bool", "int", "triple", "choice", "choices", "text", "names", "ops", "dict", "object"
]
_EXPECTED = {
    "bool": "True or False",
    "int": "a positive integer",
    "triple": "three positive integers",
    "choices": "a list",
    "text": "a string",
    "names": "a list of strings",
    "ops": "a list of ops, such as ['aten.relu.default']",
    "dict": "a dict with string keys",
}


@dataclass(frozen=True)
class Option:
    """One option of a backend.

    Attributes:
        kind: The type of its values, which also picks its control in `Explorer`.
        choices: The values that a `choice` or `choices` may have. A user may give them in any case.
        check: Raises `WrongValue` for a value of the right kind that is still wrong.
        no_effect: Why the option does not change the lowering, if it does not.
    """

    name: str
    kind: Kind
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    check: Callable[[Any], None] | None = None
    no_effect: str = ""

    def checked(self, value: Any) -> Any:
        """The value as plain data: enums and ops become their names. Raises for a wrong value."""
        plain = self._plain(value)
        if self.check and plain is not None:
            self.check(plain)
        return plain

    def _plain(self, value: Any) -> Any:
        if self.kind == "object" or (value is None and self.default is None):
            return value
        if self.kind == "choice":
            return self._choice(value)
        listed = list(value) if isinstance(value, list | tuple | set) else None
        if self.kind == "choices":
            return [self._choice(item) for item in ([value] if listed is None else listed)]
        if self.kind == "bool" and isinstance(value, bool):
            return value
        if self.kind == "text" and isinstance(value, str):
            return value
        if self.kind == "int" and _is_size(value):
            return value
        if self.kind == "dict" and isinstance(value, Mapping) and _all_text(value):
            return dict(value)
        if listed is not None:
            if self.kind == "triple" and len(listed) == 3 and all(map(_is_size, listed)):
                return tuple(listed)
            if self.kind == "names" and _all_text(listed):
                return listed
            if self.kind == "ops":
                return [_checked_op_name(item) for item in listed]
        raise WrongValue(f"option {self.name} must be {_EXPECTED[self.kind]}, not {value!r}")

    def _choice(self, value: Any) -> str:
        return matching(f"value for {self.name}:", getattr(value, "name", value), self.choices)


def typed_value(text: str) -> Any:
    """Parse an option's value from text: JSON, a Python literal or a bare word."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text.strip())
    return text


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 < value < 2**32


def _all_text(values: Any) -> bool:
    return all(isinstance(value, str) for value in values)


def _checked_op_name(op: Any) -> str:
    from explorer.fx.nodes import op_name

    return op_name(edge_op(op if isinstance(op, str) else op_name(op)))


def edge_op(name: str) -> Any:
    """The edge op with a name such as `aten.mm.default`. Raises `WrongValue` if there is none."""
    from executorch.exir.dialects._ops import ops as edge_ops

    try:
        namespace, packet, overload = name.split(".")
        return getattr(getattr(getattr(edge_ops.edge, namespace), packet), overload)
    except (ValueError, AttributeError, RuntimeError):
        raise WrongValue(f"there is no op {name!r}; spell it like 'aten.relu.default'") from None
