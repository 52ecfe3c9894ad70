"""Each rewrite, on generated calls: the ops are gone, and the results are eager's."""

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Apply, op_names
from torch import nn

from explorer.recipe.fixes.conv1d_as_product import Conv1dAsProduct
from explorer.recipe.fixes.drop_no_ops import DropNoOps
from explorer.recipe.fixes.expand_powers import ExpandPowers
from explorer.recipe.fixes.fold_constants import FoldConstants
from explorer.recipe.fixes.keep_dims import KeepDims
from explorer.recipe.fixes.products_as_linear import products_as_linear
from explorer.recipe.fixes.simplify_attention import plain_attention
from explorer.recipe.fixes.slice_for_padding import SliceForPadding

pytestmark = pytest.mark.both_pairs
few = settings(max_examples=5)
SHAPES = st.lists(st.integers(3, 5), min_size=2, max_size=4)


def several(strategy):
    """One model makes all of these calls, since each export takes long."""
    return st.lists(strategy, min_size=3, max_size=5)


def values(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def rewritten(rewrite, model, x, *, dynamic=False):
    """The edge graph after the rewrite, once its results have matched eager's."""
    shapes = (({0: torch.export.Dim.DYNAMIC},),) if dynamic else None
    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge(program, compile_config=config).transform([rewrite()]).exported_program()
    for each in (x, torch.cat([x, x])) if dynamic else (x,):
        torch.testing.assert_close(edge.module()(each), model(each))
    return edge.graph_module


def calls(graph_module, name):
    return [node for node in graph_module.graph.nodes if f"aten.{name}" in str(node.target)]


NO_OPS = (
    lambda x: x.expand(*x.shape),
    lambda x: x.expand(*[-1] * x.dim()),
    lambda x: x.clone(),
    lambda x: x.to(x.dtype, copy=True),
    lambda x: x.repeat(*[1] * x.dim()),
    lambda x: x[..., :99],
    lambda x: x.view(x.shape),
)
CHANGES = (
    lambda x: x.expand(1, *x.shape),
    lambda x: x[..., :1].expand(*x.shape),
    lambda x: x.to(torch.int32).float(),
    lambda x: x.repeat(*[1] * (x.dim() - 1), 2),
    lambda x: x[..., 1:],
    lambda x: x.transpose(-1, -2).contiguous(),
)


@few
@given(SHAPES, several(st.sampled_from(NO_OPS)), st.sampled_from(CHANGES), st.booleans())
def test_drop_no_ops_drops_those_and_no_others(shape, no_ops, change, dynamic):
    def padded_out(x):
        for no_op in no_ops:
            x = no_op(x)
        return change(x).sin()

    x = values(*shape)
    plain = rewritten(DropNoOps, Apply(lambda x: change(x).sin()), x, dynamic=dynamic)
    assert op_names(rewritten(DropNoOps, Apply(padded_out), x, dynamic=dynamic)) == op_names(plain)


def test_a_copy_of_an_input_that_is_then_written_to_keeps_the_old_values():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(3))

        def forward(self, x):
            before = self.last.clone()
            self.last.copy_(x)
            return before * 2, before

    edge = to_edge(torch.export.export(Delay(), (torch.ones(3),))).transform([DropNoOps()])
    lowered, eager = edge.exported_program().module(), Delay()
    for x in torch.arange(6.0).view(2, 3):
        torch.testing.assert_close(lowered(x), eager(x))


@few
@given(SHAPES, several(st.sampled_from([2, 3, 4, 2.0, 3.0, 5, -2, 0.5])), st.booleans())
def test_expand_powers(shape, powers, of_integers):
    x = (values(*shape).abs() * 3 + 1).to(torch.int64 if of_integers else torch.float32)
    powers = [abs(power) if of_integers else power for power in powers]
    graph = rewritten(ExpandPowers, Apply(lambda x: [x**power for power in powers]), x)
    for left in calls(graph, "pow"):
        assert left.args[1] not in (2, 3, 4) or (of_integers and isinstance(left.args[1], float))


@few
@given(SHAPES, several(st.tuples(*[st.integers(-1, 2)] * 4)), st.booleans())
def test_slice_for_padding(shape, paddings, dynamic):
    model = Apply(lambda x: [nn.functional.pad(x, each, value=7.0) for each in paddings])
    graph = rewritten(SliceForPadding, model, values(4, *shape), dynamic=dynamic)
    assert all(min(left.args[1]) >= 0 for left in calls(graph, "constant_pad_nd"))


REDUCTIONS = st.tuples(
    st.sampled_from([torch.mean, torch.sum, torch.amax, torch.amin]),
    st.sampled_from([[-1], [0], [1, 2], [-1, 0]]),
)


@few
@given(SHAPES, several(REDUCTIONS), st.booleans())
def test_keep_dims(shape, reductions, dynamic):
    model = Apply(lambda x: [reduce(x, axes) for reduce, axes in reductions])
    graph = rewritten(KeepDims, model, values(*shape, 1), dynamic=dynamic)
    left = [node for name in ("mean", "sum", "amax", "amin") for node in calls(graph, name)]
    assert left
    assert all(node.args[2] for node in left)


class WithConstants(nn.Module):
    ORIGINS = (
        lambda self: self.weight.t().softmax(0),
        lambda self: self.table[:3, :3] * 2,
        lambda self: torch.full((3, 3), 0.5).cumsum(0),
        lambda self: torch.ones_like(self.weight).tril(),
        lambda self: torch.arange(3).float().cos(),
        lambda self: torch.tensor([1.0, 2.0, 3.0]).exp(),
        lambda self: nn.functional.interpolate(self.table[None, None], (3, 3), mode="bicubic"),
    )

    def __init__(self, origins):
        super().__init__()
        self.origins, self.weight = origins, nn.Parameter(values(3, 3))
        self.register_buffer("table", values(8, 8))

    def forward(self, x):
        return [x * self.ORIGINS[at](self) for at in self.origins]


@few
@given(several(st.integers(0, len(WithConstants.ORIGINS) - 1)))
def test_fold_constants_leaves_only_what_reads_an_input(origins):
    graph = rewritten(FoldConstants, WithConstants(origins), values(3, 3))
    assert set(op_names(graph)) == {"aten.mul.Tensor"}


CONVOLUTIONS = st.fixed_dictionaries(
    {
        "kernel_size": st.integers(1, 5),
        "stride": st.integers(1, 4),
        "padding": st.integers(0, 3),
        "bias": st.booleans(),
    }
)


@few
@given(several(CONVOLUTIONS), st.integers(1, 2), st.integers(7, 12))
def test_conv1d_as_product_takes_plain_convolutions_and_leaves_the_rest(plain, batch, length):
    torch.manual_seed(0)
    others = (
        nn.Conv1d(2, 4, 3, dilation=2),
        nn.Conv1d(2, 4, 3, groups=2),
        nn.ConvTranspose1d(2, 2, 3),
    )
    chains = (
        nn.Sequential(nn.Conv1d(2, 3, **each), nn.GELU(), nn.Conv1d(3, 4, 1)) for each in plain
    )
    layers = [*chains, *others]
    model = Apply(lambda *given: [layer(given[-1]) for layer in given[:-1]], *layers)
    graph = rewritten(Conv1dAsProduct, model, values(batch, 2, length))
    assert len(calls(graph, "convolution")) == len(others)


class Products(nn.Module):
    FORMS = (
        lambda self, x: x @ self.own,
        lambda self, x: torch.mm(x[0], self.own),
        lambda self, x: torch.addmm(self.bias, x[0], self.own),
        lambda self, x: x @ self.tied.weight.T + self.tied(torch.tensor(1)),
        lambda self, x: x @ self.tied.weight.transpose(0, 1),
        lambda self, x: x[0].mm(self.tied.weight.t()),
        # These two are not `linear`, and the second needs the weight as it is stored.
        lambda self, x: torch.addmm(self.bias, x[0], self.read_twice, alpha=2),
        lambda self, x: x @ self.read_twice + self.read_twice[0],
    )

    def __init__(self, forms):
        super().__init__()
        self.forms, self.tied, self.bias = forms, nn.Embedding(4, 4), nn.Parameter(values(4))
        self.own, self.read_twice = nn.Parameter(values(4, 4)), nn.Parameter(values(4, 4) + 1)

    def forward(self, x):
        return [self.FORMS[at](self, x) for at in self.forms]


@settings(max_examples=8)
@given(several(st.integers(0, len(Products.FORMS) - 1)))
def test_products_as_linear_leaves_the_model_and_its_export_as_they_were(forms):
    model, x = Products(forms), values(2, 3, 4)
    expected, program = model(x), torch.export.export(model, (x,))
    changed = products_as_linear(program)
    for each in (changed.module(), program.module(), model):
        torch.testing.assert_close(each(x), expected)
    assert len(calls(changed.graph_module, "linear")) == sum(form < 6 for form in forms)


@given(
    st.sampled_from([(), (4,), (2, 4)]),
    st.sampled_from(["none", "causal", "bool", "float", "padding"]),
    st.sampled_from([None, 0.3]),
    st.sampled_from(["own keys", "grouped", "broadcast"]),
    st.lists(st.booleans(), min_size=15, max_size=15),
)
def test_plain_attention_is_attention_on_fully_masked_rows_too(batch, mask, scale, keys, seen):
    allowed = torch.tensor(seen).view(3, 5)
    allowed[1] = False
    extra = {
        "none": {},
        "causal": {"is_causal": True},
        "bool": {"attn_mask": allowed},
        "float": {"attn_mask": values(3, 5).masked_fill(~allowed, -torch.inf)},
        "padding": {"attn_mask": allowed[:1]},
    }[mask] | {"scale": scale, "enable_gqa": bool(batch) and keys == "grouped"}
    heads = {"own keys": 4, "grouped": 2, "broadcast": 1}[keys]
    key, value = values(2, *batch[:-1], *[heads] * bool(batch), 5, 8)
    query = values(*batch, 3, 8)
    torch.testing.assert_close(
        plain_attention(query, key, value, **extra),
        nn.functional.scaled_dot_product_attention(query, key, value, **extra),
    )
