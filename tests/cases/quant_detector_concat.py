"""Pixel boxes and 0..1 scores are joined under one int8 scale, so every score becomes zero."""

import torch
from support import quantized
from torch import nn

BACKEND = "xnnpack"


class Head(nn.Module):
    def __init__(self, joined):
        super().__init__()
        self.joined = joined
        self.box, self.label = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        boxes = self.box(x).sigmoid() * 640.0
        scores = self.label(x).sigmoid()
        if self.joined:
            return torch.cat([boxes, scores], 1)
        return boxes, scores


def build_float(joined=True):
    torch.manual_seed(0)
    return Head(joined).eval(), (torch.randn(1, 8, 6, 6),), None


def build(joined=True):
    model, args, _ = build_float(joined)
    return quantized(model, args, is_per_channel=True), args, None


def build_fixed():
    return build(joined=False)
