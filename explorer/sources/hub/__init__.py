"""Models from Hugging Face by name. Only this package imports `transformers`."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.errors import WrongValue
from explorer.sources.forms import PREFIX

if TYPE_CHECKING:
    from explorer.sources.hub.loading import Pretrained


@dataclass(frozen=True)
class Request:
    """`explore`'s arguments for a model by name, and the folder that a script will be in."""

    length: int | None = None
    layers: int | None = None
    context: int | None = None
    text: Any = None
    home: Path | None = None


def load(model: str, request: Request) -> "Pretrained":
    """Load a model that is given by name, with inputs for it. This imports transformers."""
    if importlib.util.find_spec("transformers") is None:
        raise WrongValue(
            f"{model} needs transformers. In the explorer's clone, run: "
            'pip install ".[transformers]"'
        )
    from explorer.sources.hub import kinds

    name = re.sub(f"(?i)^{PREFIX}", "", model.strip()).strip()
    return kinds.set_up(name, request)
