"""Each partition's graph is run in eager after each pass, which names a pass that is wrong."""

import sys

import pytest
import torch
from executorch.backends.transforms.fuse_view_copy import FuseViewCopyTransform
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from faults import floats
from support import Apply, case, explore, explore_case, line_of, plain_edge, statuses
from torch import nn

import explorer
from explorer.backends.vulkan.simulator import VulkanSimulator

pytestmark = pytest.mark.usefixtures("shared_children")
HERE = sys.modules[__name__]
HALF = {"force_fp16": True}


def on_vulkan(model, *args, **arguments):
    return explore(model, args, "verify", backend="vulkan", **arguments)


def claimed(run):
    return dict(zip(run.claims.claim, run.claims.status, strict=True))


def small_network():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64, 32)).eval(), floats(1, 3, 8, 8)


def test_the_pass_that_changes_xnnpacks_numbers_is_named_and_plotted(show):
    run = explore_case("linear_batchnorm_rank3", "verify", build="build_square")
    assert (run.failure.kind, run.failure.step) == ("wrong_numbers", "FuseBatchNormPass")
    assert run.failure.line == line_of(case("linear_batchnorm_rank3"), "self.norm(x)")
    replayed = run.passes[run.passes.stage == "preprocess"].reset_index()
    at = list(replayed.name).index("FuseBatchNormPass")
    assert list(replayed.ok) == [True] * at + [False] * (len(replayed) - at)
    assert replayed.relative_error[at] == pytest.approx(
        run._index.record.divergence.probes[-1].relative_error, rel=0.01
    )
    page = show(run)
    page.get_by_role("tab", name="preprocess").click()
    chosen = page.locator(".etx-pass[aria-selected=true]")
    assert "FuseBatchNormPass" in chosen.inner_text()
    assert chosen.locator("[data-status=wrong] i").bounding_box()["width"] > 50


def test_no_pass_is_blamed_for_a_fault_that_eager_cannot_see():
    run = explore_case("conv_softmax_wrong_axis", "verify")
    assert run.failure.step == "compare with eager"
    assert run.passes[run.passes.stage == "preprocess"].ok.all()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_vulkan_is_simulated_by_default_and_that_is_not_a_run(quantize, tmp_path):
    run = explorer.load(on_vulkan(*small_network(), quantize=quantize).save(tmp_path / "r.etrun"))
    [row] = run.numerics.itertuples()
    assert (row.contender, row.simulated, row.ok) == ("vulkan simulated", True, True)
    assert claimed(run)["runs"] == claimed(run)["matches"] == "unchecked"
    assert statuses(run)["verify"] == "unavailable"
    assert "kernels were not checked" in repr(run)


@pytest.fixture
def faulty_pass(monkeypatch):
    class SineForTanh(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            wrong = ops.edge.aten.sin.default if op == ops.edge.aten.tanh.default else op
            return super().call_operator(wrong, args, kwargs, meta)

    monkeypatch.setattr(FuseViewCopyTransform, "call", lambda _, graph: SineForTanh().call(graph))


def squash(x):
    y = (x * 2).tanh()
    return (y + 1).sqrt()


@pytest.mark.usefixtures("faulty_pass")
def test_a_faulty_vulkan_pass_is_found_with_no_device():
    run = on_vulkan(Apply(squash), floats(4, 4))
    assert (run.failure.kind, run.failure.step) == ("wrong_numbers", "FuseViewCopyTransform")
    assert run.failure.line == line_of(HERE, ".tanh()")
    assert (claimed(run)["runs"], claimed(run)["matches"]) == ("unchecked", "no")
    skipped = on_vulkan(Apply(squash), floats(4, 4), skip_passes=["FuseViewCopyTransform"])
    assert list(skipped.numerics.ok) == [True]


@pytest.mark.usefixtures("faulty_pass")
def test_an_op_that_cannot_be_trusted_blames_no_pass(monkeypatch):
    monkeypatch.setattr(VulkanSimulator, "trusts", lambda _, op: op != "aten.sin.default")
    run = on_vulkan(Apply(squash), floats(4, 4))
    assert run.failure is None
    assert run.numerics.ok.isna().all()
    assert "sin cannot be trusted" in run.numerics.detail[0]


def test_the_loss_in_float16_is_near_that_of_a_half_model():
    model, image = small_network()
    run = on_vulkan(model, image, options=HALF)
    exact = model(image)
    noise = model.half()(image.half()).float() - exact
    expected = 20 * (exact.norm() / noise.norm()).log10().item()
    assert run.numerics.sqnr_db[0] == pytest.approx(expected, abs=3)
    assert list(run.findings.kind).count("float16_loss") == 1


def normalise(x):
    harmless = (x.abs() * -1e3 - 1e5).exp()
    squares = x * x
    return x / squares.mean(-1, keepdim=True).sqrt() + harmless


def test_the_overflow_that_does_harm_is_named():
    run = on_vulkan(Apply(normalise), floats(4, 8) * 400, options=HALF)
    found = run.findings.iloc[0]
    assert (found.kind, found.line) == ("float16_overflow", line_of(HERE, "squares = x * x"))
    assert run.failure is None
    assert list(run.numerics.ok) == [False]


def test_a_watched_script_is_simulated_with_the_weights_that_it_lowered():
    model, image = small_network()
    with explorer.watch(until="verify", progress=False) as watched:
        plain_edge(model, (image,), "vulkan").to_executorch()
        with torch.no_grad():
            model[0].weight.mul_(3)
    assert list(watched.run.numerics.ok) == [True]
