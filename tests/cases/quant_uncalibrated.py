"""PT2E was converted without a calibration call, so its scales mean nothing."""

import torch
from support import quantized
from torch import nn

BACKEND = "xnnpack"


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.out(self.hidden(x).relu())


def build_float():
    torch.manual_seed(0)
    return Tagger().eval(), (torch.randn(4, 32),), None


def build(calibrate=False):
    model, args, _ = build_float()
    return (
        quantized(model, args, None if calibrate else [], is_dynamic=True, is_per_channel=True),
        args,
        None,
    )


def build_fixed():
    return build(calibrate=True)


def build_static():
    """Static and per tensor: it lowers and runs, with every scale 1 and the weights zero."""
    model, args, _ = build_float()
    return quantized(model, args, []), args, None
