"""Faults of quantised models, from public reports: each gets its cause, its line and its cure."""

import pytest
import torch
from support import case, explore, explore_case, line_of
from torch import nn
from torchao.quantization import FqnToConfig, IntxWeightOnlyConfig
from torchao.quantization.granularity import PerAxis

pytestmark = pytest.mark.usefixtures("shared_children")

ARGS = (torch.randn(16, 64, generator=torch.Generator().manual_seed(0)),)


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()


@pytest.mark.filterwarnings("ignore:must run observer")
@pytest.mark.parametrize(
    ("name", "build", "kind", "line", "cure"),
    [
        ("quant_uncalibrated", "build", "never_calibrated", "self.hidden(x)", "prepare_pt2e"),
        (
            "quant_uncalibrated",
            "build_static",
            "never_calibrated",
            "self.hidden(x)",
            "prepare_pt2e",
        ),
        ("quant_detector_concat", "build", "mixed_scales", "torch.cat", "parts separately"),
        (
            "quant_dynamic_per_tensor",
            "build",
            "unsupported_scheme",
            "self.hidden(x)",
            "is_per_channel",
        ),
        ("quant_8da4w_group16", "build", "unsupported_scheme", "self.up(x)", "PerGroup(32)"),
    ],
)
def test_the_top_finding_gives_the_cause_the_line_and_a_cure_that_works(
    name, build, kind, line, cure
):
    findings = explore_case(name, build=build).findings
    assert (findings.kind[0], findings.line[0]) == (kind, line_of(case(name), line))
    assert all(cure in advice for advice in findings.advice)
    assert findings.fix.isna().all()
    cured = explore_case(name, build="build_fixed")
    assert cured.failure is None
    assert cured.findings.empty


def test_a_lost_channel_fails_the_claim_though_the_whole_output_scores_well():
    detector = case("quant_detector_concat")
    model, (x,), _ = detector.build()
    others = [x.flip(-1)]
    run = explore(model, x, "quantize", reference=detector.build_float()[0], check_inputs=others)
    assert run.accuracy.sqnr_db[0] > 40 > 1 > run.accuracy.worst_channel_sqnr_db[0]
    assert run.claims.set_index("claim").status["accuracy"] == "no"
    assert list(run.findings.severity) == ["error"]


def test_where_the_run_did_the_quantising_that_scheme_is_a_fix():
    weights_only = IntxWeightOnlyConfig(torch.int8, PerAxis(0))
    top = explore(tagger(), ARGS, "verify", quantize=weights_only).findings.iloc[0]
    assert (top.kind, top.fix) == ("unsupported_scheme", "quantize:int8_dynamic")
    fixed = explore(tagger(), ARGS, "verify", quantize=weights_only, fixes=[top.fix])
    assert list(fixed.claims.status[:4]) == ["yes"] * 4


def test_keep_float_holds_for_a_config_by_name():
    config = FqnToConfig(dict.fromkeys("02", IntxWeightOnlyConfig(torch.int8, PerAxis(0))))
    run = explore(tagger(), ARGS, "quantize", quantize=config, fixes=["keep_float:2"])
    assert list(run.quantization.quantized) == [True, False]


@pytest.mark.filterwarnings("ignore")
def test_eager_mode_quantisation_is_named():
    run = explore_case("quant_eager_mode")
    assert "eager-mode" in run.failure.explanation
    assert "PT2E" in run.findings.advice[0]


def test_an_embedding_with_a_padding_index_is_fused():
    run = explore_case("embedding_padding_idx", "verify", ("fuse_quantization",))
    assert list(run.numerics.ok) == [True]
    assert "embedding_byte" in run._index.record.program.instructions[0].name
    assert run.findings.empty


def test_a_large_weight_left_in_float_says_why():
    model = nn.Sequential(nn.Linear(64, 500), nn.Linear(500, 64))
    [finding] = explore(
        model, ARGS, "quantize", quantize="8da4w", min_sqnr_db=0
    ).findings.itertuples()
    assert finding.kind == "float_weight"
    assert "1.weight" in finding.message
    assert "500 input features do not divide into groups of 32" in finding.message
