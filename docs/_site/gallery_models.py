"""The gallery's models that are not given by name. The reports show this file as their source."""

import torch
from sklearn.datasets import load_sample_images
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

GPT = "distilbert/distilgpt2"
_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Classifier(torch.nn.Module):
    """ResNet-18, returning its logits."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(image).logits
        return logits


def crops(count: int) -> list[tuple[torch.Tensor]]:
    """Inputs for `Classifier`: normalised crops of scikit-learn's two sample photographs."""
    photos, generator = load_sample_images().images, torch.Generator().manual_seed(0)
    found = []
    for number in range(count):
        top, left = (int(torch.randint(most, (), generator=generator)) for most in (200, 400))
        pixels = torch.tensor(photos[number % 2][top : top + 224, left : left + 224]) / 255
        found.append((((pixels - _MEAN) / _STD).permute(2, 0, 1)[None].contiguous(),))
    return found


class Nucleus(torch.nn.Module):
    """One layer of distilgpt2, returning the probabilities of the likeliest next tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(GPT, n_layer=1, use_cache=False)

    def forward(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        probabilities = self.model(ids).logits[:, -1].softmax(-1)
        ranked, tokens = probabilities.sort(descending=True)
        kept = ranked * (ranked.cumsum(-1) - ranked < 0.9)
        return kept[:, :20], tokens[:, :20]

    def example(self) -> tuple[torch.Tensor]:
        """A short prompt."""
        tokenizer = AutoTokenizer.from_pretrained(GPT)
        return (tokenizer("The quick brown fox jumps over the", return_tensors="pt").input_ids,)
