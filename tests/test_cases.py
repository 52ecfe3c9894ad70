"""Models that lower, and whose first screen must still give the cause, the line and a cure."""

import re

import pytest
import torch
from executorch.runtime import Runtime
from support import case, explore, explore_case, line_of

import explorer

pytestmark = pytest.mark.usefixtures("shared_children")


def finding_of(run, kind):
    (finding,) = run.findings[run.findings.kind == kind].itertuples()
    return finding


@pytest.mark.both_pairs
def test_weights_that_external_constants_leaves_are_moved_to_the_same_file(tmp_path):
    module = case("external_weights_stay")
    model, args, _ = module.build()
    finding = finding_of(explore(model, args, **module.options()), "weights_left_inside")
    assert finding.line == line_of(module, "self.wide(x)")
    pte = tmp_path / "m.pte"
    fixed = explore(model, args, fixes=[finding.fix], pte=pte, **module.options())
    assert "weights_left_inside" not in set(fixed.findings.kind)
    assert "TagDelegateWeights()" in fixed.script()
    (data,) = tmp_path.glob("*.ptd")
    assert pte.stat().st_size < 5000
    method = Runtime.get().load_program(pte, data_path=data).load_method("forward")
    torch.testing.assert_close(method.execute(args)[0], model(*args))
    assert "weights_left_inside" not in set(explore(model, args).findings.kind)


def test_a_run_says_where_it_kept_integers_from_the_users_quantiser():
    module = case("quant_integer_offset")
    with pytest.raises(RuntimeError, match="indices"):
        module.build()
    quantizer = module.XNNPACKQuantizer().set_global(module.get_symmetric_quantization_config())
    run = explore(*module.build_float()[:2], "quantize", quantize=quantizer)
    assert finding_of(run, "kept_integers").line == line_of(module, "shifted = ")
    assert "keep_integers(" in run.script()
    quantizer.transform_for_annotation = lambda graph: graph
    run = explore(*module.build_float()[:2], "quantize", quantize=quantizer)
    assert "kept_integers" not in set(run.findings.kind)


def test_an_outlier_in_calibration_is_named_by_its_batch():
    module = case("quant_minmax_outlier")
    model, args, _ = module.build_float()

    def quantised(batches):
        return explore(model, args, "quantize", quantize=module.quantizer(), calibration=batches)

    batches = module.calibration()
    finding = finding_of(quantised(batches), "calibration_mismatch")
    assert "batch 5, counting from 0, has a value of size 300" in finding.message
    assert finding.line == line_of(module, "self.hidden(x)")
    del batches[5]
    assert "calibration_mismatch" not in set(quantised(batches).findings.kind)
    scaled = finding_of(quantised([100 * each for each in batches]), "calibration_mismatch")
    assert scaled.message.startswith("The calibration data does not match")
    given = explore(*module.build()[:2], "quantize", reference=model)
    assert "as when an outlier sets it" in finding_of(given, "calibration_mismatch").message


def test_a_size_that_was_made_a_python_number_is_found_with_no_check_input():
    finding = finding_of(explore_case("int_of_size", "verify"), "size_guard")
    assert finding.line == line_of(case("int_of_size"), "int(x.shape")
    assert "16 and 17" in finding.message
    assert "size // 2" in finding.advice
    assert explore_case("int_of_size", "verify", build="build_fixed").failure is None


@pytest.mark.slow
def test_a_weight_that_is_dequantised_on_every_call_is_frozen():
    module = case("aoti_int8_slow")
    model, args, _ = module.build()
    run = explore(model, args, "benchmark", backend="aoti", benchmark_seconds=0.1)
    finding = finding_of(run, "dequantized_weight")
    assert (finding.line, finding.fix) == (
        line_of(module, "self.proj(x)"),
        "inductor:freezing=true",
    )
    fixed = explore(model, args, "codegen", backend="aoti", fixes=[finding.fix])
    assert not any("dequantize" in name for name in fixed.kernels.name)


def test_a_watched_script_that_fails_in_calibration_gets_the_line_and_the_cure():
    module = case("quant_integer_offset")
    with pytest.raises(RuntimeError, match="indices"), explorer.watch(progress=False) as watch:
        module.build()
    [run] = watch.runs
    finding = run.findings.iloc[0]
    assert (run.failure.stage, finding.line) == ("quantize", line_of(module, "shifted = "))
    assert "keep_integers" in finding.advice
    assert "keep_integers(" in run.script()


def test_a_lossy_layer_names_the_value_that_stretches_its_range():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 8))
    model[0].bias.data[5], model[1].weight.data[:, 5] = 400, 0
    run = explore(
        model,
        torch.randn(4, 32),
        "quantize",
        quantize="int8_dynamic",
        check_inputs=[(torch.randn(4, 32),)],
    )
    [message] = run.findings.message[run.findings.kind == "lossy_layers"][:1]
    assert re.search(r"of its input, .* the value 40\d at \[\d, 5\] stretches its range", message)
