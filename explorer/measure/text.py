"""Has a program write text, in ExecuTorch's LLM runner where that can run it."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

from explorer.backends.runtime import CannotRun
from explorer.devices.device import CUT_SHORT, Prompt, RunFailed
from explorer.measure.harness import Harness
from explorer.record.calls import CalledStep, Text
from explorer.sources.generation import Continuation, Generation

# Tokenizers differ in the spaces that they put back, and in what they make of half a character.
_NOT_COMPARED = re.compile(r"[\s\ufffd]")


def check_text(harness: Harness) -> None:
    """Record the text that a model by name writes, beside the float model's."""
    record, generation = harness.record, harness.generation
    if generation is None or record.calls is None or record.failure:
        return
    steps = [each for each in record.calls.steps[generation.first_written :] if each.token]
    if generation.continuation:
        harness.stages.begin("verify", "generating in the LLM runner")
        record.text = _in_the_runner(harness, generation, generation.continuation, steps)
    elif steps:
        eagers = [each.eager_token.id for each in steps if each.eager_token]
        ours = _own_tokens(steps)
        has_more = len(ours) < len(eagers) and not set(ours) & set(generation.ends)
        written = _text(generation, ours) + CUT_SHORT * has_more
        record.text = Text(generation.prompt, _text(generation, eagers), written)


def _in_the_runner(
    harness: Harness, generation: Generation, given: Continuation, steps: Sequence[CalledStep]
) -> Text:
    eagers = _text(generation, given.eager_tokens)
    text = Text(generation.prompt, eagers, by_runner=True)
    if given.tokenizer is None:
        return dataclasses.replace(text, detail="the model has no tokenizer.json for the runner")
    prompt = Prompt(generation.prompt, given.tokenizer, given.bos_tokens, len(given.eager_tokens))
    try:
        written, prompt_tokens = harness.device.load(harness.program).generate(prompt)
    except CannotRun as reason:
        return dataclasses.replace(text, detail=str(reason))
    except RunFailed as error:
        # The runner logs what it loads before what went wrong.
        lines = [str(error), *error.output.strip().splitlines()[-1:]]
        why = f"TextLLMRunner fails: {'; '.join(lines)}"
        return dataclasses.replace(text, ok=False, detail=why)
    for end in generation.ends:
        written = written.partition(generation.text_of([end]))[0]
    text = dataclasses.replace(text, text=written)
    if given.prompt_tokens is None or not steps:
        return dataclasses.replace(text, detail="no steps were run on the runner's prompt")
    if prompt_tokens != given.prompt_tokens:
        counts = f"{prompt_tokens} tokens of the prompt, and the model's own {given.prompt_tokens}"
        return dataclasses.replace(text, ok=False, detail=f"the runner's tokenizer makes {counts}")
    expected = _text(generation, _own_tokens(steps))
    read, wanted = (_NOT_COMPARED.sub("", e) for e in (written.removesuffix(CUT_SHORT), expected))
    if written.endswith(CUT_SHORT) and not read:
        return dataclasses.replace(text, detail="the runner's first token is half a character")
    if read.startswith(wanted) or (written.endswith(CUT_SHORT) and wanted.startswith(read)):
        return dataclasses.replace(text, ok=True)
    why = (
        f"the runner's text does not start with {expected!r}, which the program gives step by step"
    )
    return dataclasses.replace(text, ok=False, detail=why)


def _own_tokens(steps: Sequence[CalledStep]) -> list[int]:
    """The tokens that the program would write alone: up to the first that is not eager's."""
    same = sum(1 for _ in itertools.takewhile(lambda each: each.token == each.eager_token, steps))
    return [each.token.id for each in steps[: same + 1] if each.token]


def _text(generation: Generation, tokens: Sequence[int]) -> str:
    """The text of these tokens, up to any that ends a text."""
    return generation.text_of([*itertools.takewhile(lambda e: e not in generation.ends, tokens)])
