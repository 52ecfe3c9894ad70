"""A run that reuses earlier work ends as a fresh one does, and each case's fixes work."""

import generated
import pytest
import torch
from processes import python
from support import ROOT, Apply, case, explore, prepare, statuses, tables
from test_fixes import OFFERED
from torch import nn

import explorer
from explorer.recipe import fixes

pytestmark = pytest.mark.usefixtures("shared_children")

# test_failures, test_decompose, test_experiments, test_cases and test_coreml try these.
ELSEWHERE = {
    "aoti_other_batch", "branch_on_value", "cat_mixed_ints", "dynamic_example_of_one",
    "dynamic_upsample", "linear_batchnorm_rank3", "rank7_permute", "vulkan_div_by_batch",
    "multinomial_sampler", "external_weights_stay", "quant_integer_offset", "quant_minmax_outlier",
    "aoti_int8_slow", "channels_last_norm", "vulkan_constant_partition", "int_of_size",
    "coreml_conv_state",
}  # fmt: skip
CASES = sorted({path.stem for path in (ROOT / "tests/cases").glob("[a-z]*.py")} - ELSEWHERE)
FAILING_CASES = {
    "channels_last_input_wrong": "verify",
    "conv_softmax_wrong_axis": "verify",
    "dim_auto_capped_at_example": "verify",
    "embedding_bag": "verify",
    "negative_pad": "verify",
    "sort_kernel_missing": "verify",
    "state_two_methods": "verify",
}


def kept_whole_and_not_taken():
    def branch(layer, x):
        return torch.cond(x.sum() > 0, lambda y: layer(y), lambda y: y.cos(), (x,))

    return Apply(branch, nn.Linear(3, 3)), (torch.ones(2, 3),), None


def ending(record, pte):
    """All that must not depend on reuse. The file is removed, so that it cannot be an old one."""
    run = explorer.Run(record)
    failure = run.failure and (run.failure.stage, run.failure.step, run.failure.op)
    written = pte.read_bytes() if pte.exists() else None
    pte.unlink(missing_ok=True)
    tables = run.ops.drop(columns="name"), run.findings[["kind", "fix", "line"]], run.partitions
    return statuses(run), failure, written, [table.to_json() for table in tables]


@pytest.mark.parametrize("name", [*CASES, "kept_whole_and_not_taken"])
@pytest.mark.slow
def test_a_second_run_ends_as_the_first_and_every_fix_offered_works(tmp_path, name):
    module = case(name) if name in CASES else None
    model, args, shapes = module.build() if module else kept_whole_and_not_taken()
    experiment, recipe = prepare(
        model,
        args,
        backend=getattr(module, "BACKEND", "xnnpack"),
        dynamic_shapes=shapes,
        check_inputs=[module.runtime_inputs()] if hasattr(module, "runtime_inputs") else [],
        pte=tmp_path / "m.pte",
    )
    until = FAILING_CASES.get(name, "emit")
    first = ending(experiment.run(recipe, until), tmp_path / "m.pte")
    second = experiment.run(recipe, until)
    assert ending(second, tmp_path / "m.pte") == first
    assert second.stage("decompose").reused == (first[0]["export"] == "ok")
    assert module or second.failure.stage == "tag"
    findings = explorer.Run(second).findings
    for fix, cured in findings.groupby("fix"):
        fixed = experiment.run(fixes.applied(recipe, [fix]), until)
        assert ending(fixed, tmp_path / "m.pte")[2] not in (first[2], None), fix
        left = explorer.Run(fixed).findings
        assert left.merge(cured, on=["kind", "line"]).empty, fix


def test_the_fixes_tried_here_are_all_that_there_are():
    # See test_driving, test_quantize, test_optimize, test_state, test_hub and the fixes' own files.
    elsewhere = {"inductor", "keep_float", "quantize", "products_as_linear", "conv1d_as_product"}
    elsewhere |= {"no_grad", "share_state", "write_in_place", "last_logits", "quantize_embeddings"}
    elsewhere |= {"decompose", "llm_attention", "store_once", "contiguous", "plain_dtypes"}
    elsewhere |= {"external_weights", "plain_outputs"}
    assert {fixes.parsed(each.fix).name for each in OFFERED} == set(fixes.FIXES) - elsewhere


@pytest.mark.parametrize("offered", OFFERED, ids=lambda each: each.fix)
def test_a_fix_tried_after_a_run_ends_as_a_fresh_run_with_it(tmp_path, offered):
    model, args = offered.build()[:2]
    pte = tmp_path / "m.pte"
    experiment, plain = prepare(model, args, backend=offered.backend, pte=pte)
    fresh, fixed = prepare(model, args, backend=offered.backend, fixes=[offered.fix], pte=pte)
    expected = ending(fresh.run(fixed, "emit"), pte)
    assert expected[2] is not None
    experiment.keeps_programs = True
    experiment.run(plain, "emit")
    assert ending(experiment.run(fixed, "emit"), pte) == expected


class Stages(nn.Module):
    """Only its first partitions have constant work. A `cumsum` parts each from the next."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
        self.norm, self.linear = nn.BatchNorm2d(4), nn.Linear(6, 6)

    def forward(self, x):
        x = x + torch.arange(6.0).sinh()
        x = self.convs[0](x.cumsum(1)).relu().cumsum(1)
        x = self.norm(self.convs[1](x)).cumsum(1)
        return self.linear(self.convs[2](x)).sigmoid()


@pytest.mark.both_pairs
@pytest.mark.parametrize(
    ("fix", "arguments", "reused"),
    [
        ("fold_constants", {}, 3),
        ("fold_constants", {"dynamic_shapes": ({0: torch.export.Dim("batch", max=4)},)}, 3),
        ("keep_on_cpu:aten.sigmoid.default", {}, 3),
        ("fold_constants", {"shortcuts": False}, 0),
    ],
)
def test_a_fix_reuses_the_partitions_that_it_left_alone(tmp_path, fix, arguments, reused):
    model, args, pte = Stages().eval(), (torch.randn(2, 4, 6, 6),), tmp_path / "m.pte"
    fresh = explore(model, args, fixes=[fix], pte=pte, **arguments | {"shortcuts": False})
    expected = pte.read_bytes()
    experiment, recipe = prepare(model, args, pte=pte, **arguments)
    experiment.keeps_programs = True
    experiment.run(recipe, "emit")
    run = explorer.Run(experiment.run(fixes.applied(recipe, [fix]), "emit"))
    assert len(run._index.record.reused_partitions) == reused
    assert (f"{reused} of them reused" in run.stages.detail[3]) == bool(reused)
    assert pte.read_bytes() == expected
    assert tables(run) | {"stages": ""} == tables(fresh) | {"stages": ""}


@pytest.mark.both_pairs
@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "features"), [(None, ("state", "cond")), ("8da4w", ("state",))])
def test_fixes_on_the_edge_graph_reuse_the_decomposition(tmp_path, scheme, features):
    program = generated.blocks(["linear", "gelu", "cumsum"], scheme, True, features)
    experiment, recipe = prepare(program, None, pte=(pte := tmp_path / "m.pte"))
    experiment.keeps_programs = True
    experiment.run(recipe, "emit")
    for tried in (["write_in_place", "drop_no_ops"], ["drop_no_ops", "fold_constants"]):
        fresh = explore(program, fixes=tried, pte=pte, shortcuts=False)
        expected = ending(fresh._index.record, pte)
        record = experiment.run(fixes.applied(recipe, tried), "emit")
        assert record.stage("decompose").reused
        assert expected[2] is not None
        assert ending(record, pte) == expected
        assert tables(explorer.Run(record)) | {"stages": ""} == tables(fresh) | {"stages": ""}


@pytest.mark.slow
def test_later_runs_leave_a_program_with_a_size_from_data_fit_to_lower(tmp_path):
    program = generated.blocks(["cumsum"], None, True, ("item",))
    experiment, recipe = prepare(program, None, pte=(pte := tmp_path / "m.pte"))
    experiment.keeps_programs = True
    for tried in ([], [], ["drop_no_ops"], ["drop_no_ops"]):
        last = ending(experiment.run(fixes.applied(recipe, tried), "emit"), pte)
    assert last[2] is not None
    assert ending(explore(program, fixes=tried, pte=pte)._index.record, pte) == last


def test_a_partition_whose_weight_has_changed_is_not_reused(tmp_path):
    model, args, pte = Stages().eval(), (torch.randn(2, 4, 6, 6),), tmp_path / "m.pte"
    experiment, recipe = prepare(model, args, pte=pte)
    experiment.keeps_programs = True
    experiment.run(recipe, "emit")
    model.linear.weight.data[0, 0] += 1
    record = experiment.run(fixes.applied(recipe, ["drop_no_ops"]), "emit")
    assert len(record.reused_partitions) == len(record.partitions) - 1


@pytest.mark.slow
def test_try_it_loads_the_kernels_that_a_fix_needs_in_a_new_process():
    code = """
import json, explorer
from cases.quantized_embedding_out_variant import build
live = explorer.Explorer(*build()[:2], benchmark_seconds=0.1, profile=False)
before = live.start()
compared = live.try_fix("fuse_quantization")
print(json.dumps([before.failure.kind, compared.outcome, list(live.run.claims.status[:3])]))
"""
    found = python(code, cwd=ROOT / "tests")
    assert found == ["missing_out_variant", "better", ["yes", "yes", "yes"]]
