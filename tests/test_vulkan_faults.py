"""The faults of Vulkan's runtime that are foreseen from the serialised graph.

Each model here failed on the real runtime, and each fix ran there. To repeat that, name a library
that registers `VulkanBackend` in the environment variable ET_EXPLORER_TEST_VULKAN.
"""

import os

import pytest
import torch
from support import QUICK, Apply, case, explore
from torch import nn
from torch.nn import functional

import explorer
from explorer import samples
from explorer.backends.vulkan import graph, rules
from explorer.cli import main

LIBRARY = os.environ.get("ET_EXPLORER_TEST_VULKAN")
KINDS = ("missing_delegate_op", "delegate_fault")
KEEP_GELU = "keep_on_cpu:aten.gelu.default"
needs_vulkan = pytest.mark.skipif(not LIBRARY, reason="ET_EXPLORER_TEST_VULKAN names no library")


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, 4))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


def floats(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def through(layer, *shape):
    return Apply(lambda own, x: own(x), layer), floats(*shape)


IMAGE, BATCH, WHOLE = floats(1, 4, 8, 8), floats(2, 3, 4, 5), torch.arange(-8, 8).view(4, 4)
FAULTY = {
    "missing_op": (Apply(lambda x: torch.where(torch.logical_not(x > 0), x, x * x)), IMAGE),
    "missing_cast": (Apply(lambda x: x.bool()), WHOLE),
    "integer_equality": (Apply(lambda x, y: x == y), (WHOLE, WHOLE.abs())),
    "integer_index": (Apply(lambda x, at: x[at]), (WHOLE.flatten(), torch.tensor([1, 3]))),
    "pool_arguments": (Apply(lambda x: functional.max_pool2d(x, 2)), IMAGE),
    "reduction_of_all": (Apply(lambda x: x.amax()), floats(8)),
    "reduction_of_channels": (Apply(lambda x: x.sum(1, keepdim=True)), BATCH),
    "reduction_of_batch": (Apply(lambda x: x.mean((0, 2), keepdim=True)), BATCH),
    "arg_reduction": (Apply(lambda x: x.argmax(0, keepdim=True)), floats(4, 5)),
    "batch_norm": through(nn.BatchNorm1d(4), 2, 4, 10),
    "layer_norm": through(nn.LayerNorm(8, elementwise_affine=False), 2, 8),
    "group_norm": through(nn.GroupNorm(2, 4, affine=False), 1, 4, 8, 8),
    "computed_weight": (
        Apply(lambda x, weight: functional.conv2d(x, weight).relu()),
        (IMAGE, floats(4, 4, 3, 3)),
    ),
    "dilated_transpose": through(nn.ConvTranspose2d(4, 4, 3, dilation=2), 1, 4, 8, 8),
    "division_without_mode": (Apply(lambda x: x.div(x.exp(), rounding_mode=None)), IMAGE),
    "index_axis": (Apply(lambda x: functional.pad(x, (1, 1), mode="reflect")), floats(1, 4, 5)),
    "truncating_division": (Apply(lambda x: x.div(x.exp(), rounding_mode="trunc")), IMAGE),
    "integer_floor_division": (Apply(lambda x, y: x // y), (WHOLE, torch.full_like(WHOLE, 3))),
    "group_norm_rank": through(nn.GroupNorm(2, 4), 1, 4, 8),
    "short_work_group": (Apply(lambda x: x.softmax(-1)), floats(2, 17, 17)),
    "mutated_buffer": (Total(), floats(4, 4)),
    "lost_argument": (Apply(lambda x: (y := x.sin(), y.clone())), IMAGE),
}


def near_misses(layer_norm, group_norm, batch_norm, transpose, x, batch, whole):
    """The nearest call to each fault that the runtime gets right."""
    return (
        functional.max_pool2d(x, 2, 2),
        x.sum(1, keepdim=True),
        batch.mean((2, 3), keepdim=True),
        x.argmax(-1),
        x.softmax(-1),
        whole.float(),
        (whole * whole * whole).div(whole * whole + 1, rounding_mode="trunc"),
        x.div(x.exp(), rounding_mode="floor"),
        *(layer(x) for layer in (layer_norm, group_norm, batch_norm, transpose)),
    )


LAYERS = (nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 4, 3))
SOUND = Apply(near_misses, *LAYERS), (IMAGE, BATCH, WHOLE)


def on_vulkan(model, args=None, until="emit", **arguments):
    return explore(model, args, until, backend="vulkan", **arguments)


def foreseen(run):
    return {fault.rule for fault in run._index.record.delegate_faults}


def findings(run):
    return run.findings[run.findings.kind.isin(KINDS)]


def claims(run):
    return dict(zip(run.claims.claim, run.claims.status, strict=True))


def test_every_rule_has_a_model_here():
    named = {rule.name for rule in (*rules.RULES, rules.MUTATED_BUFFER, rules.LOST_ARGUMENT)}
    # test_exact_fixes.py has the model that is quantised.
    assert named == {*FAULTY, "missing_quantized_op", "exact_gelu"}


@pytest.mark.parametrize("rule", FAULTY)
def test_a_fault_is_foreseen_at_its_line_with_a_fix_and_in_the_bare_file(rule, tmp_path):
    run = on_vulkan(*FAULTY[rule], pte=tmp_path / "m.pte")
    assert foreseen(run) == foreseen(explore(tmp_path / "m.pte")) == {rule}
    found = findings(explorer.load(run.save(tmp_path / "r.etrun"))).iloc[0]
    assert found.file == __file__
    assert "2026-08-22" in found.message
    assert "lavapipe" in found.message
    assert found.fix.startswith(("keep_on_cpu:", "option:"))
    is_fatal = rule not in (
        "index_axis", "truncating_division", "integer_floor_division", "group_norm_rank",
        "short_work_group",
    )  # fmt: skip
    assert (found.severity, claims(run)["runs"]) == (
        ("error", "no") if is_fatal else ("warning", "unchecked")
    )


@pytest.mark.both_pairs
def test_calls_that_the_runtime_gets_right_raise_no_alarm(tmp_path):
    run = on_vulkan(*SOUND, pte=tmp_path / "m.pte")
    assert not foreseen(run) | foreseen(explore(tmp_path / "m.pte"))


def test_attention_does_not_look_green_and_fails_the_gate(tmp_path):
    run = on_vulkan(*samples.transformer_block(8))
    assert "is not expected to load it" in str(run)
    assert list(findings(run).fix) == ["keep_on_cpu:aten.logical_not.default"]
    assert main(["check", str(run.save(tmp_path / "r.etrun"))]) == 1


def test_one_fix_covers_faults_of_several_kinds():
    model = Apply(lambda x: functional.avg_pool2d(x, 2).bool())
    [fix] = set(findings(on_vulkan(model, IMAGE)).fix)
    assert not foreseen(on_vulkan(model, IMAGE, fixes=[fix]))


def test_a_weight_that_no_input_affects_is_folded():
    run = on_vulkan(*case("weight_norm_conv").build()[:2])
    assert list(findings(run).fix) == ["fold_constants"]


def test_an_approximation_is_only_information():
    run = on_vulkan(Apply(functional.gelu), IMAGE)
    assert list(run.findings.kind) == ["delegate_approximation"]
    assert (run.findings.severity[0], run.findings.fix[0]) == ("info", KEEP_GELU)
    assert not foreseen(on_vulkan(*through(nn.GELU("tanh"), 8)))


def test_another_release_gets_a_warning_and_no_verdict(monkeypatch):
    monkeypatch.setattr(graph, "_release", lambda: "1.6.0")
    run = on_vulkan(*FAULTY["missing_op"])
    [found] = findings(run).itertuples()
    assert (found.severity, claims(run)["runs"]) == ("warning", "unchecked")
    assert "your release may differ" in found.message


def test_optimize_prefers_a_program_with_no_known_fault_to_one_with_more_delegated():
    result = explorer.optimize(*FAULTY["truncating_division"], backend="vulkan", **QUICK)
    assert result.best.info["fixes"] == ("keep_on_cpu:aten.div.Tensor_mode",)


def for_real(model, args, **arguments):
    return on_vulkan(model, args, "verify", libraries=LIBRARY, search_seconds=0, **arguments)


@needs_vulkan
@pytest.mark.parametrize("rule", FAULTY)
def test_on_the_real_runtime_the_fault_happens_and_its_fix_works(rule):
    run = for_real(*FAULTY[rule])
    fault = run._index.record.delegate_faults[0]
    if fault.effect == "wrong_numbers":
        assert claims(run)["matches"] == "no"
    else:
        assert run.failure.step == ("execute" if fault.effect == "execute" else "load")
        assert fault.reason in run.failure.explanation
    fixed = for_real(*FAULTY[rule], fixes=[run.findings.fix.dropna().iloc[0]])
    assert claims(fixed)["matches"] == "yes"


@needs_vulkan
def test_on_the_real_runtime_the_near_misses_and_a_folded_weight_are_right():
    assert claims(for_real(*SOUND, generated_inputs=0))["matches"] == "yes"
    run = for_real(*case("weight_norm_conv").build()[:2], fixes=["fold_constants"])
    assert claims(run)["matches"] == "yes"
    assert "driver" in run.claims.set_index("claim").detail["runs"]


@needs_vulkan
def test_on_the_real_runtime_an_exact_gelu_is_approximated():
    model, args = Apply(functional.gelu), torch.linspace(-4, 4, 256)
    assert (
        "tanh approximation" in on_vulkan(model, args, "verify", libraries=LIBRARY).failure.summary
    )
    assert claims(for_real(model, args, fixes=[KEEP_GELU]))["matches"] == "yes"
