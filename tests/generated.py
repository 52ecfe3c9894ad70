"""Models made of random layers, each of which keeps its input's shape."""

import torch
from hypothesis import strategies as st
from torch import nn


class Apply(nn.Module):
    """As in `support`, which would import the explorer into an oracle's process."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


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


# These take any number of rows of 32.
ON_ROWS = {
    "linear": lambda: nn.Linear(32, 32),
    "widened": lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32, bias=False)),
    "layer_norm": lambda: nn.LayerNorm(32),
    "attention": lambda: Apply(lambda x: (x @ x.transpose(1, 2) * 0.1).softmax(-1) @ x),
    "heads": lambda: Apply(lambda x: x.view(1, -1, 4, 8).transpose(2, 3).flatten(2)),
    **{name: LAYERS[name] for name in ("gelu", "cumsum", "residual", "root")},
}


class Blocks(nn.Module):
    def __init__(self, names, features):
        super().__init__()
        layers = (ON_ROWS[name] for name in ("linear", *names) * 2)
        self.layers, self.features = nn.Sequential(*(each() for each in layers)), features
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x, count):
        x = self.layers(x)
        if "state" in self.features:
            x = x + self.total.add_(x.mean((0, 1)))
        if "cond" in self.features:
            x = torch.cond(x.sum() > 0, lambda y: (y + y).relu(), lambda y: y.sigmoid(), (x,))
        if "item" in self.features:
            torch._check((start := count.item()) >= 0)
            torch._check(start <= 16)
            x = x.narrow(2, start, 16) * 2
        return x


def blocks(names, scheme, is_dynamic, features):
    """The exported program of a block that repeats, quantised by upstream's own calls."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao import quantization
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    module = Blocks(names, features).eval().requires_grad_(False)
    args = (torch.randn(1, 5, 32), torch.tensor(3))
    shapes = ({1: torch.export.Dim("rows", min=2, max=9)}, None) if is_dynamic else None
    if scheme == "8da4w":
        groups = quantization.PerGroup(32)
        config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, groups)
        quantization.quantize_(module, config)
    elif scheme:
        config = xnnpack_quantizer.get_symmetric_quantization_config(
            is_per_channel=True, is_dynamic=scheme == "int8_dynamic"
        )
        module = torch.export.export(module, args, dynamic_shapes=shapes).module()
        module = prepare_pt2e(module, xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
        # The scales' last bits depend on the number of threads.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        module(*args)
        torch.set_num_threads(threads)
        module = convert_pt2e(module)
    return torch.export.export(module, args, dynamic_shapes=shapes)
