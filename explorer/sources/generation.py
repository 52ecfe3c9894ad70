"""How a model that writes text is driven, a token at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from explorer.sources.calls import PlannedCall
from explorer.sources.eager import Inputs

PROMPT_TOKENS, DECODE_STEPS = 32, 10


@dataclass(frozen=True)
class Passage:
    """Real text on which a quantised language model is judged.

    Attributes:
        ids: Its tokens, as a batch of one.
        logits: The float model's, at every position.
    """

    ids: torch.Tensor
    logits: torch.Tensor


@dataclass(frozen=True)
class Continuation:
    """What ExecuTorch's LLM runner needs to continue the prompt, and what the float model wrote.

    Attributes:
        tokenizer: The model's `tokenizer.json`, if it has one.
        prompt_tokens: How many tokens the model's own tokenizer makes of the prompt. None if they
            are not those of the first step.
        bos_tokens: How many of those it puts before the text.
    """

    tokenizer: Path | None
    prompt_tokens: int | None
    bos_tokens: int
    eager_tokens: tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    """A model's decoder, and what the float model writes in the workload's steps.

    Attributes:
        step: Makes the call that takes these tokens, from this position on.
        context: How many positions the cache holds.
        tokens: The float model's likeliest token after each step; None after one that gives none.
        first_written: The first step whose token belongs to the text.
        banned: The tokens that the model's own settings never let it choose.
        ends: The tokens that end a text.
        passage: Scores the text for the `accuracy` claim, once.
    """

    step: Callable[[torch.Tensor, int], PlannedCall]
    context: int
    tokens: tuple[int | None, ...] = ()
    text_of: Callable[[Sequence[int]], str] = str
    prompt: str = ""
    first_written: int = 0
    banned: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    continuation: Continuation | None = None
    passage: Callable[[], Passage] | None = None


def listed(ids: int | list[int] | None) -> tuple[int, ...]:
    """Token ids as a tuple, from a config's one id, list of them, or None."""
    if ids is None:
        return ()
    return (ids,) if isinstance(ids, int) else tuple(ids)


def likeliest(logits: torch.Tensor, banned: Sequence[int] = ()) -> int:
    """The token that greedy decoding takes after the last position of a batch of one."""
    scores = logits.reshape(-1, logits.shape[-1])[-1].clone()
    scores[list(banned)] = -torch.inf
    return int(scores.argmax())


def runner_steps(
    example: Inputs, metadata: Mapping[str, Any]
) -> tuple[Generation, list[PlannedCall]] | None:
    """The calls that ExecuTorch's LLM runner would make, on the example's tokens repeated.

    None unless the constant methods in `metadata`, and the example, are those of such a model.
    """
    leaves, structure = pytree.tree_flatten(example)
    longest = metadata.get("get_max_seq_len")
    context = metadata.get("get_max_context_len", longest)
    ranks = [
        each.dim() for each in leaves if torch.is_tensor(each) and not each.is_floating_point()
    ]
    has_sizes = isinstance(longest, int) and isinstance(context, int) and longest > 1
    if not (has_sizes and metadata.get("use_kv_cache") and ranks == [2, 1] and len(leaves) == 2):
        return None
    tokens, positions = leaves
    is_dynamic = bool(metadata.get("enable_dynamic_shape"))
    if tokens.size(0) != 1 or (tokens.size(1) > 1) != is_dynamic:
        return None

    def step(ids: torch.Tensor, start: int) -> PlannedCall:
        count = ids.size(1)
        at = torch.arange(start, start + (count if len(positions) > 1 else 1))
        inputs = structure.unflatten([ids.to(tokens.dtype), at.to(positions.dtype)])
        return PlannedCall("forward", inputs, "prefill" if count > 1 else "decode", count)

    # Upstream's exporter allows one token fewer than its metadata says.
    first = min(PROMPT_TOKENS, longest - 1) if is_dynamic else 1  # type: ignore[operator]
    text = tokens.repeat(1, first + DECODE_STEPS)[:, : min(first + DECODE_STEPS, context)]
    later = (step(text[:, at : at + 1].clone(), at) for at in range(first, text.size(1)))
    return Generation(step, context), [step(text[:, :first].clone(), 0), *later]
