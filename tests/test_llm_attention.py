"""The fix that gives a user's own static cache ExecuTorch's attention ops, against eager."""

import copy
import sys

import pytest
import torch
from support import explore, line_of, pasted
from torch import nn
from torch.export import Dim

from explorer import Step
from explorer.recipe.fixes.llm_attention import cached_attentions

pytestmark = pytest.mark.usefixtures("shared_children")
CONTEXT, HEADS, SIZE = 256, 4, 32


class Decoder(nn.Module):
    """One attention with two key heads, written in any of the usual ways."""

    def __init__(self, write="index_copy", by_hand=False, window=CONTEXT, bias=False):
        super().__init__()
        torch.manual_seed(0)
        self.write, self.by_hand, self.window, self.bias = write, by_hand, window, bias
        self.q, self.kv = nn.Linear(64, HEADS * SIZE), nn.Linear(64, 4 * SIZE)
        shape = (1, CONTEXT, 2, SIZE) if write == "slice" else (1, 2, CONTEXT, SIZE)
        self.register_buffer("keys", torch.zeros(shape))
        self.register_buffer("values", torch.zeros(shape), persistent=False)
        self.eval().requires_grad_(False)

    def updated(self, cache, new, positions):
        if self.write == "slice":
            start = positions[0].item()
            torch._check(start >= 0)
            torch._check(start + new.size(1) <= CONTEXT)
            cache.narrow(1, start, new.size(1)).copy_(new)
            return cache.transpose(1, 2)
        if self.write == "index":
            cache[:, :, positions] = new.transpose(1, 2)
            return cache
        return cache.index_copy_(2, positions, new.transpose(1, 2))

    def forward(self, x, positions, padding=None):
        query = self.q(x).view(1, -1, HEADS, SIZE).transpose(1, 2)
        key, value = self.kv(x).view(1, -1, 4, SIZE).chunk(2, 2)
        keys = self.updated(self.keys, key, positions).repeat_interleave(2, 1)
        values = self.updated(self.values, value, positions).repeat_interleave(2, 1)
        back = positions[:, None] - torch.arange(CONTEXT)
        seen = (back >= 0) & (back < self.window)
        if padding is not None:
            seen = seen & padding
        if not self.by_hand:
            return nn.functional.scaled_dot_product_attention(query, keys, values, seen)
        scores = query @ keys.transpose(-2, -1) / 7
        if self.bias:
            scores = scores + back * -0.1
        return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ values


def step(count, start):
    x = torch.randn(1, count, 64, generator=torch.Generator().manual_seed(start))
    return x, torch.arange(start, start + count)


LENGTH = Dim("length", max=64)
SHAPES = ({1: LENGTH}, {0: LENGTH})
STEPS = [
    step(5, 0),
    step(1, 5),
    *(step(62, at) for at in range(6, 254, 62)),
    step(1, 254),
    step(1, 255),
]


@pytest.mark.both_pairs
@pytest.mark.parametrize(
    "way", [{}, {"write": "index", "by_hand": True}, {"write": "slice"}], ids=str
)
def test_the_fix_gives_eagers_results_to_the_end_of_the_cache(tmp_path, way):
    from executorch.runtime import Runtime

    model, pte = Decoder(**way), tmp_path / "m.pte"
    calls = [Step(each) for each in STEPS[:3]]
    given = {"dynamic_shapes": SHAPES, "fixes": ["llm_attention"], "calls": calls}
    run = explore(model, STEPS[0], "verify", pte=pte, **given)
    assert (run.failure, run.gaps.empty) == (None, True)
    assert {"llama::custom_sdpa.out", "llama::update_cache.out"} <= set(run.operators.name)
    assert not {"cache_capacity", "cache_copied"} & set(run.findings.kind)
    assert "llm_attention" in set(run.requirements.fix)
    assert model.keys.shape == Decoder(**way).keys.shape
    program, eager = Runtime.get().load_program(pte), copy.deepcopy(model)
    method = program.load_method("forward")
    for inputs in STEPS:
        torch.testing.assert_close(method.execute(inputs)[0], eager(*inputs), rtol=0, atol=1e-5)
    exported = torch.export.export(model, STEPS[0], dynamic_shapes=SHAPES)
    assert pasted(run.script(), exported) == pte.read_bytes()


@pytest.mark.parametrize(("way", "fix"), [({}, "llm_attention"), ({"window": 200}, None)])
def test_a_finding_says_that_a_step_costs_by_the_capacity(way, fix):
    findings = explore(Decoder(**way), step(1, 3)).findings.set_index("kind")
    found = findings.loc["cache_capacity"]
    line = line_of(sys.modules[__name__], "return nn.functional.scaled_dot")
    assert (found.line, found.fix if isinstance(found.fix, str) else None) == (line, fix)


@pytest.mark.parametrize(
    ("way", "more"),
    [
        ({"window": CONTEXT - 2}, ()),
        ({"by_hand": True, "bias": True}, ()),
        ({}, (torch.ones(CONTEXT, dtype=torch.bool),)),
    ],
    ids=["a window", "a bias", "a padding mask that hides nothing in the example"],
)
def test_an_attention_that_is_not_plainly_causal_is_left_alone(way, more):
    assert list(cached_attentions(torch.export.export(Decoder(), step(3, 0))))
    assert not list(cached_attentions(torch.export.export(Decoder(**way), (*step(3, 0), *more))))


@pytest.mark.parametrize("scheme", ["int8_dynamic", "8da4w"])
def test_the_fix_works_with_quantisation(scheme):
    fixes = ["simplify_attention", "llm_attention"]
    run = explore(Decoder(), step(1, 3), "verify", quantize=scheme, fixes=fixes)
    assert (run.failure, run.gaps.empty, run.quantization.quantized.all()) == (None, True, True)
    assert "llama::custom_sdpa.out" in set(run.operators.name)


def test_transformers_own_static_cache_takes_the_fix():
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=64, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.generation_config.cache_implementation = "static"
    module = TorchExportableModuleWithStaticCache(model, 1, 512)
    calls = [
        {"input_ids": torch.tensor([[7 * at]]), "cache_position": torch.tensor([at])}
        for at in range(4)
    ]
    run = explore(
        module, (), "verify", kwargs=calls[2], calls=calls, strict=True, fixes=["llm_attention"]
    )
    assert (run.failure, run.gaps.empty) == (None, True)
    assert run.operators.set_index("name").calls["llama::custom_sdpa.out"] == 2
