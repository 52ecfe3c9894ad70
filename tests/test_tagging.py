"""Tags against the plain pipeline's, and a reason for every op."""

import sys

import generated
import pytest
import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    Apply,
    case,
    explore,
    explore_case,
    line_of,
    partitioner,
    placement,
    plain_edge,
    plain_placement,
    quantized,
    statuses,
)
from torch import nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import OperatorSupportBase

from explorer import samples

pytestmark = pytest.mark.usefixtures("shared_children")


def cpu(run):
    return run.ops[run.ops.backend.isna()]


def reason(run, op):
    return cpu(run).set_index("op").reason[op]


@settings(max_examples=12)
@given(
    generated.NAMES,
    st.sampled_from([["xnnpack"], ["vulkan"], ["vulkan", "xnnpack"]]),
)
@pytest.mark.slow
def test_generated_models_are_tagged_as_the_plain_pipeline_tags_them(names, backends):
    model, args = generated.model(names)
    run = explore(model, args, "tag", backend=backends)
    assert placement(run) == plain_placement(plain_edge(model, args, *backends))
    assert set(cpu(run).reason_kind) <= {"reported", "derived"}
    assert run.ops[run.ops.backend.notna()].reason.isna().all()


def test_tied_head_blames_the_transpose_on_its_line():
    run, module = explore_case("tied_head_matmul"), case("tied_head_matmul")
    line = line_of(module, "weight.t()")
    assert len(run.partitions) == 2
    assert sorted(cpu(run).op) == [
        "aten.embedding.default",
        "aten.mm.default",
    ]
    assert f"not constant: permute_copy (from t) at tied_head_matmul.py:{line}" in reason(
        run, "aten.mm.default"
    )
    assert "no config for aten.embedding" in reason(run, "aten.embedding.default")
    assert list(cpu(run).reason_kind) == ["derived", "reported"]


@pytest.mark.both_pairs
def test_weight_norm_says_the_weight_is_computed_from_constants_alone():
    run = explore_case("weight_norm_conv")
    assert len(run.partitions) == 3
    assert "from constants alone" in reason(run, "aten.convolution.default")
    assert cpu(explore_case("weight_norm_conv", fixes=("fold_constants",))).empty


def test_encoder_layer_has_a_reason_and_an_origin_for_all_nineteen():
    run = explore_case("encoder_layer_fragments")
    left = cpu(run)
    assert (len(run.partitions), len(left)) == (7, 19)
    assert left.reason_kind.value_counts().to_dict() == {"derived": 18, "reported": 1}
    assert left.origin_op.notna().all()
    assert "dim = 0" in reason(run, "aten.unsqueeze_copy.default")
    assert "3 of 7 partitions only move data" in " ".join(run.findings.message)


@pytest.mark.both_pairs
def test_texture_limit_names_the_axis_its_length_and_the_limit():
    run = explore_case("vulkan_texture_limit")
    assert len(run.partitions) == 2
    assert [text.partition("texture: ")[2] for text in cpu(run).reason] == [
        f"axis 2 is {length} long, against the limit of 16384 in x" for length in (20000, 19998)
    ]


@pytest.mark.parametrize("backend", ["xnnpack", "vulkan"])
def test_a_dtype_refusal_names_the_op_that_made_the_dtype(backend):
    def widen(x):
        wide = x.to(torch.int16)
        return wide * wide

    run = explore(Apply(widen), torch.ones(3), "tag", backend=backend)
    made_at = f"test_tagging.py:{line_of(sys.modules[__name__], 'wide = x.to')}"
    assert made_at in reason(run, "aten.mul.Tensor")


@pytest.mark.both_pairs
def test_a_list_keeps_each_partitioners_refusal_and_drops_overruled_ones():
    model = nn.Sequential(nn.Conv1d(1, 1, 3), Apply(lambda x: x.cumsum(1))).eval()
    run = explore(model, torch.ones(1, 1, 20000), "tag", backend=["vulkan", "xnnpack"])
    conv, cumsum = run.ops.itertuples()
    assert conv.backend == "xnnpack"
    assert run.ops.reason.isna()[conv.id]
    by_op = run.refusals.groupby("op_id").partitioner.apply(list)
    assert by_op[conv.id] == ["vulkan"]
    assert by_op[cumsum.id] == ["vulkan", "xnnpack"]


def test_decompositions_say_who_kept_an_op_and_why_a_list_did_not():
    alone = explore(*samples.transformer_block(4), "decompose").decompositions.set_index(
        "origin_op"
    )
    assert set(alone.loc["aten.linear.default"].decided_by) == {"xnnpack"}
    assert set(alone.loc["aten.linear.default"].decision) == {"kept"}
    assert alone.loc["aten.gelu.default"].decision == "core"
    assert "aten.bmm.default" in alone.loc["aten.scaled_dot_product_attention.default"].into
    both = explore(
        nn.Linear(4, 4), torch.ones(1, 4), "decompose", backend=["vulkan", "xnnpack"]
    ).decompositions.iloc[0]
    assert both.into == ["aten.permute_copy.default", "aten.addmm.default"]
    assert "vulkan did not" in both.note


def test_several_methods_have_unique_ids_and_their_own_check_inputs():
    programs = {
        "encode": torch.export.export(nn.Linear(4, 2), (torch.ones(1, 4),)),
        "decode": torch.export.export(nn.Linear(2, 3), (torch.ones(1, 2),)),
    }
    run = explore(programs, until="benchmark", check_inputs={"decode": [torch.randn(1, 2)]})
    assert list(run.partitions.method) == list(run.ops.method) == ["encode", "decode"]
    assert run.partitions.partition.is_unique
    assert run.partitions.time_ms.notna().all()
    assert run.numerics.groupby("method").ok.sum().to_dict() == {"decode": 2, "encode": 1}


CONTROL_FLOW = {
    "cond": lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)),
    "map": lambda x: torch._higher_order_ops.map(lambda row: row.sin(), x),
    "while_loop": lambda x: torch.while_loop(lambda y: y.sum() < 9, lambda y: (y.sin() + 2,), (x,))[
        0
    ],
}


@pytest.mark.parametrize("backend", ["xnnpack", "aoti"])
@pytest.mark.parametrize("kind", CONTROL_FLOW)
def test_ops_in_branches_are_listed_with_their_fate(kind, backend):
    run = explore(Apply(CONTROL_FLOW[kind]), torch.ones(2, 3), "tag", backend=backend)
    sine = run.ops[run.ops.op == "aten.sin.default"].iloc[0]
    assert run.failure is None
    assert sine.branch
    assert (
        sine.backend == "aoti"
        if backend == "aoti"
        else "does not look inside branches" in sine.reason
    )


def test_constants_show_what_was_tagged():
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.table = nn.Linear(2, 2), nn.Embedding(3, 2)
            self.register_buffer("state", torch.zeros(1, 2))
            self.register_buffer("idle", torch.zeros(5))

        def forward(self, ids):
            return self.state.add_(self.used(self.table(ids)))

    constants = explore(Holder(), torch.tensor([1]), "tag").constants.set_index("name")
    assert constants.partition["used.weight"] == "xnnpack-0"
    assert constants.partition.isna()["table.weight"]
    assert constants.kind["state"] == "mutated buffer"
    assert constants.op_ids["idle"] == []


def test_a_dynamic_axis_shows_its_effective_bound():
    assert list(explore_case("dim_auto_capped_at_example").inputs.bound) == [4]
    assert list(explore_case("dim_auto_capped_at_example", build="build_fixed").inputs.bound) == [
        16
    ]


@pytest.mark.parametrize("config", [{}, {"is_dynamic": True, "is_per_channel": True}])
@pytest.mark.slow
def test_a_pt2e_model_is_tagged_as_plainly_and_verifies(config):
    model, args = samples.transformer_block(4)
    model = quantized(model, args, **config)
    run = explore(model, args, "verify")
    assert placement(run) == plain_placement(plain_edge(model, args, "xnnpack"))
    assert "unknown" not in set(run.refusals.reason_kind)
    assert run.failure is None


class ToyBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program, compile_specs):
        return PreprocessResult(b"toy")


class SmallOnly(OperatorSupportBase):
    def is_node_supported(self, submodules, node):
        if node.op != "call_function":
            return False
        size = node.meta["val"].numel()
        if size > 8:  # noqa: SIM103
            return False
        return True


class ToyPartitioner(Partitioner):
    def partition(self, program):
        tags = {}
        for part in CapabilityBasedPartitioner(
            program.graph_module, SmallOnly(), True
        ).propose_partitions():
            tags[f"tag{part.id}"] = DelegationSpec("ToyBackend", [])
            for node in part.nodes:
                node.meta["delegation_tag"] = f"tag{part.id}"
        return PartitionResult(program, tags)


@pytest.mark.both_pairs
def test_a_users_partitioner_needs_no_adapter():
    run = explore(
        Apply(lambda x: x.sin().sum(0).cos()), torch.ones(4, 4), "verify", backend=ToyPartitioner()
    )
    assert list(run.ops.backend.fillna("cpu")) == ["cpu", "toy", "toy"]
    assert "`size > 8` holds, with size = 16" in run.ops.reason[0]
    assert run.ops.reason_kind[0] == "derived"
    assert statuses(run)["emit"] == "ok"
    assert statuses(run)["verify"] == "unavailable"


def test_a_partitioner_that_gives_nothing_away_is_reported_as_unknown():
    class Silent(Partitioner):
        def partition(self, program):
            return PartitionResult(program, {})

    assert list(explore(nn.ReLU(), torch.ones(2), "tag", backend=Silent()).ops.reason_kind) == [
        "unknown"
    ]


def test_options_reach_the_real_partitioner():
    from executorch.exir import to_edge_transform_and_lower
    from executorch.exir.dialects._ops import ops

    model, args = samples.cnn(40)
    run = explore(
        model,
        args,
        "tag",
        backend="vulkan",
        options={"texture_limits": [32, 32, 32], "operator_blocklist": ["aten.mean.dim"]},
    )
    plain = partitioner("vulkan", {"texture_limits": (32, 32, 32)}, [ops.edge.aten.mean.dim])
    assert placement(run) == plain_placement(
        to_edge_transform_and_lower(torch.export.export(model, args), partitioner=[plain])
    )
    assert "blocklist" in reason(run, "aten.mean.dim")


def test_an_op_kept_whole_and_then_not_taken_fails_tagging_and_has_a_cure():
    model = Apply(
        lambda layer, x: torch.cond(x.sum() > 0, lambda y: layer(y), lambda y: y.cos(), (x,)),
        nn.Linear(3, 3),
    )
    run = explore(model, torch.ones(2, 3))
    assert (run.failure.stage, run.failure.op) == ("tag", "aten.linear.default")
    cured = explore(model, torch.ones(2, 3), "benchmark", fixes=[run.findings.fix[0]])
    assert cured.failure is None
    assert cured.ops[cured.ops.op == "aten.addmm.default"].time_ms.notna().all()


@pytest.mark.both_pairs
def test_an_op_in_a_helper_function_is_placed_at_the_helpers_line():
    run = explore(*samples.transformer_block(4), "decompose")
    assert set(run.ops[run.ops.origin_op == "aten.reshape.default"].line) == {
        line_of(samples.models, "tokens.reshape(")
    }


def test_an_op_in_xnnpacks_blocklist_is_not_called_unsupported_nor_silently_fused():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Tanh())
    options = {"operator_blocklist": ["aten.relu.default", "aten.tanh.default"]}
    run = explore(model, torch.ones(1, 4), "tag", options=options)
    assert list(run.refusals.reason) == ["`operator_blocklist` excludes it"]
    [fused] = run.findings[run.findings.kind == "idle_option"].itertuples()
    assert "aten.relu.default in xnnpack.operator_blocklist is still delegated" in fused.message
    kept = explore(model, torch.ones(1, 4), "tag", fixes=[fused.advice.split("`")[1]])
    assert list(kept.ops[kept.ops.backend.isna()].op) == ["aten.relu.default"]
