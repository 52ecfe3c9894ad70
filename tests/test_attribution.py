"""Which ops a delegate's call is credited with, on generated models.

Every layer has a width of its own, so the shape that a call writes tells which layer it computes.
"""

import ast
import re

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from support import Apply, explore, quantized, sheet
from torch import nn

from explorer import samples
from explorer.analysis import passes

pytestmark = pytest.mark.usefixtures("shared_children")

ACTIVATIONS = {"": nn.Identity, "relu": nn.ReLU, "relu6": nn.ReLU6, "sigmoid": nn.Sigmoid}
NORMS = {"": lambda width: nn.Identity(), "batch_norm": nn.BatchNorm2d}
# A layer: which earlier value it reads, counted back from the newest; its norm; its activation.
LAYER = st.tuples(
    st.integers(0, 2), st.sampled_from(list(NORMS)), st.sampled_from(list(ACTIVATIONS))
)
CHAIN_OF_FOUR = [(0, "batch_norm", "relu")] * 4
SIDE, FIRST_WIDTH = 6, 8


class Generated(nn.Module):
    """Convolutions, then linears on the last. Whatever no layer reads is returned."""

    def __init__(self, layers, linears):
        super().__init__()
        self.sources = [max(0, at - back) for at, (back, _, _) in enumerate(layers)]
        widths = [FIRST_WIDTH + 4 * at for at in range(len(layers) + len(linears) + 1)]
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(widths[source], width, 3, padding=1),
                NORMS[norm](width),
                ACTIVATIONS[name](),
            )
            for source, width, (_, norm, name) in zip(
                self.sources, widths[1:], layers, strict=False
            )
        )
        for at, name in enumerate(linears, len(layers)):
            self.layers.append(
                nn.Sequential(nn.Linear(widths[at], widths[at + 1]), ACTIVATIONS[name]())
            )
        self.width_of = {f"layers.{at}": width for at, width in enumerate(widths[1:])}
        self.eval()

    def forward(self, image):
        values = [image]
        for source, layer in zip(self.sources, self.layers, strict=False):
            values.append(layer(values[source]))
        features = values[-1].mean((2, 3), keepdim=True).flatten(1)
        for layer in self.layers[len(self.sources) :]:
            features = layer(features)
        return features, *(each for at, each in enumerate(values[:-1]) if at not in self.sources)


def generated(layers, linears):
    return Generated(layers, linears), (torch.randn(1, FIRST_WIDTH, SIDE, SIDE),)


def widths_credited(run, model, op_ids):
    """The widths of the layers that these ops are in. The pooling is in none."""
    modules = (".".join(module.split(".")[:2]) for module in run.ops.module[list(op_ids)])
    return {model.width_of[module] for module in modules if module}


def layer_ops(run):
    return set(run.ops.id[run.ops.module != ""])


def dims(text):
    return ast.literal_eval(re.search(r"\[.*?\]", text)[0])


def vulkan_calls(run):
    """The width that each call which computes writes, with the ops that it is credited with."""
    tensors = {(row["partition"], row["value"]): row["tensor"] for row in sheet(run, "Tensors")}
    for row in sheet(run, "Calls and debug handles"):
        if not re.search("prepack|clone|view|squeeze", row["call"]):
            yield dims(tensors[row["partition"], row["values"].split()[-1]])[1], row["op_ids"]


def xnnpack_calls(run):
    for row in sheet(run, "Serialised graph"):
        if not re.search("Transpose|Reshape", row["node"]):
            yield max(dims(row["tensors"].partition("output: ")[2])), row["op_ids"]


@pytest.mark.parametrize(
    ("backend", "calls"), [("vulkan", vulkan_calls), ("xnnpack", xnnpack_calls)]
)
@settings(max_examples=4)
@example(layers=CHAIN_OF_FOUR, linears=["relu", ""])
@given(
    layers=st.lists(LAYER, min_size=2, max_size=4),
    linears=st.lists(st.sampled_from(list(ACTIVATIONS)), max_size=2),
)
@pytest.mark.slow
def test_each_call_is_credited_with_the_ops_of_its_own_layer(backend, calls, layers, linears):
    model, args = generated(layers, linears)
    run = explore(model, args, "preprocess", backend=backend)
    assert run.failure is None
    credited = set()
    for width, op_ids in calls(run):
        assert widths_credited(run, model, op_ids) <= {width}
        assert credited.isdisjoint(op_ids)
        credited.update(op_ids)
    assert layer_ops(run) & set(run.ops.id[run.ops.backend.notna()]) <= credited
    for row in sheet(run, "Constants"):
        assert widths_credited(run, model, row["op_ids"]) == {dims(row["tensor"])[0]}


# Each example takes seconds, which is too slow to shrink.
@settings(max_examples=2, phases=[Phase.explicit, Phase.generate])
@example(layers=CHAIN_OF_FOUR, linears=["relu", "sigmoid"], freezing=True)
@given(
    layers=st.lists(LAYER, min_size=3, max_size=4),
    linears=st.just(["sigmoid"]),
    freezing=st.booleans(),
)
def test_each_aoti_launch_is_credited_with_the_layers_whose_values_it_touches(
    layers, linears, freezing
):
    model, args = generated(layers, linears)
    run = explore(
        model, args, "codegen", backend="aoti", fixes=["inductor:freezing=true"] if freezing else []
    )
    kernels = run._index.record.codegen[0].kernels
    for kernel in kernels:
        written = [dims(each.shape) for each in kernel.buffers if each.role == "write"]
        credited = widths_credited(run, model, kernel.op_ids)
        if kernel.kind == "fallback":
            assert credited == {written[0][1]}
            assert re.search("conv|linear", run.ops.op[kernel.op_ids[0]])
            assert freezing or len(kernel.op_ids) == 1
        else:
            # A kernel writes a layer's result, or lays out that layer's weight or input.
            sizes = {size for shape in written for size in shape[:2]}
            first = {model.width_of[f"layers.{at}"] for at, s in enumerate(model.sources) if not s}
            assert credited <= sizes | (first if FIRST_WIDTH in sizes else set())
    assert layer_ops(run) <= {op_id for kernel in kernels for op_id in kernel.op_ids}


def test_layers_of_one_shape_are_told_apart_on_vulkan():
    layers = [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()) for _ in range(3)]
    run = explore(
        nn.Sequential(*layers).eval(), (torch.ones(1, 4, 6, 6),), "preprocess", backend="vulkan"
    )
    assert [sorted(row["op_ids"]) for row in sheet(run, "Fused patterns")] == [
        [0, 1],
        [2, 3],
        [4, 5],
    ]


@pytest.mark.parametrize("backend", ["vulkan", "xnnpack"])
def test_quantised_layers_keep_their_own_ops(backend):
    layers = [nn.Linear(8, 12), nn.Linear(12, 16), nn.Linear(16, 20)]
    model = Apply(lambda first, second, third, x: third(second(first(x))), *layers)
    args = (torch.randn(4, 8),)
    run = explore(quantized(model, args, is_per_channel=True), args, "preprocess", backend=backend)
    products = run.ops[run.ops.op.str.contains("linear|addmm")]
    held = [set(node.op_ids) & set(products.id) for node in run._index.record.delegate_nodes]
    assert len(products) == 3
    assert {len(each) for each in held if each} == {1}
    assert set().union(*held) == set(products.id)


@pytest.mark.both_pairs
def test_the_samples_batch_norm_is_fused_into_the_first_convolution():
    run = explore(*samples.cnn(8), "preprocess", backend="vulkan")
    fused = [list(run.ops.module[sorted(row["op_ids"])]) for row in sheet(run, "Fused patterns")]
    assert fused == [["stem", "norm", ""], ["body", ""], ["head", "head"]]
    assert "default_1" not in " ".join(fate.words for fate in passes.fates(run._index)[1])
