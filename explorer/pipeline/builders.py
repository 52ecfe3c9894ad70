"""A model given as a tuple, or as a function that builds one, for sweeps and the command line."""

import inspect
from typing import Any

from explorer.errors import WrongType
from explorer.pipeline import hub


def is_builder(source: Any) -> bool:
    """A function or a `functools.partial`. A module is callable too, and is not one."""
    return inspect.isroutine(source) or hasattr(source, "func")


def unpacked(built: Any) -> tuple[Any, Any, Any]:
    """The model, its inputs and its dynamic shapes."""
    if hub.is_name(built):
        return built, None, None
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise WrongType(
            f"expected (model, args) or (model, args, dynamic_shapes), not {type(built).__name__}"
        )
    return built[0], built[1], built[2] if len(built) == 3 else None
