"""An exact fix is exact off the example too. Eager mode gives the expected values."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from executorch.backends.vulkan.quantizer import vulkan_quantizer
from executorch.exir import to_edge
from executorch.runtime import Runtime
from support import Apply, explore, op_names, pasted
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import explorer
from explorer.recipe import fixes
from explorer.recipe.fixes.conv1d_as_product import CancelTransposes, Conv1dAsProduct
from explorer.recipe.fixes.last_logits import LastLogits, LastLogitsFix
from explorer.recipe.fixes.simplify_attention import plain_attention
from explorer.recipe.from_arguments import make_recipe
from explorer.recipe.reexport import exported_like
from explorer.recipe.script import script

pytestmark = [pytest.mark.both_pairs, pytest.mark.usefixtures("shared_children")]
attention = nn.functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fixed_pte(model, calls, names, backend="portable", shapes=None, **tolerance):
    """The file that the fixes' script gives, once it has matched eager on each call in turn."""
    program = torch.export.export(model, calls[0], dynamic_shapes=shapes)
    pte = pasted(script(fixes.applied(make_recipe(backend), names), ["forward"]), program)
    method, eager = Runtime.get().load_program(pte).load_method("forward"), copy.deepcopy(model)
    for call in calls:
        expected = pytree.tree_leaves(eager(*call))
        torch.testing.assert_close(list(method.execute(call)), expected, **tolerance)
    return pte


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_attention_keeps_its_precision_on_large_scores_and_padded_rows(dtype):
    query, key, value = torch.randn(3, 1, 2, 8, 64).to(dtype)
    mask = torch.zeros(8, 8, dtype=dtype)
    mask[0], mask[1], mask[:, 2] = torch.finfo(dtype).min, -torch.inf, torch.finfo(dtype).min
    mask[1, 2] = -torch.inf
    for shift in (0, 2, 10):
        given = (query + shift, key - shift, value, mask)
        expected = attention(*(each.float() for each in given)).to(dtype)
        torch.testing.assert_close(plain_attention(*given), expected, rtol=0.01, atol=1e-3)


def test_attention_is_right_at_other_lengths_with_grouped_keys_and_a_view_after_it():
    def attend(x, memory, seen):
        query, key = x.transpose(1, 2), memory.transpose(1, 2)
        causal = attention(query, key, key, is_causal=True, enable_gqa=True)
        masked = attention(query, key, key, seen, enable_gqa=True)
        return [each.transpose(1, 2).contiguous().view(2, -1, 32) for each in (causal, masked)]

    calls = [
        (torch.randn(2, own, 4, 8), torch.randn(2, other, 2, 8), torch.rand(own, other) > 0.6)
        for own, other in ((3, 5), (7, 2), (1, 1), (9, 9))
    ]
    own, other = Dim("own", max=9), Dim("other", max=9)
    shapes = (({1: own}, {1: other}, {0: own, 1: other}),)
    fixed_pte(Apply(attend), calls, ["simplify_attention"], "xnnpack", shapes)


class Caches(nn.Module):
    """Buffers that are viewed, summed into, returned and shifted, and one that is only written."""

    def __init__(self):
        super().__init__()
        for name in ("ring", "viewed", "summed", "returned", "older", "newer"):
            self.register_buffer(name, torch.zeros(4, 3))
        self.weight = nn.Parameter(torch.randn(3, 3), requires_grad=False)

    def forward(self, x, at):
        self.ring[at - 1] = x @ self.weight
        old = self.viewed.clone().view(-1)
        self.viewed[at] = x
        self.summed.index_put_((at,), x, accumulate=True)
        self.returned[at] = x
        before = self.newer.clone().view(3, 4)
        self.newer.copy_(self.ring * 2)
        oldest = self.older + 1
        self.older.copy_(before.view(4, 3))
        raw = self.ring.view(-1).sin().view(4, 3) + self.summed
        patched = raw.index_put((at,), x * 3)
        return raw, patched, old.sin() + self.viewed.view(-1), self.returned, oldest


def test_writes_in_place_spare_what_is_still_needed_and_take_negative_indices():
    calls = [(torch.randn(1, 3), torch.tensor([at])) for at in (2, 0, -3, 2, 3)]
    names = ["drop_no_ops", "write_in_place", "products_as_linear"]
    assert b"aten::index_put_" in fixed_pte(Caches(), calls, names)


class Halves(nn.Module):
    """A buffer that starts at `start`, of which each call writes one half from the other."""

    def __init__(self, start):
        super().__init__()
        self.register_buffer("held", torch.full((2, 4, 6), start))

    def forward(self, x):
        self.held[0] = self.held[1] + x[0]
        return self.held * x


class Changed(NamedTuple):
    """A model of one `[2, 4, 6]` input whose file a fix changes, with this argument and backend."""

    build: Callable
    argument: str = ""
    backend: str = "portable"


def of(function, *layers):
    return lambda: Apply(function, *(layer() for layer in layers))


def linear():
    return nn.Linear(6, 6)


CHANGED = {
    "fold_constants": Changed(of(lambda x: x * torch.arange(6.0).cos())),
    "simplify_attention": Changed(of(lambda x: attention(x, x, x, x[..., :4] > 1))),
    "drop_no_ops": Changed(of(lambda x: x.sin().expand_as(x).cos())),
    "expand_powers": Changed(of(lambda x: x**3)),
    "slice_for_padding": Changed(of(lambda x: nn.functional.pad(x, (-1, 2)))),
    "keep_dims": Changed(of(lambda x: x.mean(1))),
    "conv1d_as_product": Changed(of(lambda conv, x: conv(x), lambda: nn.Conv1d(4, 3, 3))),
    "products_as_linear": Changed(of(lambda held, x: x @ held.weight, linear)),
    "init_buffers": Changed(lambda: Halves(5.0)),
    "write_in_place": Changed(lambda: Halves(0.0)),
    "contiguous": Changed(of(lambda x: x.mT.cumsum(1).contiguous()), "cumsum"),
    "decompose": Changed(of(lambda x: tuple(x.sort(1))), "sort"),
    "keep_on_cpu": Changed(of(lambda x: x.sigmoid().relu()), "aten.relu.default", "xnnpack"),
    "store_once": Changed(
        of(lambda head, x: head(nn.functional.embedding(x.argmax(-1), head.weight)), linear),
        backend="xnnpack",
    ),
    "add_backend": Changed(of(lambda x: x.sigmoid()), "xnnpack"),
    "option": Changed(
        of(lambda x: nn.functional.linear(x, x[0].sin())),
        "force_non_static_weights_for_f32_linear=true",
        "xnnpack",
    ),
}
# These need several methods, quantised kernels, a compiler, a .ptd, or a model that fails without
# them. The test of folding below, test_fixes, test_state, test_cases and test_experiments
# cover them.
CHECKED_ELSEWHERE = {"share_state", "fuse_quantization", "inductor", "no_grad", "external_weights"}
CHECKED_ELSEWHERE |= {"plain_outputs"}
# Where the argument decides, `exact` is a property.
MAY_BE_EXACT = {name for name, kind in fixes.FIXES.items() if kind.exact is not False}


@pytest.mark.parametrize("name", sorted(MAY_BE_EXACT - CHECKED_ELSEWHERE))
def test_every_fix_that_is_declared_exact_changes_a_file_and_not_its_outputs(name):
    build, argument, backend = CHANGED[name]
    model, fix = build(), fixes.FIXES[name](argument)
    calls = [(torch.randn(2, 4, 6) * scale,) for scale in (1, 3, 0, -0.01)]
    plain = pasted(script(make_recipe(backend), ["forward"]), torch.export.export(model, calls[0]))
    assert fix.exact
    assert fixed_pte(model, calls, [str(fix)], backend) != plain


def test_write_in_place_is_not_offered_where_a_view_of_the_old_values_is_read_later():
    class Late(Caches):
        def forward(self, x, at):
            new = self.ring.index_put((at,), x)
            change = new.view(-1) - self.ring.view(-1)
            self.ring.copy_(new)
            return change

    run = explore(Late(), (torch.randn(1, 3), torch.tensor([1])), "tag", backend="portable")
    with pytest.raises(ValueError, match="no code"):
        run.script("write_in_place")


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(4, 4, 3, padding=1) for _ in range(5))
        self.table = nn.Parameter(torch.randn(4, 6))
        self.register_buffer("window", torch.randn(6))

    def forward(self, x, c_cond):
        a, b, c, d, e = self.layers
        x = c((b((a(x) + c_cond).relu()) + self.table).relu())
        return e(nn.functional.gelu(d(x * self.window) * 2))


def test_conv1d_as_product_keeps_operands_of_lower_rank_and_cancels_the_other_transposes():
    model, x = Conditioned(), torch.randn(1, 4, 6)
    calls = [(x, torch.zeros(4, 6)), (x, torch.randn(4, 6))]
    assert b"aten::convolution" not in fixed_pte(model, calls, ["conv1d_as_product"])
    products = to_edge(torch.export.export(model, calls[0])).transform([Conv1dAsProduct()])
    before = op_names(products.exported_program().graph_module)
    after = op_names(products.transform([CancelTransposes()]).exported_program().graph_module)
    assert before.count("aten.permute_copy.default") - after.count("aten.permute_copy.default") == 2


def test_expand_powers_does_not_round_twice_in_half_precision():
    calls = [(torch.randn(256).half(),)]
    model = Apply(lambda x: ((x.float() ** 4).half(), x**4, x**2))
    plain, fixed = (
        Runtime.get().load_program(fixed_pte(model, calls, names, rtol=0.01, atol=1e-3))
        for names in ([], ["expand_powers"])
    )
    plain, fixed = plain.load_method("forward"), fixed.load_method("forward")
    assert all(map(torch.equal, plain.execute(calls[0])[1:], fixed.execute(calls[0])[1:]))


def language_model(mix, *layers):
    def scores(embed, head, *rest):
        return head(mix(*rest[:-1], embed(rest[-1])))

    return Apply(scores, nn.Embedding(1000, 8), nn.Linear(8, 1000), *layers)


def attending(batch_first):
    layer = nn.MultiheadAttention(8, 2, batch_first=batch_first)
    return language_model(lambda own, x: x + own(x, x, x, need_weights=False)[0], layer)


@pytest.mark.parametrize(
    ("build", "shape", "cut"),
    [
        (lambda: attending(batch_first=False), (3, 3), (1, 3)),
        (lambda: attending(batch_first=True), (3, 3), (3, 1)),
        (lambda: attending(batch_first=False), (1, 3), (1, 3)),
        (lambda: attending(batch_first=True), (3, 1), (3, 1)),
        (lambda: language_model(torch.tanh), (7, 3), (7, 3)),
    ],
)
def test_last_logits_cuts_the_axis_along_which_tokens_mix_or_else_nothing(build, shape, cut):
    model, ids = build(), torch.randint(1000, shape)
    edge = to_edge(torch.export.export(model, (ids,))).transform([LastLogits()]).exported_program()
    expected = model(ids)[-cut[0] :, -cut[1] :]
    torch.testing.assert_close(edge.module()(ids), expected)
    [returned] = edge.graph.output_node().all_input_nodes
    assert LastLogitsFix().cut_output(model(ids), returned).equal(expected)


def test_the_finding_names_the_axis_of_positions_and_its_length():
    run = explore(language_model(lambda x: x.cumsum(0)), (torch.randint(1000, (7, 3)),), "tag")
    advice = run.findings.set_index("kind").advice["all_logits"]
    assert "Axis 0 of the output holds the positions, 7 in the example" in advice


class Method(nn.Module):
    def __init__(self, total, writes):
        super().__init__()
        self.writes, self.scale = writes, nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("total", total)
        self.register_buffer("table", torch.arange(4.0))

    def forward(self, x):
        if self.writes:
            self.total.add_(x)
            return x * 1.5
        return self.total.sin() * self.table.cos() + self.scale(x)


def methods(start):
    total, args = torch.full((1, 4), start), (torch.ones(1, 4),)
    return {
        name: torch.export.export(Method(total, name == "add"), args) for name in ("add", "read")
    }


@pytest.mark.parametrize(
    ("fix", "more"),
    [
        ("fold_constants", {"backend": "portable"}),
        ("conv1d_as_product", {"quantize": "int8_dynamic"}),
        ("fuse_quantization", {}),
    ],
)
def test_folding_leaves_a_buffer_that_another_method_writes_to(fix, more, tmp_path):
    programs, pte = methods(0.0), tmp_path / "m.pte"
    run = explore(programs, until="verify", fixes=["share_state", fix], pte=pte, **more)
    assert run.claims.set_index("claim").status["state"] == "yes"
    assert b"aten::cos" not in pte.read_bytes()
    assert not any(op.constant for op in run._index.record.ops if op.op == "aten.sin.default")
    assert pasted(run.script(), programs) == pte.read_bytes()


def test_shared_state_with_a_start_gets_advice_on_loading_and_neither_fix():
    apart = explore(methods(5.0), backend="portable").findings.set_index("kind")
    assert not {"share_state", "init_buffers"} & set(apart.fix)
    assert "Load every method before calling any" in apart.advice["unshared_state"]
    both = explore(methods(5.0), backend="portable", fixes=["share_state", "init_buffers"])
    assert "state_reset" in set(both.findings.kind)


class Sized(nn.Module):
    def forward(self, pairs, x, count, free):
        y = pairs.sin().sum() + x.sum()
        return y * count, free * 2 if free.size(0) % 3 else free


@pytest.mark.parametrize("strict", [False, True])
def test_exporting_again_keeps_derived_axes_bounds_integers_and_guards(strict):
    def inputs(half, count, free):
        return torch.randn(2 * half), torch.randn(half + 1), count, torch.randn(free)

    half = Dim("half", min=1, max=8)
    shapes = ({0: 2 * half}, {0: half + 1}, Dim.DYNAMIC, {0: Dim.AUTO})
    program = torch.export.export(Sized(), inputs(4, 3, 5), dynamic_shapes=shapes)
    again, _ = exported_like(program, Sized() if strict else program.module(), strict)
    ranges = [sorted(map(str, each.range_constraints.values())) for each in (program, again)]
    assert ranges[0] == ranges[1]
    for given in (inputs(1, 7, 4), inputs(8, 2, 11)):
        torch.testing.assert_close(again.module()(*given), Sized()(*given))
    with pytest.raises(AssertionError, match="Guard failed"):
        again.module()(*inputs(4, 3, 6))


def test_vulkan_refuses_dynamic_int8_by_name_and_reports_it_from_any_other_source(tmp_path):
    model, args, pte = nn.Linear(64, 64), (torch.randn(4, 64),), tmp_path / "m.pte"
    with pytest.raises(ValueError, match=r"abort on load\. Choose from: int8, 8da4w"):
        explore(model, args, backend="vulkan", quantize="int8_dynamic")
    config = vulkan_quantizer.get_symmetric_quantization_config(is_dynamic=True)
    own = vulkan_quantizer.VulkanQuantizer().set_global(config)
    run = explore(model, args, backend="vulkan", quantize=own, pte=pte)
    for each in (run, explorer.explore(pte, until="emit", progress=False)):
        assert each.findings.set_index("kind").severity["missing_delegate_op"] == "error"
        assert each.claims.set_index("claim").status["runs"] == "no"
