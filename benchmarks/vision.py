"""A pretrained ResNet, and crops of the two photographs that scikit-learn ships."""

import torch
from models import FirstOutput
from sklearn.datasets import load_sample_images
from transformers import AutoModelForImageClassification

_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def resnet() -> torch.nn.Module:
    """ResNet-50 with one block in each stage."""
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    for stage in model.resnet.encoder.stages:
        del stage.layers[1:]
    return FirstOutput(model).eval()


def crops(count: int, seed: int, divisor: float = 255) -> list[tuple[torch.Tensor]]:
    """Each as the model's arguments. Pixels are divided by `divisor`, and then normalised."""
    photos, generator = load_sample_images().images, torch.Generator().manual_seed(seed)
    found = []
    for number in range(count):
        top, left = (int(torch.randint(most, (), generator=generator)) for most in (200, 400))
        pixels = torch.tensor(photos[number % 2][top : top + 224, left : left + 224]) / divisor
        found.append((((pixels - _MEAN) / _STD).permute(2, 0, 1)[None].contiguous(),))
    return found
