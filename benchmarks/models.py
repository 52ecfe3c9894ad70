"""The Hugging Face models that the benchmarks and the slow tests use, on 1x32 tokens."""

import torch
from transformers import AutoModel, AutoModelForCausalLM

NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids)[0]


def build(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    kind = AutoModel if name == "minilm" else AutoModelForCausalLM
    model = kind.from_pretrained(NAMES[name], use_cache=False, dtype=torch.float32)
    ids = torch.randint(1000, 20000, (1, 32), generator=torch.Generator().manual_seed(0))
    return FirstOutput(model).eval(), (ids,)
