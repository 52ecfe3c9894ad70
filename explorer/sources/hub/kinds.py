"""Tells what kind of model a name stands for, and makes an encoder's example inputs."""

import dataclasses
import inspect
from typing import Any

import numpy
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from explorer.errors import WrongValue
from explorer.fx import nodes
from explorer.sources.hub import language
from explorer.sources.hub.loading import ModelFiles, Pretrained, tokenized
from explorer.util import units

_TOKENS, _SECONDS = 32, 2
_SPEECH_INPUTS = ("input_values", "input_features")


def set_up(name: str, length: int | None, layers: int | None) -> Pretrained:
    """Load a Hugging Face model by name, with example inputs that suit its kind."""
    files = ModelFiles(name)
    kind, cut = _class_of(files), files.cut_to(layers) if layers else ""
    config, takes = files.config, kind.main_input_name
    modalities = kind.input_modalities
    is_simple = (
        not config.is_encoder_decoder
        and len({modalities} if isinstance(modalities, str) else modalities) == 1
    )
    if (
        is_simple
        and kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        and kind.can_generate()
    ):
        found = language.set_up(files, kind, length or _TOKENS)
    elif is_simple and takes == "input_ids":
        found = _text(files, kind, length or _TOKENS)
    elif is_simple and takes == "pixel_values":
        found = _image(files, kind, length)
    elif takes in _SPEECH_INPUTS and (is_simple or config.is_encoder_decoder):
        found = _speech(files, kind, length or _SECONDS)
    else:
        raise WrongValue(
            f"{files.name} is a {kind.__name__}. By name, the explorer takes causal language "
            "models, text encoders, image models and speech encoders. Load this one yourself, "
            "and pass it with example inputs."
        )
    model = ", ".join(filter(None, (kind.__name__, cut, "in float32")))
    return dataclasses.replace(
        found,
        chosen=" ".join((f"{model}, with {found.chosen}.", *files.remarks)),
        title=f"{files.name}, {cut}" if cut else files.name,
    )


def _class_of(files: ModelFiles) -> Any:
    """The model class that the weights were saved from, or else the config's base model."""
    named = (getattr(transformers, name, None) for name in files.config.architectures or ())
    if kind := next(filter(None, named), None):
        return kind
    if type(files.config) not in transformers.MODEL_MAPPING:
        raise WrongValue(f"the config of {files.name} names no model that transformers has")
    return transformers.MODEL_MAPPING[type(files.config)]


def _encoder(module: Any, made: Any, source: str) -> Pretrained:
    if hasattr(module.config, "use_cache"):
        module.config.use_cache = False
    taken = inspect.signature(module.forward).parameters
    kwargs = {name: value.contiguous() for name, value in made.items() if name in taken}
    inputs = [f"{name} {nodes.value_text(value)}" for name, value in kwargs.items()]
    chosen = f"{source}: {units.listing(inputs)}"
    return Pretrained(module, kwargs, chosen, is_made_up="input_ids" not in kwargs)


def _text(files: ModelFiles, kind: Any, length: int) -> Pretrained:
    tokenizer = files.processor()
    fewest = tokenizer.num_special_tokens_to_add() + 1
    most = min(tokenizer.model_max_length, getattr(files.config, "max_position_embeddings", 2**31))
    if not fewest <= length <= most:
        raise WrongValue(f"length must be from {fewest} to {most} for {files.name}")
    source = f"{length} tokens of English prose from its tokenizer"
    return _encoder(files.model(kind), tokenized(tokenizer, length), source)


def _image(files: ModelFiles, kind: Any, length: int | None) -> Pretrained:
    if length:
        raise WrongValue(f"{files.name} takes an image, whose size its processor sets: drop length")
    down, across = numpy.mgrid[:480, :640]
    waves = numpy.sin(numpy.stack((down / 31, across / 47, (down + across) / 13), axis=-1))
    made = files.processor()(images=(127 + 127 * waves).astype("uint8"), return_tensors="pt")
    return _encoder(files.model(kind), made, "a made-up picture from its image processor")


def _speech(files: ModelFiles, kind: Any, seconds: int) -> Pretrained:
    processor, model = files.processor(), files.model(kind)
    extractor = getattr(processor, "feature_extractor", processor)
    time = numpy.arange(seconds * extractor.sampling_rate) / extractor.sampling_rate
    sound = 0.3 * numpy.sin(2 * numpy.pi * (220 + 60 * numpy.sin(5 * time)) * time)
    made = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    source = f"{seconds} s of a made-up tone from its feature extractor"
    if files.config.is_encoder_decoder:
        return _encoder(model.get_encoder(), made, f"its encoder alone, and {source}")
    return _encoder(model, made, source)
