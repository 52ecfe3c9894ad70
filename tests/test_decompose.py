"""An op with no kernel is written with others, by a fix that has been tried."""

from importlib.metadata import version

import pytest
import torch
from executorch.runtime import Runtime
from support import Apply, case, explore, explore_case, line_of, pasted
from torch import nn
from torch.export import Dim
from torch.nn import functional

import explorer

pytestmark = [pytest.mark.both_pairs, pytest.mark.usefixtures("shared_children")]


def offered(run):
    finding = run.findings.iloc[0]
    assert finding.severity == "error"
    return finding.fix


def assert_matches_eager(pte, model, *calls):
    method = Runtime.get().load_program(pte).load_method("forward")
    for call in calls:
        expected = model(*call)
        expected = list(expected) if isinstance(expected, tuple) else [expected]
        torch.testing.assert_close(list(method.execute(call)), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "text", "fix"),
    [
        ("embedding_bag", "self.bag(words)", "decompose:embedding_bag.padding_idx"),
        ("multinomial_sampler", "torch.multinomial(", "decompose:multinomial"),
    ],
)
def test_the_first_finding_has_the_line_and_a_fix_that_runs(name, text, fix):
    run = explore_case(name, "verify")
    assert (run.findings.line[0], offered(run)) == (line_of(case(name), text), fix)
    assert "tried: the failure is gone" in run.findings.advice[0]
    model, args, _ = case(name).build()
    pte = pasted(run.script(fix), torch.export.export(model, args))
    (output,) = Runtime.get().load_program(pte).load_method("forward").execute(args)
    assert (output.shape, output.dtype) == (model(*args).shape, model(*args).dtype)


def test_one_fix_cures_every_such_op_at_other_sizes_and_with_ties():
    def volume(conv, x):
        pooled = functional.max_pool3d(conv(x), 2)
        return pooled, x.argsort(dim=2, stable=True), x.median(2).indices, x.round(decimals=1)

    torch.manual_seed(0)
    model = Apply(volume, nn.Conv3d(2, 2, 3, padding=1))
    calls = [(torch.randint(4, (1, 2, depth, 4, 4)) / 3,) for depth in (6, 9, 4)]
    shapes = (({2: Dim.AUTO(min=4, max=10)},),)
    run = explore(model, calls[0], "emit", dynamic_shapes=shapes)
    program = torch.export.export(model, calls[0], dynamic_shapes=shapes)
    assert_matches_eager(pasted(run.script(offered(run)), program), model, *calls)


def test_a_decomposition_of_torchs_is_carried_through_prims():
    model, args = (
        Apply(lambda x: torch.bucketize(x, x[0].cumprod(0).abs().cumsum(0))),
        (torch.randn(3, 4),),
    )
    run = explore(model, args, "emit")
    assert_matches_eager(
        pasted(run.script(offered(run)), torch.export.export(model, args)), model, args
    )


def test_a_power_elsewhere_in_the_model_does_not_hide_the_fix():
    run = explore(Apply(lambda x: x.pow(3).median()), torch.rand(4), "emit")
    assert offered(run) == "decompose:median"


def test_an_op_that_cannot_be_decomposed_gets_no_fix_and_does_not_hide_anothers():
    model, x = Apply(lambda x: x.median() + x.lgamma()), torch.rand(4)
    first = explore(model, x, "emit")
    assert offered(first) == "decompose:median"
    assert "another follows" in first.findings.advice[0]
    second = explore(model, x, "emit", fixes=["decompose:median"])
    assert second.failure.op == "aten.lgamma.default"
    assert second.findings.fix.isna()[0]


@pytest.mark.skipif(not version("executorch").startswith("1.5"), reason="it does not fail on 1.6")
def test_a_named_tuple_that_cannot_be_returned_does_not_hide_the_fix():
    model, x = Apply(lambda x: x.median(0)), torch.rand(4)
    second = explore(model, x, "emit", fixes=[offered(explore(model, x, "emit"))])
    assert "torch.return_types.median" in second.findings.message[0]
    assert "plain tuple" in second.findings.advice[0]


def test_optimize_takes_a_model_that_does_not_lower_to_a_right_program(tmp_path):
    model, args = Apply(lambda x: functional.adaptive_max_pool1d(x, 3)), (torch.randn(2, 4, 7),)
    path = tmp_path / "best.pte"
    explorer.optimize(model, args, pte=path, benchmark_seconds=0.05, progress=False)
    assert_matches_eager(path.read_bytes(), model, args, (torch.randn(2, 4, 7),))


@pytest.mark.parametrize(
    ("op", "message"), [("medain", "there is no op"), ("aten.mode.default", "no decomposition")]
)
def test_an_op_that_the_fix_cannot_take_is_named(op, message):
    with pytest.raises(ValueError, match=message):
        explore(nn.ReLU(), torch.ones(2), "export", fixes=[f"decompose:{op}"])
