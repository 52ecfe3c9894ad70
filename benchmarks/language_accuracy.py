"""What each way to quantise costs a language model, in eager. `max_kl`'s default comes from this.

python benchmarks/language_accuracy.py [NAME ...]
"""

import copy
import sys
from importlib import resources

import torch
import transformers
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, PerGroup

from explorer.quantize.logits import Divergence
from explorer.recipe.flows import quantize_modules
from explorer.sources.hub.wrappers import use_linear_layers

NAMES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2")
HQQ = {"intx_choose_qparams_algorithm": "hqq_scale_only"}
# The weights' type and grouping, further settings, and whether the head stays in float.
SCHEMES = {
    "int8": (torch.int8, PerAxis(0), {}, False),
    "8da4w": (torch.int4, PerGroup(32), HQQ, False),
    "8da4w, head in float": (torch.int4, PerGroup(32), HQQ, True),
    "8da4w, plain scales": (torch.int4, PerGroup(32), {}, False),
    "int4 by channel": (torch.int4, PerAxis(0), {}, False),
    "int3 in groups": (torch.int3, PerGroup(32), HQQ, False),
}


def texts() -> list[str]:
    """The default passage, and two of other kinds: a manual's prose, and code."""
    from pydoc_data.topics import topics

    passage = resources.files("explorer.sources.hub").joinpath("passage.txt").read_text("utf-8")
    code = resources.files("json").joinpath("scanner.py").read_text("utf-8")
    return [passage.strip(), " ".join(topics["objects"].split()), code]


@torch.no_grad()
def measure(name: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    use_linear_layers(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = [tokenizer(each, return_tensors="pt").input_ids[:, :350] for each in texts()]
    wanted = [model(each).logits for each in batches]
    for scheme, (dtype, grouping, more, keeps_head) in SCHEMES.items():
        config = Int8DynamicActivationIntxWeightConfig(dtype, grouping, **more)
        quantize_modules(own := copy.deepcopy(model), config, ["lm_head"] * keeps_head, True)
        found = []
        for ids, logits in zip(batches, wanted, strict=True):
            divergence = Divergence()
            divergence.add(logits, own(ids).logits, ids)
            found.append(divergence.figures())
        kl = ", ".join(f"{each['kl']:.2f}" for each in found)
        rise = found[0]["perplexity"] / found[0]["float_perplexity"]
        start = own.generate(batches[0][:, :12], max_new_tokens=16, do_sample=False)[0, 12:]
        print(f"| {name} | {scheme} | {kl} | {rise:.2f}x | {tokenizer.decode(start)!r}", flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or NAMES:
        measure(each)
