"""The cache's write position is a Python int, which export freezes: later calls are wrong."""

import torch
from torch import nn

BACKEND = "xnnpack"
CALLS = 3


class Stream(nn.Module):
    def __init__(self, tensor):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.register_buffer("frames", torch.zeros(6, 8))
        if tensor:
            self.register_buffer("filled", torch.zeros(1, dtype=torch.long))
        else:
            self.filled = 0

    def forward(self, x):
        self.frames[self.filled] = self.mix(x)
        self.filled += 1
        return self.frames.sum(0)


def build(tensor=False):
    torch.manual_seed(0)
    return Stream(tensor).eval().requires_grad_(False), (torch.randn(8),), None


def build_fixed():
    return build(tensor=True)
