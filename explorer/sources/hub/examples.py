"""Makes the example inputs of a model by name.

`run.script()` pastes these definitions into the user's script, docstrings included.
"""

from typing import Any

import numpy

PROSE = (
    "The ferry left the harbour at dawn and turned north along the coast. By noon the wind had "
    "risen, and the passengers went below to drink tea and wait for the island to come into view. "
)


def example_text(tokenizer: Any, length: int, lead: str = "") -> Any:
    """A batch of one English text, of exactly `length` tokens."""
    text = lead + PROSE * (length // 20 + 1)
    return tokenizer(text, truncation=True, max_length=length, return_tensors="pt")


def example_picture(processor: Any) -> Any:
    """A batch of one picture of coloured waves."""
    down, across = numpy.mgrid[:480, :640]
    waves = numpy.sin(numpy.stack((down / 31, across / 47, (down + across) / 13), axis=-1))
    return processor(images=(127 + 127 * waves).astype("uint8"), return_tensors="pt")


def example_sound(processor: Any, seconds: int) -> Any:
    """A batch of one wavering tone."""
    extractor = getattr(processor, "feature_extractor", processor)
    time = numpy.arange(seconds * extractor.sampling_rate) / extractor.sampling_rate
    sound = 0.3 * numpy.sin(2 * numpy.pi * (220 + 60 * numpy.sin(5 * time)) * time)
    return extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")
