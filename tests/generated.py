"""Models made of random layers, each of which keeps its input's shape."""

import torch
from hypothesis import strategies as st
from support import Apply
from torch import nn

LAYERS = {
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "linear": lambda: nn.Linear(6, 6),
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "batch_norm": lambda: nn.BatchNorm2d(4),
    "layer_norm": lambda: nn.LayerNorm(6),
    "pool": lambda: nn.AvgPool2d(3, 1, 1),
    "cumsum": lambda: Apply(lambda x: x.cumsum(1)),
    "residual": lambda: Apply(lambda x: x + x.sin()),
    "transpose": lambda: Apply(lambda x: x.transpose(2, 3)),
    "integer": lambda: Apply(lambda x: (x.long() + 1).float()),
    "root": lambda: Apply(lambda x: x.abs() ** 0.3),
}
NAMES = st.lists(st.sampled_from(sorted(LAYERS)), min_size=2, max_size=5, unique=True)


def model(names):
    return nn.Sequential(*(LAYERS[name]() for name in names)).eval(), (torch.ones(1, 4, 6, 6),)
