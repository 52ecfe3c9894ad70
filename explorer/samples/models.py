"""The sample models. The explorer shows this file's source as it would a user's."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Sample = tuple[nn.Module, tuple[Tensor, ...]]


class SmallCNN(nn.Module):
    """Two convolutions, a batch norm and a linear classifier."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(16)
        self.body = nn.Conv2d(16, 32, 3, stride=2, padding=1)
        self.head = nn.Linear(32, 10)

    def forward(self, image: Tensor) -> Tensor:
        """The scores of ten classes for each image."""
        features = functional.relu(self.norm(self.stem(image)))
        features = functional.relu(self.body(features))
        pooled = features.mean((2, 3), keepdim=True)
        logits: Tensor = self.head(pooled.flatten(1))
        return logits


class TransformerBlock(nn.Module):
    """A pre-norm transformer layer: self-attention, then a feed-forward network."""

    def __init__(self, width: int = 128, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def split_heads(self, tokens: Tensor) -> Tensor:
        """Reshape to (batch, heads, length, head width)."""
        return tokens.reshape(tokens.size(0), tokens.size(1), self.heads, -1).transpose(1, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        """Transform a (batch, length, width) sequence."""
        normed = self.attention_norm(tokens)
        query = self.split_heads(self.query(normed))
        key = self.split_heads(self.key(normed))
        value = self.split_heads(self.value(normed))
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.mix(attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.widen(self.feed_norm(tokens)))
        result: Tensor = tokens + self.narrow(hidden)
        return result


class Vocoder(nn.Module):
    """Three 1-D convolutions. The middle one is weight-normalised, as in many speech models."""

    def __init__(self, channels: int = 48) -> None:
        super().__init__()
        self.lift = nn.Conv1d(16, channels, 3, padding=1)
        self.direction = nn.Parameter(torch.randn(channels, channels, 7))
        self.gain = nn.Parameter(torch.ones(channels, 1, 1))
        self.project = nn.Conv1d(channels, 1, 3, padding=1)

    def forward(self, mel: Tensor) -> Tensor:
        """A waveform with one sample for each frame of the spectrogram."""
        hidden = functional.relu(self.lift(mel))
        weight = self.gain * self.direction / self.direction.norm(dim=(1, 2), keepdim=True)
        hidden = functional.relu(functional.conv1d(hidden, weight, padding=3))
        return torch.tanh(self.project(hidden))


def _sample(make: Callable[[], nn.Module], *shape: int) -> Sample:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make().eval(), (torch.randn(shape),)


def cnn(side: int = 64) -> Sample:
    """A convolutional classifier that lowers cleanly."""
    return _sample(SmallCNN, 1, 3, side, side)


def transformer_block(length: int = 32) -> Sample:
    """One transformer layer, whose attention decomposes into ops that are not all delegated."""
    return _sample(TransformerBlock, 1, length, 128)


def slow_vocoder(frames: int = 800) -> Sample:
    """A model with one costly convolution that XNNPACK does not take."""
    return _sample(Vocoder, 1, 16, frames)
