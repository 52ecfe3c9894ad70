"""The Hugging Face models that the benchmarks and the slow tests use."""

from typing import Any

import torch
from sklearn.datasets import load_sample_images
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
)

NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids)[0]


def cut(name: str, layers: int = 2, kind: Any = AutoModel, **settings: Any) -> Any:
    """A pretrained model's first layers."""
    return kind.from_pretrained(name, num_hidden_layers=layers, dtype=torch.float32, **settings)


def tokens(count: int = 128) -> torch.Tensor:
    return torch.randint(1000, 20000, (1, count), generator=torch.Generator().manual_seed(0))


def build(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    """On 1x32 tokens."""
    kind = AutoModel if name == "minilm" else AutoModelForCausalLM
    model = kind.from_pretrained(NAMES[name], use_cache=False, dtype=torch.float32)
    return FirstOutput(model).eval(), (tokens(32),)


def two_layers(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    """Its first two layers with no head, on 1x128 tokens."""
    return FirstOutput(cut(NAMES[name], use_cache=False)).eval(), (tokens(),)


def linears() -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    """400 MB of weights, and almost no graph."""
    layers = (torch.nn.Linear(5000, 5000) for _ in range(4))
    return torch.nn.Sequential(*layers).eval(), (torch.randn(1, 5000),)


def resnet() -> torch.nn.Module:
    """ResNet-50 with one block in each stage."""
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    for stage in model.resnet.encoder.stages:
        del stage.layers[1:]
    return FirstOutput(model).eval()


def crops(count: int, seed: int, divisor: float = 255) -> list[tuple[torch.Tensor]]:
    """Arguments for `resnet`, from scikit-learn's two photographs, divided and normalised."""
    photos, generator = load_sample_images().images, torch.Generator().manual_seed(seed)
    found = []
    for number in range(count):
        top, left = (int(torch.randint(most, (), generator=generator)) for most in (200, 400))
        pixels = torch.tensor(photos[number % 2][top : top + 224, left : left + 224]) / divisor
        found.append((((pixels - _MEAN) / _STD).permute(2, 0, 1)[None].contiguous(),))
    return found
