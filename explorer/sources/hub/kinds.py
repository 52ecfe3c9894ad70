"""Tells what kind of model a name stands for, and sets up an encoder."""

import dataclasses
import inspect
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from explorer.errors import WrongValue
from explorer.fx import nodes
from explorer.recipe.model_code import quoted
from explorer.sources.hub import Request, encoder_decoder, language
from explorer.sources.hub.examples import example_picture, example_sound, example_text
from explorer.sources.hub.loading import Example, ModelFiles, Pretrained
from explorer.util import units

_TOKENS, _SECONDS = 32, 2
_SPEECH_INPUTS = ("input_values", "input_features")


def set_up(name: str, request: Request) -> Pretrained:
    """Load a Hugging Face model by name, with example inputs that suit its kind."""
    files = ModelFiles(name, request.home)
    kind, cut = _class_of(files), files.cut_to(request.layers) if request.layers else ""
    found = _by_kind(files, kind, request)
    if request.text is not None and not (found.generation and found.generation.passage):
        raise WrongValue(f"text is for a causal language model, and {files.name} is none")
    model = ", ".join(filter(None, (kind.__name__, cut, "in float32")))
    return dataclasses.replace(
        found,
        chosen=" ".join((f"{model}, with {found.chosen}.", *files.remarks)),
        title=f"{files.name}, {cut}" if cut else files.name,
    )


def _by_kind(files: ModelFiles, kind: Any, request: Request) -> Pretrained:
    takes, modalities = kind.main_input_name, kind.input_modalities
    has_decoder = files.config.is_encoder_decoder
    is_simple = not has_decoder and (isinstance(modalities, str) or len(modalities) == 1)
    is_causal = kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    if is_simple and is_causal and kind.can_generate():
        return language.set_up(files, kind, request)
    if has_decoder and kind.can_generate() and takes in ("input_ids", *_SPEECH_INPUTS):
        example = _example(files, takes, request.length, encoder_decoder.task_of(files.config))
        try:
            return encoder_decoder.set_up(files, kind, example, request)
        except encoder_decoder.NoCache as error:
            if takes == "input_ids":
                raise
            files.remarks.append(str(error))
    if request.context:
        raise WrongValue(f"context is for a model that writes text, and {files.name} does not")
    if is_simple and takes in ("input_ids", "pixel_values", *_SPEECH_INPUTS):
        return _encoder(files, kind, _example(files, takes, request.length))
    if has_decoder and takes in _SPEECH_INPUTS:
        return _encoder(files, kind, _example(files, takes, request.length), of_a_pair=True)
    raise WrongValue(
        f"{files.name} is a {kind.__name__}. By name, the explorer takes causal language models, "
        "encoder-decoders that write text from text or speech, text encoders, image models and "
        "speech encoders. Load this one yourself, and pass it with example inputs."
    )


def _class_of(files: ModelFiles) -> Any:
    """The model class that the weights were saved from, or else the config's base model."""
    named = (getattr(transformers, name, None) for name in files.config.architectures or ())
    if kind := next(filter(None, named), None):
        return kind
    if type(files.config) not in transformers.MODEL_MAPPING:
        raise WrongValue(f"the config of {files.name} names no model that transformers has")
    return transformers.MODEL_MAPPING[type(files.config)]


def _example(files: ModelFiles, takes: str, length: int | None, lead: str = "") -> Example:
    """The example for a model whose main input has this name. A text starts with `lead`."""
    if takes == "pixel_values" and length:
        raise WrongValue(f"{files.name} takes an image, whose size its processor sets: drop length")
    processor = files.processor()
    if takes == "pixel_values":
        words = "a made-up picture from its image processor"
        return Example(example_picture(processor), words, example_picture, "")
    if takes in _SPEECH_INPUTS:
        seconds = length or _SECONDS
        words = f"{seconds} s of a made-up tone from its feature extractor"
        return Example(example_sound(processor, seconds), words, example_sound, f", {seconds}")
    length, fewest = length or _TOKENS, processor.num_special_tokens_to_add() + 1
    most = min(processor.model_max_length, getattr(files.config, "max_position_embeddings", 2**31))
    if not fewest <= length <= most:
        raise WrongValue(f"length must be from {fewest} to {most} for {files.name}")
    words = f"{length} tokens of English prose from its tokenizer"
    arguments = f", {length}" + (lead and f", {quoted(lead)}")
    return Example(example_text(processor, length, lead), words, example_text, arguments)


def _encoder(
    files: ModelFiles, kind: Any, example: Example, *, of_a_pair: bool = False
) -> Pretrained:
    module, lines = files.model(kind), []
    if of_a_pair:
        module = module.get_encoder()
        lines.append("model = model.get_encoder()")
    if getattr(module.config, "use_cache", False):
        module.config.use_cache = False
        lines.append("model.config.use_cache = False")
    taken = inspect.signature(module.forward).parameters
    kwargs = {name: value.contiguous() for name, value in example.inputs.items() if name in taken}
    lines.append(f"inputs = dict({example.code})")
    if kwargs.keys() != example.inputs.keys() or not all(
        e.is_contiguous() for e in example.inputs.values()
    ):
        names = ", ".join(map(quoted, kwargs))
        lines.append(f"inputs = {{name: inputs[name].contiguous() for name in [{names}]}}")
    inputs = units.listing([f"{name} {nodes.value_text(value)}" for name, value in kwargs.items()])
    return Pretrained(
        module,
        {"forward": kwargs},
        f"{'its encoder alone, and ' * of_a_pair}{example.words}: {inputs}",
        files.code(*lines, examples={"forward": "(), inputs"}, pasted=(example.maker,)),
        is_made_up="input_ids" not in kwargs,
    )
