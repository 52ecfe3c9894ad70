"""Models from Hugging Face by name. `transformers` is imported only by the modules below."""

import importlib.util
import os
import re
from typing import TYPE_CHECKING, Any

from explorer.errors import WrongValue

if TYPE_CHECKING:
    from explorer.pipeline.hub.pretrained import Pretrained

PREFIX = "hf:"
# The start of a model's page, as a browser shows it.
PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_BARE_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.pt2)(?<!\.pte)(?<!\.py)(?<!\.etrun)")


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


def load(model: str, length: Any, layers: Any) -> "Pretrained":
    for name, value in (("length", length), ("layers", layers)):
        if value is not None and (type(value) is not int or value < 1):
            raise WrongValue(f"{name} must be a positive integer, not {value!r}")
    if importlib.util.find_spec("transformers") is None:
        raise WrongValue(
            f"{model} needs transformers. In the explorer's clone, run: "
            'pip install ".[transformers]"'
        )
    from explorer.pipeline.hub import kinds

    name = re.sub(f"(?i)^{PREFIX}", "", model.strip()).strip()
    return kinds.set_up(name, length, layers)
