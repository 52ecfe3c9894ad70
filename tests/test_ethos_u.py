"""Ethos-U: TOSA, Vela's estimates, and TOSA's reference model."""

import csv
import sys

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from support import QUICK, Apply, explore, find, line_of, pasted, statuses
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import explorer
from explorer.backends import registry
from explorer.cli import main

pytestmark = [pytest.mark.usefixtures("shared_children"), pytest.mark.slow]
HERE = sys.modules[__name__]
INT8 = {"backend": "ethos-u", "quantize": "int8"}


class InvertedResidual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        wide = 4 * channels
        self.expand, self.project = nn.Conv2d(channels, wide, 1), nn.Conv2d(wide, channels, 1)
        self.depthwise = nn.Conv2d(wide, wide, 3, padding=1, groups=wide, bias=False)
        self.norm, self.clip = nn.BatchNorm2d(wide), nn.ReLU6()

    def forward(self, x):
        wide = self.clip(self.expand(x))
        mixed = nn.functional.hardswish(self.norm(self.depthwise(wide)))
        return x + self.project(mixed)


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Conv2d(3, 8, 3, 2, 1), InvertedResidual(8)
        self.head = nn.Linear(8, 10)
        self.eval()

    def forward(self, image):
        features = self.block(self.stem(image).relu())
        return self.head(features.mean((2, 3)))


def images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(1, 3, 64, 64, generator=generator),) for _ in range(count)]


def plain(model, args, batches, spec):
    quantizer = EthosUQuantizer(spec)
    quantizer.set_global(get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(model, args).module(check_guards=False), quantizer)
    for batch in batches:
        prepared(*batch)
    return to_edge_transform_and_lower(
        torch.export.export(convert_pt2e(prepared), args),
        partitioner=[EthosUPartitioner(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return MobileNet(), images(1, 0)[0]


@pytest.fixture(scope="module")
def pte(tmp_path_factory):
    return tmp_path_factory.mktemp("ethos") / "m.pte"


@pytest.fixture(scope="module")
def run(net, pte):
    return explore(*net, None, **INT8, calibration=images(4, 1), check_inputs=images(1, 2), pte=pte)


def finding_of(run, kind):
    (finding,) = run.findings[run.findings.kind == kind].itertuples()
    return finding


@pytest.mark.both_pairs
def test_it_goes_through_every_stage_that_can_run_and_is_simulated(run):
    assert list(statuses(run).values()) == ["ok"] * 7 + ["unavailable"] * 2
    assert "Simulated in TOSA's reference model, it matches the quantised graph." in str(run)
    assert list(run.numerics.ok & run.numerics.simulated) == [True, True]
    assert set(run.claims.status[1:]) == {"unchecked"}
    assert (run.passes.stage == "preprocess").sum() > 50
    assert {"CONV2D", "DEPTHWISE_CONV2D", "TABLE"} <= set(run.listings.op)


@pytest.mark.both_pairs
def test_the_program_and_the_script_are_the_plain_pipelines(run, net, pte):
    edge = plain(*net, images(4, 1), EthosUCompileSpec("ethos-u55-128"))
    program = torch.export.export(*net)
    assert pte.read_bytes() == edge.to_executorch().buffer
    assert pte.read_bytes() == pasted(run.script(), program, calibration=images(4, 1))


@pytest.mark.both_pairs
def test_the_estimates_are_velas_own_and_reach_their_lines(run, net, tmp_path):
    spec = EthosUCompileSpec("ethos-u55-128", extra_flags=["--verbose-performance"])
    plain(*net, images(4, 1), spec.dump_intermediate_artifacts_to(str(tmp_path)))
    (summary,) = csv.DictReader(next(tmp_path.rglob("*summary*.csv")).read_text().splitlines())
    layers = list(csv.DictReader(next(tmp_path.rglob("*per-layer.csv")).read_text().splitlines()))
    found = run.estimates
    assert list(found.cycles) == [int(each["Op Cycles"]) for each in layers]
    assert run.ops.cycles.sum() == float(summary["cycles_total"])
    assert list(found.sram_bytes) == [int(each["Staging Usage"]) for each in layers]
    peak = f"{float(summary['sram_memory_used']) * 1024:,.0f} bytes of SRAM"
    assert peak in run.requirements.set_index("name").need["scratch memory"]
    assert 0 < found.flash_bytes.sum() < float(summary["off_chip_flash_memory_used"]) * 1024
    assert found.cycles[found.line.notna()].sum() >= 0.9 * found.cycles.sum()
    depthwise = found[found.layer == "DepthwiseConv2D"].iloc[0]
    assert (depthwise.module, depthwise.line) == ("block.depthwise", line_of(HERE, "mixed = "))
    convolutions = found[found.layer == "Conv2D"]
    assert list(convolutions.module) == ["stem", "block.expand", "block.project", "head"]
    slowest = run.ops.loc[run.ops.cycles.idxmax()]
    assert slowest.module in run.findings.message[run.findings.kind == "costly_npu_layer"].iloc[0]


def test_the_report_shows_the_cycles_and_the_graph(run, show, tmp_path):
    from browsing import NARROW, every_view, go, key_columns_out_of_view
    from playwright.sync_api import expect

    page = show(explorer.load(run.save(tmp_path / "r.etrun")), viewport=NARROW)
    expect(page.locator(".etx")).to_contain_text(f"{run.ops.cycles.sum():,}")
    for _ in every_view(page):
        assert key_columns_out_of_view(page) == []
    go(page, "codegen", "TOSA program")
    page.get_by_text("= DEPTHWISE_CONV2D(").first.click()
    expect(page.locator(".etx-detail")).to_contain_text("cycles")


def test_too_little_sram_fails_the_check_and_the_comparison(run, net, tmp_path):
    small = explore(*net, **INT8, calibration=images(4, 1), options={"arena_cache_size": 10_000})
    finding = finding_of(small, "sram_overflow")
    assert finding.severity == "error"
    assert finding.line == small.estimates.line[small.estimates.sram_bytes.idxmax()]
    assert explorer.compare(run, small).outcome == "worse"
    assert main(["check", str(small.save(tmp_path / "r.etrun"))]) == 1


def test_feature_maps_that_spill_are_named_with_what_that_costs(net):
    options = {"accelerator": "ethos-u65-256", "memory_mode": "dedicated_sram"}
    small = explore(*net, **INT8, options=options | {"arena_cache_size": 10_000})
    finding = finding_of(small, "sram_spill")
    enough = int(finding.advice.rpartition("=")[2].strip("`."))
    ample = explore(*net, **INT8, options=options | {"arena_cache_size": enough})
    assert "sram_spill" not in set(ample.findings.kind)
    assert ample.ops.cycles.sum() < 0.97 * small.ops.cycles.sum()
    assert small.estimates.spilled_bytes.sum() > ample.estimates.spilled_bytes.sum()


def test_a_schedule_beyond_the_example_runners_sram_gets_a_tried_fix():
    layers = (nn.Conv2d(8, 64, 1), nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 8, 1))
    model, args = nn.Sequential(*layers), (torch.randn(1, 8, 160, 160),)
    finding = finding_of(explore(model, args, **INT8), "sram_overflow")
    fixed = explore(model, args, **INT8, fixes=[finding.fix])
    assert fixed.estimates.sram_bytes.max() <= 2 * 2**20
    assert "sram_overflow" not in set(fixed.findings.kind)


def clipped(first, second, x):
    y = first(x)
    z = nn.functional.relu6(y)
    return second(z)


def test_an_op_that_falls_off_the_npu_is_found_and_optimize_puts_it_back():
    torch.manual_seed(0)
    model = Apply(clipped, nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1))
    found = explorer.optimize(model, images(1, 0)[0], **INT8, **QUICK, generated_inputs=0)
    finding = finding_of(found.baseline, "off_the_npu")
    assert finding.line == line_of(HERE, "functional.relu6(y)")
    assert "the quantiser left relu6 in float" in finding.message
    assert "without the 1 op off the NPU" in str(found.baseline)
    assert (len(found.baseline.partitions), len(found.best.partitions)) == (2, 1)
    assert found.best.info["fixes"] == (finding.fix,)
    assert list(found.trials.cycles) == [each.ops.cycles.sum() for each in found.runs]


def test_ops_that_the_quantiser_rewrites_keep_their_lines():
    def forward(norm, x):
        normed = norm(x)
        attended = nn.functional.scaled_dot_product_attention(normed, normed, normed)
        return attended

    run = explore(Apply(forward, nn.LayerNorm(8)), torch.randn(1, 2, 4, 8), **INT8)
    lines = [line_of(HERE, text) for text in ("normed = ", "attended = ")]
    assert list(run.estimates.line.unique()) == lines
    assert set(run.estimates.module[run.estimates.line == lines[0]]) == {"layers.0"}


def test_a_dynamic_size_is_shown_to_be_what_keeps_an_op_off_the_npu():
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    run = explore(nn.Linear(4, 4), torch.randn(2, 4), "verify", **INT8, dynamic_shapes=shapes)
    finding = finding_of(run, "off_the_npu")
    assert "only with dynamic sizes" in finding.message


def test_a_float_model_is_told_to_quantise(net):
    run = explore(*net, backend="ethos-u")
    assert run.partitions.empty
    assert run.findings.fix[0] == "quantize:int8"
    assert run.ops.reason.str.contains("the model is in float").all()


def test_a_users_own_partitioner_is_quantised_for_and_fed_in_its_memory_order():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    x = torch.randn(1, 3, 8, 6).contiguous(memory_format=torch.channels_last)
    own = EthosUPartitioner(EthosUCompileSpec("ethos-u85-256"))
    config = EdgeCompileConfig(_check_ir_validity=False)
    run = explore(model, x, "verify", backend=own, quantize="int8", compile_config=config)
    assert "int8[1, 8, 6, 3] = input" in run.listings.text[0]
    assert list(run.numerics.ok) == [True]
    assert {"ethos-u85-256", "weights in SRAM"} <= set(run.requirements.name)


def test_a_pass_that_changes_the_numbers_is_caught_in_the_reference_model(monkeypatch):
    from executorch.backends.arm._passes.insert_table_ops import TableOps
    from executorch.exir.dialects._ops import ops

    def forward(conv, x):
        y = conv(x)
        squashed = y.tanh()
        return squashed + y

    monkeypatch.setitem(TableOps.unary_table_ops, ops.edge.aten.tanh.default, torch.cos)
    run = explore(Apply(forward, nn.Conv2d(3, 4, 1)), torch.randn(1, 3, 4, 4), "verify", **INT8)
    assert "Simulated in TOSA's reference model, it is wrong." in str(run)
    assert run.failure.line == line_of(HERE, "squashed = ")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"system_config": "Ethos_U85_SYS_DRAM_Mid"}, "not a system for ethos-u55-128"),
        ({"memory_mode": "Dedicated_Sram"}, "DRAM"),
        ({"accelerator": "ethos-u55"}, "Choose from"),
    ],
)
def test_options_that_vela_cannot_take_are_refused(net, options, words):
    with pytest.raises(ValueError, match=words):
        explore(*net, backend="ethos-u", options=options)


def test_exactly_the_systems_that_vela_takes_are_allowed():
    from ethosu.vela import architecture_features, errors

    backend = registry.named("ethos-u")
    choices = {each.name: each.choices for each in backend.options()}
    assert set(choices["accelerator"]) == set(architecture_features.Accelerator.member_list())
    ini = f"{architecture_features.CONFIG_FILES_PATH}/Arm/vela.ini"
    for system in choices["system_config"]:
        accelerator = f"ethos-u{system[7:9]}-256"
        for mode in choices["memory_mode"]:
            options = {"accelerator": accelerator, "system_config": system, "memory_mode": mode}
            try:
                architecture_features.ArchitectureFeatures(
                    [ini], accelerator, system, mode, 3, False, None
                )
            except errors.ConfigOptionError:
                with pytest.raises(ValueError, match="DRAM"):
                    backend.checked(options)
            else:
                assert backend.checked(options) == options


def test_without_its_packages_the_error_and_doctor_name_the_extra(net, monkeypatch):
    from explorer.pipeline import checkup

    monkeypatch.setattr(registry.named("ethos-u"), "packages", ("no_such_vela",))
    with pytest.raises(ValueError, match=r"executorch-explorer\[ethos-u\]"):
        explore(*net, **INT8)
    assert "executorch-explorer[ethos-u]" in checkup.backends()["ethos-u"].detail
    assert not [each for each in checkup.hook_targets() if "ethosu" in each.module]


@pytest.mark.parametrize(
    ("backend", "option", "value"),
    [("ethos-u", "accelerator", "ethos-u85-256"), ("coreml", "compute_precision", "FLOAT32")],
)
def test_the_widget_has_the_backend_and_its_options(backend, option, value):
    model, x = nn.Conv2d(3, 4, 1), torch.randn(1, 3, 4, 4)
    quantize = "int8" if backend == "ethos-u" else None
    widget = explorer.Explorer(model, x, backend=backend, quantize=quantize, **QUICK)
    find(widget, option).value = value
    find(widget, "Run to").value = "emit"
    find(widget, "Run").click()
    assert widget.run.info["options"][f"{backend}.{option}"] == f'"{value}"'
    assert statuses(widget.run)["codegen"] == "ok"
