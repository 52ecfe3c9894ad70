"""Sets up a causal language model with transformers' static cache, a prefill and decode steps."""

from typing import Any

import torch
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from explorer.errors import WrongValue
from explorer.fx.model_state import ModelState
from explorer.sources.calls import Generation, PlannedCall
from explorer.sources.hub.loading import ModelFiles, Pretrained, tokenized

_DECODE_STEPS, _SMALLEST_CACHE = 10, 128


def set_up(files: ModelFiles, kind: Any, length: int) -> Pretrained:
    """Load a causal language model, with a prompt of `length` tokens and its decode steps."""
    most = getattr(files.config.get_text_config(), "max_position_embeddings", None) or 2**31
    # Export takes an axis of length 1 to be fixed.
    if not 2 <= length <= most - _DECODE_STEPS:
        raise WrongValue(f"length must be from 2 to {most - _DECODE_STEPS} for {files.name}")
    processor, model = files.processor(), files.model(kind)
    tokenizer = getattr(processor, "tokenizer", processor)
    capacity = min(most, max(_SMALLEST_CACHE, 2 * length))
    model.generation_config.use_cache = True
    model.generation_config.cache_implementation = "static"
    try:
        module = TorchExportableModuleWithStaticCache(model, 1, capacity).eval()
        steps, tokens = _greedy(module, tokenized(tokenizer, length)["input_ids"])
    except Exception as error:
        raise WrongValue(
            f"{files.name} does not run with transformers' static cache, which is the only cache "
            f"that hf: sets up: {type(error).__name__}: {error}"
        ) from error
    positions = torch.export.Dim("positions", max=capacity - 1)
    return Pretrained(
        module,
        steps[0].inputs[1],
        f"a static cache of {capacity} positions, a dynamic length, a prefill of {length} tokens "
        f"of English prose, and {_DECODE_STEPS} greedy decode steps",
        {"input_ids": {1: positions}, "cache_position": {0: positions}},
        # Exported otherwise, the cache's buffers fail in decomposition.
        strict=True,
        steps=steps,
        generation=Generation(tokens, tokenizer.decode),
    )


def _greedy(module: Any, prompt: torch.Tensor) -> tuple[list[PlannedCall], tuple[int, ...]]:
    """Decode greedily in eager, and return the steps and their tokens.

    Each step's input is eager's last token, so a program's wrong token spoils no later step.
    """
    steps, tokens, ids, start = [], [], prompt, 0
    cache = [(each, each.clone()) for each in module.buffers(recurse=False)]
    with torch.no_grad(), ModelState(module).restored():
        for label in ("prefill", *["decode"] * _DECODE_STEPS):
            count = ids.shape[1]
            kwargs = {"input_ids": ids, "cache_position": torch.arange(start, start + count)}
            steps.append(PlannedCall("forward", ((), kwargs), label, count))
            tokens.append(int(module(**kwargs)[0, -1].argmax()))
            ids, start = torch.tensor([tokens[-1:]]), start + count
        for buffer, empty in cache:
            buffer.copy_(empty)
    return steps, tuple(tokens)
