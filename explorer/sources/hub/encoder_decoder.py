"""Sets up an encoder-decoder as two methods, with the steps that decode one text."""

from typing import Any

import torch

from explorer.errors import WrongValue
from explorer.fx import nodes
from explorer.sources.calls import PlannedCall
from explorer.sources.defaults import Defaults
from explorer.sources.generation import Generation, likeliest, listed
from explorer.sources.hub import Request
from explorer.sources.hub.loading import Example, ModelFiles, Pretrained, quiet, why_no_cache
from explorer.sources.hub.wrappers import EncoderDecoder

_CONTEXT, _LONGEST_SOURCE = 512, 512
# A made-up sound may be transcribed as nothing, which would leave the cache untested.
_FEWEST_WRITTEN, _MOST_WRITTEN = 10, 48
# The longest forced start: Whisper's names the language and the task.
_LONGEST_START = 4


class NoCache(WrongValue):
    """An encoder-decoder does not run with the caches of `EncoderDecoder`."""


def task_of(config: Any) -> str:
    """The words that ask a T5 model to translate. Empty for a model that takes none."""
    tasks = getattr(config, "task_specific_params", None) or {}
    leads = (each.get("prefix", "") for name, each in tasks.items() if "translation" in name)
    return next(leads, "")


@torch.no_grad()
def set_up(files: ModelFiles, kind: Any, example: Example, request: Request) -> Pretrained:
    """Load an encoder-decoder, with the steps by which transformers' `generate` writes a text."""
    config, name = files.config, kind.main_input_name
    most = _first(config, "max_target_positions", "max_position_embeddings") or 2**31
    fewest = _LONGEST_START + _FEWEST_WRITTEN
    if not fewest <= (context := request.context or min(most, _CONTEXT)) <= most:
        raise WrongValue(f"context must be from {fewest} to {most} for {files.name}")
    if why := why_no_cache(files.name):
        raise NoCache(why)
    model, source, longest, shapes = files.model(kind), example.inputs[name], None, None
    if name == "input_ids":
        limit = _first(config, "max_position_embeddings") or 2**31
        longest = request.length or min(_LONGEST_SOURCE, limit)
        shapes = {"encode": ({1: torch.export.Dim("tokens", max=longest)},)}
    try:
        written, start = _written(model, source, min(_MOST_WRITTEN, context - _LONGEST_START))
        logits = model(source, decoder_input_ids=written, use_cache=False).logits[0]
        module = EncoderDecoder(model, source, context, longest).eval()
        decoding = [_step(written[:, at : at + 1].clone(), at) for at in range(written.shape[1])]
        _check(module, source, decoding[:2], logits[:2])
    except Exception as error:
        raise NoCache(
            f"{files.name} does not run with the caches that hf: sets up for an encoder-decoder "
            f"({type(error).__name__}: {error}). Load it yourself, and pass it with methods=."
        ) from error
    banned = listed(model.generation_config.suppress_tokens)
    processor = files.processor()
    tokenizer = getattr(processor, "tokenizer", processor)
    up_to = f", of up to {longest}" if longest else ""
    return Pretrained(
        module,
        {"encode": (source,), "decode": decoding[0].inputs[0]},
        f"the methods encode and decode, which share a cross-attention cache, and a cache of "
        f"{context:,} positions; run on {example.words}{up_to} ({nodes.value_text(source)}) and "
        f"{len(decoding)} decode steps",
        files.code(
            f'source = {example.code}["{name}"]',
            f"model = EncoderDecoder(model, source, context={context}"
            f"{f', longest={longest}' if longest else ''}).eval()",
            f"step = torch.tensor([[{int(written[0, 0])}]]), torch.tensor([0])",
            examples={"encode": "(source,)", "decode": "step"},
            pasted=(EncoderDecoder, example.maker),
        ),
        shapes,
        Defaults(fixes=("share_state",)),
        [PlannedCall("encode", ((source,), {}), "encode"), *decoding],
        Generation(
            _step,
            context,
            (None, *(likeliest(each, banned) for each in logits)),
            tokenizer.decode,
            tokenizer.decode(source[0], skip_special_tokens=True) if longest else "",
            first_written=start,
            banned=banned,
            ends=listed(model.generation_config.eos_token_id),
        ),
        is_made_up=name != "input_ids",
    )


def _check(
    module: Any, source: torch.Tensor, steps: list[PlannedCall], expected: torch.Tensor
) -> None:
    """Raise unless these steps give the model's own logits. The module's caches are left empty."""
    module.encode(source)
    logits = torch.cat([module.decode(*step.inputs[0])[0] for step in steps])
    for buffer in module.buffers(recurse=False):
        buffer.zero_()
    if not (logits - expected).norm() < 1e-4 * expected.norm():
        raise ValueError("its logits are then not its own")


def _first(config: Any, *names: str) -> int | None:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _written(model: Any, source: torch.Tensor, most: int) -> tuple[torch.Tensor, int]:
    """The decoder's inputs in a greedy `generate`, and how many of them it forced at the start."""
    settings = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    with quiet():
        made = model.generate(
            source,
            min_new_tokens=_FEWEST_WRITTEN,
            max_new_tokens=most,
            output_logits=True,
            **settings,
        )
    return made["sequences"][:, :-1], made["sequences"].shape[1] - len(made["logits"])


def _step(ids: torch.Tensor, start: int) -> PlannedCall:
    return PlannedCall("decode", ((ids, torch.tensor([start])), {}), "decode", 1)
