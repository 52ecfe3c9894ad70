"""A model from Hugging Face, with all that `explore` would otherwise have been given."""

from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.pipeline.calls.plans import Generation, PlannedCall

# It is repeated until it is long enough.
_TEXT = (
    "The ferry left the harbour at dawn and turned north along the coast. By noon the wind had "
    "risen, and the passengers went below to drink tea and wait for the island to come into view. "
)


@dataclass(frozen=True)
class Pretrained:
    """`chosen` tells the user what was chosen for them. `is_made_up` is of the example."""

    module: torch.nn.Module
    kwargs: dict[str, Any]
    chosen: str
    dynamic_shapes: Any = None
    strict: bool | None = None
    steps: list[PlannedCall] = field(default_factory=list)
    generation: Generation | None = None
    title: str = ""
    is_made_up: bool = False


def tokenized(tokenizer: Any, length: int) -> Any:
    text = _TEXT * (length // 20 + 1)
    return tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
