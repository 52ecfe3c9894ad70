"""A call kept as data, so that the explorer runs exactly the code that it shows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Call:
    """A function or class with its arguments, which may hold further calls.

    Attributes:
        pasted: Copy the function's source into `run.script()`, in place of importing it.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    pasted: bool = False


@dataclass(frozen=True)
class UserObject:
    """An object of the user's own. `run.script()` takes it as a parameter of this name."""

    name: str
    value: Any


def evaluate(value: Any) -> Any:
    """The value with each `Call` in it made, innermost first, and each `UserObject` unwrapped."""
    if isinstance(value, Call):
        return value.function(*evaluate(value.args), **evaluate(value.kwargs))
    if isinstance(value, UserObject):
        return value.value
    if type(value) in (list, tuple):
        return type(value)(map(evaluate, value))
    if type(value) is dict:
        return {key: evaluate(item) for key, item in value.items()}
    return value
