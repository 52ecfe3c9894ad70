"""Core ML, as far as a machine that cannot run it can go."""

import re
import sys
from importlib.metadata import version

import coremltools as ct
import pytest
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from support import Apply, case, explore, line_of, pasted, statuses
from torch import nn

import explorer
from explorer.backends import registry

pytestmark = [
    pytest.mark.usefixtures("shared_children"),
    pytest.mark.skipif(sys.platform == "darwin", reason="Core ML runs here"),
]
HERE = sys.modules[__name__]
_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def comparable(program):
    """A program's words in any order: upstream draws identifiers, and sorts a manifest by them."""
    return sorted(_UUID.sub(b"id", bytes(program)).replace(b",", b" ").split())


def plain(model, args, **arguments):
    program = torch.export.export(model, args)
    edge = to_edge_transform_and_lower(program, partitioner=[CoreMLPartitioner(**arguments)])
    return edge.to_executorch().buffer


def finding_of(run, kind):
    (finding,) = run.findings[run.findings.kind == kind].itertuples()
    return finding


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.eval()

    def forward(self, image):
        convolved = self.conv(image)
        normed = self.norm(convolved)
        return normed.tanh()


@pytest.fixture(scope="module")
def block():
    torch.manual_seed(0)
    return Block(), (torch.randn(1, 3, 6, 6),)


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "minilm"])
def test_a_pretrained_model_goes_through_every_stage_that_can_run(name, tmp_path, show):
    from browsing import NARROW, every_view, key_columns_out_of_view

    from benchmarks import models

    is_resnet = name == "resnet"
    model, args = (models.resnet(), models.crops(1, 0)[0]) if is_resnet else models.two_layers(name)
    run = explore(model, args, None, backend="coreml", pte=tmp_path / "m.pte")
    assert list(statuses(run).values()) == ["ok"] * 6 + ["unavailable"] * 2
    assert "runs only on Apple's systems" in run.stages.detail.iloc[-1]
    assert comparable((tmp_path / "m.pte").read_bytes()) == comparable(plain(model, args))
    calls = run.listings[~run.listings.op.isin(["input", "output"])]
    assert calls.line.notna().all()
    mil, aten = ("conv", "conv2d") if is_resnet else ("linear", "linear")
    linked = run.ops.loc[calls.op_ids[calls.op == mil].sum()]
    assert (linked.op == f"aten.{aten}.default").sum() == (
        run.ops.op == f"aten.{aten}.default"
    ).sum()
    assert run.numerics.simulated.all()
    assert 40 < run.numerics.sqnr_db.min() < 90
    assert set(run.claims.status[1:]) == {"unchecked"}
    page = show(run, viewport=NARROW)
    for _ in every_view(page):
        assert key_columns_out_of_view(page) == []


@pytest.mark.both_pairs
def test_a_fused_mil_op_keeps_every_line_that_went_into_it(block, tmp_path):
    run = explore(*block, backend="coreml")
    run = explorer.load(run.save(tmp_path / "r.etrun"))
    lines = {row.op: set(run.ops.line[row.op_ids]) for row in run.listings.itertuples()}
    assert lines["conv"] == {line_of(HERE, "convolved = "), line_of(HERE, "normed = ")}
    assert lines["tanh"] == {line_of(HERE, "normed.tanh()")}
    changing = run.passes[(run.passes.stage == "preprocess") & (run.passes.removed > 0)]
    assert "fuse_conv_batchnorm" in set(changing.name)
    without = explore(*block, backend="coreml", skip_passes=["fuse_conv_batchnorm"])
    assert "batch_norm" in set(without.listings.op) - set(run.listings.op)


def test_a_line_of_mil_selects_its_op_in_the_report(block, show):
    from browsing import go
    from playwright.sync_api import expect

    page = show(explore(*block, backend="coreml"))
    go(page, "codegen")
    page.get_by_text("= tanh(").first.click()
    expect(page.locator(".etx-detail")).to_contain_text("normed.tanh()")


def test_options_give_the_plain_pipelines_program_and_script(block, tmp_path):
    options = {
        "minimum_deployment_target": "ios17",
        "compute_unit": ct.ComputeUnit.CPU_AND_NE,
        "compute_precision": "float32",
    }
    run = explore(*block, "verify", backend="coreml", options=options, pte=tmp_path / "m.pte")
    specs = CoreMLBackend.generate_compile_specs(
        ct.ComputeUnit.CPU_AND_NE, ct.target.iOS17, ct.precision.FLOAT32
    )
    wanted = comparable(plain(*block, compile_specs=specs))
    assert comparable((tmp_path / "m.pte").read_bytes()) == wanted
    assert comparable(pasted(run.script(), torch.export.export(*block))) == wanted
    assert wanted != comparable(plain(*block))
    assert "Run on iOS 17 or later" in set(run.requirements.need)
    assert run.numerics.empty


def test_every_choice_is_one_of_upstreams():
    choices = {each.name: set(each.choices) for each in registry.named("coreml").options()}
    targets = {each.name for each in ct.target if each >= ct.target.iOS15}
    assert choices["minimum_deployment_target"] == targets
    assert choices["compute_unit"] == {each.name for each in ct.ComputeUnit}


@pytest.mark.slow
def test_int8_is_the_plain_pipelines_with_core_mls_quantiser(block, tmp_path, monkeypatch):
    from coremltools.optimize.torch.quantization import LinearQuantizerConfig
    from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer
    from executorch.backends.apple.coreml.quantizer import _coreml_quantizer_utils as patterns
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    # Tracing a pattern for each activation that the model lacks would take most of two minutes.
    monkeypatch.setattr(patterns, "_supported_activations", ())
    monkeypatch.setattr(patterns, "_supported_activations_no_inplace", (nn.functional.tanh,))
    model, args = block
    run = explore(model, args, backend="coreml", quantize="int8", pte=tmp_path / "m.pte")
    assert {"quantize", "constexpr_affine_dequantize"} <= set(run.listings.op)
    config = {"quantization_scheme": "symmetric", "activation_dtype": torch.quint8}
    quantizer = CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": config}))
    prepared = prepare_pt2e(torch.export.export(model, args).module(), quantizer)
    prepared(*args)
    converted = convert_pt2e(prepared)
    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=ct.target.iOS17)
    wanted = plain(converted, args, compile_specs=specs)
    assert comparable((tmp_path / "m.pte").read_bytes()) == comparable(wanted)
    too_old = explore(converted, args, backend="coreml")
    assert too_old.findings.fix[0] == "option:minimum_deployment_target=iOS17"


@pytest.mark.both_pairs
def test_each_op_that_it_declines_has_its_own_reason():
    def forward(x):
        return torch.add(x, x, alpha=2), x.argmax(), x.lgamma(), x.acosh(), x.cos(), x.sin()

    run = explore(
        Apply(forward),
        torch.ones(2, 4),
        "tag",
        backend=CoreMLPartitioner(
            skip_ops_for_coreml_delegation=["aten.cos.default", "cos.default"]
        ),
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    reasons = dict(zip(run.ops.op.str.split(".").str[1], run.ops.reason, strict=True))
    assert "alpha != 1" in reasons["add"]
    assert "dim=None" in reasons["argmax"]
    assert "no converter" in reasons["lgamma"]
    assert "does not trust" in reasons["acosh"]
    assert "skip_ops_for_coreml_delegation" in reasons["cos"]
    assert list(run.ops.op[run.ops.backend.notna()]) == ["aten.sin.default"]


def squares_first(x):
    scaled = x * 100
    squared = scaled * scaled
    return scaled * squared.sum(-1, keepdim=True).rsqrt()


def masks_by_a_product(x):
    hidden = (1 - (x > 0).float()) * torch.finfo(torch.float32).min
    return (x + hidden).softmax(-1)


@pytest.mark.parametrize(
    ("function", "text"), [(squares_first, "squared = "), (masks_by_a_product, "hidden = ")]
)
def test_an_overflow_in_float16_is_named_and_cured(function, text):
    x = torch.tensor([[9.0, -7.0, 3.0, 1.0]])
    run = explore(Apply(function), x, "verify", backend="coreml")
    finding = finding_of(run, "float16_overflow")
    assert finding.line == line_of(HERE, text)
    fixed = explore(Apply(function), x, "verify", backend="coreml", fixes=[finding.fix])
    assert fixed.findings.empty
    assert "fp16" not in " ".join(fixed.listings.text)


def test_an_op_that_coremltools_keeps_in_float32_does_not_overflow():
    run = explore(
        Apply(lambda x: (x * 1e6).tanh()), torch.rand(4) / 1e5, "verify", backend="coreml"
    )
    assert list(run.ops.precision) == ["float32", "float16"]
    assert list(run.findings.kind) == ["float16_loss"]
    assert run.numerics.ok.all()


def test_state_that_needs_a_newer_system_gets_its_line_and_both_cures():
    module = case("coreml_conv_state")
    model, args, _ = module.build()
    run = explore(model, args, backend="coreml")
    finding = run.findings.iloc[0]
    assert finding.line == line_of(module, "self.tail.copy_")
    assert "`tail`" in finding.message
    assert run.experiments.set_index("change").outcome[finding.fix] == "cures"
    assert plain(model, args, take_over_mutable_buffer=False)
    newer = explore(model, args, backend="coreml", options={"minimum_deployment_target": "iOS18"})
    written = newer.listings.line[newer.listings.op == "coreml_update_state"]
    assert list(written) == [finding.line]


@pytest.mark.skipif(version("executorch") >= "1.6", reason="its partitioner declines such ops")
def test_a_tensor_of_too_many_axes_gets_its_line_and_a_cure():
    def forward(x):
        split = x.cos().reshape(1, 1, 2, 1, 2, 2)
        return split.sin().flatten()

    run = explore(Apply(forward), torch.ones(2, 4), backend="coreml")
    finding = run.findings.iloc[0]
    assert finding.line == line_of(HERE, "split = ")
    fixed = explore(Apply(forward), torch.ones(2, 4), backend="coreml", fixes=[finding.fix])
    assert (fixed.failure, list(fixed.ops.op[fixed.ops.backend.notna()])) == (
        None,
        ["aten.cos.default"],
    )


def test_methods_that_share_weights_each_get_their_own_program():
    from executorch.backends.apple.coreml.compiler.coreml_preprocess import (
        MULTIMETHOD_WEIGHT_SHARING_STRATEGY as STRATEGY,
    )

    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=ct.target.iOS18)
    specs.append(
        CoreMLBackend.generate_multimethod_weight_sharing_strategy_compile_spec(STRATEGY.POSITIONAL)
    )
    programs = {
        name: torch.export.export(Apply(getattr(torch, name)), (torch.ones(2),))
        for name in ("sin", "cos")
    }
    run = explore(programs, backend=CoreMLPartitioner(compile_specs=specs))
    methods = run.partitions.set_index("partition").method
    own = run.listings[run.listings.op.isin(list(programs))]
    assert list(methods[own.partition]) == list(own.op) == ["sin", "cos"]


def test_core_mls_own_events_are_not_taken_for_measurements():
    assert registry.for_backend_class("CoreMLBackend").read_label("conv").role == "estimate"
