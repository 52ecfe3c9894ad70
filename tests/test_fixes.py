"""Findings, their fixes, and the code shown for them."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.pass_base import ExportPass
from support import Apply, case, explore, line_of, partitioner, pasted
from torch import nn

from explorer import samples
from explorer.samples import models

pytestmark = pytest.mark.usefixtures("shared_children")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.ones(3))

    def forward(self, x):
        return self.count.add_(1) * x


def dynamic_weight():
    return Apply(lambda x, weight: nn.functional.linear(x, weight.sin())), (
        torch.ones(8, 16),
        torch.ones(16, 16),
    )


def between(function):
    return lambda: (Apply(lambda x: function(x.sigmoid()).relu()), (torch.randn(1, 8, 32, 32),))


class Offered(NamedTuple):
    """A model whose top finding, on this backend and by this stage, offers this fix."""

    build: Callable
    backend: str
    until: str
    kind: str
    fix: str


ARGUMENT = "argument_blocks_delegation"
OFFERED = [
    Offered(
        lambda: samples.slow_vocoder(16), "xnnpack", "emit", "constant_weight", "fold_constants"
    ),
    Offered(
        lambda: samples.transformer_block(8),
        "xnnpack",
        "emit",
        "fragmenting_decomposition",
        "simplify_attention",
    ),
    Offered(
        case("conv_softmax_wrong_axis").build,
        "xnnpack",
        "verify",
        "wrong_numbers",
        "keep_on_cpu:aten._softmax.default",
    ),
    Offered(
        case("quantized_embedding_out_variant").build,
        "xnnpack",
        "emit",
        "missing_out_variant",
        "fuse_quantization",
    ),
    Offered(
        case("vulkan_texture_limit").build,
        "vulkan",
        "emit",
        "limit_blocks_delegation",
        "add_backend:xnnpack",
    ),
    Offered(lambda: samples.cnn(8), "portable", "emit", "costly_cpu_op", "add_backend:xnnpack"),
    Offered(
        lambda: (Counter(), (torch.ones(3),)), "xnnpack", "emit", "buffer_state", "init_buffers"
    ),
    Offered(
        dynamic_weight,
        "xnnpack",
        "emit",
        "weight_blocks_delegation",
        "option:force_non_static_weights_for_f32_linear=true",
    ),
    Offered(
        lambda: (nn.Linear(8, 8).bfloat16(), (torch.ones(1, 8).bfloat16(),)),
        "xnnpack",
        "emit",
        "dtype_blocks_delegation",
        "option:enable_bf16=true",
    ),
    Offered(case("negative_pad").build, "xnnpack", "verify", "failure", "slice_for_padding"),
    Offered(between(lambda x: x**3.0), "xnnpack", "emit", ARGUMENT, "expand_powers"),
    Offered(between(lambda x: x.mean((2, 3))), "xnnpack", "emit", ARGUMENT, "keep_dims"),
    Offered(between(lambda x: x.expand_as(x)), "xnnpack", "emit", "costly_cpu_op", "drop_no_ops"),
]


@pytest.mark.parametrize(
    ("build", "backend", "until", "kind", "fix"), OFFERED, ids=[each.fix for each in OFFERED]
)
def test_the_top_findings_fix_removes_it_and_its_code_gives_the_same_pte(
    tmp_path, build, backend, until, kind, fix
):
    model, args = build()[:2]
    top = explore(model, args, until, backend=backend).findings.iloc[0]
    assert (top.kind, top.fix) == (kind, fix)
    runs_here = backend != "vulkan" and "bf16" not in fix
    fixed = explore(
        model,
        args,
        "verify" if runs_here else "emit",
        backend=backend,
        fixes=[fix],
        pte=tmp_path / "m.pte",
    )
    assert fixed.failure is None
    assert kind not in set(fixed.findings.kind)
    assert fixed.numerics.step.isna().sum() == runs_here
    assert fixed.numerics.ok.all()
    assert (
        pasted(top.fix_code, torch.export.export(model, args)) == (tmp_path / "m.pte").read_bytes()
    )


def test_the_code_takes_the_users_own_objects_as_parameters(tmp_path):
    model, args = samples.slow_vocoder(16)
    own = {
        "transform_passes": [ExportPass()],
        "backend_config": ExecutorchBackendConfig(segment_alignment=256),
    }
    code = explore(model, args, backend=partitioner("xnnpack"), **own).script("fold_constants")
    explore(
        model,
        args,
        backend=partitioner("xnnpack"),
        fixes=["fold_constants"],
        pte=tmp_path / "m.pte",
        **own,
    )
    assert (
        pasted(code, torch.export.export(model, args), partitioner_1=partitioner("xnnpack"), **own)
        == (tmp_path / "m.pte").read_bytes()
    )


def test_vulkans_options_are_written_out(tmp_path):
    model, args = samples.cnn(8)
    options = {
        "storage_type_override": "buffer",
        "operator_blocklist": ["aten.mean.dim"],
        "texture_limits": (99, 99, 99),
    }
    run = explore(
        model,
        args,
        backend="vulkan",
        options=options,
        fixes=["keep_on_cpu:aten.addmm.default"],
        pte=tmp_path / "m.pte",
    )
    assert (
        pasted(run.script(), torch.export.export(model, args)) == (tmp_path / "m.pte").read_bytes()
    )


def test_a_fix_is_on_offer_only_where_it_has_something_to_work_on():
    with pytest.raises(ValueError, match="The fixes on offer: none"):
        explore(*samples.cnn(8), "tag").script("fold_constants")


def test_an_option_is_advised_by_hand_for_a_partitioner_of_the_users_own():
    finding = explore(*dynamic_weight(), "tag", backend=partitioner("xnnpack")).findings
    assert finding.fix.isna()[0]
    assert "Give XnnpackPartitioner `force_non_static_weights" in finding.advice[0]


def test_a_healthy_model_has_no_findings():
    run = explore(*samples.cnn(), "benchmark")
    assert run.findings.empty
    assert list(run.claims.status[:3]) == ["yes"] * 3


def test_one_cause_is_one_finding_at_its_line_and_an_estimate_says_so():
    run = explore(*samples.slow_vocoder(), "tag")
    (finding,) = run.findings.itertuples()
    assert finding.line == line_of(models, "weight = self.gain")
    assert sorted(finding.op_ids) == list(run.ops[run.ops.backend.isna()].id)
    assert finding.cost_kind == "estimated"
    assert run.findings.cost_ms.isna().all()


def test_errors_come_before_costs():
    assert explore(
        Apply(lambda x: x.sort().values.cumsum(0)), torch.ones(9000), "verify"
    ).findings.severity.tolist() == ["error", "warning"]


def test_layout_conversions_that_outweigh_their_op_are_found():
    run = explore(nn.MaxPool2d(1).eval(), torch.ones(1, 8, 64, 64))
    assert "layout_conversions" in set(run.findings.kind)
