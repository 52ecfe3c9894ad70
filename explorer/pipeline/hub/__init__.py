"""Models from Hugging Face by name. `transformers` is imported only by the modules below."""

import importlib.util
from typing import TYPE_CHECKING, Any

from explorer.errors import WrongValue

if TYPE_CHECKING:
    from explorer.pipeline.hub.pretrained import Pretrained

PREFIX = "hf:"


def is_name(model: Any) -> bool:
    return isinstance(model, str) and model.strip().lower().startswith(PREFIX)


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

    return kinds.set_up(model.strip()[len(PREFIX) :].strip(), length, layers)
