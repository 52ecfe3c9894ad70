"""What `optimize` gains on a dozen pretrained models, most cut short, on one thread.

    python benchmarks/optimize.py [--backend B] [--min-sqnr DB] [NAME ...]

Each speed-up is over the model as it comes, timed in turn with it. The search's own time is
given as a multiple of one plain lowering, with `--against-plain`.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import models
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from models import cut, tokens
from transformers import AutoModelForTextEncoding

import explorer


def image() -> torch.Tensor:
    return models.crops(1, seed=0)[0][0]


MODELS: dict[str, Callable[[], tuple[Any, torch.Tensor]]] = {
    "distilgpt2": lambda: (cut(models.NAMES["distilgpt2"], use_cache=False), tokens()),
    "minilm": lambda: (cut(models.NAMES["minilm"]), tokens()),
    "whole-minilm": lambda: (cut(models.NAMES["minilm"], 6), tokens()),
    "whisper": lambda: (cut("openai/whisper-tiny", 1).encoder, torch.randn(1, 80, 3000)),
    "dinov2": lambda: (cut("facebook/dinov2-small"), image()),
    "vit": lambda: (cut("google/vit-base-patch16-224", 1, add_pooling_layer=False), image()),
    "resnet": lambda: (models.resnet().model, image()),
    "smollm2": lambda: (cut(models.NAMES["smollm2"], 1, use_cache=False), tokens()),
    "t5": lambda: (cut("google-t5/t5-small", 1, AutoModelForTextEncoding), tokens()),
    "distilbert": lambda: (
        cut("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 1),
        tokens(),
    ),
    "mpnet": lambda: (cut("sentence-transformers/all-mpnet-base-v2", 1), tokens()),
    "roberta": lambda: (cut("FacebookAI/roberta-base", 1, add_pooling_layer=False), tokens()),
    "wav2vec2": lambda: (cut("facebook/wav2vec2-base-960h", 1), torch.randn(1, 16000)),
}


def plain_seconds(model: torch.nn.Module, args: tuple[torch.Tensor]) -> float:
    started = time.perf_counter()
    program = torch.export.export(model, args)
    to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--backend", default="xnnpack")
    parser.add_argument("--min-sqnr", type=float)
    parser.add_argument("--against-plain", action="store_true", help="also time a plain lowering")
    flags = parser.parse_args()
    for name in flags.names:
        inner, example = MODELS[name]()
        model = models.FirstOutput(inner).eval()
        if flags.against_plain:
            # The first also pays for imports and caches, which the search then finds ready.
            _, plain = (plain_seconds(model, (example,)) for _ in range(2))
        started = time.perf_counter()
        result = explorer.optimize(
            model,
            (example,),
            backend=flags.backend,
            min_sqnr_db=flags.min_sqnr,
            threads=1,
            progress=False,
        )
        seconds = time.perf_counter() - started
        multiple = f", {seconds / plain:.1f} plain lowerings" if flags.against_plain else ""
        print(f"\n{name}, in {seconds:.0f} s{multiple}: {result}", flush=True)
        print(
            *(f"  left: {each}" for each in (result.best or result.baseline).findings.message[:3]),
            sep="\n",
        )
