"""Dynamic quantisation with per-tensor weights, which XNNPACK takes only per channel."""

import torch
from support import quantized
from torch import nn

BACKEND = "xnnpack"


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(256, 256), nn.Linear(256, 8)

    def forward(self, x):
        x = self.hidden(x).relu()
        return self.out(x)


def build_float():
    torch.manual_seed(0)
    return Tagger().eval(), (torch.randn(16, 256),), None


def build(per_channel=False):
    model, args, _ = build_float()
    return quantized(model, args, is_dynamic=True, is_per_channel=per_channel), args, None


def build_fixed():
    return build(per_channel=True)
