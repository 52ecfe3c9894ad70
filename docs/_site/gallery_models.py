"""The gallery's models that are not given by name. The reports show this file as their source."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

GPT = "distilbert/distilgpt2"


class Classifier(torch.nn.Module):
    """ResNet-18, returning its logits."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(image).logits
        return logits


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
