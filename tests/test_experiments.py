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
    return run.experiments.to_numpy().tolist()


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
