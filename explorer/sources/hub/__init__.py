"""Models from Hugging Face by name. Only this package imports `transformers`."""

import importlib.util
import re
from typing import TYPE_CHECKING

from explorer.errors import WrongValue
from explorer.sources.forms import PREFIX

if TYPE_CHECKING:
    from explorer.sources.hub.loading import Pretrained


def load(model: str, length: int | None, layers: int | None) -> "Pretrained":
    """Load a model that is given by name, with inputs for it. This imports transformers."""
    if importlib.util.find_spec("transformers") is None:
        raise WrongValue(
            f"{model} needs transformers. In the explorer's clone, run: "
            'pip install ".[transformers]"'
        )
    from explorer.sources.hub import kinds

    name = re.sub(f"(?i)^{PREFIX}", "", model.strip()).strip()
    return kinds.set_up(name, length, layers)
