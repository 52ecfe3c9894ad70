"""Sets up a causal language model as an app would ship it, with a prefill and decode steps."""

import functools
import importlib
from importlib import resources
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from explorer.capture.exporting import sharing_weights
from explorer.errors import WrongValue
from explorer.fx.llm_ops import attention_in_plain_ops
from explorer.recipe.model_code import ModelCode
from explorer.recipe.recipe import LLM_KERNELS
from explorer.sources.calls import PlannedCall
from explorer.sources.defaults import Defaults
from explorer.sources.generation import (
    DECODE_STEPS,
    PROMPT_TOKENS,
    Continuation,
    Generation,
    Passage,
    likeliest,
    listed,
)
from explorer.sources.hub import Request, wrappers
from explorer.sources.hub.examples import example_text
from explorer.sources.hub.loading import ModelFiles, Pretrained, StandIn, why_no_cache

_WRITTEN = 32
# The arena is planned for the longest prefill. The runner cuts a longer prompt into such pieces.
_CONTEXT, _PREFILL = 2048, 128
# The float model's logits are kept for each token, and a vocabulary may have 250,000 entries.
_MOST_SCORED = 512


@torch.no_grad()
def set_up(files: ModelFiles, kind: Any, request: Request) -> Pretrained:
    """Load a causal language model, with a prompt and its decode steps."""
    length = request.length or PROMPT_TOKENS
    context = _context(files, length, request.context)
    processor = files.processor()
    if why := why_no_cache(files.name):
        raise WrongValue(why)
    model = files.model(kind)
    tokenizer = getattr(processor, "tokenizer", processor)
    wrappers.use_linear_layers(plain := sharing_weights(model))
    prompt = example_text(tokenizer, length)["input_ids"]
    try:
        tokens = _greedy(model, prompt, min(_WRITTEN, context - length + 1))
        later = (_step(torch.tensor([[each]]), length + at) for at, each in enumerate(tokens))
        steps = [_step(prompt, 0), *later][: DECODE_STEPS + 1]
        module = wrappers.LanguageModel(sharing_weights(plain), context).eval()
        expected = _first_logits(module, steps)
    except Exception as error:
        raise WrongValue(
            f"{files.name} does not run with transformers' static cache, which is the only cache "
            f"that hf: sets up: {type(error).__name__}: {error}"
        ) from error
    prefill = min(max(_PREFILL, length), context - 1)
    positions = torch.export.Dim("positions", max=prefill)
    code = functools.partial(_code, files, model, length, context)
    fused, why_not = _with_llm_ops(plain, context, steps, expected)
    ends = listed(model.generation_config.eos_token_id) or listed(tokenizer.eos_token_id)
    bos_tokens = int(prompt[0, 0] == tokenizer.bos_token_id)
    text = tokenizer.decode(prompt[0, bos_tokens:], clean_up_tokenization_spaces=False)
    prompt_tokens = length if tokenizer(text).input_ids == prompt[0].tolist() else None
    scored = _scored(tokenizer, request.text, min(context, _MOST_SCORED))
    return Pretrained(
        module,
        {"forward": steps[0].inputs[1]},
        f"a cache of {context:,} positions, up to {prefill:,} tokens a call, the head on the last "
        f"position and the LLM runner's metadata; run on a prefill of {length} tokens of English "
        f"prose and {DECODE_STEPS} greedy decode steps",
        code(wrappers.LanguageModel),
        {"forward": {"input_ids": {1: positions}, "cache_position": {0: positions}}},
        Defaults((), _metadata(model, tokenizer, prefill, context, ends), is_language_model=True),
        steps,
        Generation(
            _step,
            context,
            tokens[: len(steps)],
            tokenizer.decode,
            text,
            ends=ends,
            continuation=Continuation(
                files.file("tokenizer.json"), prompt_tokens, bos_tokens, tokens
            ),
            passage=functools.cache(lambda: _passage(plain, scored)),
        ),
        StandIn(fused, why_not, code(wrappers.LanguageModelWithLlmOps, LLM_KERNELS)),
    )


def _context(files: ModelFiles, length: int, given: int | None) -> int:
    """The cache's positions, once they are checked against the model's and the prompt's."""
    most = getattr(files.config.get_text_config(), "max_position_embeddings", None) or 2**31
    if given and not 2 + DECODE_STEPS <= given <= most:
        raise WrongValue(f"context must be from {2 + DECODE_STEPS} to {most} for {files.name}")
    longest = (given or most) - DECODE_STEPS
    # Export takes an axis of length 1 to be fixed.
    if not 2 <= length <= longest:
        within = f"a context of {given}" if given else files.name
        raise WrongValue(f"length must be from 2 to {longest} for {within}, and is {length}")
    return given or min(most, max(_CONTEXT, 2 * length))


def _step(ids: torch.Tensor, start: int) -> PlannedCall:
    count = ids.shape[1]
    kwargs = {"input_ids": ids, "cache_position": torch.arange(start, start + count)}
    return PlannedCall("forward", ((), kwargs), "prefill" if count > 1 else "decode", count)


def _greedy(model: Any, ids: torch.Tensor, count: int) -> tuple[int, ...]:
    """The tokens that the model writes as transformers runs it, with none of our wrappers."""
    tokens, cache = [], None
    for _ in range(count):
        output = model(ids, cache=cache, use_cache=True)
        tokens.append(likeliest(output.logits))
        ids, cache = torch.tensor([tokens[-1:]]), output.cache
    return tuple(tokens)


def _first_logits(module: torch.nn.Module, steps: list[PlannedCall]) -> torch.Tensor:
    """The logits of the prefill and of one decode step. The module's cache is left empty."""
    logits = torch.cat([module(**step.inputs[1])[:, -1] for step in steps[:2]])
    for buffer in module.buffers(recurse=False):
        buffer.zero_()
    return logits


def _with_llm_ops(
    model: Any, context: int, steps: list[PlannedCall], expected: torch.Tensor
) -> tuple[torch.nn.Module | None, str]:
    """The model with ExecuTorch's attention and cache ops, or why they would change its results."""
    cache = model(steps[0].inputs[1]["input_ids"][:, :1], use_cache=True).cache
    if (window := min(getattr(e, "sliding_window", context) for e in cache.layers)) < context:
        return (
            None,
            f"it attends to a window of {window:,} positions, which is less than the context",
        )
    try:
        for name in LLM_KERNELS:
            importlib.import_module(name)
        module = wrappers.LanguageModelWithLlmOps(sharing_weights(model), context).eval()
        with attention_in_plain_ops():
            difference = (_first_logits(module, steps) - expected).norm() / expected.norm()
    except Exception as error:
        return None, f"it does not run with those ({type(error).__name__})"
    return (module, "") if difference < 1e-4 else (None, "those would change its results")


def _metadata(
    model: Any, tokenizer: Any, prefill: int, context: int, ends: tuple[int, ...]
) -> dict[str, Any]:
    """The constant methods that ExecuTorch's LLM runners read."""
    found = {
        "get_max_seq_len": prefill,
        "get_max_context_len": context,
        "get_vocab_size": model.config.get_text_config().vocab_size,
        "get_bos_id": tokenizer.bos_token_id,
        "get_eos_ids": list(ends) or None,
        "use_kv_cache": True,
        "enable_dynamic_shape": True,
    }
    return {name: value for name, value in found.items() if value is not None}


def _scored(tokenizer: Any, given: str | None, most: int) -> torch.Tensor:
    """The tokens of the user's text, or else of the opening of Alice's Adventures in Wonderland."""
    if given is None:
        given = resources.files(__package__).joinpath("passage.txt").read_text("utf-8")
    text = given.strip()
    ids: torch.Tensor = tokenizer(
        text, truncation=True, max_length=most, return_tensors="pt"
    ).input_ids
    if ids.shape[1] < 2:
        raise WrongValue("text has fewer than two tokens; a few hundred show a model's accuracy")
    return ids


@torch.no_grad()
def _passage(model: Any, ids: torch.Tensor) -> Passage:
    return Passage(ids, model(ids, use_cache=False).logits)


def _code(
    files: ModelFiles,
    model: Any,
    length: int,
    context: int,
    wrapper: type,
    kernels: tuple[str, ...] = (),
) -> ModelCode:
    has_conv1d = any(isinstance(each, Conv1D) for each in model.modules())
    return files.code(
        *["use_linear_layers(model)"] * has_conv1d,
        f"model = {wrapper.__name__}(model, context={context}).eval()",
        f'prompt = example_text(processor, {length})["input_ids"]',
        f'inputs = {{"input_ids": prompt, "cache_position": torch.arange({length})}}',
        examples={"forward": "(), inputs"},
        pasted=(*[wrappers.use_linear_layers] * has_conv1d, wrapper, example_text),
        kernels=kernels,
    )
