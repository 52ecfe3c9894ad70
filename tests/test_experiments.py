"""A failure's cure is found by trying changes, and the finding leads with what that showed."""

from importlib.metadata import version

import pytest
import torch
from executorch.runtime import Runtime
from support import Apply, case, explore, explore_case, line_of, pasted
from torch import nn
from torch.export import Dim

import explorer

pytestmark = pytest.mark.usefixtures("shared_children")


def tried(run):
    return run.experiments[["change", "tried_on", "outcome"]].to_numpy().tolist()


def assert_cures(run, model, args):
    """The first finding's fix, as a script, gives a program that matches eager."""
    pte = pasted(run.script(run.findings.fix[0]), torch.export.export(model, args))
    found = Runtime.get().load_program(pte).load_method("forward").execute(args)
    expected = model(*args)
    torch.testing.assert_close(found, list(expected) if type(expected) is tuple else [expected])


@pytest.mark.skipif(not version("executorch").startswith("1.5"), reason="it does not fail on 1.6")
def test_a_weight_that_is_channels_last_is_named_and_stored_contiguous():
    model = nn.ConvTranspose2d(4, 4, 3).to(memory_format=torch.channels_last)
    run = explore(model, args := (torch.randn(1, 4, 6, 6),), "verify", backend="portable")
    assert run.findings.message[0].startswith("It fails only when its `weight` is channels-last.")
    assert_cures(run, model, args)
    assert not model.weight.is_contiguous()
    fixed = explore(model, args, "export", backend="portable", fixes=[run.findings.fix[0]])
    assert "program = contiguous(" in fixed.script()


def test_an_input_that_a_kernel_reads_in_the_wrong_order_is_named(tmp_path):
    run, module = explore_case("channels_last_norm", "verify"), case("channels_last_norm")
    finding = run.findings.iloc[0]
    assert finding.message.startswith("It fails only when its `input` is channels-last.")
    assert (finding.line, finding.fix) == (line_of(module, "self.norm(x)"), "contiguous:layer_norm")
    assert_cures(run, *module.build()[:2])
    run.save(tmp_path / "run.etrun")
    assert tried(explorer.load(tmp_path / "run.etrun")) == [[finding.fix, "whole model", "cures"]]


def test_in_a_larger_model_a_change_is_tried_on_a_part_first():
    model = nn.Sequential(nn.LayerNorm(6), *(nn.LeakyReLU(0.9) for _ in range(25)))
    run = explore(model, case("channels_last_norm").build()[1], "verify")
    fix = "contiguous:layer_norm"
    assert tried(run) == [[fix, "part", "cures"], [fix, "whole model", "cures"]]
    assert run.reduction.empty


@pytest.mark.both_pairs
def test_an_op_is_computed_in_another_dtype_and_keeps_its_own():
    model = Apply(lambda x, at: (x.scatter_add(1, at, x), x.sin()))
    args = torch.randn(2, 4).double(), torch.tensor([[0, 3], [1, 1]], dtype=torch.int32)
    run = explore(model, args, "verify")
    assert run.findings.message[0].startswith("It fails only in float64 and int32.")
    pte = pasted(run.script("plain_dtypes:scatter_add"), torch.export.export(model, args))
    found = Runtime.get().load_program(pte).load_method("forward").execute(args)
    torch.testing.assert_close(tuple(found), model(*args), atol=1e-6, rtol=1e-6)


def test_work_on_constants_is_placed_in_the_failing_partition_and_folded():
    run = explore_case("vulkan_constant_partition")
    finding = run.findings.iloc[0]
    assert finding.line == line_of(case("vulkan_constant_partition"), "steps = ")
    assert finding.message.startswith("It fails only while work on constants is left")
    assert len(explore_case("vulkan_constant_partition", fixes=(finding.fix,)).partitions) == 1


def test_a_failure_that_needs_dynamic_sizes_says_so():
    shapes = (({0: Dim("rows", max=9)},),)
    run = explore(Apply(lambda x: x * x.shape[0] ** 0.5), torch.ones(3, 4), dynamic_shapes=shapes)
    assert run.findings.message[0].startswith("It fails only with dynamic sizes.")
    assert tried(run) == [["fixed sizes", "whole model", "cures"]]


def test_a_change_that_does_not_help_is_listed_and_not_offered():
    run = explore(Apply(lambda x: x.lgamma()), torch.rand(4).double())
    assert tried(run) == [["plain_dtypes:lgamma", "whole model", "fails alike"]]
    assert run.findings.fix.isna()[0]
    assert "float64" not in run.findings.message[0]


def test_nothing_is_tried_with_no_time_to_search():
    run = explore(*case("channels_last_norm").build()[:2], "verify", search_seconds=0)
    assert run.failure.kind == "wrong_numbers"
    assert run.experiments.empty


def test_outputs_that_a_program_cannot_store_are_returned_as_a_flat_tuple():
    model, args = Apply(lambda x: x.max(1)), (torch.randn(3, 4),)
    run = explore(model, args, "verify")
    if run.failure is None:
        pytest.skip("this version stores a named tuple")
    assert tried(run) == [["plain_outputs", "whole model", "cures"]]
    pte = pasted(run.script("plain_outputs"), torch.export.export(model, args))
    found = Runtime.get().load_program(pte).load_method("forward").execute(args)
    torch.testing.assert_close(found, list(model(*args)))
    assert "plain_outputs(" in explore(model, args, fixes=["plain_outputs"]).script()


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(6)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total.add_(x.sum())
        return self.norm(x) + self.total


def test_a_cure_is_tried_on_the_calls_of_a_model_with_state():
    [x] = case("channels_last_norm").build()[1]
    run = explore(Running().eval(), (x,), "verify", calls=[(x,), (x * 2,)])
    assert tried(run)[-1] == ["contiguous:layer_norm", "whole model", "cures"]


def test_advice_that_was_not_tried_says_so():
    run = explore(Apply(lambda x: x.lgamma()), torch.rand(4))
    assert run.findings.advice[0].endswith("This was not tried.")
    assert "not tried" not in explore_case("channels_last_norm", "verify").findings.advice[0]


def test_the_cost_of_a_decomposition_is_measured_where_the_run_is_timed():
    run = explore(Apply(lambda x: x.sort(1)[0] + 1), torch.randn(64, 64), "benchmark")
    assert "Those lines then take" in run.findings.advice[0]


def test_a_costly_op_gets_the_change_that_has_it_delegated(tmp_path):
    model, args = nn.Conv2d(32, 32, 3).double(), (torch.randn(1, 32, 48, 48).double(),)
    run = explore(model, args, "verify")
    finding = run.findings.iloc[0]
    assert finding.message.endswith("It is declined only in float64.")
    assert [row for row in tried(run) if row[2] == "delegated"] == [
        [finding.fix, where, "delegated"] for where in ("part", "whole model")
    ]
    fixed = explore(model, args, "verify", fixes=[finding.fix])
    assert fixed.ops.backend[fixed.ops.op == "aten.convolution.default"].tolist() == ["xnnpack"]
    run.save(tmp_path / "run.etrun")
    assert explorer.load(tmp_path / "run.etrun").findings.fix[0] == finding.fix


def test_a_costly_op_that_no_change_delegates_gets_no_fix():
    run = explore(Apply(lambda x: x.cumsum(1).erf()), torch.randn(256, 256), "verify")
    assert run.findings.fix.isna().all()
    assert "delegated" not in set(run.experiments.outcome)


def test_a_part_of_a_call_that_was_declined_whole_has_that_reason():
    run = explore(
        Apply(lambda x, w: nn.functional.prelu(x, w.exp())),
        (torch.randn(1, 4, 8, 8), torch.ones(4)),
        "tag",
    )
    left = run.ops[run.ops.backend.isna()]
    assert left.reason.str.contains("declined prelu whole").any()
    assert not left.reason.str.contains("has no config").any()
