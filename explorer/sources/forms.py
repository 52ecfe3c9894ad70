"""The forms in which a model is given: a tuple, a function that builds one, a name or a file."""

import inspect
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explorer.errors import WrongType
from explorer.recipe.model_code import ModelCode

PREFIX = "hf:"
# The start of a model's page, as a browser shows it.
PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_BARE_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.pt2)(?<!\.pte)(?<!\.py)(?<!\.etrun)")


@dataclass(frozen=True)
class Target:
    """A model as the command line gives it, with what a script needs to make it again.

    Attributes:
        code: Whole for a model that a function built. For a name or a file, only its calibration.
        home: The folder that the script will be in, if one is to be written.
    """

    model: Any
    code: ModelCode
    home: Path | None = None


def model_in(given: Any) -> Any:
    """The model itself, from a `Target` or as it is."""
    return given.model if isinstance(given, Target) else given


def is_builder(source: Any) -> bool:
    """Whether this is a function or a `functools.partial`, and not a module, which is callable."""
    return inspect.isroutine(source) or hasattr(source, "func")


def unpacked(built: Any) -> tuple[Any, Any, Any]:
    """The model, its inputs and its dynamic shapes, from what a builder returned."""
    if is_name(built):
        return built, None, None
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise WrongType(
            f"expected (model, args) or (model, args, dynamic_shapes), not {type(built).__name__}"
        )
    return built[0], built[1], built[2] if len(built) == 3 else None


def is_name(model: Any) -> bool:
    """Whether this is `hf:NAME`, or the address of a model's page."""
    text = model.strip() if isinstance(model, str) else ""
    return text.lower().startswith(PREFIX) or bool(PAGE.match(text) and not os.path.exists(text))


def hint(text: str) -> str:
    """Advice to end an error with, where a missing file looks like a model that lacks `hf:`."""
    is_saved_model = os.path.isfile(os.path.join(os.path.expanduser(text), "config.json"))
    if is_saved_model or _BARE_NAME.fullmatch(text):
        return f". For a Hugging Face model, write {PREFIX}{text}"
    return ""
